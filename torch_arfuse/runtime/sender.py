"""What takes one of DDP's buckets to the other ranks and back, step after step."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from .. import kernels
from .routes import InFlight, Route


class Sender(ABC):
    """Every rank makes the same calls on its senders, in the same order."""

    launched: Callable[[], object] | None = None
    """Waits for the transfer that the latest call started, and does nothing else."""

    @abstractmethod
    def send(self, bucket: Tensor, factor: float) -> None:
        """Start to sum ``factor`` times the bucket."""

    def follow_up(self, bucket: Tensor, factor: float) -> None:  # noqa: B027
        """Every bucket has been sent: launch whatever had to wait for an answer."""

    @abstractmethod
    def collect(self, bucket: Tensor) -> None:
        """Wait, and leave the result where it belongs."""


def on_the_wire(dtype: torch.dtype, wire_dtype: torch.dtype | None) -> torch.dtype:
    return dtype if wire_dtype is None or wire_dtype.itemsize >= dtype.itemsize else wire_dtype


class WholeSender(Sender):
    """Sums the whole bucket over a route, in place unless it travels in a narrower dtype."""

    def __init__(self, route: Route, wire_dtype: torch.dtype | None) -> None:
        self._route = route
        self._wire_dtype = wire_dtype
        self._wire: Tensor | None = None
        self._in_flight: InFlight | None = None

    def send(self, bucket: Tensor, factor: float) -> None:
        dtype = on_the_wire(bucket.dtype, self._wire_dtype)
        if bucket.is_sparse:
            message = bucket.mul_(factor)
        elif dtype == bucket.dtype:
            message = kernels.scale_(bucket, factor)
        else:
            # Kept from step to step: the allocator cannot recycle it under a running collective.
            if self._wire is None:
                self._wire = torch.empty_like(bucket, dtype=dtype)
            message = kernels.scale_cast(self._wire, bucket, factor)
        self._in_flight = self._route.launch(message)
        self.launched = self._in_flight.wait

    def collect(self, bucket: Tensor) -> None:
        assert self._in_flight is not None, "every bucket is sent before any is collected"
        self._in_flight.wait()
        self._in_flight = None
        if self._wire is not None:
            kernels.scale_cast(bucket, self._wire)
