"""The paths that one model has open, and the routes on them."""

from collections.abc import Collection, Mapping

import torch

from ..encodings import ENCODINGS, Cast
from ..names import FLAT, RAW
from ..topology import Topology
from .coder import Outcomes
from .groups import GroupError, Lease
from .paths import PATHS, Flat, Path
from .route import Route

_BREAK_EVEN = 0.97  # with no cost model: a code must save this little at least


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
        self._topology, self._lease, self._wire_dtype = topology, lease, wire_dtype
        self.flat = Flat(topology, lease)
        self.open: dict[str, Path] = {FLAT: self.flat}
        self.closed_because: dict[str, str] = {}
        """For the paths and encodings that were wanted, and could not be opened."""
        self.break_even: Mapping[str, float] = {}
        """For each encoding, the share of the bytes above which raw values are as fast."""
        self.kept: set[str] = set()
        self.forget_step()

    @property
    def narrows(self) -> bool:
        """Whether the user has asked for a cast."""
        return self._wire_dtype is not None

    def new(self, path: str = FLAT, encoding: str = RAW, narrow: bool = True) -> Route:
        """Make a route for one buffer that is sent in every step. Local."""
        written = ENCODINGS[encoding]
        if narrow and self._wire_dtype:
            written = Cast(written, self._wire_dtype)
        break_even = min(_BREAK_EVEN, self.break_even.get(encoding, 1.0))
        return Route(self._lease, self.flat, self.open[path], written, self._outcomes, break_even)

    def forget_step(self) -> None:
        self._outcomes = Outcomes()

    def promising(self) -> list[str]:
        """Return the paths that could be the fastest on this topology."""
        return [
            name
            for name, kind in PATHS.items()
            if not kind.obstacle(self._topology) and kind.is_promising(self._topology)
        ]

    def keep(self, names: Collection[str]) -> None:
        """Open these paths and encodings, as far as can be, and close the others. A collective."""
        others = [
            n for n in names if n != FLAT and n in PATHS and not PATHS[n].obstacle(self._topology)
        ]
        codes = [name for name in names if name in ENCODINGS and ENCODINGS[name].code]
        talks = self._always_talks or bool(others or set(codes) - self.unavailable.keys())
        if talks:
            self._lease.keep_everyone(True)
        for name in codes:
            if obstacle := self.unavailable.get(name) or self._lease.obstacle:
                self.closed_because[name] = obstacle
        self._keep_paths(names)
        self._lease.keep_everyone(talks)
        self.kept = set(names) - self.closed_because.keys()

    def talk_directly(self, for_all_sums: bool = False) -> None:
        """From now on keep the group on which ranks send each other messages. A collective.

        With ``for_all_sums``, no collective of ours runs on the model's own group if it need not.
        """
        self._always_talks = True
        self._lease.keep_everyone(True)
        if for_all_sums:
            self.flat.keep_apart()

    def _keep_paths(self, names: Collection[str]) -> None:
        for name, kind in PATHS.items():
            if name == FLAT:
                continue
            if name not in names:
                self.open.pop(name, None)
                self._lease.give_back(name)
            elif obstacle := kind.obstacle(self._topology) or self._lease.obstacle:
                self.closed_because[name] = obstacle
            elif name not in self.open:
                try:
                    self.open[name] = kind(self._topology, self._lease)
                    self.closed_because.pop(name, None)
                except GroupError as error:
                    self.closed_because[name] = str(error)
