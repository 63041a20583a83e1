"""The flat path: every rank talks to every other."""

import torch.distributed as dist
from torch import Tensor

from ... import compat
from ...topology import Topology
from ..collectives.plain import Collectives
from ..groups import Communicator, Lease
from ..pipeline import Hops, Slot, Wait
from .path import Path


class Flat(Path):
    """Plain values go through the backend's own collectives, and need no pipeline."""

    scatters = True

    def __init__(self, topology: Topology, lease: Lease) -> None:
        self._lease, self._rank = lease, lease.peers.rank
        self.wants_apart = False

    @property
    def group(self) -> dist.ProcessGroup:
        everyone = self._lease.everyone if self.wants_apart else None
        return everyone.group if everyone else self._lease.peers.group

    @property
    def is_apart(self) -> bool:
        return self.group is not self._lease.peers.group

    def launch_sum(self, values: Tensor) -> Wait:
        # SUM of scaled values: AVG and PREMUL_SUM would rule out NVSwitch's in-network reduction.
        work: dist.Work = dist.all_reduce(values, group=self.group, async_op=True)
        return work.wait

    def launch_scatter(self, rows: Tensor) -> Wait | None:
        if rows.is_cpu and self._lease.everyone:  # Gloo's reduce-scatter is a whole allreduce
            return None
        own, whole = rows[self._rank], rows.view(-1)
        work: dist.Work = compat.reduce_scatter_single(own, whole, group=self.group, async_op=True)
        return work.wait

    def launch_gather(self, rows: Tensor) -> Wait:
        own, whole = rows[self._rank], rows.view(-1)
        work: dist.Work = compat.all_gather_single(whole, own, group=self.group, async_op=True)
        return work.wait

    def sum(self, values: Tensor, over: Collectives, slot: Slot) -> Hops:
        return over.all_reduce(self._everyone, values, slot)

    def scatter(self, rows: Tensor, over: Collectives, slot: Slot) -> Hops:
        return over.reduce_scatter(self._everyone, rows, rows[self._rank], slot)

    def gather(self, rows: Tensor, over: Collectives, slot: Slot) -> Hops:
        """Give every rank row ``r`` from rank ``r``."""
        return over.all_gather(self._everyone, rows, slot)

    @property
    def _everyone(self) -> Communicator:
        everyone = self._lease.everyone
        assert everyone is not None, "no code is offered without it"
        return everyone
