"""From the first step to the plan that stays: trace, measure, plan, try.

``Warmup.run`` is a generator that is resumed at the end of each synchronised backward. Every rank
gets there equally often, whatever it does in between, so only there do the ranks talk.
"""

import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch

from ..config import Config
from ..planning import (
    BackwardGraph,
    CostModel,
    Gradient,
    Group,
    Layout,
    Optimal,
    Parameter,
    Plan,
    plan_file,
)
from ..planning.simulator import simulate
from ..planning.slowdown import fit_slowdown
from ..planning.unmeasured import assumed_cost, safest_layout
from ..trace import Capture, Recorder, Step, observed_graph
from . import timings, trial
from .estimate import Difference
from .log import logger, one_line
from .peers import Peers
from .reduction import Reduction

_T = TypeVar("_T")
Steps = Generator[None, Step, _T]

_MEASURED_PAIRS = 6


class Warmup:
    def __init__(
        self,
        peers: Peers,
        reduction: Reduction,
        recorder: Recorder,
        config: Config,
        gradients: Sequence[Gradient],
    ) -> None:
        self._peers = peers
        self._reduction = reduction
        self._recorder = recorder
        self._config = config
        self._gradients = gradients
        self._capture: Capture | None = None
        self._untraced_because = ""
        self._ddp_layout: Layout = ()
        self.graph: BackwardGraph | None = None
        self.cost: CostModel | None = None
        self.trial: trial.Trial | None = None

    def take_inputs(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if self.graph is None and not self._untraced_because:
            try:
                self._capture = Capture(args, kwargs)
            except Exception as error:
                self._untraced_because = one_line(error)

    def trace(self, module: torch.nn.Module) -> None:
        """On every rank, in case the model's forward expects its peers to run it too."""
        capture, self._capture = self._capture, None
        if capture is not None:
            try:
                self.graph = capture.graph(module, self._gradients)
            except Exception as error:
                logger.debug("rank %d: tracing failed", self._peers.rank, exc_info=True)
                self._untraced_because = one_line(error)

    def run(self, probed: CostModel | None) -> Steps[Plan]:
        self._recorder.watch_gradients(True)
        first = yield  # on DDP's own reducer
        self.graph = self.graph or observed_graph(
            self._gradients,
            list(first.ready),
            self._peers.device.type,
            self._untraced_because or "this rank ran no forward",
        )
        self._ddp_layout = tuple(map(tuple, self._peers.broadcast(self._reduction.ddp_layout())))
        if self._peers.count(torch.are_deterministic_algorithms_enabled()) or probed is None:
            return self._decide(self._plan_from_estimates)

        self._reduction.use(self._ddp_layout)
        yield  # the optimizer creates its state
        measured = yield from self._measure()
        self.graph = measured.calibrate(self.graph, [g.name for g in self._gradients])
        plan = self._decide(lambda: self._plan_from_timings(probed, measured.overlap_delay))
        if plan.planner != Optimal.name:
            return plan
        return (yield from self._try(plan))

    def _measure(self) -> Steps[timings.Timings]:
        """Steps that send nothing until the end give the ready times; the rest, the slow-down."""
        quiet, overlapped = [], []
        for _ in range(_MEASURED_PAIRS):
            self._reduction.hook.hold = True
            quiet.append((yield))
            self._reduction.hook.hold = False
            overlapped.append((yield))
        self._recorder.watch_gradients(False)
        names = [gradient.name for gradient in self._gradients]
        return timings.pool_timings(self._peers, names, quiet, overlapped)

    def _try(self, plan: Plan) -> Steps[Plan]:
        steps: list[Step] = []
        for _ in range(trial.MAX_ROUNDS):
            for on_plan in trial.ROUND:
                if on_plan:
                    self._reduction.use(plan.layout, plan.routes)
                else:
                    self._reduction.use(self._ddp_layout)
                steps.append((yield))
            result = trial.Trial.of(timings.pool_backward_s(self._peers, steps))
            if self._peers.broadcast(result.decisive):
                break
        self.trial = result
        assert self.graph is not None, "set by the first step"
        outside_s = timings.pool_outside_s(self._peers, steps[1::2])  # not those on new buckets
        self.graph = replace(self.graph, outside_s=outside_s)
        winner = self._ddp_layout if result.plan_is_slower else plan.layout
        return self._decide(lambda: self._priced(winner, str(result)))

    def _decide(self, choose: Callable[[], Plan]) -> Plan:
        """Rank 0 chooses for all. If it fails, training goes on with DDP's layout."""
        message = None
        if self._peers.rank == 0:
            try:
                plan = choose()
            except Exception as error:
                logger.warning("torch_arfuse: planning failed", exc_info=True)
                plan = Plan(
                    tuple(map(Group, self._ddp_layout)),
                    {gradient.name: Parameter.of(gradient) for gradient in self._gradients},
                    "ddp",
                    notes=(f"planning failed ({one_line(error)})",),
                )
            message = plan_file.to_json(plan)
        return plan_file.from_json(self._peers.broadcast(message))

    def _plan_from_estimates(self) -> Plan:
        assert self.graph is not None, "set by the first step"
        planner = self._config.planner_object
        self.cost = assumed_cost(self._peers.device.type, self._config.wire_dtype_name)
        if isinstance(planner, Optimal):
            layout = safest_layout(planner, self.graph, self.cost, self._ddp_layout)
        else:
            layout = planner.layout(self.graph, self.cost)
        note = "no clock was used, because deterministic algorithms are on"
        return replace(self._priced(layout, note), measured=False)

    def _plan_from_timings(self, probed: CostModel, delay: Difference) -> Plan:
        assert self.graph is not None, "set by the first step"
        if not math.isfinite(self.graph.backward_s):
            raise RuntimeError("no forward went through the wrapper, so no step could be timed")
        self.cost = fit_slowdown(self.graph, probed, self._ddp_layout, delay.mean_s, delay.error_s)
        plan = self._priced(self._config.planner_object.layout(self.graph, self.cost))
        # DDP's layout need not be a cutting of the ready order, so the search may not cover it.
        if plan.planner == Optimal.name and (plan.predicted_step_s or 0) >= plan.baselines["ddp"]:
            return self._priced(self._ddp_layout)
        return plan

    def _priced(self, layout: Layout, *notes: str) -> Plan:
        assert self.graph is not None and self.cost is not None, "set before any plan is priced"
        if because := self.graph.untraced_because:
            notes += (f"not traced ({because}), so planned from the observed order",)
        planner = self._config.planner_object.name
        if layout == self._ddp_layout and planner == Optimal.name:
            planner = "ddp"
        ddp_s = simulate(self.graph, self.cost, self._ddp_layout).step_s
        plan = Plan.priced(layout, planner, self.graph, self.cost)
        return replace(plan, baselines={"ddp": ddp_s}, measured=True, notes=notes)
