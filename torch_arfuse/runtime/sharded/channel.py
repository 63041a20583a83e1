"""Reduce-scatter and all-gather of a message with a row for each rank.

Gloo's own reduce-scatter is a whole allreduce, and its all-gather goes through a second buffer, so
there each row goes straight to its rank. Gathers run on a group of their own: DDP broadcasts the
buffers before each forward, and would otherwise wait behind every weight.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ... import compat
from ..host_group import HostGroup
from ..peers import Peers


class Channel:
    """Each method starts a collective, and returns what waits for it."""

    def __init__(self, peers: Peers, host_group: Callable[[], HostGroup]) -> None:
        """A collective."""
        self._peers = peers
        self._others = [(peers.rank + hop) % peers.size for hop in range(1, peers.size)]
        self._host: HostGroup | None = None
        self._gather_group: Any = peers.group
        backend = dist.get_backend(peers.group)
        if peers.device.type == "cpu" and backend != dist.Backend.MPI:
            self._host = host_group()
        elif 1 < peers.size == dist.get_world_size():  # new_group needs every rank of the job
            timeout = compat.timeout_of(peers.group, peers.device)
            self._gather_group = dist.new_group(timeout=timeout, backend=backend)

    def close(self) -> None:
        """A collective. Later gathers run on the model's own group."""
        group, self._gather_group = self._gather_group, self._peers.group
        if group is not self._peers.group:
            dist.destroy_process_group(group)

    def reduce_scatter(self, message: Tensor, dtype: torch.dtype) -> Callable[[], Tensor]:
        """The result is the sum of every rank's row for this rank, in ``dtype``."""
        if self._host is None:
            total = torch.empty_like(message[0])
            work = compat.reduce_scatter_single(
                total, message.view(-1), group=self._peers.group, async_op=True
            )
            return lambda: (work.wait(), total.to(dtype))[1]

        theirs = {rank: torch.empty_like(message[0]) for rank in self._others}
        wait = self._host.exchange({rank: message[rank] for rank in self._others}, theirs)

        def add_up() -> Tensor:
            wait()
            total, *rows = *theirs.values(), message[self._peers.rank]
            total = total.to(dtype)
            for row in rows:
                total.add_(row)
            return total

        return add_up

    def all_gather(self, message: Tensor) -> Callable[[], object]:
        """Fill in the other ranks' rows."""
        own = message[self._peers.rank]
        if self._host is not None:
            theirs = {rank: message[rank] for rank in self._others}
            return self._host.exchange(dict.fromkeys(self._others, own), theirs)
        work = compat.all_gather_single(
            message.view(-1), own, group=self._gather_group, async_op=True
        )
        wait: Callable[[], object] = work.wait
        return wait
