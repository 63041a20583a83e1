"""The comm hook: a bucket's way from DDP to a route and back.

The hook scales and launches on backward's stream. One callback at the end of backward, just
before DDP's own, waits for the groups in order on the caller's stream. So we own no stream, no
Python runs on the backend's threads, and on CUDA the host never waits.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from .. import compat, kernels
from ..planning import FLAT
from .routes import InFlight, Route


@dataclass
class _Transfer:
    route: Route
    bucket: Tensor
    wire: Tensor
    """The bucket itself, unless it travels in a narrower dtype."""
    result: Future[Tensor]
    in_flight: InFlight | None = None


class GroupHook:
    def __init__(self, routes: Mapping[str, Route], wire_dtype: torch.dtype | None) -> None:
        self._routes = routes
        self._wire_dtype = wire_dtype
        self._group_routes: Sequence[str] = ()
        self._wires: dict[int, Tensor] = {}
        self._transfers: list[_Transfer] = []
        self.hold = False
        """Launch nothing until the last bucket, so that backward can be timed undisturbed."""

    def use(self, group_routes: Sequence[str]) -> None:
        """Start on new buckets. With no routes given, all go flat."""
        self._group_routes = group_routes
        self._wires.clear()

    def send(
        self, bucket: dist.GradBucket, factor: float, when_done: Callable[[], None]
    ) -> Future[Tensor]:
        """Sum ``factor`` times the bucket. ``when_done`` runs after DDP finishes backward."""
        index, buffer = bucket.index(), bucket.buffer()
        route = self._routes[self._group_routes[index] if self._group_routes else FLAT]
        transfer = _Transfer(route, buffer, self._wire(index, buffer), Future())
        self._transfers.append(transfer)
        if not bucket.is_last():
            if not self.hold:
                self._launch(transfer, factor)
            return transfer.result

        transfers, self._transfers = self._transfers, []
        for waiting in transfers:
            if waiting.in_flight is None:
                self._launch(waiting, factor)

        def finish() -> None:
            self._collect(transfers)
            compat.at_end_of_backward(when_done)

        if compat.in_backward():
            compat.at_end_of_backward(finish)
        else:  # a rank that has joined sends zeros, with no backward around them
            self._collect(transfers)
        return transfer.result

    def _wire(self, index: int, buffer: Tensor) -> Tensor:
        dtype = self._wire_dtype
        if dtype is None or dtype.itemsize >= buffer.itemsize or buffer.is_sparse:
            return buffer
        # Kept from step to step: the allocator cannot recycle it under a running collective.
        if index not in self._wires:
            self._wires[index] = torch.empty_like(buffer, dtype=dtype)
        return self._wires[index]

    @staticmethod
    def _launch(transfer: _Transfer, factor: float) -> None:
        if transfer.bucket.is_sparse:
            transfer.bucket.mul_(factor)
        elif transfer.wire is transfer.bucket:
            kernels.scale_(transfer.bucket, factor)
        else:
            kernels.scale_cast(transfer.wire, transfer.bucket, factor)
        transfer.in_flight = transfer.route.launch(transfer.wire)

    @staticmethod
    def _collect(transfers: Sequence[_Transfer]) -> None:
        for transfer in transfers:
            assert transfer.in_flight is not None, "every group is launched by the last bucket"
            transfer.in_flight.wait()
            if transfer.wire is not transfer.bucket:
                kernels.scale_cast(transfer.bucket, transfer.wire)
            transfer.result.set_result(transfer.bucket)
