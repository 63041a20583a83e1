"""Rules: how each operator runs on shares."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, fx, nn

from .agreement import DeployError
from .comm import Comm
from .part import Part, Value
from .proxy import intercept

_F = TypeVar("_F", bound=Callable[..., Any])
AXES = {"batch": 0, "height": 2}


@dataclass(frozen=True)
class Call:
    """One call of an operator, whose tensor arguments are whole or ``Part``s."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    """What it returns on whole tensors, with shapes and no values."""
    cut: str
    comm: Comm
    first: Tensor
    """Its first tensor argument, whole, with its strides and no values."""

    @property
    def parts(self) -> list[Part]:
        found: list[Any] = []
        fx.node.map_aggregate((self.args, self.kwargs), found.append)  # type: ignore[arg-type]
        return [value for value in found if isinstance(value, Part)]

    def locally(self, axis: int | None = None, local: Callable[[Any], Any] | None = None) -> Any:
        """Run the operator on each rank's shares. Its result is cut along ``axis``.

        That is by default the axis of its first ``Part``. ``local`` converts each argument.
        """
        args: Any
        kwargs: Any
        args, kwargs = fx.node.map_aggregate((self.args, self.kwargs), local or local_of)
        return self.part(
            self.function(*args, **kwargs), self.parts[0].axis if axis is None else axis
        )

    def part(self, local: Any, axis: int) -> Any:
        """Make the result from this rank's share of it."""
        if isinstance(self.result, Tensor):
            return Part(local, axis % local.ndim, self.result.shape)
        pairs = zip(local, self.result, strict=True)
        return [Part(own, axis % own.ndim, whole.shape) for own, whole in pairs]

    def cut_along(self, value: Value, axis: int) -> Part | None:
        """Return ``value`` cut along ``axis``; None if it is cut another way, or too small."""
        if isinstance(value, Part):
            return value if value.axis == axis else None
        return self.comm.slice(value, axis) if value.shape[axis] >= self.comm.ranks else None


@dataclass(frozen=True)
class Rule:
    run: Callable[..., Any]
    starts: bool
    signature: inspect.Signature

    def __call__(self, call: Call) -> Any:
        if not (self.starts or call.parts):
            return NotImplemented
        try:
            self.signature.bind(call, *call.args, **call.kwargs)
        except TypeError:  # an overload that the rule does not know
            return NotImplemented
        return self.run(call, *call.args, **call.kwargs)


RULES: dict[Any, list[Rule]] = {}
"""By operator, newest first."""


def rule(*operators: Any, starts: bool = False) -> Callable[[_F], _F]:
    """Register ``run(call, *the operator's arguments)``, on every rank.

    It returns the result, or NotImplemented to leave the call to older rules, and in the end to
    gathering. It is tried if some argument is a ``Part``; with ``starts``, always.
    """

    def register(run: _F) -> _F:
        for operator in operators:
            if isinstance(operator, type) and operator not in RULES:
                intercept(operator)
            RULES.setdefault(operator, []).insert(0, Rule(run, starts, inspect.signature(run)))
        return run

    return register


def by_rule(operator: Any, call: Call) -> Any:
    """Return the result of the newest rule that takes the call, or else NotImplemented."""
    for candidate in RULES[operator]:
        if isinstance(result := candidate(call), Part):
            start, end = call.comm.share(result.size)
            shape = [end - start if d == result.axis else n for d, n in enumerate(result.shape)]
            if list(result.local.shape) != shape:
                raise DeployError(
                    f"the rule for {call.comm.operator} made a share of shape "
                    f"{list(result.local.shape)} in place of {shape}"
                )
            return Part(result.local.to(call.result.dtype), result.axis, result.shape)
        if result is not NotImplemented:
            return result
    return NotImplemented


def spellings(names: str) -> Iterator[Any]:
    """Yield the functions and methods of these names, in place or not."""
    for name in names.split():
        for owner in (torch, Tensor, nn.functional):
            for variant in (name, f"{name}_", f"__{name}__", f"__r{name}__", f"__i{name}__"):
                if callable(found := getattr(owner, variant, None)):
                    yield found


def local_of(value: Any) -> Any:
    return value.local if isinstance(value, Part) else value
