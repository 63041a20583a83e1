"""The tensors that a deployed model's forward sees.

A proxy has the shape of the whole tensor, and holds either that tensor or this rank's share of it.
It hands each operator to its ``handler``. It has no memory of its own, so code that we do not see
can never take a share for the whole.

An autograd Function and TorchScript take a proxy as it is. For them it is linked into the autograd
graph, above the tensor that it holds; and if they give it a history, that tensor adopts it.
"""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, fx
from torch.autograd.function import once_differentiable

from .. import compat
from .comm import Comm
from .part import Part

_serials = itertools.count()


class Handler(Protocol):
    comm: Comm

    def refuse_node_hook(self, hook: object) -> object: ...

    def run(self, operator: Any, function: Any, args: Any, kwargs: Any) -> Any: ...

    def run_below_autograd(self, function: Any, args: Any, kwargs: Any) -> Any: ...


class Memory:
    """What some proxies share, as views of one tensor do.

    While it is cut, ``base`` is the share that they all lie in. Gathering makes a copy, and once
    anything changes that copy, it takes the place of the shares.
    """

    def __init__(self, base: Part | None = None, stride: Sequence[int] = ()) -> None:
        self.base, self._stride = base, stride
        self.proxies: weakref.WeakValueDictionary[int, Proxy] = weakref.WeakValueDictionary()
        self.has_copies = False
        """Whether a change to one share would miss a gathered copy, or another share."""
        self.used_as_shares: set[int] = set()
        """The serials of the proxies whose gradients do not all pass through the whole tensor."""
        self._gathered: Tensor | None = None
        self._version = 0

    def gather(self, comm: Comm) -> Tensor:
        if self._gathered is None:
            assert self.base is not None, "only a cut tensor is gathered"
            self._gathered = comm.gather(self.base, self._stride)
            self._version, self.has_copies = compat.version_of(self._gathered), True
        return self._gathered

    def refresh(self) -> None:
        if self._gathered is not None and compat.version_of(self._gathered) != self._version:
            self.make_whole()

    def make_whole(self) -> None:
        for proxy in list(map(compat.revived, self.proxies.values())):
            proxy.whole()
            proxy.part = None
        self.base = self._gathered = None
        self.relink()

    def relink(self) -> None:
        for proxy in list(map(compat.revived, self.proxies.values())):
            # Torch forbids some views after a change in place, and says so if they are used.
            with contextlib.suppress(RuntimeError):
                proxy.adopt()
                proxy.link()


class Detached:
    """A cut tensor that has the values of its memory, and a history of its own.

    To autograd it is a base, and its views are views of it.
    """

    def __init__(self, part: Part, stride: Sequence[int], offset: int) -> None:
        self.part, self._geometry = part, (part.shape, stride, offset)
        self._whole: Tensor | None = None

    def within(self, gathered: Tensor) -> Tensor:
        if self._whole is None:
            self._whole = gathered.detach().as_strided(*self._geometry).detach()
        return self._whole


class Proxy(Tensor):
    handler: Handler
    cut: str
    """That of the call which made it."""
    serial: int
    part: Part | None
    memory: Memory
    offset: int
    """Of a cut proxy within its memory."""
    detached: Detached | None = None
    """Its base, if that is not the base of its memory."""
    node: fx.Node | None
    has_own_history = False
    """Whether the tensor that it holds has its history from the proxy."""
    _whole: Tensor | None
    _link: Any
    _linked_to: Any

    @staticmethod
    def of(
        value: Tensor | Part,
        like: Any,
        handler: Handler,
        cut: str,
        memory: Memory | None = None,
        offset: int = 0,
    ) -> "Proxy":
        """Wrap ``value``. ``like`` has the whole tensor's shape, strides, dtype and device."""
        self = compat.hollow(Proxy, like, like.stride)
        self.handler, self.cut, self.serial, self.node = handler, cut, next(_serials), None
        self._link = self._linked_to = None
        self._hold(value, memory, offset)
        self.link()
        return self

    @classmethod
    @compat.not_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return handler_of(args, kwargs).run(func, func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return handler_of(args, kwargs).run_below_autograd(func, args, kwargs or {})

    def __getattr__(self, name: str) -> Any:
        """Find what the user has stored on an input."""
        if (whole := vars(self).get("_whole")) is None:
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        return getattr(whole, name)

    @property
    def held(self) -> Tensor:
        """The share or the whole tensor, whichever it holds."""
        return self.part.local if self.part else self.whole()

    @property
    def is_view(self) -> bool:
        """Of a cut proxy: whether autograd sees it as a view of another."""
        return self.part is not (self.detached.part if self.detached else self.memory.base)

    def whole(self) -> Tensor:
        """Return the whole tensor. For a cut one, that is a collective the first time."""
        if self._whole is None:
            with torch.inference_mode(False), torch.enable_grad(), compat.without_subclass_hooks():
                whole = self.memory.gather(self.handler.comm)
                whole = self.detached.within(whole) if self.detached else whole
                if self.is_view:
                    whole = whole.as_strided(self.shape, self.stride(), self.offset)
            self._whole = whole
        return self._whole

    def link(self) -> None:
        """Give the proxy the history of the tensor that it holds."""
        held = self.held
        history = held.requires_grad and (held.grad_fn or held)
        if history is self._linked_to or torch.is_inference_mode_enabled():
            return
        with torch.enable_grad(), compat.without_subclass_hooks():
            if held.requires_grad:
                _Link.apply(self, held)
            elif self.requires_grad:
                self.detach_()
            self._link, self._linked_to, self.has_own_history = self.grad_fn, history, False

    def adopt(self) -> None:
        """If autograd has given the proxy another history, give it to the tensor that it holds."""
        with compat.without_subclass_hooks():
            if self.grad_fn is self._link or torch.is_inference_mode_enabled():
                return
            with torch.enable_grad():
                held = _Adopt.apply(self)
            self._link, self._linked_to = self.grad_fn, held.requires_grad and held.grad_fn
        self.has_own_history, self.detached = True, None
        del self.memory.proxies[self.serial]
        self._hold(Part(held, self.part.axis, self.part.shape) if self.part else held, None, 0)

    def _hold(self, value: Tensor | Part, memory: Memory | None, offset: int) -> None:
        self.part, self._whole = (value, None) if isinstance(value, Part) else (None, value)
        with compat.without_subclass_hooks():
            self.memory, self.offset = memory or Memory(self.part, self.stride()), offset
        self.memory.proxies[self.serial] = self


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, proxy: Proxy, held: Tensor) -> Tensor:
        ctx.comm, ctx.axis = proxy.handler.comm, proxy.part.axis if proxy.part else None
        ctx.register_hook = ctx.register_prehook = proxy.handler.refuse_node_hook
        ctx.mark_dirty(proxy)
        ctx.set_materialize_grads(False)
        return proxy

    @staticmethod
    @compat.not_compiled
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, Tensor | None]:
        is_whole = grad is None or ctx.axis is None
        return None, grad if is_whole else ctx.comm.scatter_gradient(grad, ctx.axis)


class _Adopt(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, proxy: Proxy) -> Tensor:
        ctx.comm, ctx.cut = proxy.handler.comm, proxy.part and (proxy.part.axis, proxy.part.shape)
        ctx.set_materialize_grads(False)
        return proxy.held.detach()

    @staticmethod
    @compat.not_compiled
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None) -> Tensor | None:
        if grad is None:
            return None
        true: Tensor = ctx.comm.gather(Part(grad / ctx.comm.ranks, *ctx.cut)) if ctx.cut else grad
        return true


def intercept(kind: Any) -> None:
    """Hand the calls of an autograd Function to the handler, whenever they are on proxies."""
    original = kind.apply

    def apply(called: Any, *args: Any, **kwargs: Any) -> Any:
        if called is not kind:  # a subclass is another operator
            return super(kind, called).apply(*args, **kwargs)
        if proxies_in((args, kwargs)):
            return handler_of(args, kwargs).run(kind, original, args, kwargs)
        return original(*args, **kwargs)

    kind.apply = classmethod(apply)


def mapped(value: Any, change: Callable[[Tensor], Any]) -> Any:
    """Change the tensors in an operator's arguments. A container with none stays as it is."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, slice):
        return slice(*mapped((value.start, value.stop, value.step), change))
    if not isinstance(value, list | tuple | dict):
        return value
    old = list(value.values()) if isinstance(value, dict) else value
    new = [mapped(item, change) for item in old]
    if all(a is b for a, b in zip(old, new, strict=True)):
        return value
    if isinstance(value, dict):
        return dict(zip(value, new, strict=True))
    return getattr(type(value), "_make", type(value))(new)


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    mapped(value, lambda tensor: found.append(tensor) or tensor)  # type: ignore[func-returns-value]
    return found


def proxies_in(value: Any) -> list[Proxy]:
    return [tensor for tensor in tensors_in(value) if isinstance(tensor, Proxy)]


def whole_of(tensor: Tensor) -> Tensor:
    return tensor.whole() if isinstance(tensor, Proxy) else tensor


def newest(proxies: Sequence[Proxy]) -> Proxy:
    """Pick the proxy of the latest call. The others may be state that an earlier one has left."""
    return max(proxies, key=lambda proxy: proxy.serial)


def handler_of(args: Any, kwargs: Any) -> Handler:
    return newest(proxies_in((args, kwargs))).handler
