"""The attributes and methods that the user's optimizer class adds to ``Optimizer``.

A method that stays away from the shares, as a getter or a repeated ``train()`` does, is local. One
that hands a share to a torch function becomes a collective there, and ends as a step does.
"""

import contextlib
import functools
import inspect
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Set
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from .. import compat
from .modes import in_default_modes
from .updater import Updater

_GRADIENT = (Tensor.grad.__get__, Tensor.grad.__set__)  # type: ignore[union-attr]


def read(updater: Updater, outer: Optimizer, name: str) -> Any:
    """Return the inner optimizer's attribute. A method is wrapped to run on the shares."""
    inner = updater.inner

    def refuse() -> None:
        raise AttributeError(
            f"{type(inner).__name__}.{name} would show only this rank's shares, so "
            "ShardedOptimizer does not pass it on"
        )

    if isinstance(inspect.getattr_static(inner, name, None), property):
        with updater.lending(outer), _Watch(name, refuse):
            value = getattr(inner, name)
    else:
        value = getattr(inner, name)
    if callable(value):
        return functools.wraps(value, updated=())(
            functools.partial(_call, updater, outer, name, value)
        )
    if _may_hold_shares(value):
        refuse()
    return value


def write(updater: Updater, name: str, value: object) -> None:
    if _may_hold_shares(value):
        raise TypeError(
            f"{type(updater.inner).__name__} sees only this rank's shares, so ShardedOptimizer "
            f"cannot set its {name} to this {type(value).__name__}"
        )
    setattr(updater.inner, name, value)


@in_default_modes
def _call(
    updater: Updater, outer: Optimizer, name: str, method: Any, /, *args: Any, **kwargs: Any
) -> Any:
    what = f"{type(updater.inner).__name__}.{name}()"
    if _may_hold_shares((args, kwargs)) or any(map(callable, compat.leaves((args, kwargs)))):
        raise TypeError(
            f"{what} sees only this rank's shares, so ShardedOptimizer cannot give it whole "
            "tensors, modules or functions"
        )
    with updater.lending(outer), contextlib.ExitStack() as writing:
        watch = _Watch(what, lambda: writing.enter_context(updater.writing_in(what, outer)))
        with watch:
            result = method(*args, **kwargs)
    if result is updater.inner:
        return outer
    if result is not None and (watch.saw_a_share or callable(result) or _may_hold_shares(result)):
        raise RuntimeError(
            f"{what} has run, but the {type(result).__name__} that it returns would cover only "
            "this rank's shares. Use the model's weights and full_state_dict(), or a plain "
            "optimizer."
        )
    return result


def _may_hold_shares(value: object) -> bool:
    """Any tensor but a scalar may be a share, and lazy objects may reach one later."""
    if isinstance(value, Tensor | np.ndarray):
        return isinstance(value, nn.Parameter) or value.ndim > 0
    if isinstance(value, Mapping):
        value = list(value.items())
    if isinstance(value, list | tuple | deque | Set):
        return any(map(_may_hold_shares, value))
    return isinstance(value, Optimizer | Iterator | contextlib.AbstractContextManager)


class _Watch(TorchFunctionMode):
    """Calls ``before_use`` ahead of the first torch function on a share, and refuses gradients."""

    def __init__(self, what: str, before_use: Callable[[], object]) -> None:
        self._what, self._before_use = what, before_use
        self.saw_a_share = False

    @compat.not_compiled
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _GRADIENT:
            raise RuntimeError(
                f"{self._what} uses gradients, which ShardedOptimizer provides only in step(). "
                "Use a plain optimizer."
            )
        if not self.saw_a_share and any(
            isinstance(leaf, Tensor) and leaf.dim() for leaf in compat.leaves((args, kwargs))
        ):
            self.saw_a_share = True
            self._before_use()
        return func(*args, **(kwargs or {}))
