"""What every path offers."""

from abc import ABC, abstractmethod

from torch import Tensor

from ...topology import Topology
from ..collectives.plain import Collectives
from ..groups import Lease
from ..pipeline import Hops, Slot, chunks_of


class Path(ABC):
    """Each method sends one chunk in place. On slow links it uses the collectives ``over``."""

    scatters = False
    """Whether it has a ``scatter`` that sends less than a sum does."""
    sums_first = False
    """Whether it adds plain values before that, which must therefore have been scaled."""

    @staticmethod
    def obstacle(topology: Topology) -> str:
        """Say why the path cannot run on this topology, or return nothing."""
        return ""

    @staticmethod
    def is_promising(topology: Topology) -> bool:
        """Say whether it could be the fastest here, and so is worth probing."""
        return True

    @abstractmethod
    def __init__(self, topology: Topology, lease: Lease) -> None:
        """Make the path's process groups. A collective."""

    def chunks(self, values: Tensor, ranks: int, is_packed: bool) -> list[Tensor]:
        """Cut a buffer's last axis for the pipeline."""
        return chunks_of(values, ranks)

    @abstractmethod
    def sum(self, values: Tensor, over: Collectives, slot: Slot) -> Hops:
        """Leave on every rank the sum of the flat ``values``."""

    def scatter(self, rows: Tensor, over: Collectives, slot: Slot) -> Hops:
        """Leave on rank ``r`` the sum of row ``r``. Each row is contiguous."""
        raise NotImplementedError
