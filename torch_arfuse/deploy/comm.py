"""The collectives that the pass inserts, each with its backward.

Every rank builds the same autograd nodes, whether or not it has anything to send, so all run
their backwards in one order.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .. import compat
from ..comm.groups import Communicator
from ..comm.groups.communicator import Messages
from .info import Collective
from .part import Part, Range, shares

_TAG = 7


class Comm:
    """Runs the collectives. With no communicator it only lists what would be sent."""

    def __init__(self, rank: int, ranks: int, communicator: Communicator | None) -> None:
        self.before_collective: Callable[[], None] = lambda: None
        self.before_partial_gradients: Callable[[], None] = lambda: None
        self.busy = False
        """Stays True if a collective fails, and then the ranks may be out of step."""
        self.rank, self.ranks = rank, ranks
        self.others = [other for other in range(ranks) if other != rank]
        self.operator = ""
        self.log: list[Collective] = []
        self._communicator = communicator

    @property
    def dry(self) -> bool:
        return self._communicator is None

    def share(self, size: int) -> Range:
        return shares(size, self.ranks)[self.rank]

    def slice(self, whole: Tensor, axis: int) -> Part:
        start, end = self.share(whole.shape[axis])
        return Part(whole.narrow(axis, start, end - start), axis, whole.shape)

    def gather(self, part: Part, stride: Sequence[int] | None = None) -> Tensor:
        self.note("all-gather", part.shape.numel() * part.local.itemsize)
        with torch.enable_grad():  # the result may be reused outside a no_grad block
            whole: Tensor = _Gather.apply(self, part, part.local, stride)
        return whole

    def scatter_gradient(self, grad: Tensor, axis: int) -> Tensor:
        """Turn the gradient of a whole tensor into that of this rank's share."""
        self.before_partial_gradients()
        pieces = [_rows(grad, axis, rows) for rows in shares(grad.shape[axis], self.ranks)]
        total = pieces[self.rank]
        theirs = [(rank, grad.new_empty(total.shape)) for rank in self.others]
        self.exchange([(rank, pieces[rank]) for rank in self.others], theirs)
        for _, piece in theirs:
            total = piece.add_(total)
        return total

    def stack(self, local: Tensor) -> Tensor:
        """Gather every rank's tensor along a new first axis."""
        return self.gather(Part(local[None], 0, torch.Size((self.ranks, *local.shape))))

    def halo(self, part: Part, wanted: Sequence[Range], fill: float = 0.0) -> tuple[Tensor, ...]:
        """Fetch the rows that this rank wants: those before its share, in it, and after it.

        ``wanted`` has a range for each rank. Rows outside the tensor hold ``fill``.
        """
        owned = shares(part.size, self.ranks)
        foreign = max(
            _length(_overlap(rows, (0, part.size))) - _length(_overlap(rows, own))
            for rows, own in zip(wanted, owned, strict=True)
        )
        if foreign:
            row_bytes = part.shape.numel() // part.size * part.local.itemsize
            self.note("halo exchange", foreign * row_bytes)
        return tuple(_Halo.apply(self, part.local, part.axis, owned, wanted, fill))

    def with_mean_gradient(self, whole: Tensor) -> Tensor:
        """Return an alias for use on shares, which passes the true gradient back to ``whole``."""
        result: Tensor = _MeanGradient.apply(self, whole)
        return result

    def note(self, kind: str, size_bytes: int) -> None:
        self.log.append(Collective(kind, self.operator, size_bytes))

    def exchange(self, sends: Messages, receives: Messages) -> None:
        """Send and receive tensors, which may be strided."""
        if self._communicator is None:
            return
        outgoing = [(rank, tensor.contiguous()) for rank, tensor in sends]
        places = list(receives)
        incoming = [(r, p if p.is_contiguous() else p.new_empty(p.shape)) for r, p in places]
        self._run(partial(self._communicator.exchange, outgoing, incoming, _TAG))
        for (_, place), (_, arrived) in zip(places, incoming, strict=True):
            if arrived is not place:
                place.copy_(arrived)

    def sum_(self, tensor: Tensor) -> Tensor:
        if self._communicator:
            self._run(partial(self._communicator.all_reduce, tensor))
        return tensor

    def _run(self, launch: Callable[[], Callable[[], object]]) -> None:
        self.before_collective()
        self.busy = True
        launch()()
        self.busy = False


def _overlap(a: Range, b: Range) -> Range:
    start = max(a[0], b[0])
    return start, max(start, min(a[1], b[1]))


def _length(rows: Range) -> int:
    return rows[1] - rows[0]


def _rows(tensor: Tensor, axis: int, rows: Range, first: int = 0) -> Tensor:
    """Return a view of these rows. ``first`` is the number of the tensor's first row."""
    return tensor.narrow(axis, rows[0] - first if _length(rows) else 0, _length(rows))


def _resized(tensor: Tensor, axis: int, rows: int) -> list[int]:
    return [rows if dim == axis else size for dim, size in enumerate(tensor.shape)]


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, comm: Comm, part: Part, local: Tensor, stride: Sequence[int] | None
    ) -> Tensor:
        ctx.comm, ctx.axis = comm, part.axis
        ctx.set_materialize_grads(False)
        whole = (
            local.new_empty_strided(part.shape, stride) if stride else local.new_empty(part.shape)
        )
        pieces = [_rows(whole, part.axis, rows) for rows in shares(part.size, comm.ranks)]
        own = pieces[comm.rank].copy_(local).contiguous()
        comm.exchange([(r, own) for r in comm.others], [(r, pieces[r]) for r in comm.others])
        return whole

    @staticmethod
    @compat.not_compiled
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, None if grad is None else ctx.comm.scatter_gradient(grad, ctx.axis), None


class _Halo(torch.autograd.Function):
    """The middle passes through, so that backward adds a few rows to its gradient in place."""

    @staticmethod
    def forward(
        ctx: Any,
        comm: Comm,
        local: Tensor,
        axis: int,
        owned: Sequence[Range],
        wanted: Sequence[Range],
        fill: float,
    ) -> tuple[Tensor, ...]:
        own, (low, high) = owned[comm.rank], wanted[comm.rank]
        spans = (low, max(low, min(high, own[0]))), (min(high, max(low, own[1])), high)
        sides = [local.new_full(_resized(local, axis, _length(span)), fill) for span in spans]
        ctx.set_materialize_grads(False)
        ctx.comm, ctx.axis, ctx.own, ctx.spans, ctx.shape = comm, axis, own, spans, local.shape
        ctx.middle = _overlap((low, high), own)
        ctx.sent = [(rank, _overlap(wanted[rank], own)) for rank in comm.others]
        ctx.received = [(rank, _overlap((low, high), owned[rank])) for rank in comm.others]
        comm.exchange(
            [(rank, _rows(local, axis, rows, own[0])) for rank, rows in ctx.sent],
            _Halo._places(ctx, sides),
        )
        return sides[0], _rows(local, axis, ctx.middle, own[0]), sides[1]

    @staticmethod
    @compat.not_compiled
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if (some := next((grad for grad in grads if grad is not None), None)) is None:
            return (None,) * 6
        axis, first = ctx.axis, ctx.own[0]

        def zeros(rows: Range) -> Tensor:
            return some.new_zeros(_resized(some, axis, _length(rows)))

        top, middle, bottom = (
            zeros(rows) if grad is None else grad
            for grad, rows in zip(grads, (ctx.spans[0], ctx.middle, ctx.spans[1]), strict=True)
        )
        returned = [(rank, zeros(rows)) for rank, rows in ctx.sent]
        ctx.comm.exchange(_Halo._places(ctx, (top, bottom)), returned)
        total = middle
        if ctx.middle != ctx.own:
            _rows(total := zeros(ctx.own), axis, ctx.middle, first).copy_(middle)
        for (_, rows), (_, grad) in zip(ctx.sent, returned, strict=True):
            _rows(total, axis, rows, first).add_(grad)
        return None, total, None, None, None, None

    @staticmethod
    def _places(ctx: Any, sides: Sequence[Tensor]) -> Messages:
        return [
            (rank, _rows(sides[after], ctx.axis, rows, ctx.spans[after][0]))
            for rank, rows in ctx.received
            for after in [rank > ctx.comm.rank]
        ]


class _MeanGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, comm: Comm, whole: Tensor) -> Tensor:
        ctx.comm = comm
        ctx.set_materialize_grads(False)
        return whole.detach()

    @staticmethod
    @compat.not_compiled
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, Tensor | None]:
        return None, None if grad is None else ctx.comm.sum_((grad / ctx.comm.ranks).contiguous())
