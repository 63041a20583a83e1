"""The two-level path: reduce-scatter inside each island, allreduce across, all-gather inside.

The slow link carries each byte once, and only that link carries a code. With unequal islands, as
many ranks of each own a slice as the smallest has; the others only contribute and receive.

On CUDA, kernels of two NCCL communicators can deadlock unless they are ordered on the device. So
the hops run between two tiny allreduces on the model's own communicator. NCCL orders the work of
one communicator, so every other collective on it runs wholly before or wholly after them.
"""

import hashlib
from functools import partial

import torch
from torch import Tensor

from ...topology import Topology
from ..collectives.plain import PLAIN, Collectives
from ..groups import GroupSpec, Lease
from ..pipeline import Hops, Slot, chunks_of
from .path import Path


class TwoLevel(Path):
    sums_first = True

    @staticmethod
    def obstacle(topology: Topology) -> str:
        if 1 < len(topology.levels) < len(topology):
            return ""
        return "it needs several islands or hosts, one of them with several ranks"

    def __init__(self, topology: Topology, lease: Lease) -> None:
        """Make this rank's process groups, of which there are at most two. A collective."""
        self._islands, peers = topology.levels, lease.peers
        self._owners = min(map(len, self._islands))
        self.scatters = self._owners == max(map(len, self._islands))
        key = hashlib.sha256(repr(self._islands).encode()).hexdigest()[:8]
        specs = [
            GroupSpec(f"island {i} of {key}", ranks)
            for i, ranks in enumerate(self._islands)
            if len(ranks) > 1
        ]
        specs += [
            GroupSpec(f"across {i} of {key}", ranks)
            for i, ranks in enumerate(zip(*self._islands, strict=False))
        ]
        own = lease.take("two-level", specs)
        island = next(ranks for ranks in self._islands if peers.rank in ranks)
        self._rank, self._index = peers.rank, island.index(peers.rank)
        self._island = own[0] if len(island) > 1 else None
        self._across = own[-1] if self._index < self._owners else None
        self._fence = lease.everyone if peers.device.type == "cuda" else None

    def chunks(self, values: Tensor, ranks: int, is_packed: bool) -> list[Tensor]:
        # In these cases an island receives into buffers, which chunks keep small.
        if values.is_cpu or values.ndim > 1 or not self.scatters:
            return chunks_of(values, ranks)
        even, rest = values.tensor_split([len(values) - len(values) % (8 * self._owners)])
        parts = chunks_of(even, ranks, sharers=self._owners) if is_packed else [even]
        return [part for part in (*parts, rest) if len(part)]  # NCCL's own collectives take `even`

    def sum(self, values: Tensor, over: Collectives, slot: Slot) -> Hops:
        width, rest = divmod(len(values), self._owners)
        is_even = values.is_cuda and self.scatters and not rest  # so that NCCL takes it whole
        slices = values.view(self._owners, width) if is_even else values.tensor_split(self._owners)
        own = slices[self._index] if self._across else values[:0]
        yield from self._take_turn(values)
        if self._island and not over.is_resending:
            yield from PLAIN.reduce_scatter(self._island, slices, own, slot)
        if self._across and not over.has_arrived:
            yield from over.all_reduce(self._across, own, slot)
        if self._island:
            yield from PLAIN.all_gather(self._island, slices, slot)
            yield from over.agree(self._island, slot)
        yield from self._take_turn(values)

    def scatter(self, rows: Tensor, over: Collectives, slot: Slot) -> Hops:
        assert self._island and self._across, "the islands are equal"
        # Rank i of each island sums, for its island, the rows of rank i of every island.
        columns = [[rows[rank] for rank in ranks] for ranks in zip(*self._islands, strict=True)]
        others = [i for i in range(self._owners) if i != self._index]
        sums = rows[: self._across.size]
        yield from self._take_turn(rows)
        if not over.is_resending:
            sends = [(i, row) for i in others for row in columns[i]]
            adds = [(i, row) for i in others for row in columns[self._index]]
            yield from PLAIN.exchange(self._island, sends, adds, (), slot)
            sums.copy_(torch.stack(columns[self._index]))
        if not over.has_arrived:
            yield from over.reduce_scatter(self._across, sums, rows[self._rank], slot)
        yield from over.agree(self._island, slot)
        yield from self._take_turn(rows)

    def _take_turn(self, values: Tensor) -> Hops:
        if self._fence:
            yield partial(self._fence.all_reduce, _token := values.new_zeros(1))
