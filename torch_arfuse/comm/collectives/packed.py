"""Collectives whose messages are in a code.

An allreduce of a chunk takes three launches and two hops, on any number of ranks:

1. Each rank encodes a slice for every other, and they swap these in an all-to-all.
2. Each decodes and adds the terms of its own slice, and encodes the sum. They all-gather the sums.
3. Each decodes all sums.

Two ranks skip the first step's cutting, all-gather their values, and both add.

Nothing writes the chunk before the last launch, and that writes only if every message has fitted.
The headers tell every rank whether they have, so a chunk that has not can be sent again.
"""

from collections.abc import Generator, Sequence
from functools import partial

import torch
from torch import Tensor

from ...encodings import Chunk, Code, DamagedMessageError, Outcome
from ..groups.communicator import Communicator, Messages
from ..pipeline import Hop, Hops, Slot
from .plain import PLAIN, Collectives, Move, Pieces, foreign

_TERMS, _SUMS = range(2)
_DAMAGED, _AGREED = map(Outcome._fields.index, ("damaged", "overflowed_here"))


class PackedCollectives(Collectives):
    def __init__(
        self,
        code: Code,
        outcome: Tensor,
        factors: tuple[float, float] = (1.0, 1.0),
        shares: Sequence[float] | None = None,
        agrees: bool = False,
    ) -> None:
        """``factors`` are a ``Chunk``'s ``before`` and ``after``.

        ``shares`` has the room for messages of terms and of sums, as shares of the longest. All of
        that room is sent. With None, each message is sent at its exact length, which cannot
        overflow; on a GPU the host then waits for the lengths in each hop. Unless it ``agrees``,
        nobody reads the outcome but for damage, and ``agree`` sends nothing.
        """
        self._code, self._outcome, self._factors, self._shares = code, outcome, factors, shares
        self._agrees = agrees
        self.sent_bytes, self.values_bytes = 0, 0.0
        """Of this rank's messages, and of the values that they held at the first attempt."""

    def all_reduce(self, group: Communicator, values: Tensor, slot: Slot) -> Hops:
        code, rank = self._code, group.index
        if group.size == 2:
            chunk = self._chunk(values, 1, slot)
            both = slot.outbox(2, self._room(chunk, _TERMS))
            code.encode(chunk, both[rank])
            yield from self._gather(group, both, chunk, slot)
            code.reduce(chunk, 0, both, rank, values)
        else:
            chunk = self._chunk(values, group.size, slot)
            terms = yield from self._swap_terms(group, chunk, slot)
            sums = slot.outbox(group.size, self._room(chunk, _SUMS))
            code.reduce(chunk, rank, terms, rank, sums[rank])
            yield from self._gather(group, sums, chunk, slot)
            code.decode(chunk, sums)
        self._check()

    def all_reduce_on_trees(
        self, group: Communicator, values: Tensor, trees: Sequence[Sequence[Move]], slot: Slot
    ) -> Hops:
        """Each rank adds its children's sums to its own slice. The root's message comes back."""
        chunk = self._chunk(values, len(trees), slot)
        sums = slot.outbox(len(trees), room := self._room(chunk, _SUMS))
        children = [sum(move.upward and not move.sends for move in moves) for moves in trees]
        inboxes = slot.inbox(sum(children), room).split(children)
        for now in range(1 + max(move.round for moves in trees for move in moves)):
            sends, receives = [], []
            for index, (moves, inbox, total) in enumerate(zip(trees, inboxes, sums, strict=True)):
                if now == min(move.round for move in moves if move.sends):
                    self._code.reduce(chunk, index, inbox, len(inbox), total)
                sends += [(m.peer, total) for m in moves if m.round == now and m.sends]
                arriving = enumerate(m for m in moves if m.round == now and not m.sends)
                receives += [(m.peer, inbox[i] if m.upward else total) for i, m in arriving]
            yield from self._send(group, sends, receives, chunk, slot)
        self._code.decode(chunk, sums)
        self._check()

    def reduce_scatter(self, group: Communicator, rows: Pieces, result: Tensor, slot: Slot) -> Hops:
        chunk = self._chunk(rows, group.size, slot)
        terms = yield from self._swap_terms(group, chunk, slot)
        self._code.reduce(chunk, group.index, terms, group.index, result)
        self._check()

    def all_gather(self, group: Communicator, rows: Pieces, slot: Slot) -> Hops:
        chunk, rank = self._chunk(rows, group.size, slot), group.index
        box = slot.outbox(group.size, self._room(chunk, _TERMS))
        self._code.encode(chunk._replace(values=chunk.values[rank, None], slices=1), box[rank])
        yield from self._gather(group, box, chunk, slot)
        self._code.decode(chunk, box, rank if self._factors == (1, 1) else -1)
        self._check()

    def agree(self, group: Communicator, slot: Slot) -> Hops:
        if self._agrees and not self.is_resending:
            rows = slot.inbox(group.size, self._outcome.nbytes).view(self._outcome.dtype)
            # A rank that has sent nothing was in no such group, and holds the last step's outcome.
            torch.mul(self._outcome, bool(self.sent_bytes), out=rows[group.index])
            yield from PLAIN.all_gather(group, rows, slot)
            torch.amax(rows[:, :_AGREED], 0, out=self._outcome[:_AGREED])

    def prepare_to_resend(self, has_arrived: bool) -> None:
        """Give the messages of the next collective all the room that they can need."""
        self._shares, self.is_resending, self.has_arrived = (1.0, 1.0), True, has_arrived

    def _chunk(self, values: Pieces, slices: int, slot: Slot) -> Chunk:
        assert isinstance(values, Tensor), "one launch takes rows of one matrix"
        return Chunk(values, slices, *self._factors, slot.counters(slices), self._outcome)

    def _room(self, chunk: Chunk, hop: int) -> int:
        share = self._shares[hop] if self._shares else 1.0
        size_bytes = int(share * self._code.most_bytes(chunk.values, chunk.slices))
        return -(-max(size_bytes, self._code.header_bytes) // 16) * 16

    def _swap_terms(
        self, group: Communicator, chunk: Chunk, slot: Slot
    ) -> Generator[Hop, None, Tensor]:
        """Send each rank its slice, and return the terms of this rank's."""
        room, rank = self._room(chunk, _TERMS), group.index
        outbox, inbox = slot.outbox(group.size, room), slot.inbox(group.size, room)
        self._code.encode(chunk, outbox, rank)
        if self._shares:
            self._count(chunk, group.size - 1, (group.size - 1) * room)
            yield partial(group.all_to_all, inbox, outbox)
        else:
            header_bytes = self._code.header_bytes
            inbox[rank, :header_bytes].copy_(outbox[rank, :header_bytes])
            yield from self._send(group, foreign(group, outbox), foreign(group, inbox), chunk, slot)
        return inbox

    def _gather(self, group: Communicator, box: Tensor, chunk: Chunk, slot: Slot) -> Hops:
        if self._shares:
            self._count(chunk, group.size - 1, (group.size - 1) * box.shape[1])
            yield partial(group.all_gather_rows, box)
        else:
            own, receives = (rows := box.unbind())[group.index], foreign(group, rows)
            yield from self._send(group, [(i, own) for i, _ in receives], receives, chunk, slot)

    def _send(
        self, group: Communicator, sends: Messages, receives: Messages, chunk: Chunk, slot: Slot
    ) -> Hops:
        # Gloo takes a message that is shorter than the room for it. NCCL must know its length.
        if not self._shares and chunk.values.is_cuda:
            end = self._code.header_bytes
            ours, theirs = ([(i, m[:end]) for i, m in side] for side in (sends, receives))
            yield partial(group.exchange, ours, theirs, slot.tag)
            receives = self._trimmed(receives)
        sends = sends if self._shares else self._trimmed(sends)
        self._count(chunk, len(sends), sum(len(message) for _, message in sends))
        yield partial(group.exchange, sends, receives, slot.tag)

    def _trimmed(self, messages: Messages) -> Messages:
        sizes = self._code.sizes([message for _, message in messages]) if messages else []
        return [(i, message[:size]) for (i, message), size in zip(messages, sizes, strict=True)]

    def _count(self, chunk: Chunk, messages: int, size_bytes: int) -> None:
        self.sent_bytes += size_bytes
        if not self.is_resending:
            self.values_bytes += messages * chunk.values.nbytes / chunk.slices

    def _check(self) -> None:
        """Raise for a damaged message. On a GPU, whoever reads the outcome does."""
        if self._outcome.is_cpu and self._outcome.tolist()[_DAMAGED]:
            raise DamagedMessageError
