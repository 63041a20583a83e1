"""The messages of a sharded step: the all-gather of the shares.

Gloo's own all-gather goes through a second buffer, so there each share goes straight to its rank,
on a process group of its own. NCCL's runs on the model's communicator, because a second one could
not safely run beside it.
"""

import contextlib
from functools import partial

import torch
from torch import Tensor

from .. import compat
from ..comm.collectives.packed import PackedCollectives
from ..comm.groups import Communicator, GroupError, Lease
from ..comm.pipeline import Wait, chunks_of
from ..encodings import Code, Outcome

_GATHER_TAG = 1


class Channel:
    def __init__(self, lease: Lease, attached: bool) -> None:
        """Open a Gloo group between the hosts, if that can be done. A collective."""
        self._peers = peers = lease.peers
        self._pipeline = lease.pipeline
        self._others = [(peers.rank + hop) % peers.size for hop in range(1, peers.size)]
        self._host: Communicator | None = None
        if attached and lease.is_native and self._others and peers.device.type == "cpu":
            with contextlib.suppress(GroupError):  # raised on every rank
                self._host = lease.host_group()

    @property
    def is_direct(self) -> bool:
        """Whether each share goes straight to each rank, so that codes can be used."""
        return self._host is not None

    def close(self) -> None:
        """Send later messages on the model's own group."""
        self._host = None

    def all_gather(self, message: Tensor, code: Code | None = None) -> Wait:
        """Start to fill in the other ranks' rows, in ``code`` if it can be used."""
        if self.is_direct:
            return self._swap(message, code)
        whole, own, group = message.view(-1), message[self._peers.rank], self._peers.group
        wait: Wait = compat.all_gather_single(whole, own, group=group, async_op=True).wait
        return wait

    def _swap(self, rows: Tensor, code: Code | None) -> Wait:
        assert self._host is not None, "without it, the backend's own all-gather runs"
        if not (code and rows.dtype in code.dtypes and rows.numel()):
            sends = [(rank, rows[self._peers.rank]) for rank in self._others]
            return self._host.exchange(sends, [(r, rows[r]) for r in self._others], _GATHER_TAG)
        packed = PackedCollectives(code, rows.new_zeros(len(Outcome._fields), dtype=torch.float32))
        starts = [partial(packed.all_gather, self._host, chunk) for chunk in chunks_of(rows, 1)]
        return self._pipeline.submit(starts)
