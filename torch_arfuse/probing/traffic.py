"""What each path sends when its messages are in a code. It takes arithmetic, and no torch."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..planning import FLAT, CostModel, Link
from ..planning.exchange import Hop, Traffic
from ..topology import Topology

NVLINK_BYTES_PER_S = 19e9  # what an allreduce gets of one link's 25 GB/s
PCIE_BYTES_PER_S = 12e9

_TWO_LEVEL = "two-level"


@dataclass(frozen=True)
class Machine:
    """A job's ranks, as far as they decide what crosses its slowest link."""

    islands: Sequence[int]
    """The number of ranks in each of the parts that this link divides."""
    on_gpu: bool
    bus_bytes_per_s: float
    """Inside an island."""

    @classmethod
    def of(cls, topology: Topology, on_gpu: bool) -> "Machine":
        nvlinks = fewest_nvlinks(topology.subset(max(topology.levels, key=len)))
        bytes_per_s = nvlinks * NVLINK_BYTES_PER_S or PCIE_BYTES_PER_S
        return cls(list(map(len, topology.levels)), on_gpu, bytes_per_s)

    def traffic(self, paths: Iterable[str]) -> dict[str, Traffic]:
        known = {FLAT: self._flat()} | ({_TWO_LEVEL: self._two_level()} if self._is_split else {})
        return {path: known.get(path) or self._relayed() for path in paths}

    def with_estimates(self, cost: CostModel) -> CostModel:
        """Add the two-level path if it was not measured: flat's time, and its hops inside."""
        if not self._is_split or _TWO_LEVEL in cost.links:
            return cost
        flat = cost.baseline
        # On a GPU, it runs between two small allreduces over all ranks.
        more_s = 2 * self.on_gpu * flat.latency_s + np.multiply(flat.sizes_bytes, self._inside_s)
        link = Link(flat.sizes_bytes, tuple((flat.times_s + more_s).tolist()))
        return replace(cost, links={**cost.links, _TWO_LEVEL: link})

    @property
    def _is_split(self) -> bool:
        return 1 < len(self.islands) < sum(self.islands)

    @property
    def _inside_s(self) -> float:
        """For each byte. On the CPU, these hops run while other chunks cross the slow link."""
        return self.on_gpu * ring_share(max(self.islands)) / self.bus_bytes_per_s

    def _flat(self) -> Traffic:
        ranks = sum(self.islands)
        traffic = _all_reduce(ranks, 1, 1.0)
        if not self._is_split:
            return traffic
        # In an all-to-all, each rank of an island sends a slice to each rank outside it.
        direct = max(size * (ranks - size) for size in self.islands) / ranks
        # NCCL's all-gather is a ring, and its allreduce may be a tree, which crosses less often.
        gathered = ring_share(ranks) / 2 if self.on_gpu else direct
        raw = ring_share(len(self.islands) if self.on_gpu else ranks)
        terms, sums = traffic.hops
        hops = replace(terms, load=direct / raw), replace(sums, load=gathered / raw)
        return replace(traffic, hops=hops)

    def _two_level(self) -> Traffic:
        across = _all_reduce(len(self.islands), max(self.islands), 1 / min(self.islands))
        hops = tuple(replace(h, terms=min(h.terms, sum(self.islands))) for h in across.hops)
        collectives = across.collectives + (5 if self.on_gpu else 2)
        sharers = self.islands[0] if self.on_gpu and len(set(self.islands)) == 1 else 1
        return Traffic(hops, across.kernels + 2 * self.on_gpu, collectives, self._inside_s, sharers)

    def _relayed(self) -> Traffic:
        """Any other path is taken to pass sums from rank to rank, as a tree does."""
        rounds = 2 * math.ceil(math.log2(ranks := sum(self.islands)))
        return Traffic((Hop(ranks, 1.0, ring_share(ranks), ring_share(ranks)),), 2 * rounds, rounds)


def _all_reduce(members: int, terms: int, part: float) -> Traffic:
    """Each member has this ``part`` of a group, in which so many ``terms`` are summed already."""
    if members <= 2:  # they swap their values
        return Traffic((Hop(terms, 1.0, part, part),), 2, 1)
    others = part * (members - 1) / members
    slices, sums = Hop(terms, 0.5, others, others), Hop(terms * members, 0.5, part / members, part)
    return Traffic((slices, sums), 3, 2)


def ring_share(members: int) -> float:
    """Return the bytes that each sends in an allreduce, for each byte of the message."""
    return 2 * (members - 1) / members


def fewest_nvlinks(node: Topology) -> int:
    """Count the NVLinks of the GPU that has fewest, or none if some pair needs PCIe."""
    if len(node.islands) > 1 or len(node) == 1:
        return 0
    gpus = range(len(node))
    rows = [[node.nvlinks(a, b) for b in gpus if b != a] for a in gpus]
    # Behind a switch, every cell counts the same links; no GPU has more than 18 of its own.
    return min(max(row) if sum(row) > 18 else sum(row) for row in rows)
