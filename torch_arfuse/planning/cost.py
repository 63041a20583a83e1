"""What it costs to send a group."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import reduce

import numpy as np
from numpy.typing import ArrayLike

from ..names import FLAT, RAW
from .graph import Gradient
from .link import Floats, Link

_REAL_ITEMSIZE = {
    "float16": 2,
    "bfloat16": 2,
    "float32": 4,
    "float64": 8,
    "complex64": 4,
    "complex128": 8,
}


@dataclass(frozen=True)
class EncodingCost:
    links: Mapping[str, Link]
    """For each path, the time of the whole exchange against the bytes that are really sent."""
    s_per_byte: float
    """Time that backward loses to encoding and decoding."""
    dtypes: frozenset[str]
    """Those that it takes."""
    shares: Mapping[str, float] = field(default_factory=dict)
    """For each gradient, the bytes that are sent as a share of its own."""
    typical_share: float = 1.0
    """For a gradient that was not measured."""
    step_s: float = 0.0
    """What a step loses if any group takes it, as to a wait on the host."""


@dataclass(frozen=True)
class CostModel:
    links: Mapping[str, Link]
    """One curve for each path that may be used."""
    launch_s: float = 0.0
    """Time that backward loses to each launch."""
    pack_s_per_byte: float = 0.0
    """Time that backward loses to scaling and casting."""
    slowdown: float = 0.0
    """The share of its speed that compute loses while a collective runs."""
    wire_dtype: str | None = None
    forced: str | None = None
    """The path to take wherever it applies, fastest or not."""
    encodings: Mapping[str, EncodingCost] = field(default_factory=dict)
    """Those that may be used beside DDP's own."""
    encoding: str = RAW
    """The one that this model prices, for every gradient that can take it."""

    def __post_init__(self) -> None:
        if not self.links:
            raise ValueError("a cost model needs at least one route")
        if not 0 <= self.slowdown <= 1:
            raise ValueError(f"slowdown is a share between 0 and 1, not {self.slowdown}")
        if self.launch_s < 0 or self.pack_s_per_byte < 0:
            raise ValueError("launch_s and pack_s_per_byte cannot be negative")

    @property
    def baseline(self) -> Link:
        """The link of DDP's own path and encoding."""
        return self.links[FLAT]

    @property
    def like_ddp(self) -> "CostModel":
        """This model with no path and no encoding but DDP's."""
        return replace(self, forced=FLAT if FLAT in self.links else self.forced, encoding=RAW)

    @property
    def break_even(self) -> dict[str, float]:
        """For each encoding, the share of the bytes at which it saves only as much as it costs."""
        s_per_byte = min(link.s_per_byte for link in self.links.values())
        chosen = {name: e for name, e in self.encodings.items() if name != self.encoding}
        return {name: 1 - e.s_per_byte / s_per_byte for name, e in chosen.items()}

    def with_links_scaled(self, factor: float) -> "CostModel":
        def scaled(links: Mapping[str, Link]) -> dict[str, Link]:
            return {path: link.scaled(factor) for path, link in links.items()}

        encodings = {name: replace(e, links=scaled(e.links)) for name, e in self.encodings.items()}
        return replace(self, links=scaled(self.links), encodings=encodings)

    def encoding_of(self, gradient: Gradient) -> str:
        return self.encoding if self._encoded(gradient) else RAW

    def unencoded_bytes(self, gradient: Gradient) -> float:
        if gradient.sparse:
            return 0.0  # unknown until it exists, and the same under every plan
        return gradient.size_bytes * gradient.sent_share * self._narrowing(gradient)

    def wire_bytes(self, gradient: Gradient) -> float:
        if not (encoded := self._encoded(gradient)):
            return self.unencoded_bytes(gradient)
        # What is measured is the whole gradient, which says little of a selection from it.
        is_selection = gradient.alone and not gradient.part_of
        share = encoded.shares.get(gradient.part_of or gradient.name, encoded.typical_share)
        return self.unencoded_bytes(gradient) * (1.0 if is_selection else share)

    def compute_s(self, gradient: Gradient) -> float:
        """Return the time that backward loses to preparing this gradient, and to its arrival."""
        encoded = self._encoded(gradient)
        coding_s = encoded.s_per_byte * self.unencoded_bytes(gradient) if encoded else 0.0
        return 0.0 if gradient.sparse else self.pack_s_per_byte * gradient.size_bytes + coding_s

    def path(self, gradient: Gradient, wire_bytes: float) -> str:
        """Return the fastest path for a group of this size, of gradients like this one."""
        links = self._links_for(gradient)
        return min(links, key=lambda path: float(links[path].time_s(wire_bytes)))

    def transfer_s(self, gradient: Gradient, wire_bytes: ArrayLike) -> Floats:
        """Return the time by the fastest path."""
        links = self._links_for(gradient).values()
        return reduce(np.minimum, (link.time_s(wire_bytes) for link in links))

    def _links_for(self, gradient: Gradient) -> Mapping[str, Link]:
        encoded = self._encoded(gradient)
        links = {**self.links, **encoded.links} if encoded else self.links
        if gradient.sparse and FLAT in links:
            return {FLAT: links[FLAT]}
        if self.forced:
            return {self.forced: links[self.forced]}
        return {p: links[p] for p in self.links if gradient.paths is None or p in gradient.paths}

    def _encoded(self, gradient: Gradient) -> EncodingCost | None:
        if (encoded := self.encodings.get(self.encoding)) is None or gradient.sparse:
            return None
        dtype = self.wire_dtype if self._narrowing(gradient) < 1 else gradient.dtype
        return encoded if dtype in encoded.dtypes else None

    def _narrowing(self, gradient: Gradient) -> float:
        if self.wire_dtype is None or gradient.dtype not in _REAL_ITEMSIZE:
            return 1.0
        return min(1.0, _REAL_ITEMSIZE[self.wire_dtype] / _REAL_ITEMSIZE[gradient.dtype])
