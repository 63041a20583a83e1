"""The two-level route: reduce-scatter inside each island, allreduce across, all-gather inside.

The slow link carries each byte once. With unequal islands, as many ranks of each own a slice as
the smallest has; the others only contribute and receive.

One lane scatters chunk after chunk and starts each one's allreduce without waiting for it. A
second waits for those and gathers. So the slow link always has the next chunk queued.
"""

import hashlib
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ... import compat
from ...planning import TWO_LEVEL
from ...topology import Topology
from ..groups import GroupSpec, Lease
from ..groups.communicator import Wait
from .route import Pending, chunks_of

_SCATTER, _GATHER = 0, 1
_ALIGNMENT = 8  # elements, so that each slice of a whole chunk starts on 16 bytes


class TwoLevelRoute:
    @staticmethod
    def obstacle(topology: Topology) -> str:
        if 1 < len(topology.levels) < len(topology):
            return ""
        return "it needs several islands or hosts, one of them with several ranks"

    @staticmethod
    def is_promising(topology: Topology) -> bool:
        return True

    def __init__(self, topology: Topology, lease: Lease) -> None:
        """A collective."""
        islands = topology.levels
        self._owners = min(map(len, islands))
        self._equal = self._owners == max(map(len, islands))
        key = hashlib.sha256(repr(islands).encode()).hexdigest()[:8]
        specs = [GroupSpec(f"island {i} of {key}", ranks) for i, ranks in enumerate(islands)]
        specs += [
            GroupSpec(f"across {i} of {key}", ranks)
            for i, ranks in enumerate(zip(*islands, strict=False))
        ]
        self._island, *across = lease.take(TWO_LEVEL, specs)
        self._across = across[0] if across else None
        self._others = [i for i in range(self._island.size) if i != self._island.index]

    def launch(self, tensor: Tensor) -> Pending:
        chunks = chunks_of(tensor, self._owners * _ALIGNMENT)
        scatter, gather = self._island.lane(_SCATTER), self._island.lane(_GATHER)
        scatter.follow_caller()
        # NCCL runs a communicator's work in order, so no gather may stand before a scatter.
        started = [scatter.submit(partial(self._scatter, chunk)) for chunk in chunks]
        ends = [gather.submit(partial(self._gather, *p)) for p in zip(chunks, started, strict=True)]
        return Pending(ends[-1], tensor)

    def _scatter(self, chunk: Tensor) -> Wait:
        slices, index = chunk.tensor_split(self._owners), self._island.index
        if self._is_native(chunk):
            group = self._island.group
            compat.reduce_scatter_single(slices[index], chunk, group=group, async_op=True).wait()
        else:
            parts = [(i, torch.empty_like(slices[index])) for i in self._others if self._across]
            self._island.exchange(self._foreign(slices), parts, _SCATTER)()
            for _, part in parts:
                slices[index].add_(part)
        if self._across is None or not slices[index].numel():
            return lambda: None
        return self._across.all_reduce(slices[index])

    def _gather(self, chunk: Tensor, started: Callable[[], Wait]) -> None:
        started()()
        slices, index = chunk.tensor_split(self._owners), self._island.index
        if self._is_native(chunk):
            group = self._island.group
            compat.all_gather_single(chunk, slices[index], group=group, async_op=True).wait()
        else:
            sends = [(i, slices[index]) for i in self._others if self._across]
            self._island.exchange(sends, self._foreign(slices), _GATHER)()

    def _foreign(self, slices: tuple[Tensor, ...]) -> list[tuple[int, Tensor]]:
        return [(i, piece) for i, piece in enumerate(slices) if i != self._island.index]

    def _is_native(self, chunk: Tensor) -> bool:
        """NCCL's own collectives need equal slices. Gloo's reduce-scatter is a whole allreduce."""
        return chunk.is_cuda and self._equal and len(chunk) > 0 and len(chunk) % self._owners == 0
