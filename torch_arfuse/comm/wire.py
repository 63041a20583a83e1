"""The collectives that paths are made of, on values that may be written in a code."""

from collections.abc import Generator, Sequence

import torch
from torch import Tensor

from .. import compat
from .groups import Communicator
from .pipeline import Hops, Wait

Pieces = Sequence[tuple[int, Tensor]]
"""Flat values, each with the index of the rank at the other end."""


class Messages:
    """Turns values into messages and back. These are the values themselves."""

    def write(self, values: Tensor, are_sums: bool) -> Tensor:
        return values

    def room_for(self, values: Tensor, are_sums: bool, add: bool) -> Tensor:
        return torch.empty_like(values) if add else values

    def read(self, message: Tensor, values: Tensor, add: bool) -> None:
        if add:
            values.add_(message)
        elif message is not values:
            values.copy_(message)


PLAIN = Messages()


class Wire:
    """One process group, for the hops of one chunk. Every operation works in place."""

    def __init__(self, communicator: Communicator, tag: int, messages: Messages = PLAIN) -> None:
        self._communicator, self._tag, self._messages = communicator, tag, messages
        self._index = communicator.index
        self._others = [i for i in range(communicator.size) if i != self._index]

    def exchange(
        self, sends: Pieces, adds: Pieces = (), replaces: Pieces = (), are_sums: bool = False
    ) -> Hops:
        """Send some pieces; add to others what arrives for them, or replace them by it."""
        places = [(*place, True) for place in adds] + [(*place, False) for place in replaces]
        arrived = yield from self._swap(sends, places, are_sums)
        for message, (_, values, add) in zip(arrived, places, strict=True):
            self._messages.read(message, values, add)

    def all_reduce(self, values: Tensor) -> Hops:
        if self._messages is PLAIN:
            yield self._communicator.all_reduce(values)
        elif len(self._others) == 1:  # one hop, and both ranks add the same two numbers
            pieces = [(self._others[0], values)]
            yield from self.exchange(pieces, adds=pieces)
        else:
            slices = values.tensor_split(self._communicator.size)
            yield from self.reduce_scatter(slices)
            yield from self.all_gather(slices, are_sums=True)

    def reduce_scatter(self, pieces: Sequence[Tensor], whole: Tensor | None = None) -> Hops:
        """Sum piece ``i`` on rank ``i``. There may be fewer pieces than ranks.

        ``whole`` is the tensor that they were cut from, if it is contiguous.
        """
        if whole is not None and self._is_native(pieces, whole):
            own, group = pieces[self._index], self._communicator.group
            yield compat.reduce_scatter_single(own, whole, group=group, async_op=True).wait
            return
        owns = self._index < len(pieces)
        places = [(i, pieces[self._index], True) for i in self._others if owns]
        arrived = yield from self._swap(self._foreign(pieces), places, False)
        if arrived:
            self._add_up(pieces[self._index], arrived)

    def all_gather(
        self, pieces: Sequence[Tensor], whole: Tensor | None = None, are_sums: bool = False
    ) -> Hops:
        """Give every rank piece ``i`` from rank ``i``."""
        if whole is not None and self._is_native(pieces, whole):
            own, group = pieces[self._index], self._communicator.group
            yield compat.all_gather_single(whole, own, group=group, async_op=True).wait
            return
        sends = [(i, pieces[self._index]) for i in self._others if self._index < len(pieces)]
        yield from self.exchange(sends, replaces=self._foreign(pieces), are_sums=are_sums)

    def _swap(
        self, sends: Pieces, places: Sequence[tuple[int, Tensor, bool]], are_sums: bool
    ) -> Generator[Wait, None, list[Tensor]]:
        distinct = {id(values): values for _, values in sends}
        written = {key: self._messages.write(values, are_sums) for key, values in distinct.items()}
        arrived = [self._messages.room_for(values, are_sums, add) for _, values, add in places]
        yield self._communicator.exchange(
            [(rank, written[id(values)]) for rank, values in sends],
            [(place[0], message) for place, message in zip(places, arrived, strict=True)],
            self._tag,
        )
        return arrived

    def _add_up(self, own: Tensor, arrived: list[Tensor]) -> None:
        """Sum in the order of the ranks, and round a 16-bit sum once."""
        read = self._messages.read
        if len(arrived) == 1 or (own.itemsize > 2 and self._index < 2):
            for message in arrived:
                read(message, own, True)
            return
        terms: list[Tensor | None] = [*arrived[: self._index], None, *arrived[self._index :]]
        part, exact = torch.empty_like(own), torch.promote_types(own.dtype, torch.float32)
        total = torch.full_like(
            own, -0.0, dtype=exact
        )  # which changes no number that it is added to
        for term in terms:
            if term is None:
                total.add_(own)
            elif exact == own.dtype:
                read(term, total, True)
            else:
                read(term, part, False)
                total.add_(part)
        own.copy_(total)

    def _foreign(self, pieces: Sequence[Tensor]) -> Pieces:
        return [(i, piece) for i, piece in enumerate(pieces) if i != self._index]

    def _is_native(self, pieces: Sequence[Tensor], whole: Tensor) -> bool:
        """NCCL's own collectives need equal pieces. Gloo's reduce-scatter is a whole allreduce."""
        are_equal = len(pieces) == self._communicator.size and len(whole) % len(pieces) == 0
        return whole.is_cuda and self._messages is PLAIN and are_equal
