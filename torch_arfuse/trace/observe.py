"""The device's clock, and the description of a real parameter."""

import time
from typing import Any

import torch
from torch import Tensor

from ..planning import Gradient

Mark = Any
"""A point in time: a float on the CPU, an event on CUDA."""


class Clock:
    """Time as the device sees it. Marking never makes the host wait; reading may."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def mark(self) -> Mark:
        if self._device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def between_s(self, start: Mark, end: Mark) -> float:
        if self._device.type != "cuda":
            return float(end - start)
        start.synchronize()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3


def describe(name: str, parameter: Tensor, sparse: bool = False) -> Gradient:
    dtype = dtype_name(parameter.dtype)
    return Gradient(name, tuple(parameter.shape), dtype, parameter.nbytes, sparse)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
