"""Making whoever reads a weight wait for it first.

There are two ways to a weight, and a guard on each. The parameter's class changes to one that
intercepts every torch function. And its modules' tables of parameters intercept look-ups, for the
sake of TorchScript functions and extensions, which take a tensor without asking its class. Both
are gone once the weight is there, so a settled read costs nothing.
"""

import functools
import importlib
import inspect
import threading
from collections.abc import Callable, ItemsView, Iterable, Iterator, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .metadata import METADATA
from .tensors import MODULE_PARAMETERS, leaves, storage_users, without_subclass_hooks
from .tracing import not_compiled

_guards: dict[int, Callable[[], None]] = {}
lock = threading.RLock()
"""Held while a weight lands, and while a guard goes up or comes down."""
_ZERO_GRAD = nn.Module.zero_grad.__code__


class Memory:
    """The memory of one weight, of which the caller keeps ``views`` other tensors."""

    def __init__(self, weight: Tensor, views: int) -> None:
        self._weight, self._views = weight, views
        self._is_shared = weight.is_cpu and weight.is_shared()

    def has_alias(self) -> bool:
        """Say whether a further tensor, an array or a process shares it, unseen by a guard."""
        lone = users_of_a_lone_tensor()
        return lone is None or self._is_shared or storage_users(self._weight) != lone + self._views


@functools.cache
def users_of_a_lone_tensor() -> int | None:
    """Try on a toy that torch shows the reads that go round a guard. None if it does not.

    Those are reads through an alias, which ``storage_users`` counts, and in compiled code.
    """
    try:
        importlib.import_module("torch._dynamo.convert_frame").FRAME_COUNTER  # noqa: B018
        toy, assigned = nn.Parameter(torch.zeros(2, device="cpu")), torch.zeros(0, device="cpu")
        lone = storage_users(toy)
        assigned.data = toy.data[:1].data
        aliases = [assigned, toy.data, toy.detach(), toy.data[1:].data, toy.data.numpy()]
        del assigned
        while aliases and storage_users(toy) == lone + len(aliases):
            aliases.pop()
        return lone if not aliases and storage_users(toy) == lone else None
    except (AttributeError, ImportError, TypeError):
        return None


class Guard:
    """Guards some weights together, as often as needed. ``owners`` are their modules."""

    def __init__(self, weights: Sequence[Tensor], owners: Iterable[nn.Module]) -> None:
        self._weights, self._keys = weights, list(map(id, weights))
        self._owners = list(dict.fromkeys(owners))
        self._is_scripted = any(isinstance(o, torch.jit.ScriptModule) for o in self._owners)
        self._tables: list[_AwaitedTable] | None = None

    def is_possible(self) -> bool:
        return not self._is_scripted and set(map(type, self._weights)) == {nn.Parameter}

    def put_up(self, before_read: Callable[[], None]) -> None:
        """Call ``before_read`` when one of the weights is next read. It must lift the guard."""
        with lock:
            _guards.update(dict.fromkeys(self._keys, before_read))
            for weight in self._weights:
                weight.__class__ = _AwaitedParameter
            self._tables = []
            for attributes in map(vars, self._owners):
                if type(table := attributes[MODULE_PARAMETERS]) is not _AwaitedTable:
                    attributes[MODULE_PARAMETERS] = table = _AwaitedTable(table)
                table.guards += 1
                self._tables.append(table)

    def lift(self) -> None:
        with lock:
            tables, self._tables = self._tables, None
            if tables is None:
                return
            for key, weight in zip(self._keys, self._weights, strict=True):
                weight.__class__ = nn.Parameter
                del _guards[key]
            for attributes, table in zip(map(vars, self._owners), tables, strict=True):
                table.guards -= 1
                if not table.guards and attributes[MODULE_PARAMETERS] is table:
                    attributes[MODULE_PARAMETERS] = table.real


@not_compiled
def wait_for(weight: object) -> None:
    with lock:
        if before_read := _guards.get(id(weight)):
            before_read()


def wait_for_all() -> None:
    with lock:
        while _guards:
            next(iter(_guards.values()))()


def _in_zero_grad() -> bool:
    """Say whether ``Module.zero_grad`` is asking, which reads gradients and no weights."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not _ZERO_GRAD:
        frame = frame.f_back
    return frame is not None


class _AwaitedParameter(nn.Parameter):
    @classmethod
    @not_compiled
    def __torch_function__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in METADATA:
            with without_subclass_hooks():
                return func(*args, **(kwargs or {}))
        weights = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, cls)]
        for weight in weights:
            wait_for(weight)
        if not weights:  # it is in a container that we do not know
            wait_for_all()
        return func(*args, **(kwargs or {}))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        wait_for(self)
        return nn.Parameter.__deepcopy__(self, memo)

    def __repr__(self) -> str:  # type: ignore[override]
        wait_for(self)
        return repr(self)


class _AwaitedTable(MutableMapping[str, Any]):
    __slots__ = ("guards", "real")

    def __init__(self, real: dict[str, Any]) -> None:
        self.real, self.guards = real, 0

    def __getitem__(self, name: str) -> Any:
        wait_for(weight := self.real[name])
        return weight

    def items(self) -> ItemsView[str, Any]:
        return self.real.items() if _in_zero_grad() else super().items()

    def __setitem__(self, name: str, value: Any) -> None:
        wait_for(self.real.get(name))
        self.real[name] = value

    def __delitem__(self, name: str) -> None:
        wait_for(self.real.get(name))
        del self.real[name]

    def __contains__(self, name: object) -> bool:
        return name in self.real

    def __iter__(self) -> Iterator[str]:
        return iter(self.real)

    def __len__(self) -> int:
        return len(self.real)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.copy(),)

    def copy(self) -> dict[str, Any]:
        return dict(self.items())
