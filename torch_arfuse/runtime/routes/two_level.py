"""The two-level route: reduce-scatter inside each island, allreduce across, all-gather inside.

The slow link carries each byte once. With unequal islands, as many ranks of each own a slice as
the smallest has; the others only contribute and receive.

On the CPU the stages are pipelined. One lane scatters chunk after chunk and starts each one's
allreduce without waiting for it. A second waits for those and gathers. So the slow link always has
the next chunk queued.

On CUDA, kernels of two NCCL communicators can deadlock unless they are ordered on the device. So
one stream runs the stages one after another, between two small allreduces on the model's own
communicator, which sum the first and the last few elements. NCCL orders the work of one
communicator, so every other collective on it runs wholly before or wholly after the route.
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
from ..groups.lanes import new_lane
from .flat import FlatRoute
from .route import InFlight, Pending, chunks_of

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
        """Make this rank's process groups, of which there are at most two. A collective."""
        islands, peers = topology.levels, lease.peers
        self._owners = min(map(len, islands))
        self._equal = self._owners == max(map(len, islands))
        key = hashlib.sha256(repr(islands).encode()).hexdigest()[:8]
        specs = [GroupSpec(f"island {i} of {key}", r) for i, r in enumerate(islands) if len(r) > 1]
        specs += [
            GroupSpec(f"across {i} of {key}", ranks)
            for i, ranks in enumerate(zip(*islands, strict=False))
        ]
        own = lease.take(TWO_LEVEL, specs)
        island = next(ranks for ranks in islands if peers.rank in ranks)
        self._index = island.index(peers.rank)
        self._others = [i for i in range(len(island)) if i != self._index]
        self._island = own[0] if self._others else None
        self._across = own[-1] if self._index < self._owners else None
        self._flat = FlatRoute(peers.group)
        if peers.device.type == "cuda":
            self._lanes = [new_lane(peers.device)]
        else:
            self._lanes = [own[0].lane(_SCATTER), own[0].lane(_GATHER)]

    def launch(self, tensor: Tensor) -> InFlight:
        return self._in_turn(tensor) if tensor.is_cuda else self._pipelined(tensor)

    def _pipelined(self, tensor: Tensor) -> Pending:
        chunks = chunks_of(tensor, self._owners * _ALIGNMENT)
        scatter, gather = self._lanes
        started = [scatter.submit(partial(self._scatter, chunk)) for chunk in chunks]
        ends = [gather.submit(partial(self._gather, *p)) for p in zip(chunks, started, strict=True)]
        return Pending(ends[-1], tensor)

    def _in_turn(self, tensor: Tensor) -> InFlight:
        values = (torch.view_as_real(tensor.data) if tensor.is_complex() else tensor.data).view(-1)
        unit = self._owners * _ALIGNMENT
        end = (len(values) - 1) // unit * unit
        if end <= unit:
            return self._flat.launch(tensor)
        first, middle, last = values.tensor_split([unit, end])

        def run() -> None:
            self._flat.launch(first).wait()
            # Unequal islands receive into buffers, which chunks keep small.
            for chunk in [middle] if self._equal else chunks_of(middle, unit):
                self._gather(chunk, partial(self._scatter, chunk))
            self._flat.launch(last).wait()

        (lane,) = self._lanes
        lane.follow_caller()
        return Pending(lane.submit(run), tensor)

    def _scatter(self, chunk: Tensor) -> Wait:
        slices, index = chunk.tensor_split(self._owners), self._index
        if self._island and self._is_native(chunk):
            group = self._island.group
            compat.reduce_scatter_single(slices[index], chunk, group=group, async_op=True).wait()
        elif self._island:
            parts = [(i, torch.empty_like(slices[index])) for i in self._others if self._across]
            self._island.exchange(self._foreign(slices), parts, _SCATTER)()
            for _, part in parts:
                slices[index].add_(part)
        if self._across is None or not slices[index].numel():
            return lambda: None
        return self._across.all_reduce(slices[index])

    def _gather(self, chunk: Tensor, scattered: Callable[[], Wait]) -> None:
        scattered()()
        slices, index = chunk.tensor_split(self._owners), self._index
        if self._island and self._is_native(chunk):
            group = self._island.group
            compat.all_gather_single(chunk, slices[index], group=group, async_op=True).wait()
        elif self._island:
            sends = [(i, slices[index]) for i in self._others if self._across]
            self._island.exchange(sends, self._foreign(slices), _GATHER)()

    def _foreign(self, slices: tuple[Tensor, ...]) -> list[tuple[int, Tensor]]:
        return [(i, piece) for i, piece in enumerate(slices) if i != self._index]

    def _is_native(self, chunk: Tensor) -> bool:
        """NCCL's own collectives need equal slices. Gloo's reduce-scatter is a whole allreduce."""
        return chunk.is_cuda and self._equal
