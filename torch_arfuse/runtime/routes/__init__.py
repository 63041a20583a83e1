"""Routes: the ways in which a group can travel. The probe times each, and so prices it."""

from typing import Protocol

import torch.distributed as dist
from torch import Tensor

from ...planning import FLAT
from .flat import FlatRoute


class InFlight(Protocol):
    def wait(self) -> object:
        """On CUDA the current stream waits, and the host does not."""


class Route(Protocol):
    def launch(self, tensor: Tensor) -> InFlight:
        """Start to sum ``tensor`` over the ranks in place, after the current stream's work."""


def available_routes(group: dist.ProcessGroup) -> dict[str, Route]:
    return {FLAT: FlatRoute(group)}
