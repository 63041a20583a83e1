"""Collectives on the values as they are."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, TypeGuard

import torch
from torch import Tensor

from ..groups.communicator import Communicator, Messages
from ..pipeline import Hops, Slot, chunks_of

Pieces = Tensor | Sequence[Tensor]
"""Flat values for each rank, or for the first few."""


class Move(NamedTuple):
    """One message of this rank along an edge of a tree."""

    round: int
    peer: int
    sends: bool
    upward: bool


class Collectives:
    """Each method works in place on one chunk, and yields its hops for a ``Pipeline`` to run."""

    is_resending = False
    """Whether the chunk has been sent before in this step, and some message did not fit."""
    has_arrived = False
    """Whether that happened only in other process groups, so that this one has its result."""

    def all_reduce(self, group: Communicator, values: Tensor, slot: Slot) -> Hops:
        """Leave on every rank the sum of the flat ``values``."""
        yield partial(group.all_reduce, values) if len(values) else partial(group.exchange, (), ())

    def all_reduce_on_trees(
        self, group: Communicator, values: Tensor, trees: Sequence[Sequence[Move]], slot: Slot
    ) -> Hops:
        """Do the same, with one slice of the values going up and down each tree."""
        # Each round is one batch, in which every part under way moves one level on.
        rounds: dict[int, list[tuple[Move, Tensor]]] = defaultdict(list)
        for delay, part in enumerate(chunks_of(values, len(trees), finely=True)):
            for moves, piece in zip(trees, part.tensor_split(len(trees)), strict=True):
                for move in moves:
                    rounds[delay + move.round].append((move, piece))
        for _, batch in sorted(rounds.items()):
            # Between two ranks, both sides must list the messages in one order.
            batch.sort(key=lambda pair: not pair[0].upward)
            sends = [(move.peer, piece) for move, piece in batch if move.sends]
            adds = [(m.peer, piece) for m, piece in batch if not m.sends and m.upward]
            replaces = [(m.peer, piece) for m, piece in batch if not (m.sends or m.upward)]
            for hop in self.exchange(group, sends, adds, replaces, slot):
                hop()()  # here, because the rounds are too many to have a thread each
        yield from ()

    def reduce_scatter(self, group: Communicator, rows: Pieces, result: Tensor, slot: Slot) -> Hops:
        """Write the sum of row ``i`` to ``result`` on rank ``i``. That may be one of the rows."""
        if _is_native(rows):
            yield partial(group.reduce_scatter_rows, rows)
            if rows[group.index].data_ptr() != result.data_ptr():
                result.copy_(rows[group.index])
            return
        terms = {i: torch.empty_like(result) for i in _others(group) if group.index < len(rows)}
        yield partial(group.exchange, foreign(group, rows), list(terms.items()), slot.tag)
        if terms:
            _add_up([terms.get(i, rows[group.index]) for i in range(group.size)], result)

    def all_gather(self, group: Communicator, rows: Pieces, slot: Slot) -> Hops:
        """Give every rank row ``i`` from rank ``i``."""
        if _is_native(rows):
            yield partial(group.all_gather_rows, rows)
        else:
            sends = [(i, rows[group.index]) for i in _others(group) if group.index < len(rows)]
            yield partial(group.exchange, sends, foreign(group, rows), slot.tag)

    def exchange(
        self, group: Communicator, sends: Messages, adds: Messages, replaces: Messages, slot: Slot
    ) -> Hops:
        """Send some pieces; add to others what arrives for them, or replace them by it."""
        arrived = [(rank, torch.empty_like(piece)) for rank, piece in adds]
        yield partial(group.exchange, sends, [*arrived, *replaces], slot.tag)
        for (_, piece), (_, term) in zip(adds, arrived, strict=True):
            piece.add_(term)

    def agree(self, group: Communicator, slot: Slot) -> Hops:
        """Share the outcome among ranks that have each run a collective in another group."""
        yield from ()


PLAIN = Collectives()


def _is_native(rows: Pieces) -> TypeGuard[Tensor]:
    """Say whether NCCL can take the rows whole. Gloo's reduce-scatter is a whole allreduce."""
    return isinstance(rows, Tensor) and rows.is_cuda and rows.is_contiguous() and rows.numel() > 0


def _others(group: Communicator) -> list[int]:
    return [i for i in range(group.size) if i != group.index]


def foreign(group: Communicator, rows: Pieces) -> Messages:
    """Return the other ranks' rows, each with its rank."""
    return [(i, row) for i, row in enumerate(rows) if i != group.index]


def _add_up(terms: Sequence[Tensor], result: Tensor) -> None:
    """Add the terms in their order, and round once. It may overwrite the first."""
    *earlier, last = terms
    total = earlier[0].float() if len(earlier) > 1 and last.itemsize == 2 else earlier[0]
    for term in earlier[1:]:
        total.add_(term)
    torch.add(total, last, out=result)
