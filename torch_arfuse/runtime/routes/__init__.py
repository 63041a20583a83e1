"""Routes: the ways in which a group can travel. The probe times each, and so prices it."""

from collections.abc import Collection

from ...planning import FLAT, TREES, TWO_LEVEL
from ...topology import Topology
from ..groups import GroupError, Lease
from .flat import FlatRoute
from .route import InFlight, Route
from .trees import TreesRoute
from .two_level import TwoLevelRoute

__all__ = ["InFlight", "Route", "Routes"]

_KINDS: dict[str, type[TwoLevelRoute | TreesRoute]] = {TWO_LEVEL: TwoLevelRoute, TREES: TreesRoute}


class Routes:
    """Those that one model has open. Flat always is."""

    def __init__(self, topology: Topology, lease: Lease) -> None:
        self._topology = topology
        self._lease = lease
        self.open: dict[str, Route] = {FLAT: FlatRoute(lease.peers.group)}
        self.closed_because: dict[str, str] = {}
        """For the routes that were wanted, and could not be opened."""

    def promising(self) -> list[str]:
        """The routes that could beat flat on this topology."""
        return [
            name
            for name, kind in _KINDS.items()
            if not kind.obstacle(self._topology) and kind.is_promising(self._topology)
        ]

    def keep(self, names: Collection[str]) -> None:
        """Open these, as far as they can be, and close the others. A collective."""
        for name, kind in _KINDS.items():
            if name not in names:
                self.open.pop(name, None)
                self._lease.give_back(name)
            elif obstacle := kind.obstacle(self._topology) or self._backend_obstacle():
                self.closed_because[name] = obstacle
            elif name not in self.open:
                try:
                    self.open[name] = kind(self._topology, self._lease)
                    self.closed_because.pop(name, None)
                except GroupError as error:
                    self.closed_because[name] = str(error)

    def _backend_obstacle(self) -> str:
        return "" if self._lease.is_native else "it needs NCCL on CUDA, or Gloo on the CPU"
