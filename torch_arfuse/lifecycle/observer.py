"""When a model's steps are timed: while it plans, and in the windows that the user asks for."""

import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from ..comm import Transfer
from ..comm.peers import Peers
from ..compat import DdpInternals
from ..engine import Engine
from ..planning.schedule import Schedule
from ..trace import Clock, Recorder, Step
from .recording import TransferWatch, Windows


class Observer:
    def __init__(
        self, internals: DdpInternals, peers: Peers, engine: Engine, windows: Windows
    ) -> None:
        self._internals = internals
        self._peers = peers
        self._engine = engine
        self.recorder: Recorder | None = None
        self._watch: TransferWatch | None = None
        self._windows = windows
        self._step_count = 0
        self._skip = self._wanted = 0
        self._window: list[Step] = []

    def start(self) -> Recorder:
        self.stop()
        self._engine.listener = weakref.proxy(self)
        self.recorder = recorder = Recorder(
            dict(zip(self._internals.names, self._internals.parameters, strict=True)),
            Clock(self._peers.device),
        )
        # The parameters may outlive their wrapper.
        self._unwatch = weakref.finalize(self._internals.ddp, recorder.watch_gradients, False)
        return recorder

    def watch_transfers(self, on: bool = True) -> None:
        assert self.recorder is not None, "start comes first"
        self._watch = TransferWatch(self._peers, self.recorder.step) if on else None

    def compute_ended(self) -> None:
        if self.recorder:
            self.recorder.mark_compute_end()

    def launched(self, group: int, label: str, transfer: Transfer) -> None:
        if self._watch:
            self._watch.launched(group, label, transfer)

    def holding_up(self) -> AbstractContextManager[None]:
        return self._watch.holding_up() if self._watch else nullcontext()

    def collected(self) -> None:
        if self._watch:
            self._watch.count_bytes()

    def schedules(self, steps: Sequence[Step]) -> list[Schedule]:
        assert self._watch is not None, "the steps' transfers were watched"
        return self._watch.schedules(steps)

    def stop(self) -> None:
        if self.recorder:
            self._unwatch()
        self._engine.listener = self.recorder = self._watch = None
        self._window = []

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
        if recorder := self.recorder:
            self._window.append(recorder.end_step())
            recorder.begin_step()
            if len(self._window) == self._wanted:
                self.publish(self.schedules(self._window))
                self._wanted = 0
                self.stop()
        else:
            self._skip_step()

    def after_unseen_step(self, is_settled: bool) -> None:
        """Count a step that ran with no hook, so that it could not be timed."""
        self.count_step()
        if self.recorder:
            self.recorder.begin_step()
        elif is_settled:
            self._skip_step()

    def _skip_step(self) -> None:
        if self._wanted:
            self._skip -= 1
            self.open_window_if_due()
