"""Running one operator on proxies: on the shares if a rule takes it, and otherwise whole."""

import contextlib
import numbers
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .. import compat
from ..checksum import Checksum
from .agreement import Agreement, DeployError
from .comm import Comm
from .hooks import is_local, watch_gradient
from .part import Part
from .proxy import Detached, Memory, Proxy, mapped, newest, proxies_in, tensors_in, whole_of
from .recording import Recording
from .registry import RULES, Call, by_rule, local_of
from .shapes import FakeResult, Shapes, Spec

_METADATA = """
    __len__ _base _version device dim dtype element_size get_device grad_fn is_complex
    is_contiguous is_cpu is_cuda is_floating_point is_inference is_leaf is_meta is_mkldnn is_mps
    is_nested is_quantized is_sparse is_sparse_csr is_xla is_xpu itemsize layout names nbytes ndim
    ndimension nelement numel output_nr requires_grad shape size stride
""".split()  # noqa: SIM905
# These change a tensor, or let it change later, with no count of its versions.
_ESCAPES = """
    __array__ __cuda_array_interface__ __dlpack__ __set__ data_ptr detach_ numpy requires_grad_
    storage untyped_storage
""".split()  # noqa: SIM905
# These take only a type or a shape from their other arguments, and a device differs by rank.
_CONVERSIONS = "cuda", "expand_as", "reshape_as", "to", "type_as", "view_as"


class Dispatcher:
    """Handles the proxies of one deployed model."""

    def __init__(self, comm: Comm, agreement: Agreement, device_type: str) -> None:
        self.comm, self._agreement = comm, agreement
        self._shapes = Shapes(device_type)
        self.reduced: set[int] = set()
        """The ids of the parameters whose gradients are averaged after backward."""
        self.hooked: set[int] = set()
        """Those of them that have a hook on some rank. It gets the average at once."""
        self.partial: set[int] = set()
        """The others that rules have used. Until then each rank has a part of the gradient."""
        self.cut_proxies: list[weakref.ref[Proxy]] = []
        self.constants = Checksum()
        """Of the tensors that do not come from the inputs, such as random draws."""
        self._recording: Recording | None = None
        self._backward_id = -1

    @property
    def in_forward(self) -> bool:
        return self._recording is not None and compat.backward_id() == self._backward_id

    @contextlib.contextmanager
    def forward(self) -> Iterator[Recording]:
        self._recording, self._backward_id = Recording(self._shapes), compat.backward_id()
        self.comm.log, self.cut_proxies, self.constants = [], [], Checksum()
        self.comm.busy = False
        try:
            yield self._recording
        finally:
            self._recording = None

    def wrap(self, tensor: Tensor, cut: str, memory: Memory | None = None) -> Tensor:
        if isinstance(tensor, nn.Parameter | Proxy) or not _is_dense(tensor):
            return tensor
        return Proxy.of(tensor, Spec.of(tensor), self, cut, memory)

    def run(self, operator: Any, function: Any, args: Any, kwargs: Any) -> Any:
        proxies, name = proxies_in((args, kwargs)), _name(operator)
        for proxy in proxies:
            proxy.adopt()
            proxy.memory.refresh()
        if name in _METADATA:
            with compat.without_subclass_hooks():
                return function(*mapped(args, _shaped), **kwargs)
        if operator in (Tensor.register_hook, Tensor.retain_grad):
            proxy, hook = args[0], args[1] if args[1:] else None
            if self.in_forward and proxy.part and not is_local(proxy, hook):
                self._agreement.note(_described(name, args, kwargs))
            return watch_gradient(proxy, hook, self._is_cutting)
        self._refuse_partial_gradients(operator, args, kwargs)
        if not self._is_cutting:
            return self._run_whole(name, function, args, kwargs)
        outcome = None
        if (
            operator in RULES
            and name not in _ESCAPES
            and all(map(_is_dense, tensors_in((args, kwargs))))
        ):
            outcome = self._shapes.outcome(function, args, kwargs)
        if outcome and outcome.is_first and not outcome.mutates:
            return args[0]
        recording = self._recording
        if not (recording and self.in_forward):  # a checkpoint repeats its first run's choices
            return self._run_cut(operator, function, args, kwargs, outcome)[0]

        node = recording.begin(operator, name.strip("_"), function, args, kwargs)
        self.comm.operator = node.name
        # This is how autograd finds the node of a leaf, perhaps for a hook on only one rank.
        if not (name == "view_as" and args[0] is args[-1] and not args[0].part):
            self._agreement.note(_described(name, args, kwargs))
        if name not in _CONVERSIONS:
            self._sum_up_constants(name, args, kwargs)
        result, is_cut = self._run_cut(operator, function, args, kwargs, outcome)
        recording.end(node, outcome, result)
        if is_cut:
            recording.cut_nodes.add(node)
        return result

    def run_below_autograd(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Run an operator that native code has called. Autograd records it on the proxies."""
        with torch.overrides.enable_reentrant_dispatch(), torch.no_grad():
            if function is torch.ops.aten.detach.default:  # as when autograd saves a tensor
                proxy, local = args[0], args[0].held.detach()
                held = replace(proxy.part, local=local) if proxy.part else local
                spec = Spec.of(proxy)
                alias = Proxy.of(held, spec, self, proxy.cut, proxy.memory, proxy.offset)
                if alias.part:
                    alias.detached = Detached(alias.part, spec.stride, alias.offset)
                return alias
            return self._run_whole("", function, args, kwargs)

    def refuse_node_hook(self, hook: object) -> RemovableHandle:
        """Stand for the hook methods of a cut proxy's ``grad_fn``, which backward passes by."""
        if self.in_forward:
            raise DeployError(
                "the grad_fn of a cut tensor cannot take a hook. Use the tensor's register_hook, "
                "and a module's register_full_backward_hook in place of register_backward_hook"
            )
        return RemovableHandle(OrderedDict())  # for our own hooks on the outputs

    @property
    def _is_cutting(self) -> bool:
        """Anywhere else a proxy stands for its whole tensor, and results are plain tensors."""
        return self.in_forward or (compat.in_backward() and compat.in_checkpoint())

    def _run_cut(
        self, operator: Any, function: Any, args: Any, kwargs: Any, outcome: FakeResult | None
    ) -> tuple[Any, bool]:
        first = args[0] if args and isinstance(args[0], Proxy) and args[0].part else None
        tensors = tensors_in((args, kwargs))
        records = torch.is_grad_enabled() and _name(operator) != "detach"
        if outcome and outcome.is_view and not _may_alias_shares(first, outcome, tensors):
            outcome = None
        if outcome:
            proxies = proxies_in(tensors)
            given = mapped((args, kwargs), self._for_rules)
            cut = newest(proxies).cut
            call = Call(function, given[0], given[1], outcome.result, cut, self.comm, outcome.first)
            if (result := by_rule(operator, call)) is not NotImplemented:
                if records:
                    self.partial |= self.reduced.intersection(map(id, tensors)) - self.hooked
                    for proxy in proxies:
                        if proxy.part and proxy.held.requires_grad:
                            proxy.memory.used_as_shares.add(proxy.serial)
                return self._wrap_results(result, outcome, first, call, records), True
        return self._run_whole(_name(operator), function, args, kwargs), False

    def _for_rules(self, tensor: Tensor) -> Tensor | Part:
        if isinstance(tensor, Proxy) and tensor.part and tensor.handler is self:
            return tensor.part
        tensor = whole_of(tensor)
        is_averaged_later = id(tensor) in self.reduced and id(tensor) not in self.hooked
        if tensor.requires_grad and torch.is_grad_enabled() and not is_averaged_later:
            return self.comm.with_mean_gradient(tensor)
        return tensor

    def _wrap_results(
        self, result: Any, outcome: FakeResult, first: Any, call: Call, records: bool
    ) -> Any:
        if outcome.mutates:
            if local_of(result) is not first.held:
                first.held.copy_(local_of(result))
            if records:
                first.memory.used_as_shares.clear()  # those uses were of its earlier history
            first.memory.relink()
            return first
        read = {compat.storage_id(part.local) for part in call.parts}

        def wrap(value: Tensor | Part, fake: Tensor) -> Tensor:
            if not isinstance(value, Part):
                return self.wrap(value, call.cut)
            # A share can be contiguous where the whole is not, or the other way round.
            is_view, memory, offset = compat.storage_id(value.local) in read, None, 0
            if outcome.is_view:
                memory, offset = first.memory, first.offset + fake.storage_offset()
                memory.has_copies |= not is_view
            elif is_view:
                value = replace(value, local=value.local.clone())
            proxy = Proxy.of(value, Spec.of(fake), self, call.cut, memory, offset)
            if outcome.is_view:
                base = first.detached if records else Detached(value, fake.stride(), offset)
                proxy.detached = base
            if self.in_forward:
                self.cut_proxies.append(weakref.ref(proxy))
            return proxy

        if isinstance(outcome.result, Tensor):
            return wrap(result, outcome.result)
        return type(outcome.result)(list(map(wrap, result, outcome.result)))

    def _run_whole(self, name: str, function: Any, args: Any, kwargs: Any) -> Any:
        proxies = proxies_in((args, kwargs))
        wholes = [proxy.whole() for proxy in proxies]
        for proxy in proxies if name in _ESCAPES else ():
            proxy.memory.make_whole()  # first, so that its views keep the history that they have
        versions = list(map(compat.version_of, wholes))
        result = function(*mapped(args, whole_of), **mapped(kwargs, whole_of))
        for proxy, whole, version in zip(proxies, wholes, versions, strict=True):
            if is_written := compat.version_of(whole) != version:
                proxy.memory.used_as_shares.clear()
            elif not whole.requires_grad:
                proxy.memory.used_as_shares.discard(proxy.serial)
            if is_written or name in _ESCAPES:
                proxy.memory.make_whole()
        if not self._is_cutting or (name in _CONVERSIONS and not isinstance(args[0], Proxy)):
            given = dict(zip(map(id, wholes), proxies, strict=True))
            return given.get(id(result), result) if not name else result

        def wrap(tensor: Tensor) -> Tensor:
            memory = None
            for proxy, whole in zip(proxies, wholes, strict=True):
                if tensor is whole:
                    return proxy
                if _is_dense(tensor) and compat.storage_id(tensor) == compat.storage_id(whole):
                    memory = proxy.memory
            return self.wrap(tensor, newest(proxies).cut, memory)

        return result if name.startswith(("__reduce", "tolist")) else mapped(result, wrap)

    def _sum_up_constants(self, name: str, args: Any, kwargs: Any) -> None:
        # What an operator only writes to may be uninitialised.
        written = args[1:] if name in ("__setitem__", "copy_") else args
        with compat.without_dispatch_modes():
            for tensor in tensors_in((written, {**kwargs, "out": None})):
                if not isinstance(tensor, Proxy | nn.Parameter):
                    self.constants.add(tensor)
            if generator := kwargs.get("generator"):
                self.constants.add(generator.get_state())

    def _refuse_partial_gradients(self, operator: Any, args: Any, kwargs: Any) -> None:
        if operator in (Tensor.backward, torch.autograd.backward) and self.in_forward:
            raise DeployError("forward runs a backward, whose gradients would not be averaged")
        if operator not in (torch.autograd.grad, torch.autograd.backward, Tensor.backward):
            return
        seen = tensors_in(args[1] if operator is torch.autograd.grad else kwargs.get("inputs"))
        if any(isinstance(tensor, Proxy) and tensor.part for tensor in seen):
            raise DeployError(
                f"{_name(operator)} would see only a part of the gradient of a cut tensor. "
                "Use it on an input or an output of the model."
            )


def _name(operator: Any) -> str:
    name: str = getattr(operator, "__name__", "call").replace(".", "_")
    return getattr(operator.__self__, "__name__", "get") if name == "__get__" else name


def _is_dense(tensor: Tensor) -> bool:
    return isinstance(tensor, Proxy) or (tensor.layout == torch.strided and not tensor.is_nested)


def _shaped(tensor: Tensor) -> Tensor:
    """Return the tensor that has the right shape and ``grad_fn``, with nothing gathered."""
    is_own = isinstance(tensor, Proxy) and (tensor.part or tensor.has_own_history)
    return tensor if is_own else whole_of(tensor)


def _may_alias_shares(first: Proxy | None, outcome: FakeResult, tensors: list[Tensor]) -> bool:
    """Say whether a view of ``first``, or a change to it, can be made on the shares."""
    if first is None or not outcome.mutates:
        return first is not None
    # Gathering follows the history of the memory's base, and would miss that of a detached tensor.
    if first.detached and torch.is_grad_enabled() and any(t.requires_grad for t in tensors):
        return False
    return not first.memory.has_copies


def _described(name: str, args: Any, kwargs: Any) -> str:
    """Say what must be the same on every rank: the operator, its shapes and its numbers."""

    def shown(value: Any) -> str:
        if isinstance(value, Tensor):
            return f"tensor{list(Spec.of(value).shape)}"
        if isinstance(value, slice):
            value = value.start, value.stop, value.step
        if isinstance(value, list | tuple):
            return f"({', '.join(map(shown, value))})"
        return str(value) if isinstance(value, numbers.Number | str) else "_"

    keywords = [value for key, value in kwargs.items() if key != "device"]
    return name + shown(args[:1] if name in _CONVERSIONS else (*args, *keywords))
