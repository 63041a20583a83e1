"""The backward-order graph: when each gradient exists, and how large it is."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

Layout = tuple[tuple[str, ...], ...]
"""Parameter names by group, in the order that the groups are sent."""

ROWS = "rows"
"""The route of a table that sends only the rows that were touched."""
DENSE_PART = "dense part"
"""What a tied table on that route sends ahead. In a plan it belongs to the table's group."""
SHARDED = "sharded"
"""Reduce-scattered, for a sharded optimizer. In a plan such a group is like any other."""


@dataclass(frozen=True)
class Gradient:
    """One trainable parameter's gradient. Tied weights have one, with several users."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    size_bytes: int
    sparse: bool = False
    users: tuple[str, ...] = ()
    """The fx nodes of the operators that read the parameter, looking through views and casts."""
    flops: float = 0.0
    """Arithmetic that backward does before this gradient exists."""
    traffic_bytes: float = 0.0
    """Memory that backward reads and writes before this gradient exists."""
    ready_s: float = 0.0
    """From the start of backward, with no communication running."""
    lookups: int = 0
    """The number of indices that forward looks up in this parameter; an estimate if hidden."""
    dense_ready_s: float | None = None
    """If it has other users too: when their part of the gradient exists."""
    route: str = ""
    """Set if it cannot travel with ordinary gradients."""
    part_of: str = ""
    """For a dense part, its table."""
    sent_share: float = 1.0
    """Its load on the link, as a share of that of its allreduce."""

    @property
    def kind(self) -> tuple[str, ...]:
        """Gradients of one kind can share a group: a DDP bucket is one flat, dense tensor."""
        alone = self.sparse or self.route in (ROWS, DENSE_PART)
        return self.dtype, self.route, self.name if alone else ""


@dataclass(frozen=True)
class BackwardGraph:
    """Gradients in the order that backward produces them."""

    gradients: tuple[Gradient, ...]
    backward_s: float
    outside_s: float = 0.0
    """The rest of a step: forward, the optimizer and the wait for data."""
    untraced_because: str = ""
    """Empty if the step was traced; otherwise only the observed order is known."""
    forward_s: float = 0.0
    """Forward's part of ``outside_s``."""
    fx: Any = field(default=None, compare=False, repr=False)
    """The ``torch.fx.Graph`` of backward, for printing. None if the step was not traced."""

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

    def scaled(self, work: float) -> "BackwardGraph":
        """This graph for inputs that take ``work`` times as long."""
        if work == 1:
            return self
        gradients = tuple(replace(g, ready_s=g.ready_s * work) for g in self.gradients)
        return replace(self, gradients=gradients, backward_s=self.backward_s * work)

    def sharded(self, names: Collection[str]) -> "BackwardGraph":
        """This graph with some gradients reduce-scattered, which is half of an allreduce."""
        gradients = (
            replace(g, route=SHARDED, sent_share=0.5) if g.name in names else g
            for g in self.gradients
        )
        return replace(self, gradients=tuple(gradients))
