"""What it costs to send a group."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np
from numpy.typing import ArrayLike

from .graph import ROWS, SHARDED, Gradient
from .link import Floats, Link

FLAT = "flat"
"""The route that every process group has: one allreduce over all ranks."""
TWO_LEVEL = "two-level"
TREES = "trees"
ROUTES = (FLAT, TWO_LEVEL, TREES, ROWS)

_REAL_ITEMSIZE = {
    "float16": 2,
    "bfloat16": 2,
    "float32": 4,
    "float64": 8,
    "complex64": 4,
    "complex128": 8,
}


@dataclass(frozen=True)
class CostModel:
    links: Mapping[str, Link]
    """One curve for each route that may be used."""
    launch_s: float = 0.0
    """Time that backward loses to each launch."""
    pack_s_per_byte: float = 0.0
    """Time that backward loses to scaling and casting."""
    slowdown: float = 0.0
    """The share of its speed that compute loses while a collective runs."""
    wire_dtype: str | None = None
    forced: str | None = None
    """The route to take wherever it applies, fastest or not."""

    def __post_init__(self) -> None:
        if not self.links:
            raise ValueError("a cost model needs at least one route")
        if not 0 <= self.slowdown <= 1:
            raise ValueError(f"slowdown is a share between 0 and 1, not {self.slowdown}")
        if self.launch_s < 0 or self.pack_s_per_byte < 0:
            raise ValueError("launch_s and pack_s_per_byte cannot be negative")

    def wire_bytes(self, gradient: Gradient) -> float:
        if gradient.sparse:
            return 0.0  # unknown until it exists, and the same under every plan
        sent_bytes = gradient.size_bytes * gradient.sent_share
        if self.wire_dtype is None or gradient.dtype not in _REAL_ITEMSIZE:
            return sent_bytes
        share = _REAL_ITEMSIZE[self.wire_dtype] / _REAL_ITEMSIZE[gradient.dtype]
        return sent_bytes * min(1.0, share)

    @cached_property
    def flat(self) -> "CostModel":
        """With no route but DDP's."""
        return replace(self, forced=FLAT) if FLAT in self.links else self

    def of(self, gradient: Gradient) -> "CostModel":
        """With only the routes that a group of this gradient's kind can take."""
        return self.flat if gradient.sparse or gradient.route == SHARDED else self

    def route(self, wire_bytes: float) -> str:
        """The fastest route for a group of this size."""
        return min(self._routes, key=lambda route: float(self.links[route].time_s(wire_bytes)))

    def transfer_s(self, wire_bytes: ArrayLike) -> Floats:
        """The time by the fastest route."""
        return reduce(np.minimum, (self.links[route].time_s(wire_bytes) for route in self._routes))

    @property
    def _routes(self) -> list[str]:
        return [self.forced] if self.forced else list(self.links)
