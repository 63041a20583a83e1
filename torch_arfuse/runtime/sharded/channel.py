"""Reduce-scatter and all-gather of the shares of tensors.

Gloo's own reduce-scatter is a whole allreduce, and its all-gather goes through a second buffer, so
there each share goes straight to its rank, on a process group of its own. NCCL's run on the model's
communicator, because a second one could not safely run beside it.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ... import compat, kernels
from ..groups import Communicator, Lease
from ..routes.route import Pending
from . import shares

_GATHER_TAG = 1

Scatter = tuple[Callable[[], object], Callable[[], list[Tensor]]]
"""What only waits for the transfer; and what waits, and returns the shares."""


class Channel:
    """Each method starts a collective, and returns what waits for it."""

    def __init__(self, lease: Lease, overlap: bool) -> None:
        """A collective."""
        self._peers = peers = lease.peers
        self._others = [(peers.rank + hop) % peers.size for hop in range(1, peers.size)]
        direct = overlap and lease.is_native and peers.device.type == "cpu"
        self._host = lease.host_group() if direct else None

    def close(self) -> None:
        """Later gathers run on the model's own group."""
        self._host = None

    def reduce_scatter(
        self, tensors: Sequence[Tensor], factor: float, wire_dtype: torch.dtype
    ) -> Scatter:
        """For this rank's share of the sum of ``factor`` times each tensor."""
        if self._host is not None:
            return self._scatter_directly(self._host, tensors, factor, wire_dtype)
        rank, ranks = self._peers.rank, self._peers.size
        message = shares.pack(tensors, ranks)
        if wire_dtype == message.dtype:
            kernels.scale_(message, factor)
        else:
            narrow = torch.empty_like(message, dtype=wire_dtype)
            message = kernels.scale_cast(narrow, message, factor)
        total = torch.empty_like(message[0])
        work = compat.reduce_scatter_single(
            total, message.view(-1), group=self._peers.group, async_op=True
        )

        pending = Pending(work.wait, message)

        def sums() -> list[Tensor]:
            pending.wait()
            return shares.unpack_row(total.to(tensors[0].dtype), tensors, rank, ranks)

        return pending.wait, sums

    def _scatter_directly(
        self, host: Communicator, tensors: Sequence[Tensor], factor: float, wire_dtype: torch.dtype
    ) -> Scatter:
        """Each element is read once: scaled on its way out, or added where it lies."""
        flats = [tensor.reshape(-1) for tensor in tensors]

        def shares_of(rank: int) -> list[Tensor]:
            return [shares.share_of(flat, rank, self._peers.size) for flat in flats]

        def row_for(pieces: list[Tensor]) -> Tensor:
            return flats[0].new_empty(sum(map(len, pieces)), dtype=wire_dtype)

        ours = {}
        for rank in self._others:
            pieces = shares_of(rank)
            ours[rank] = row = row_for(pieces)
            for place, piece in zip(row.split(list(map(len, pieces))), pieces, strict=True):
                kernels.scale_cast(place, piece, factor)
        own = shares_of(self._peers.rank)
        theirs = {rank: row_for(own) for rank in self._others}
        wait = host.exchange(ours.items(), theirs.items())

        def add_up() -> list[Tensor]:
            wait()
            total, *rows = list(theirs.values()) or [row_for(own).zero_()]
            total = total.to(flats[0].dtype)
            for row in rows:
                total.add_(row)
            sums = list(total.split(list(map(len, own))))
            compat.foreach_add_(sums, own, alpha=factor)
            return sums

        return wait, add_up

    def all_gather(self, message: Tensor) -> Callable[[], object]:
        """Fill in the other ranks' rows."""
        own = message[self._peers.rank]
        if self._host is not None:
            theirs = [(rank, message[rank]) for rank in self._others]
            return self._host.exchange([(rank, own) for rank in self._others], theirs, _GATHER_TAG)
        work = compat.all_gather_single(
            message.view(-1), own, group=self._peers.group, async_op=True
        )
        wait: Callable[[], object] = work.wait
        return wait
