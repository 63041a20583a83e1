"""The rows route: a table sends only the rows that some rank touched.

1. A tied table first allreduces a *base*: its gradient so far, when the output head's part exists.
   An untied table's base is zero, and is not sent.
2. When the gradient is complete, the hosts tell each other which rows differ from their base.
3. Those rows are summed with their final values. The others are the sum of the bases.

This is exact for any base and any use of the weight: the unexpected only changes more rows.
"""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ... import compat, kernels
from ...planning.rows import DENSE_SHARE
from ..groups import Communicator
from ..peers import Peers
from ..sender import Sender, WholeSender, on_the_wire
from ..tables.finder import Finder
from ..tables.masks import Masks, packed
from .route import InFlight, Pending, Route

_LONGEST_REST_STEPS = 64


class RowSender(Sender):
    def __init__(
        self,
        finder: Finder,
        peers: Peers,
        host: Communicator,
        route: Route,
        wire_dtype: torch.dtype | None,
    ) -> None:
        self.finder = finder
        self._peers = peers
        self._host = host
        self._route = route
        self._whole = WholeSender(route, wire_dtype)
        self._shape = finder.weight.shape
        self._wire_dtype = on_the_wire(finder.weight.dtype, wire_dtype)
        self._base: tuple[Tensor, InFlight] | None = None
        self._masks: Callable[[], Tensor] | None = None
        self._unpack: Callable[[Tensor], object] | None = None
        # After a step that touched too many rows, some steps go dense without looking. Every rank
        # saw the same masks, so these agree.
        self._rest_steps, self._next_rest_steps = 0, 0

    @property
    def dense_part_is_due(self) -> bool:
        return self.finder.dense_part_exists or self._base is not None or self._rest_steps > 0

    def send_dense_part(self, factor: float) -> None:
        if self._base is not None or self._rest_steps:
            return
        wire = self._new(len(self.finder.weight))
        base = self.finder.take_base() if compat.in_backward() else None
        if base is None:
            wire.zero_()
        else:
            kernels.scale_cast(wire, base, factor)
        self._base = wire, self._route.launch(wire)
        self.launched = self._base[1].wait

    def send(self, bucket: Tensor, factor: float) -> None:
        if self._rest_steps:
            self._send_whole(bucket, factor)
        else:
            self._masks = self._host.all_gather(packed(self.finder.changed(self._table(bucket))))

    def follow_up(self, bucket: Tensor, factor: float) -> None:
        if self._masks is None:
            self._rest_steps -= 1
        else:
            masks, self._masks = Masks(self._masks(), self._shape[0]), None
            self._send_rows(bucket, masks, factor)
        self.finder.idle = self._rest_steps > 0

    def collect(self, bucket: Tensor) -> None:
        unpack, self._unpack = self._unpack, None
        base, self._base = self._base, None
        if base is not None:
            base[1].wait()
            if unpack is not None:
                kernels.scale_cast(self._table(bucket), base[0])
        if unpack is None:
            self._whole.collect(bucket)
        else:
            unpack(self._table(bucket))

    def _send_whole(self, bucket: Tensor, factor: float) -> None:
        self._whole.send(bucket, factor)
        self.launched, self._whole.launched = self._whole.launched, None

    def _send_rows(self, bucket: Tensor, masks: Masks, factor: float) -> None:
        touched, tied = masks.touched(), self._base is not None
        if touched.sent_rows(tied) >= DENSE_SHARE * self._shape[0]:
            self._send_whole(bucket, factor)
            self._rest_steps = self._next_rest_steps
            self._next_rest_steps = min(_LONGEST_REST_STEPS, 2 * self._rest_steps + 1)
            return
        self._next_rest_steps = 0
        if not touched.in_all:
            self._unpack = lambda table: None
        elif touched.exchanged(tied):
            self._exchange(self._table(bucket), masks.rows_by_rank(), factor)
        else:
            self._all_reduce(self._table(bucket), masks.all_rows(), factor)

    def _all_reduce(self, table: Tensor, numbers: NDArray[np.intp], factor: float) -> None:
        rows = self._on_device(numbers)
        wire = kernels.gather_rows(self._new(len(rows)), table, rows, factor)
        in_flight = self._route.launch(wire)
        self.launched = in_flight.wait

        def unpack(table: Tensor) -> None:
            in_flight.wait()
            kernels.scatter_rows(table, rows, wire)

        self._unpack = unpack

    def _exchange(self, table: Tensor, by_rank: list[NDArray[np.intp]], factor: float) -> None:
        counts = list(map(len, by_rank))
        rows = self._on_device(np.concatenate(by_rank)).split(counts)
        own = rows[self._peers.rank]
        wire, wires = self._new(max(counts)), self._new(len(counts) * max(counts))
        kernels.gather_rows(wire[: len(own)], table, own, factor)
        work = compat.all_gather_single(wires, wire, group=self._peers.group, async_op=True)
        in_flight = Pending(work.wait, wire)
        self.launched = in_flight.wait

        def unpack(table: Tensor) -> None:
            table.index_fill_(0, own, 0)
            in_flight.wait()
            # In the order of the ranks, our own included, so that all end with the same bits.
            for theirs, values in zip(rows, wires.chunk(len(rows)), strict=True):
                kernels.scatter_rows(table, theirs, values[: len(theirs)], add=True)

        self._unpack = unpack

    def _table(self, bucket: Tensor) -> Tensor:
        return bucket.view(self._shape)

    def _new(self, rows: int) -> Tensor:
        return torch.empty(rows, self._shape[1], dtype=self._wire_dtype, device=self._peers.device)

    def _on_device(self, numbers: NDArray[np.intp]) -> Tensor:
        rows = torch.from_numpy(numbers)
        if self._peers.device.type == "cpu":
            return rows
        return rows.pin_memory().to(self._peers.device, non_blocking=True)
