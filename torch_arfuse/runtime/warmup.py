"""From the first step to the plan that stays: trace, measure, plan, try.

``Warmup.run`` is a generator that is resumed at the end of each synchronised backward. Every rank
gets there equally often, whatever it does in between, so only there do the ranks talk.
"""

import math
from collections.abc import Collection, Generator, Sequence
from dataclasses import asdict, replace
from itertools import cycle, starmap
from typing import TypeVar

import torch

from ..compat import DdpInternals, label
from ..config import Config
from ..planning import (
    FLAT,
    ROWS,
    BackwardGraph,
    CostModel,
    Gradient,
    Optimal,
    Plan,
)
from ..planning.choice import Problem
from ..planning.plan import ruled_out
from ..planning.rows import DENSE_SHARE, Table
from ..planning.slowdown import fit_slowdown
from ..planning.unmeasured import assumed_cost
from ..trace import Recorder, Step, Tracer
from . import timings, trial
from .admission import TIED_AND_SHARED, Facts
from .decider import Decider
from .groups import GroupError
from .observer import Observer
from .peers import Peers
from .reduction import Reduction
from .tables.watch import candidates

_T = TypeVar("_T")
Steps = Generator[None, Step, _T]

_MEASURED_PAIRS = 6


def first_step(peers: Peers, recorder: Recorder, reduction: Reduction) -> Steps[Step]:
    """Watch one whole step. It sends nothing until its end, so any collective is another's."""
    recorder.watch_gradients(True)
    reduction.hook.hold = True
    step = yield
    if not peers.count(step.forward_end is not None):  # we came in the middle of it
        step = yield
    reduction.hook.hold = False
    return step


class Warmup:
    def __init__(
        self,
        internals: DdpInternals,
        peers: Peers,
        reduction: Reduction,
        observer: Observer,
        config: Config,
        gradients: Sequence[Gradient],
    ) -> None:
        self._internals = internals
        self._module = internals.ddp.module
        self._peers = peers
        self._reduction = reduction
        self._observer = observer
        self._recorder = observer.start()
        self._config = config
        self._gradients = gradients
        self.tracer: Tracer | None = Tracer(self._module, gradients, peers.device.type)
        self._dense_because: dict[str, str] = {}
        self.facts = Facts()
        self.problem: Problem | None = None
        self.trial: trial.Trial | None = None

    def run(self, probed: CostModel | None) -> Steps[Plan]:
        peers, names = self._peers, [gradient.name for gradient in self._gradients]
        first = yield from first_step(peers, self._recorder, self._reduction)
        self.facts = facts = self.facts.after(first, peers, self._internals)
        self._decider = decider = Decider(peers, self._gradients, facts.ddp_layout)
        if not facts.allow_new_groups:
            return decider.ddp_plan("")
        graph = self._end_trace(list(first.ready))
        tied = self._find_tables(graph, facts.shared_backward)
        if self._peers.count(torch.are_deterministic_algorithms_enabled()) or probed is None:
            return self._solve(self._from_estimates(graph, tied))

        self._reduction.use(decider.ddp_groups)
        yield  # the optimizer creates its state
        self._reduction.tables.rehearse(tied, self._recorder.mark_dense_part)
        measured = yield from self._measure()
        graph = measured.calibrate(graph, names)
        tables = self._measured_tables(graph, measured) if tied else []
        if not math.isfinite(graph.backward_s):
            return decider.after_failure("no forward went through the wrapper, to time a step by")
        plan = self._solve(problem := self._from_timings(graph, probed, measured, tables))
        forced = self._config.route != FLAT and self._config.route in plan.routes
        if forced or plan.planner != Optimal.name:
            return plan
        return (yield from self._try(problem, plan, measured.forward_s))

    @property
    def _forced(self) -> str | None:
        return self._config.route if self._config.route in self._reduction.routes.open else None

    def _end_trace(self, order: Sequence[str]) -> BackwardGraph:
        assert self.tracer is not None, "there is one first step"
        with label("trace"):
            graph = self.tracer.graph(order)
        self.close()
        return graph

    def close(self) -> None:
        if self.tracer:
            self.tracer.close()
        self.tracer = None

    def _find_tables(self, graph: BackwardGraph, communicates: bool) -> dict[str, bool]:
        """The tables that may take the rows route, and for each whether it is tied."""
        route, planner = self._config.route, self._config.planner_object
        may_choose = route != FLAT and isinstance(planner, Optimal) and self._peers.size > 1
        if route != ROWS and not may_choose:
            return {}
        tied: dict[str, bool] = self._peers.broadcast(candidates(self._module, graph))
        if communicates:  # the trial must not run what admit would rule out
            self._dense_because = {name: TIED_AND_SHARED for name in tied if tied[name]}
            tied = {name: False for name in tied if name not in self._dense_because}
        try:
            if tied:
                self._reduction.host_group()
        except GroupError as error:
            self._dense_because |= dict.fromkeys(tied, str(error))
            return {}
        return tied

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

    def _measured_tables(self, graph: BackwardGraph, measured: timings.Timings) -> list[Table]:
        touched, reasons = self._reduction.tables.end_rehearsal(self._reduction.host_group())
        tables = [
            Table.of(graph.by_name[name], rows, measured.dense_ready_s.get(name))
            for name, rows in touched.items()
        ]
        crowded = {table.name for table in tables if table.sent_share >= DENSE_SHARE}
        for theirs in self._peers.gather(reasons):
            self._dense_because |= {name: theirs[name] for name in theirs if name in crowded}
        return tables

    def _try(self, problem: Problem, plan: Plan, forward_s: float) -> Steps[Plan]:
        steps: list[Step] = []
        self._observer.watch_transfers()
        for _ in range(trial.MAX_ROUNDS):
            for on_plan in trial.ROUND:
                self._reduction.use(plan.groups if on_plan else self._decider.ddp_groups)
                steps.append((yield))
            self.trial = result = self._judge(problem, plan, steps, forward_s)
            if result.decisive:
                break
        outside_s = timings.pool_outside_s(self._peers, steps[1::2])  # not those on new buckets
        self.problem = problem = replace(problem, graph=replace(problem.graph, outside_s=outside_s))
        on_ddp = steps[3::4]
        self._observer.publish(on_ddp if result.plan_is_slower else steps[1::4], on_ddp)
        choice = problem.ddp if result.plan_is_slower else problem.choice_of(plan)
        return self._decider.decide(lambda: problem.plan(choice, str(result)))

    def _judge(
        self, problem: Problem, plan: Plan, steps: Sequence[Step], forward_s: float
    ) -> trial.Trial:
        """The simulator takes out what a step owes to the size of its inputs."""
        times_s = timings.pool_backward_s(self._peers, steps)
        works, _ = timings.pool_works(self._peers, steps, forward_s)
        for index, (work, on_plan) in enumerate(zip(works, cycle(trial.ROUND))):
            if work != 1 and self._peers.rank == 0:
                side = problem.choice_of(plan) if on_plan else problem.ddp
                times_s[index] -= problem.step_s(side, work) - problem.step_s(side)
        return trial.Trial(**self._peers.broadcast(asdict(trial.Trial.of(times_s))))

    def _from_estimates(self, graph: BackwardGraph, tied: Collection[str]) -> Problem:
        device_type, wire_dtype = self._peers.device.type, self._config.wire_dtype_name
        cost = assumed_cost(device_type, wire_dtype, self._forced or FLAT)
        tables = [Table.estimated(graph.by_name[name], self._peers.size) for name in tied]
        if graph.untraced_because:
            self._dense_because |= dict.fromkeys(tied, "no trace has counted its look-ups")
            tables = []
        problem = self._problem(graph, cost, tables, measured=False)
        note = "no clock was used, because deterministic algorithms are on"
        return replace(problem, notes=[note, *problem.notes])

    def _from_timings(
        self,
        graph: BackwardGraph,
        probed: CostModel,
        measured: timings.Timings,
        tables: Sequence[Table],
    ) -> Problem:
        problem = self._problem(graph, replace(probed, forced=self._forced), tables, measured=True)
        delay = measured.overlap_delay
        cost = fit_slowdown(
            problem.graph, problem.cost, problem.ddp_layout, delay.mean_s, delay.error_s
        )
        return replace(problem, cost=cost, works=measured.works)

    def _problem(
        self, graph: BackwardGraph, cost: CostModel, tables: Sequence[Table], measured: bool
    ) -> Problem:
        return Problem(
            self._config.planner_object,
            graph.sharded(self._reduction.sharded_names()),
            cost,
            self._decider.ddp_layout,
            measured,
            tables,
            force_rows=self._config.route == ROWS,
            dense_because=self._dense_because,
            notes=list(starmap(ruled_out, self._reduction.routes.closed_because.items())),
        )

    def _solve(self, problem: Problem) -> Plan:
        """Every rank keeps the problem, for its report."""
        plan = self._decider.decide(lambda: problem.plan(problem.choose()))
        self.problem = problem if plan.predicted_step_s else None
        return plan
