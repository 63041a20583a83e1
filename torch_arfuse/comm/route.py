"""A path and an encoding together: what takes one buffer to the other ranks, step after step."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from .. import kernels
from ..encodings import Encoding
from .coder import Coder, Operation, Outcome, Outcomes
from .groups import Lease
from .paths import Flat, Path
from .paths.path import chunks_of
from .pipeline import Hops, Wait, wait_for
from .wire import PLAIN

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
    """Sends again whatever did not fit. Every rank calls it, once all transfers have started."""

    def collect(self, into: Tensor, row: int | None = None) -> None:
        """Wait, and write the result, or one row of it, to ``into``."""
        self.wait()
        result = self.sent if row is None else self.sent[row]
        if not into.is_sparse and (self.factor != 1 or result.data_ptr() != into.data_ptr()):
            kernels.scale_cast(_real(into), result.view(_real(into).shape), self.factor)


class Route:
    """Each method starts a collective on ``factor`` times the values, and may overwrite them."""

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
        self._outcomes, self._narrow = outcomes, torch.empty(0)
        code, everyone = encoding.code, lease.everyone
        self._coder = Coder(code, everyone, break_even) if code and everyone else None

    def sum(self, values: Tensor, factor: float, in_place: bool = True) -> Transfer:
        if values.is_sparse:
            return Transfer(self._flat.launch_sum(values.mul_(factor)), values)
        launch = self._flat.launch_sum if self._path is self._flat else None
        return self._start(self._path.sum, launch, _real(values).view(-1), factor, in_place)

    def scatter(self, rows: Tensor, factor: float) -> Transfer:
        """Sum at least row ``r`` on rank ``r``."""
        if self._path.scatters:
            launch = self._flat.launch_scatter if self._path is self._flat else None
            return self._start(self._path.scatter, launch, _real(rows).flatten(1), factor)
        transfer = self.sum(rows, factor)
        transfer.sent = transfer.sent.view(len(rows), -1)
        return transfer

    def gather(self, rows: Tensor, factor: float) -> Transfer:
        """Give every rank row ``r`` from rank ``r``. No path sends less for that than flat."""
        return self._start(self._flat.gather, self._flat.launch_gather, rows.flatten(1), factor)

    def _start(
        self,
        operation: Operation,
        launch: _Launch | None,
        values: Tensor,
        factor: float,
        in_place: bool = True,
    ) -> Transfer:
        before, after = self._encoding.factors(factor)
        sent = self._buffer_for(values, in_place)
        coder = self._coder if self._coder and self._coder.takes_next_step(sent.dtype) else None
        if sent is not values:
            sent, before = kernels.scale_cast(sent, values, before), 1.0
        if coder is None:
            kernels.scale_(sent, before)
            return Transfer(self._send_plain(operation, launch, sent), sent, after)

        chunks = chunks_of(sent, self._lease.peers.size)
        outcomes = [Outcome(chunk.nbytes) for chunk in chunks]
        waits = [
            self._lease.pipeline.submit(coder.send(operation, chunk, before, index, outcome))
            for index, (chunk, outcome) in enumerate(zip(chunks, outcomes, strict=True))
        ]
        wait = partial(wait_for, waits)
        if not coder.compares(sent.device):
            return Transfer(wait, sent, after)
        self._outcomes.add(wait, outcomes)

        def confirm() -> None:
            self._outcomes.read()
            for index in coder.learn(outcomes, sent.is_cuda):
                waits.append(self._send_plain(operation, None, chunks[index].mul_(before)))

        return Transfer(wait, sent, after, confirm)

    def _send_plain(self, operation: Operation, launch: _Launch | None, values: Tensor) -> Wait:
        if launch and (wait := launch(values)):
            return wait
        whole = self._path.takes_whole_tensors
        chunks = [values] if whole else chunks_of(values, self._lease.peers.size)
        submit = self._lease.pipeline.submit
        return partial(wait_for, [submit(partial(_plain, operation, chunk)) for chunk in chunks])

    def _buffer_for(self, values: Tensor, in_place: bool) -> Tensor:
        dtype = self._encoding.wire_dtype(values.dtype)
        if not in_place or (dtype != values.dtype and values.ndim > 1):
            return torch.empty_like(values, dtype=dtype)
        if dtype == values.dtype:
            return values
        if (self._narrow.shape, self._narrow.dtype) != (values.shape, dtype) or not len(values):
            self._narrow = torch.empty_like(values, dtype=dtype)  # a settled step allocates nothing
        return self._narrow


def _plain(operation: Operation, chunk: Tensor, tag: int) -> Hops:
    return operation(chunk, tag, PLAIN)


def _real(values: Tensor) -> Tensor:
    # Through .data: like an allreduce, we leave the version that the gradients share as it is.
    return torch.view_as_real(values.data) if values.is_complex() else values.data
