"""The backward-order graph: when each gradient exists, and how large it is."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

Layout = tuple[tuple[str, ...], ...]
"""Parameter names by group, in the order that the groups are sent."""


@dataclass(frozen=True)
class Gradient:
    """One trainable parameter's gradient. Tied weights have one, with several users."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    size_bytes: int
    sparse: bool = False
    users: tuple[str, ...] = ()
    """The forward operators that read the parameter, looking through views and casts."""
    flops: float = 0.0
    """Arithmetic that backward does before this gradient exists."""
    traffic_bytes: float = 0.0
    """Memory that backward reads and writes before this gradient exists."""
    ready_s: float = 0.0
    """From the start of backward, with no communication running."""


@dataclass(frozen=True)
class BackwardGraph:
    """Gradients in the order that backward produces them."""

    gradients: tuple[Gradient, ...]
    backward_s: float
    outside_s: float = 0.0
    """The rest of a step: forward, the optimizer and the wait for data."""
    untraced_because: str = ""
    """Empty if torch.fx built the graph; otherwise the order is the observed one."""

    @cached_property
    def by_name(self) -> Mapping[str, Gradient]:
        return {gradient.name: gradient for gradient in self.gradients}

    def calibrated(
        self, ready_s: Mapping[str, float], backward_s: float, outside_s: float
    ) -> "BackwardGraph":
        """This graph with measured times, and so the measured order, in place of estimates."""
        timed = (replace(gradient, ready_s=ready_s[gradient.name]) for gradient in self.gradients)
        gradients = tuple(sorted(timed, key=lambda gradient: gradient.ready_s))
        return replace(self, gradients=gradients, backward_s=backward_s, outside_s=outside_s)


def can_share_group(first: Gradient, second: Gradient) -> bool:
    """A DDP bucket is one flat tensor: one dtype, and nothing sparse."""
    return first.dtype == second.dtype and not first.sparse and not second.sparse
