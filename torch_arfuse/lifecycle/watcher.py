"""Timing a model's steps: while it plans, and in the windows that the user asks for."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ..comm import Transfer
from ..comm.lanes import Lane, new_lane
from ..compat import DdpInternals, find_tensors, not_compiled
from ..engine import Engine
from ..planning.schedule import Schedule, Span
from ..trace import Clock, Mark
from .recording import Windows


@dataclass
class StepTimes:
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
    transfers: list[tuple[int, str, Mark, Callable[[], Mark]]] = field(default_factory=list)
    """The group, the stage's label, the launch, and what waits for the end."""
    sent_bytes: list[float] = field(default_factory=list)
    held_up: list[tuple[Mark, Mark]] = field(default_factory=list)
    """When sending and waiting have held backward up."""
    compute_end: Mark = None
    end: Mark = None


class Watcher:
    """Between ``start`` and ``stop``, it listens to the engine and marks the step in progress."""

    def __init__(self, internals: DdpInternals, engine: Engine, windows: Windows) -> None:
        self._internals, self._engine, self._windows = internals, engine, windows
        self._device = engine.model.lease.peers.device
        self._clock = Clock(self._device)
        self.is_on = False
        self._step = StepTimes(None)
        self._handles: list[RemovableHandle] = []
        self._lane: Lane | None = None
        """Waits for each transfer, so that backward does not. None if they are not timed."""
        self._uncounted: list[tuple[StepTimes, Transfer]] = []
        self._step_count = self._skip = self._wanted = 0
        self._window: list[StepTimes] = []

    def start(self) -> None:
        self.stop()
        self.is_on, self._engine.listener = True, weakref.proxy(self)
        # The parameters may outlive their wrapper.
        self._unwatch = weakref.finalize(self._internals.ddp, self.watch_gradients, False)
        self.begin_step()

    def stop(self) -> None:
        if self.is_on:
            self._unwatch()
        self.is_on, self._engine.listener, self._window = False, None, []
        self.watch_transfers(False)

    def watch_gradients(self, on: bool) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles = [
            parameter.register_post_accumulate_grad_hook(partial(self._mark_ready, name))
            for name, parameter in zip(
                self._internals.names, self._internals.parameters, strict=True
            )
            if on and parameter.requires_grad
        ]

    def watch_transfers(self, on: bool = True) -> None:
        self._lane, self._uncounted = new_lane(self._device) if on else None, []

    def begin_step(self) -> None:
        self._step = StepTimes(self._clock.mark())

    def mark_forward_start(self, inputs: object) -> None:
        self._step.input_shapes = tuple(t.shape for t in find_tensors(inputs) if not t.is_nested)
        self._step.forward_start = self._clock.mark()

    def mark_forward_end(self) -> None:
        self._step.repeats = False
        self._step.ready.clear()  # those were from backwards under no_sync
        self._step.forward_end = self._clock.mark()

    def mark_stage_ready(self, name: str) -> None:
        self._step.stage_ready[name] = self._clock.mark()

    @not_compiled
    def _mark_ready(self, name: str, parameter: Tensor) -> None:
        self._step.repeats |= name in self._step.ready
        self._step.ready[name] = self._clock.mark()

    def launched(self, group: int, label: str, transfer: Transfer) -> None:
        if self._lane:
            clock, launch, wait = self._clock, self._clock.mark(), transfer.wait
            self._lane.follow_caller()
            end = self._lane.submit(lambda: (wait(), clock.mark())[1])
            self._step.transfers.append((group, label, launch, end))
            self._uncounted.append((self._step, transfer))

    def compute_ended(self) -> None:
        if self._step.forward_end is not None:
            self._step.compute_end = self._clock.mark()

    @contextlib.contextmanager
    def holding_up(self) -> Iterator[None]:
        start = self._lane and self._clock.mark()
        yield
        if start is not None:
            self._step.held_up.append((start, self._clock.mark()))

    def collected(self) -> None:
        """Count what the transfers, which have ended, have sent, and let their buffers go."""
        for step, transfer in self._uncounted:
            step.sent_bytes.append(transfer.sent_bytes() * transfer.link_share)
        self._uncounted = []

    def end_step(self) -> StepTimes:
        self._step.end = self._clock.mark()
        return self._step

    def schedules(self, steps: Sequence[StepTimes]) -> list[Schedule]:
        """Return the times of those steps in which this rank ran backward."""
        timed = (step for step in steps if step.compute_end is not None and step.held_up)
        return [_schedule(self._clock, step) for step in timed]

    def count_step(self) -> None:
        self._step_count += 1

    def publish(self, steps: list[Schedule], on_ddp: Sequence[Schedule] = ()) -> None:
        self._windows.publish(self._step_count, steps, on_ddp)

    def ask_for_window(self, steps: int, skip: int) -> None:
        self._wanted, self._skip = steps, skip

    def open_window_if_due(self) -> None:
        if self._wanted and not self._skip:
            self.start()
            self.watch_transfers()
        else:
            self.stop()

    def after_settled_step(self) -> None:
        if self.is_on:
            self._window.append(self.end_step())
            self.begin_step()
            if len(self._window) == self._wanted:
                self.publish(self.schedules(self._window))
                self._wanted = 0
                self.stop()
        else:
            self._skip_step()

    def after_unseen_step(self, is_settled: bool) -> None:
        """Count a step that ran with no hook, so that it could not be timed."""
        self.count_step()
        if self.is_on:
            self.begin_step()
        elif is_settled:
            self._skip_step()

    def _skip_step(self) -> None:
        if self._wanted:
            self._skip -= 1
            self.open_window_if_due()


def _schedule(clock: Clock, step: StepTimes) -> Schedule:
    """As in the simulator, a transfer starts when the one before it has ended."""

    def at_s(mark: object) -> float:
        return clock.between_s(step.forward_end, mark)

    spans, free_s, end_s = [], 0.0, at_s(step.held_up[-1][1])
    for (group, label, launch, end), sent_bytes in zip(
        step.transfers, step.sent_bytes, strict=True
    ):
        if at_s(launch) < 0:  # in a backward that raised, or while this rank had joined
            continue
        start_s = max(free_s, at_s(launch))
        free_s = max(start_s, min(end_s, at_s(end())))
        spans.append(Span(group, label, at_s(launch), start_s, free_s, sent_bytes))
    # Backward may compute on between the last bucket and the wait, and DDP copies after it.
    exposed_s = sum(clock.between_s(a, b) for a, b in step.held_up if at_s(a) >= 0)
    outside_s = clock.between_s(step.start, step.end) - end_s
    return Schedule(tuple(spans), end_s - exposed_s, end_s, outside_s)
