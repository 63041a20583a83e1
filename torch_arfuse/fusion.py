"""``model.fusion``: a model's life cycle, and what the user can ask of it."""

import logging
from collections.abc import Iterator
from dataclasses import replace

from .encodings import ENCODINGS
from .lifecycle.life import LifeCycle, State
from .log import announce
from .planning import BackwardGraph, CostModel, Plan
from .report import Report
from .report.settling import Settling

_LONGEST_WINDOW = 1000


class Fusion(LifeCycle):
    """Made by ``FusedDDP`` and ``attach``, on every rank at once."""

    _settling: Settling | None = None

    @property
    def graph(self) -> BackwardGraph | None:
        """The one that the plan was made from."""
        return self._problem.graph if self._problem else None

    @property
    def cost(self) -> CostModel | None:
        return self._problem.cost if self._problem else None

    def record(self, steps: int = 10, skip: int = 0) -> None:
        """Time ``steps`` settled steps for the report, after ``skip`` of them. Local."""
        if not (type(steps) is type(skip) is int and 0 < steps <= _LONGEST_WINDOW and skip >= 0):
            raise ValueError(
                f"record takes 1 to {_LONGEST_WINDOW} steps and a skip from 0, "
                f"not {steps!r} and {skip!r}"
            )
        if self.active:
            self._catch_up()
            self._watcher.ask_for_window(steps, skip)
            if self._state is State.SETTLED:
                self._watcher.open_window_if_due()

    def report(self, quiet: bool = False) -> Report:
        """Where the step's time goes. Prints it unless ``quiet``. Local."""
        report = self._measured()
        if self._problem and report.plan.groups:
            report = report.priced(self._problem)
        if not quiet:
            print(report)
        return report

    def _conclude(self, plan: Plan, is_saved: bool) -> None:
        extension = self.extension.name if self.extension else None
        self._settling = Settling.of(plan, self.config, self.trial, is_saved, extension)
        if self.peers.rank == 0:
            slow = f" Kernels: {self.kernels}." if self.kernels.reason else ""
            announce(logging.INFO, self._measured().verdict + slow)

    def _measured(self) -> Report:
        """Return the report without its predictions, which take a search."""
        plan = self.plan or Plan((), {}, "ddp")
        recorded, recorded_ddp = self._windows.collect() if plan.groups else ({}, {})
        return Report(
            plan,
            self.topology,
            tuple(self._remarks(bool(recorded))),
            recorded=recorded,
            recorded_ddp=recorded_ddp,
            trial_saved_s=self.trial.saved_s if self.trial else None,
            settling=self._present_settling(plan),
            device_type=self._device.type,
        )

    def _present_settling(self, plan: Plan) -> Settling:
        if not self.active:
            closed = "running as stock DDP, because the fusion was closed"
            return Settling(stock=closed if plan.groups else plan.notes[0])
        if self._state is not State.SETTLED or self._settling is None:
            return Settling(
                untried="Still checking the saved plan" if self.plan else "Still planning"
            )
        because = self._unused_codes | self._routes.closed_because
        unused = {n: because[n] for n in ENCODINGS if n in because and n not in plan.choices}
        settling = replace(self._settling, unused=unused)
        if plan.groups != settling.groups:
            cause = self.extension.name if self.extension else "a CUDA graph"
            return replace(settling, trial=None, untried=f"The plan was changed for {cause}")
        return settling

    def _remarks(self, recorded: bool) -> Iterator[str]:
        if self.active:
            place = "bucket views" if self.engine.views else "copies"
            yield f"On this rank, kernels: {self.kernels}; gradients: {place}."
            if self.plan and self.plan.groups and not recorded:
                yield "For measured times and bytes, call fusion.record() and train on."
        yield from self.extension.remarks() if self.extension else ()
