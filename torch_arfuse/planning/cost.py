"""What it costs to send a group."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce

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
class PathCost:
    """What an encoding costs on one path."""

    link: Link
    """The time of the whole exchange against the bytes that are really sent."""
    shares: Mapping[str, float]
    """For each gradient, its load on the link as a share of that of its raw values."""
    s_per_byte: float
    """Time that backward loses to encoding, decoding and their launches, once a group has left."""
    launch_s: float
    """Time that backward loses to starting a group."""


@dataclass(frozen=True)
class EncodingCost:
    dtypes: frozenset[str]
    """Those that it takes."""
    shares: Mapping[str, float] = field(default_factory=dict)
    """For each gradient, the share of one rank's bytes that is left."""
    paths: Mapping[str, PathCost] = field(default_factory=dict)
    """On any other path, it is priced as raw values are."""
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
    encoded_path: str = FLAT
    """The path of those gradients, unless one is forced. Their sizes depend on it."""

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
    def group_launch_s(self) -> float:
        """The time that backward loses to starting a group."""
        return self._path_cost.launch_s if self._path_cost else self.launch_s

    @property
    def break_even(self) -> dict[str, float]:
        """For each encoding, the share of the bytes at which it saves only as much as it costs."""
        return {
            name: 1 - e.paths[FLAT].s_per_byte / self.baseline.s_per_byte
            for name, e in self.encodings.items()
            if FLAT in e.paths
        }

    def with_links_scaled(self, factor: float) -> "CostModel":
        def scaled(paths: Mapping[str, PathCost]) -> dict[str, PathCost]:
            return {path: replace(c, link=c.link.scaled(factor)) for path, c in paths.items()}

        links = {path: link.scaled(factor) for path, link in self.links.items()}
        encodings = {name: replace(e, paths=scaled(e.paths)) for name, e in self.encodings.items()}
        return replace(self, links=links, encodings=encodings)

    def encoding_of(self, gradient: Gradient) -> str:
        return self.encoding if self._is_encoded(gradient) else RAW

    def unencoded_bytes(self, gradient: Gradient) -> float:
        if gradient.sparse:
            return 0.0  # unknown until it exists, and the same under every plan
        return gradient.size_bytes * gradient.sent_share * self._narrowing(gradient)

    def wire_bytes(self, gradient: Gradient) -> float:
        # What is measured is the whole gradient, which says little of a selection from it.
        is_selection = gradient.alone and not gradient.part_of
        if is_selection or not (self._path_cost and self._is_encoded(gradient)):
            return self.unencoded_bytes(gradient)
        share = self._path_cost.shares.get(gradient.part_of or gradient.name, 1.0)
        return self.unencoded_bytes(gradient) * share

    def preparing_s(self, gradient: Gradient) -> float:
        """Return the time that backward loses to this gradient before it leaves."""
        return 0.0 if gradient.sparse else self.pack_s_per_byte * gradient.size_bytes

    def coding_s(self, gradient: Gradient) -> float:
        """Return the time that backward loses to this gradient while it is on its way."""
        if not (self._path_cost and self._is_encoded(gradient)):
            return 0.0
        return self._path_cost.s_per_byte * self.unencoded_bytes(gradient)

    def path(self, gradient: Gradient, wire_bytes: float) -> str:
        """Return the fastest path for a group of this size, of gradients like this one."""
        links = self._links_for(gradient)
        return min(links, key=lambda path: float(links[path].time_s(wire_bytes)))

    def transfer_s(self, gradient: Gradient, wire_bytes: ArrayLike) -> Floats:
        """Return the time by the fastest path."""
        links = self._links_for(gradient).values()
        return reduce(np.minimum, (link.time_s(wire_bytes) for link in links))

    @cached_property
    def _path_cost(self) -> PathCost | None:
        encoded = self.encodings.get(self.encoding)
        return encoded.paths.get(self.forced or self.encoded_path) if encoded else None

    def _links_for(self, gradient: Gradient) -> Mapping[str, Link]:
        links = self.links
        if self._path_cost and self._is_encoded(gradient):
            return {self.forced or self.encoded_path: self._path_cost.link}
        if gradient.sparse and FLAT in links:
            return {FLAT: links[FLAT]}
        if self.forced:
            return {self.forced: links[self.forced]}
        return {p: links[p] for p in links if gradient.paths is None or p in gradient.paths}

    def _is_encoded(self, gradient: Gradient) -> bool:
        if (encoded := self.encodings.get(self.encoding)) is None or gradient.sparse:
            return False
        dtype = self.wire_dtype if self._narrowing(gradient) < 1 else gradient.dtype
        return dtype in encoded.dtypes

    def _narrowing(self, gradient: Gradient) -> float:
        if self.wire_dtype is None or gradient.dtype not in _REAL_ITEMSIZE:
            return 1.0
        return min(1.0, _REAL_ITEMSIZE[self.wire_dtype] / _REAL_ITEMSIZE[gradient.dtype])
