"""Making whoever reads a weight wait for it first.

There are two ways to a weight, and a guard on each. The parameter's class changes to one that
intercepts every torch function. And its modules' tables of parameters intercept look-ups, for the
sake of TorchScript functions and extensions, which take a tensor without asking its class. Both
are gone once the weight is there, so a settled read costs nothing.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .metadata import METADATA
from .tensors import MODULE_PARAMETERS, leaves, storage_users, without_subclass_hooks
from .tracing import not_compiled

_guards: dict[int, tuple[Callable[[], None], Sequence[nn.Module]]] = {}
_lock = threading.RLock()
_this_thread = threading.local()


def can_guard(weight: Tensor, owners: Sequence[nn.Module]) -> bool:
    return type(weight) is nn.Parameter and not any(
        isinstance(owner, torch.jit.ScriptModule) for owner in owners
    )


def has_alias(weight: Tensor) -> bool:
    """Say whether a tensor, an array or a process shares its memory, unseen by a guard."""
    shared = weight.is_cpu and weight.is_shared()
    return shared or storage_users(weight) != _USERS_OF_A_LONE_TENSOR


def guard(weight: Tensor, owners: Sequence[nn.Module], before_read: Callable[[], None]) -> None:
    """Call ``before_read`` when the weight is next read. It must lift the guard."""
    _guards[id(weight)] = before_read, owners
    weight.__class__ = _AwaitedParameter
    for owner in owners:
        if not isinstance(table := vars(owner)[MODULE_PARAMETERS], _AwaitedTable):
            vars(owner)[MODULE_PARAMETERS] = _AwaitedTable(table)


def lift(weight: Tensor) -> None:
    if (guarded := _guards.pop(id(weight), None)) is None:
        return
    weight.__class__ = nn.Parameter
    for owner in guarded[1]:
        table = vars(owner)[MODULE_PARAMETERS]
        if isinstance(table, _AwaitedTable) and _guards.keys().isdisjoint(
            map(id, table.real.values())
        ):
            vars(owner)[MODULE_PARAMETERS] = table.real


@not_compiled
def wait_for(weight: object) -> None:
    with _lock:
        if guarded := _guards.get(id(weight)):
            guarded[0]()


def wait_for_all() -> None:
    with _lock:
        while _guards:
            next(iter(_guards.values()))[0]()


@contextlib.contextmanager
def weights_unread() -> Iterator[None]:
    """Let code go through the parameters without waiting, if it only needs their gradients."""
    _this_thread.unread = True
    try:
        yield
    finally:
        _this_thread.unread = False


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
    def __init__(self, real: dict[str, Any]) -> None:
        self.real = real

    def __getitem__(self, name: str) -> Any:
        weight = self.real[name]
        if not getattr(_this_thread, "unread", False):
            wait_for(weight)
        return weight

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


_USERS_OF_A_LONE_TENSOR = storage_users(torch.zeros(1, device="cpu"))
