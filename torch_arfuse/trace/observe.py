"""Watching real steps: the order of the gradients, and when each one exists."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..compat import find_tensors, not_compiled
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


@dataclass
class Step:
    """One synchronised step. On a rank that has joined, the marks in the middle stay None."""

    start: Mark
    forward_start: Mark = None
    input_shapes: tuple[torch.Size, ...] = ()
    forward_end: Mark = None
    ready: dict[str, Mark] = field(default_factory=dict)
    """In the order observed."""
    repeats: bool = False
    """Whether some gradient came more than once."""
    stage_ready: dict[str, Mark] = field(default_factory=dict)
    """For each gradient with a stage that could be sent ahead, when that stage could start."""
    compute_end: Mark = None
    end: Mark = None


class Recorder:
    """Marks the step in progress, until closed."""

    def __init__(self, parameters: Mapping[str, Tensor], clock: Clock) -> None:
        self._clock = clock
        self._parameters = parameters
        self._handles: list[Any] = []
        self._step = Step(clock.mark())

    def watch_gradients(self, on: bool) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles = [
            parameter.register_post_accumulate_grad_hook(partial(self._mark_ready, name))
            for name, parameter in self._parameters.items()
            if on and parameter.requires_grad
        ]

    def step(self) -> Step:
        return self._step

    def begin_step(self) -> None:
        self._step = Step(self._clock.mark())

    def mark_forward_start(self, inputs: object) -> None:
        self._step.input_shapes = tuple(t.shape for t in find_tensors(inputs) if not t.is_nested)
        self._step.forward_start = self._clock.mark()

    def mark_forward_end(self) -> None:
        self._step.repeats = False
        self._step.ready.clear()  # those were from backwards under no_sync
        self._step.forward_end = self._clock.mark()

    def mark_stage_ready(self, name: str) -> None:
        self._step.stage_ready[name] = self._clock.mark()

    def mark_compute_end(self) -> None:
        if self._step.forward_end is not None:
            self._step.compute_end = self._clock.mark()

    def end_step(self) -> Step:
        self._step.end = self._clock.mark()
        return self._step

    @not_compiled
    def _mark_ready(self, name: str, parameter: Tensor) -> None:
        self._step.repeats |= name in self._step.ready
        self._step.ready[name] = self._clock.mark()


def describe(name: str, parameter: Tensor, sparse: bool = False) -> Gradient:
    dtype = dtype_name(parameter.dtype)
    return Gradient(name, tuple(parameter.shape), dtype, parameter.nbytes, sparse)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
