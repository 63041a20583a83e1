"""A path and an encoding together: what takes one buffer to the other ranks, step after step.

A route scales the buffer and cuts it into chunks. The path composes collectives for each chunk,
and the pipeline runs them.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from .. import kernels
from ..encodings import Encoding, Outcome
from .collectives.lengths import Lengths, Outcomes, Rooms
from .collectives.packed import PackedCollectives
from .collectives.plain import PLAIN, Collectives
from .groups import Lease
from .paths import Flat, Path
from .pipeline import Hops, Slot, Start, Wait, wait_for

_Operation = Callable[[Tensor, Collectives, Slot], Hops]
_Launch = Callable[[Tensor], Wait | None]


@dataclass
class Transfer:
    """One buffer on its way."""

    wait: Wait
    """Only waits for the link, and may be called from any thread or stream."""
    sent: Tensor
    """Holds the result after ``wait``, and is kept from the allocator till then."""
    factor: float = 1.0
    confirm: Callable[[], None] = lambda: None
    """Sends again whatever did not fit. Every rank calls it, at the end of backward."""
    packed: Sequence[PackedCollectives] = ()
    """Those of each chunk, if the buffer is written in a code."""
    link_share: float = 1.0
    """How much it loads the link, as a share of an allreduce of the same buffer."""

    def sent_bytes(self) -> int:
        """Return the bytes that stood for the buffer in this rank's messages, once it has ended.

        With a code, that is the buffer's size times the share of the messages in their values.
        """
        size_bytes = (self.sent.coalesce().values() if self.sent.is_sparse else self.sent).nbytes
        if values_bytes := sum(chunk.values_bytes for chunk in self.packed):
            return round(size_bytes * sum(c.sent_bytes for c in self.packed) / values_bytes)
        return size_bytes

    def collect(self, into: Tensor, row: int | None = None) -> None:
        """Wait, and write the result, or one row of it, to ``into``."""
        self.wait()
        result = self.sent if row is None else self.sent[row]
        if not into.is_sparse and (self.factor != 1 or result.data_ptr() != into.data_ptr()):
            kernels.scale_cast(_real(into), result.view(_real(into).shape), self.factor)


class Route:
    """Each method starts a collective on ``factor`` times the values, and may overwrite them.

    A packed transfer must have been confirmed before the next one starts.
    """

    def __init__(
        self,
        lease: Lease,
        flat: Flat,
        path: Path,
        encoding: Encoding,
        outcomes: Outcomes,
        break_even: float,
    ) -> None:
        self._lease, self._flat, self._path, self._encoding = lease, flat, path, encoding
        self._outcomes, self._lengths = outcomes, Lengths(break_even)
        self._code = encoding.code if lease.everyone and lease.peers.size > 1 else None
        self._narrow = self._table = torch.empty(0, device="cpu")
        self._rows: Sequence[Tensor] = ()
        """Those of the table, with the outcome of each chunk."""
        self._unlearnt: Wait | None = None
        """On the CPU, what waits for the last packed transfer, until its outcomes are learnt."""

    def sum(self, values: Tensor, factor: float, in_place: bool = True) -> Transfer:
        if values.is_sparse:
            return Transfer(self._flat.launch_sum(values.mul_(factor)), values)
        launch = self._flat.launch_sum if self._path is self._flat else None
        values = _real(values)
        flat = values if values.ndim == 1 else values.view(-1)
        return self._start(self._path.sum, launch, flat, factor, in_place)

    def scatter(self, rows: Tensor, factor: float) -> Transfer:
        """Sum at least row ``r`` on rank ``r``."""
        if self._path.scatters:
            launch = self._flat.launch_scatter if self._path is self._flat else None
            transfer = self._start(self._path.scatter, launch, _real(rows).flatten(1), factor)
            return replace(transfer, link_share=0.5)
        transfer = self.sum(rows, factor)
        transfer.sent = transfer.sent.view(len(rows), -1)
        return transfer

    def gather(self, rows: Tensor, factor: float) -> Transfer:
        """Give every rank row ``r`` from rank ``r``. No path sends less for that than flat."""
        flat, own = self._flat, self._lease.peers.rank
        transfer = self._start(flat.gather, flat.launch_gather, rows.flatten(1), factor, row=own)
        return replace(transfer, link_share=0.5)

    def _start(
        self,
        operation: _Operation,
        launch: _Launch | None,
        values: Tensor,
        factor: float,
        in_place: bool = True,
        row: int | None = None,
    ) -> Transfer:
        """Start ``operation``. With a ``row`` it is a gather, which reads no other."""
        sent, code, ranks = self._buffer_for(values, in_place), self._code, self._lease.peers.size
        source, target = (values, sent) if row is None else (values[row], sent[row])
        chunks, rooms = [sent], Rooms()
        if code and sent.dtype in code.dtypes and sent.numel():
            chunks = self._path.chunks(sent, ranks, is_packed=True)
            rooms = self._rooms([code.most_bytes(c, ranks) * ranks for c in chunks], sent)

        # A power of two stops a sum from overflowing, and fills no mantissa. The rest comes after.
        before = 2.0 ** math.floor(math.log2(factor)) if rooms else factor
        after, last = factor / before, 1.0
        if sent is not values:  # the passes that narrow and widen do all of the scaling
            kernels.scale_cast(target, source, before)
            before, after, last = 1.0, 1.0, after
        elif rooms and row is not None:
            before, after = 1.0, factor
        elif before != 1 and (self._path.sums_first or not rooms):
            target.mul_(before)
            before = 1.0
        if not (code and rooms):
            return Transfer(self._send_plain(operation, launch, sent), sent)

        if len(self._rows) != len(chunks):
            self._table = sent.new_zeros(len(chunks), len(Outcome._fields), dtype=torch.float32)
            self._rows = self._table.unbind()
        agrees = self._lengths.wants_outcomes
        packed = [
            PackedCollectives(code, outcome, (before, after), room, agrees)
            for outcome, room in zip(self._rows, rooms, strict=True)
        ]
        starts = [partial(operation, *pair) for pair in zip(chunks, packed, strict=True)]
        waits = [self._lease.pipeline.submit(starts)]
        transfer = Transfer(partial(wait_for, waits), sent, last, packed=packed)
        if sent.is_cuda:
            outcomes = self._outcomes.add(waits[0], self._table)
            transfer.confirm = partial(self._confirm, outcomes, packed, starts, waits)
        elif agrees:  # nothing can overflow, so the outcomes can wait until the next step
            self._unlearnt = waits[0]
        return transfer

    def _rooms(self, most_bytes: Sequence[int], sent: Tensor) -> Rooms:
        if wait := self._unlearnt:
            wait()
            self._lengths.learn(list(map(Outcome._make, self._table.tolist())))
            self._unlearnt = None
        return self._lengths.next_step(most_bytes, sent.nbytes, is_exact=sent.is_cpu)

    def _confirm(
        self,
        outcomes: Sequence[Outcome],
        packed: Sequence[PackedCollectives],
        starts: Sequence[Start],
        waits: list[Wait],
    ) -> None:
        self._outcomes.read()
        self._lengths.learn(outcomes)
        for outcome, collectives, start in zip(outcomes, packed, starts, strict=True):
            if outcome.overflowed:  # one by one, since their hops may differ from rank to rank
                collectives.prepare_to_resend(has_arrived=not outcome.overflowed_here)
                waits.append(self._lease.pipeline.submit([start]))

    def _send_plain(self, operation: _Operation, launch: _Launch | None, values: Tensor) -> Wait:
        if launch and (wait := launch(values)):
            return wait
        chunks = self._path.chunks(values, self._lease.peers.size, is_packed=False)
        return self._lease.pipeline.submit([partial(operation, chunk, PLAIN) for chunk in chunks])

    def _buffer_for(self, values: Tensor, in_place: bool) -> Tensor:
        dtype = self._encoding.wire_dtype(values.dtype)
        if not in_place or (dtype != values.dtype and values.ndim > 1):
            return torch.empty_like(values, dtype=dtype)
        if dtype == values.dtype:
            return values
        if (self._narrow.shape, self._narrow.dtype) != (values.shape, dtype) or not len(values):
            self._narrow = torch.empty_like(values, dtype=dtype)  # a settled step allocates nothing
        return self._narrow


def _real(values: Tensor) -> Tensor:
    # Through .data: like an allreduce, we leave the version that the gradients share as it is.
    return torch.view_as_real(values.data) if values.is_complex() else values.data
