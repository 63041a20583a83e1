"""The paths that one model has open, and the routes on them."""

import logging
from collections.abc import Collection, Mapping

import torch

from ..encodings import ENCODINGS, Cast
from ..log import announce
from ..names import FLAT, RAW
from ..topology import Topology
from .collectives.lengths import Outcomes
from .groups import GroupError, Lease
from .groups.lease import EVERYONE
from .paths import PATHS, Flat, Path
from .route import Route

BREAK_EVEN = 0.97
"""A code that leaves more than this share of the bytes is not worth its time."""


class Routes:
    """The flat path is always open."""

    def __init__(
        self,
        topology: Topology,
        lease: Lease,
        wire_dtype: torch.dtype | None = None,
        unavailable: Mapping[str, str] | None = None,
    ) -> None:
        """``unavailable`` has the encodings that some rank cannot run, each with the reason."""
        self.unavailable, self._always_talks = unavailable or {}, False
        self.topology, self._lease, self._wire_dtype = topology, lease, wire_dtype
        self.flat = Flat(topology, lease)
        self.open: dict[str, Path] = {FLAT: self.flat}
        self.closed_because: dict[str, str] = {}
        """For the paths and encodings that were wanted, and could not be opened."""
        self.kept: set[str] = set()
        self._coded: set[tuple[str, str]] = set()
        """The paths and codes that have been connected."""
        self._scatters = False
        self.forget_step()

    @property
    def narrows(self) -> bool:
        """Whether the user has asked for a cast."""
        return self._wire_dtype is not None

    def new(self, path: str = FLAT, encoding: str = RAW, narrow: bool = True) -> Route:
        """Make a route for one buffer that is sent in every step. Local."""
        written = ENCODINGS[RAW if encoding in self.closed_because else encoding]
        if narrow and self._wire_dtype:
            written = Cast(written, self._wire_dtype)
        return Route(self._lease, self.flat, self.open[path], written, self._outcomes, BREAK_EVEN)

    def forget_step(self) -> None:
        self._outcomes = Outcomes()

    def promising(self) -> list[str]:
        """Return the paths that could be the fastest on this topology."""
        return [
            name
            for name, kind in PATHS.items()
            if not kind.obstacle(self.topology) and kind.is_promising(self.topology)
        ]

    def keep(self, names: Collection[str]) -> None:
        """Open these paths and encodings, as far as can be, and close the others. A collective."""
        others = [
            n for n in names if n != FLAT and n in PATHS and not PATHS[n].obstacle(self.topology)
        ]
        codes = [name for name in names if name in ENCODINGS and ENCODINGS[name].code]
        talks = self._always_talks or self.flat.wants_apart
        talks |= bool(others or set(codes) - self.unavailable.keys())
        if talks:
            self._lease.keep_everyone(True)
        for name in codes:
            if obstacle := self.unavailable.get(name) or self._lease.obstacle:
                self.closed_because[name] = obstacle
        self._keep_paths(names)
        self._lease.keep_everyone(talks)
        self.kept = set(names) - self.closed_because.keys()
        self._coded = {way for way in self._coded if {FLAT, *self.kept}.issuperset(way)}

    def connect(self, ways: Collection[tuple[str, str]] = (), scatters: bool = False) -> set[str]:
        """Connect the ranks that swap messages on these paths in these encodings. A collective.

        With ``scatters``, reduce-scatters will be sent too, also by the ways of earlier calls.
        Return the encodings that had to be closed.
        """
        self._scatters |= scatters
        self._coded |= {(p if p in self.open else FLAT, n) for p, n in ways if ENCODINGS[n].code}
        codes = {name for _, name in self._coded} - self.closed_because.keys()
        self._coded = {way for way in self._coded if way[1] in codes}
        if codes - self.kept:
            self.keep(self.kept | codes)
        for path, name in sorted(self._coded):
            if name not in self.closed_because:
                # Two ranks sum with an all-gather, which needs only DDP's connections.
                try:
                    self._lease.manager.connect_pairs(
                        self._across(path), 2 if self._scatters else 3
                    )
                except GroupError as error:
                    self.closed_because[name] = str(error)
                    if self._lease.peers.rank == 0:
                        announce(logging.WARNING, f"nothing is sent {name}, because {error}")
        return codes & self.closed_because.keys()

    def talk_directly(self) -> None:
        """From now on keep the group on which ranks send each other messages. A collective."""
        self._always_talks = True
        self._lease.keep_everyone(True)

    def keep_apart(self, wanted: bool) -> None:
        """Run no collective on the model's own process group, if there can be another.

        On Gloo the two are independent, so ours then need no order among the user's. A collective.
        """
        self.flat.wants_apart = wanted and self._lease.peers.device.type == "cpu"
        if self.flat.wants_apart:
            self._lease.keep_everyone(True)

    def _keep_paths(self, names: Collection[str]) -> None:
        for name, kind in PATHS.items():
            if name == FLAT:
                continue
            if name not in names:
                self.open.pop(name, None)
                self._lease.give_back(name)
            elif obstacle := kind.obstacle(self.topology) or self._lease.obstacle:
                self.closed_because[name] = obstacle
            elif name not in self.open:
                try:
                    path = kind(self.topology, self._lease)
                    if not self._lease.names(name):  # then it sends from rank to rank, even raw
                        self._lease.manager.connect_pairs(self._across(name), 2)
                    self.open[name] = path
                    self.closed_because.pop(name, None)
                except GroupError as error:
                    self.closed_because[name] = str(error)

    def _across(self, path: str) -> list[str]:
        """Return the process groups on which a path crosses the slowest link."""
        levels, ranks = list(map(set, self.topology.levels)), self._lease.manager.ranks
        own = [
            n for n in self._lease.names(path) if not any(s.issuperset(ranks(n)) for s in levels)
        ]
        return own or [EVERYONE]
