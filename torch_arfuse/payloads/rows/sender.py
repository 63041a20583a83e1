"""Sending one table by rows.

1. A tied table first allreduces a *base*: its gradient so far, when the output head's part exists.
   An untied table's base is zero, and is not sent.
2. When the gradient is complete, the hosts tell each other which rows differ from their base.
3. Those rows are summed with their final values. The others are the sum of the bases.

This is exact for any base and any use of the weight: the unexpected only changes more rows.
"""

from collections.abc import Callable, Generator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ... import compat, kernels
from ...comm import Transfer
from ...planning import Group
from ..payload import LAST, Model, Payload, Stages, Turn
from .cost import DENSE_PART, DENSE_SHARE
from .finder import Finder
from .masks import Masks, packed

_LONGEST_REST_STEPS = 64


class Rows(Payload):
    def __init__(self, finder: Finder, group: Group, model: Model) -> None:
        self._finder, self._ahead_of = finder, group.dense_part_before
        self._peers, self._host = model.lease.peers, model.lease.host_group()
        self._base, self._whole, self._rows = (
            model.routes.new(group.path, group.encoding) for _ in range(3)
        )
        self._shape = finder.weight.shape
        # After a step that touched too many rows, some steps go dense without looking. Every rank
        # saw the same masks, so these agree.
        self._rest_steps, self._next_rest_steps = 0, 0

    def turns(self, bucket: int) -> Sequence[Turn]:
        turns = [Turn(bucket), Turn(LAST)]
        if self._ahead_of is not None:
            turns.insert(0, Turn(self._ahead_of, DENSE_PART, self._dense_part_is_due))
        return turns

    def send(self, bucket: Callable[[], Tensor], factor: float) -> Stages:
        if self._rest_steps:
            yield from self._send_while_resting(bucket, factor)
            return
        base = None
        if self._ahead_of is not None:
            yield (base := self._send_base(factor))
        table = bucket().view(self._shape)
        gathered = self._host.all_gather(packed(self._finder.changed(table)))
        yield None

        masks = Masks(gathered(), len(table))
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
            yield from self._exchange(table, masks.rows_by_rank(), factor)
        else:
            rows = self._on_device(masks.all_rows())
            values = kernels.gather_rows(table.new_empty(len(rows), table.shape[1]), table, rows)
            yield (transfer := self._rows.sum(values, factor))
        if base:
            base.collect(table)
        if touched.in_all and not touched.exchanged(tied):
            transfer.collect(values)
            kernels.scatter_rows(table, rows, values)

    def _dense_part_is_due(self) -> bool:
        return self._finder.dense_part_exists or self._rest_steps > 0

    def _rest(self, steps: int) -> None:
        self._rest_steps, self._finder.idle = steps, steps > 0

    def _send_while_resting(self, bucket: Callable[[], Tensor], factor: float) -> Stages:
        if self._ahead_of is not None:
            yield None
        yield (whole := self._whole.sum(bucket(), factor))
        self._rest(self._rest_steps - 1)
        yield None
        whole.collect(bucket())

    def _send_base(self, factor: float) -> Transfer:
        if (base := self._finder.take_base() if compat.in_backward() else None) is None:
            return self._base.sum(torch.zeros_like(self._finder.weight), factor)
        return self._base.sum(base, factor, in_place=False)

    def _exchange(
        self, table: Tensor, by_rank: list[NDArray[np.intp]], factor: float
    ) -> Generator[Transfer, None, None]:
        counts = list(map(len, by_rank))
        rows = self._on_device(np.concatenate(by_rank)).split(counts)
        own = rows[self._peers.rank]
        values = table.new_zeros(len(counts), max(counts), table.shape[1])
        kernels.gather_rows(values[self._peers.rank, : len(own)], table, own)
        yield (transfer := self._rows.gather(values, factor))
        table.index_fill_(0, own, 0)
        transfer.collect(values)
        # In the order of the ranks, our own included, so that all end with the same bits.
        for theirs, their_values in zip(rows, values, strict=True):
            kernels.scatter_rows(table, theirs, their_values[: len(theirs)], add=True)

    def _on_device(self, numbers: NDArray[np.intp]) -> Tensor:
        rows = torch.from_numpy(numbers)
        if self._peers.device.type == "cpu":
            return rows
        return rows.pin_memory().to(self._peers.device, non_blocking=True)
