"""One group of ranks, and the messages that routes send on it."""

import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ... import compat

Wait = Callable[[], object]
Messages = Sequence[tuple[int, Tensor]]
"""Each with the index of the rank at the other end."""


class Communicator:
    """Each method starts a collective, and returns what waits for it."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device, timeout: timedelta) -> None:
        self.group = group
        self.index, self.size = group.rank(), group.size()
        self._device = device
        self._timeout = timeout

    def all_reduce(self, tensor: Tensor, operator: Any = dist.ReduceOp.SUM) -> Wait:
        options = dist.AllreduceOptions()
        options.timeout, options.reduceOp = self._timeout, operator
        return self.group.allreduce([tensor], options).wait

    def all_gather(self, tensor: Tensor) -> Callable[[], Tensor]:
        """The result has one row for each rank."""
        everyone = tensor.new_empty(self.size, *tensor.shape)
        options = compat.AllgatherOptions()
        options.timeout = self._timeout
        work = self.group.allgather([list(everyone)], [tensor], options)
        return lambda: (work.wait(), everyone)[1]

    def all_gather_rows(self, rows: Tensor) -> Wait:
        """Give every rank row ``i`` of a contiguous matrix from rank ``i``."""
        whole, own = rows.view(-1), rows[self.index]
        work: dist.Work = compat.all_gather_single(whole, own, group=self.group, async_op=True)
        return work.wait

    def reduce_scatter_rows(self, rows: Tensor) -> Wait:
        """Sum row ``i`` of a contiguous matrix on rank ``i``."""
        whole, own = rows.view(-1), rows[self.index]
        work: dist.Work = compat.reduce_scatter_single(own, whole, group=self.group, async_op=True)
        return work.wait

    def all_to_all(self, inbox: Tensor, outbox: Tensor) -> Wait:
        """Send row ``i`` of ``outbox`` to rank ``i``, whose own row for us lands in ``inbox``."""
        return self.group.alltoall_base(inbox, outbox, [], []).wait

    def exchange(self, sends: Messages, receives: Messages, tag: int = 0) -> Wait:
        """One batch of contiguous point-to-point messages, with no copy.

        Those between two ranks match in order, so each thread needs a tag of its own.
        """
        batch = [
            (start, _as_bytes(tensor), rank)
            for start, messages in ((self.group.recv, receives), (self.group.send, sends))
            for rank, tensor in messages
            if tensor.numel()
        ]
        if batch and self._device.type == "cuda":
            return compat.coalesced(self.group, self._device, batch).wait
        works = [start([tensor], rank, tag) for start, tensor, rank in batch]

        lock = threading.Lock()

        def wait() -> None:
            with lock:
                while works:  # Gloo's would wait for ever the second time
                    works[-1].wait(self._timeout)
                    works.pop()

        return wait

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout
        compat.set_timeout(self.group, timeout)

    def close(self) -> None:
        self.group.shutdown()
        del self.group  # Gloo's threads end with the last reference


def _as_bytes(tensor: Tensor) -> Tensor:
    if tensor.ndim == 1 and tensor.dtype == torch.uint8:
        return tensor
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
