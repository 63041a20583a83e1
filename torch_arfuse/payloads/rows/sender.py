"""Sending one table by rows.

1. A tied table first allreduces a *base*: its gradient so far, when the output head's part exists.
   An untied table's base is zero, and is not sent.
2. When the gradient is complete, each device finds the rows that differ from its base, and the
   ranks all-gather a bit for each row.
3. At the end of backward the host reads those bits, and the rows are summed with their final
   values. The others are the sum of the bases.

This is exact for any base and any use of the weight: the unexpected only changes more rows.

Step 3 makes the host wait for the device. Messages of a fixed capacity would not spare that wait,
because the host would have to learn in the same step whether the rows had fitted.
"""

from collections.abc import Callable, Generator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ... import kernels
from ...comm import Transfer
from ...planning import Group
from ..payload import LAST, Payload, Stages, Turn, Wrapped
from .cost import DENSE_PART, DENSE_SHARE
from .dense_part import DensePart
from .masks import Masks, changed_bits, gather_bits

_LONGEST_REST_STEPS = 64


class Rows(Payload):
    def __init__(self, group: Group, model: Wrapped, dense_part: DensePart | None) -> None:
        """Only a tied table has a ``dense_part``."""
        self._model, self._peers = model, model.lease.peers
        self._weight = model.parameters[group.params[0]]
        self._dense_part, self._ahead_of = dense_part, group.dense_part_before
        self._base, self._whole, self._rows = (
            model.routes.new(group.path, group.encoding) for _ in range(3)
        )
        # After a step that touched too many rows, some steps go dense without looking. Every rank
        # saw the same masks, so these agree.
        self._rest_steps, self._next_rest_steps = 0, 0

    def turns(self, bucket: int) -> Sequence[Turn]:
        turns = [Turn(bucket), Turn(LAST)]
        if (part := self._dense_part) and self._ahead_of is not None:
            turns.insert(0, Turn(self._ahead_of, DENSE_PART, lambda: part.is_complete or part.idle))
        return turns

    def send(self, bucket: Callable[[], Tensor], factor: float) -> Stages:
        if self._rest_steps:
            yield from self._send_while_resting(bucket, factor)
            return
        part, base = self._dense_part, None
        if part:
            yield (base := self._send_base(part.complete(), factor))
        table = bucket().view(self._weight.shape)
        gathered = gather_bits(changed_bits(table, part.end_step() if part else None), self._model)
        yield None

        masks = Masks(gathered())
        touched, tied = masks.touched(), base is not None
        if touched.sent_rows(tied) >= DENSE_SHARE * len(table):
            self._rest(self._next_rest_steps)
            self._next_rest_steps = min(_LONGEST_REST_STEPS, 2 * self._rest_steps + 1)
            yield (whole := self._whole.sum(table, factor))
            whole.collect(table)
            if base:
                base.wait()
            return
        self._next_rest_steps = 0
        if not touched.in_all:
            yield None
        elif touched.exchanged(tied):
            yield from self._exchange(table, masks, factor)
        else:
            (rows,) = self._on_device(masks.rows_of_any_rank())
            values = kernels.gather_rows(table.new_empty(len(rows), table.shape[1]), table, rows)
            yield (transfer := self._rows.sum(values, factor))
        if base:
            base.collect(table)
        if touched.in_all and not touched.exchanged(tied):
            transfer.collect(values)
            kernels.scatter_rows(table, rows, values)

    def _rest(self, steps: int) -> None:
        self._rest_steps = steps
        if self._dense_part:
            self._dense_part.idle = steps > 0

    def _send_while_resting(self, bucket: Callable[[], Tensor], factor: float) -> Stages:
        if self._dense_part:
            yield None
        yield (whole := self._whole.sum(bucket(), factor))
        self._rest(self._rest_steps - 1)
        yield None
        whole.collect(bucket())

    def _send_base(self, base: Tensor | None, factor: float) -> Transfer:
        if base is None:
            return self._base.sum(torch.zeros_like(self._weight), factor)
        return self._base.sum(base, factor, in_place=False)

    def _exchange(
        self, table: Tensor, masks: Masks, factor: float
    ) -> Generator[Transfer, None, None]:
        shared, *rows = self._on_device(masks.rows_of_every_rank(), *masks.rows_by_rank())
        own = rows[self._peers.rank]
        values = table.new_zeros(len(rows), max(map(len, rows)), table.shape[1])
        kernels.gather_rows(values[self._peers.rank, : len(own)], table, own)
        yield (transfer := self._rows.gather(values, factor))
        # A sum is -0.0 only if every rank's value is, and a rank without the row has 0.0.
        table.index_fill_(0, own, 0.0).index_fill_(0, shared, -0.0)
        transfer.collect(values)
        # In the order of the ranks, our own included, so that all end with the same bits.
        for theirs, their_values in zip(rows, values, strict=True):
            kernels.scatter_rows(table, theirs, their_values[: len(theirs)], add=True)

    def _on_device(self, *lists: NDArray[np.intp]) -> Sequence[Tensor]:
        """Copy lists of row numbers to the device, all at once and with no wait."""
        rows = torch.from_numpy(np.concatenate(lists))
        if self._peers.device.type != "cpu":
            rows = rows.pin_memory().to(self._peers.device, non_blocking=True)
        return rows.split_with_sizes(list(map(len, lists)))
