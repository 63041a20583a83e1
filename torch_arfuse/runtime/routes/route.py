"""What every route offers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

# Smaller chunks fill a pipeline sooner; larger ones pay less latency.
_CHUNKS = 8
_CHUNK_BYTES = {"cpu": (2**19, 2**21), "cuda": (2**22, 2**25)}


class InFlight(Protocol):
    def wait(self) -> object:
        """On CUDA the current stream waits, and the host does not."""


class Route(Protocol):
    def launch(self, tensor: Tensor) -> InFlight:
        """Start to sum ``tensor`` over the ranks in place, after the current stream's work."""


@dataclass
class Pending:
    wait: Callable[[], object]
    message: Tensor
    """Kept, so that the allocator cannot recycle it under another stream."""


def chunks_of(tensor: Tensor, multiple: int) -> list[Tensor]:
    """Flat pieces for a pipeline. All but the last have a multiple of ``multiple`` elements."""
    smallest, largest = _CHUNK_BYTES[tensor.device.type]
    elements = min(largest, max(smallest, tensor.nbytes // _CHUNKS)) // tensor.itemsize
    # Through .data: like an allreduce, we leave the version that the gradients share as it is.
    return list(tensor.data.view(-1).split(max(1, elements // multiple) * multiple))
