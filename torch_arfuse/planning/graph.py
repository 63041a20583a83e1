"""The backward-order graph: when each gradient exists, and how large it is."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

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
    # The rest is set for a stage of an offer, which stands in the graph in its gradient's place.
    payload: str = ""
    alone: bool = False
    paths: frozenset[str] | None = None
    sent_share: float = 1.0
    stage: str = ""
    """The label of a stage that is sent ahead of its group."""
    part_of: str = ""
    """The gradient of such a stage."""

    @property
    def kind(self) -> tuple[str, ...]:
        """Gradients of one kind can share a group: a DDP bucket is one flat, dense tensor."""
        return self.dtype, self.payload, self.name if self.sparse or self.alone else ""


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

    def held_to(self, layout: Layout) -> "BackwardGraph":
        """This graph if a transfer can start only when a bucket of ``layout`` is complete."""
        bucket_of = {name: bucket for bucket, names in enumerate(layout) for name in names}
        # A gradient that goes alone has the time of its last stage, and holds no bucket up.
        whole = {g.name: g.ready_s for g in self.gradients if not g.alone}
        latest_s = (max(whole.get(name, 0.0) for name in names) for names in layout)
        points_s = list(accumulate(latest_s, max))

        def held(gradient: Gradient) -> tuple[float, int]:
            if gradient.alone:
                bucket = min(bisect_left(points_s, gradient.ready_s), len(layout) - 1)
                return max(gradient.ready_s, points_s[bucket]), bucket - bool(gradient.part_of)
            return points_s[bucket_of[gradient.name]], bucket_of[gradient.name]

        gradients = (replace(g, ready_s=held(g)[0]) for g in sorted(self.gradients, key=held))
        return replace(self, gradients=tuple(gradients))

    def scaled(self, work: float) -> "BackwardGraph":
        """This graph for inputs that take ``work`` times as long."""
        if work == 1:
            return self
        gradients = tuple(replace(g, ready_s=g.ready_s * work) for g in self.gradients)
        return replace(self, gradients=gradients, backward_s=self.backward_s * work)
