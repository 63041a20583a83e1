"""From the first step to the plan that stays: trace, measure, plan, try.

``Warmup.run`` is a generator. It yields an order for the next step, and is resumed with that step
at the end of its synchronised backward. Every rank gets there equally often, whatever it does in
between, so only there do the ranks talk.
"""

import math
from collections.abc import Generator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import cycle, starmap
from typing import TypeVar

import torch
from torch import Tensor

from ..comm.peers import Peers
from ..compat import DdpInternals, label
from ..config import Config
from ..encodings import Cast, Encoding
from ..engine import Engine, Mode
from ..planning import FLAT, RAW, BackwardGraph, CostModel, Gradient, Group, Optimal, Plan
from ..planning.choice import Problem
from ..planning.plan import ruled_out
from ..planning.schedule import Schedule
from ..planning.slowdown import fit_slowdown
from ..planning.stages import Offer
from ..planning.unmeasured import assumed_cost
from ..probing.codes import measured_shares, sample_of, unpriced
from ..trace import Recorder, Step, Tracer
from . import timings, trial
from .admission import Facts, admit_offer
from .decider import Decider
from .observer import Observer

_MEASURED_PAIRS = 4
_REPORTED_STEPS = 2


@dataclass(frozen=True)
class Order:
    """How the next step is to run."""

    groups: Sequence[Group] | None = None
    """None keeps the present ones."""
    mode: Mode = Mode.WATCHED


_T = TypeVar("_T")
Steps = Generator[Order, Step, _T]


def first_step(peers: Peers, recorder: Recorder) -> Steps[Step]:
    """Watch one whole step. It is quiet, so any collective in its backward is another's."""
    recorder.watch_gradients(True)
    step = yield Order(mode=Mode.QUIET)
    if not peers.count(step.forward_end is not None):  # we came in the middle of it
        step = yield Order(mode=Mode.QUIET)
    return step


class Warmup:
    def __init__(
        self,
        internals: DdpInternals,
        engine: Engine,
        observer: Observer,
        config: Config,
        gradients: Sequence[Gradient],
    ) -> None:
        self._internals, self._engine, self._observer = internals, engine, observer
        self._config, self._gradients = config, gradients
        self._peers, self._routes = engine.model.lease.peers, engine.model.routes
        self._recorder = observer.start()
        device_type = self._peers.device.type
        self.tracer: Tracer | None = Tracer(internals.ddp.module, gradients, device_type)
        self.facts = Facts()
        self.problem: Problem | None = None
        self.trial: trial.Trial | None = None

    def run(self, probed: CostModel | None, encoding: str) -> Steps[Plan]:
        """Return the plan. Every group takes ``encoding`` that can, unless that is the raw one."""
        peers, names = self._peers, self._internals.names
        first = yield from first_step(peers, self._recorder)
        self.facts = facts = self.facts.after(first, peers, self._internals)
        self._decider = decider = Decider(peers, self._gradients, facts.ddp_layout)
        if facts.irregular_static_graph:
            return decider.ddp_plan("")
        graph = self._end_trace(list(first.ready))
        for name, kind in self._engine.kinds.items():
            if name == self._config.route or self._may_choose:
                kind.survey(graph)
        if peers.count(torch.are_deterministic_algorithms_enabled()) or probed is None:
            return self._solve(self._from_estimates(graph, encoding))

        # The optimizer creates its state in this step, so it is not timed.
        cost = yield from self._sample_gradients(self._with_forced(probed, encoding))
        for kind in self._engine.kinds.values():
            kind.rehearse(self._recorder.mark_stage_ready)
        measured, on_ddp = yield from self._measure()
        graph = measured.calibrate(graph, names)
        offers = self._offers(graph, measured.stage_ready_s)
        if not math.isfinite(graph.backward_s):
            return decider.after_failure("no forward went through the wrapper, to time a step by")
        delay = measured.overlap_delay
        problem = self._problem(graph, cost, offers, measured=True)
        cost = fit_slowdown(problem.ddp_graph, cost, facts.ddp_layout, delay.mean_s, delay.error_s)
        plan = self._solve(problem := replace(problem, cost=cost, works=measured.works))
        if plan.planner == "ddp":
            self._observer.publish(on_ddp)
        if {self._config.route, encoding} & plan.choices or plan.planner != Optimal.name:
            return plan
        return (yield from self._try(problem, plan, measured.forward_s, on_ddp))

    def close(self) -> None:
        if self.tracer:
            self.tracer.close()
        self.tracer = None

    @property
    def _may_choose(self) -> bool:
        is_free = self._config.route != FLAT and isinstance(self._config.planner_object, Optimal)
        return is_free and self._peers.size > 1

    def _end_trace(self, order: Sequence[str]) -> BackwardGraph:
        assert self.tracer is not None, "there is one first step"
        with label("trace"):
            graph = self.tracer.graph(order)
        self.close()
        return graph

    def _with_forced(self, cost: CostModel, encoding: str) -> CostModel:
        path = self._config.route if self._config.route in self._routes.open else None
        forced = {} if encoding == RAW else {encoding: unpriced(encoding)}
        return replace(cost, forced=path, encodings={**forced, **cost.encodings}, encoding=encoding)

    def _sample_gradients(self, cost: CostModel) -> Steps[CostModel]:
        """Run a step, and return the cost with the share of each gradient that is really sent."""
        parameters = self._engine.model.parameters if cost.encodings else {}
        samples: dict[str, Tensor] = {}

        def take(name: str, parameter: Tensor) -> None:
            if (gradient := parameter.grad) is not None and not gradient.is_sparse:
                samples[name] = sample_of(gradient.as_subclass(Tensor))

        trainable = ((name, p) for name, p in parameters.items() if p.requires_grad)
        handles = [p.register_post_accumulate_grad_hook(partial(take, n)) for n, p in trainable]
        try:
            yield Order(self._decider.ddp_groups)
        finally:
            for handle in handles:
                handle.remove()
        wire = Cast(Encoding(), self._config.wire_dtype_object or torch.float64)
        for name, parameter in parameters.items():
            unused = parameter.new_zeros(()).expand(min(1, parameter.numel()))
            sample = samples.get(name, unused).to(wire.wire_dtype(parameter.dtype))
            samples[name] = sample.expand(len(sample_of(parameter))).contiguous()
        ordered = {name: samples[name] for name in parameters}
        encodings = {
            name: replace(price, shares=measured_shares(self._peers, name, ordered))
            for name, price in cost.encodings.items()
        }
        return replace(cost, encodings=encodings)

    def _measure(self) -> Steps[tuple[timings.Timings, list[Schedule]]]:
        """Quiet steps give the ready times. The others give the slow-down, and are returned."""
        quiet, overlapped = [], []
        self._observer.watch_transfers()
        for _ in range(_MEASURED_PAIRS):
            quiet.append((yield Order(mode=Mode.QUIET)))
            overlapped.append((yield Order()))
        self._recorder.watch_gradients(False)
        on_ddp = self._observer.schedules(overlapped)
        self._observer.watch_transfers(False)
        names = self._internals.names
        return timings.pool_timings(self._peers, names, quiet, overlapped), on_ddp

    def _offers(self, graph: BackwardGraph, ready_s: Mapping[str, float] | None) -> list[Offer]:
        offers = [o for kind in self._engine.kinds.values() for o in kind.offers(graph, ready_s)]
        forced = (replace(o, required=True) if self._is_forced(o) else o for o in offers)
        return [admit_offer(offer, self.facts) for offer in forced]

    def _is_forced(self, offer: Offer) -> bool:
        return offer.payload == self._config.route and bool(offer.stages)

    def _try(
        self, problem: Problem, plan: Plan, forward_s: float, on_ddp: Sequence[Schedule]
    ) -> Steps[Plan]:
        """Return the plan if it beats stock DDP, and else DDP's."""
        steps: list[Step] = []
        for _ in range(trial.MAX_ROUNDS):
            for on_plan in trial.ROUND:
                steps.append((yield Order((plan if on_plan else problem.ddp).groups, Mode.TRIED)))
            outside_s = timings.pool_outside_s(self._peers, trial.counted(steps, on_plan=False))
            self.trial = result = self._judge(problem, plan, steps, forward_s, outside_s)
            if result.decisive:
                break
        self.problem = problem = replace(problem, graph=replace(problem.graph, outside_s=outside_s))
        if result.plan_wins:
            yield Order(plan.groups)
            self._observer.watch_transfers()
            reported = []
            for _ in range(_REPORTED_STEPS):
                reported.append((yield Order()))
            self._observer.publish(self._observer.schedules(reported), on_ddp)
        else:
            self._observer.publish(list(on_ddp))
        winner = plan if result.plan_wins else problem.ddp
        return self._decider.decide(lambda: problem.described(winner, str(result)))

    def _judge(
        self, problem: Problem, plan: Plan, steps: Sequence[Step], forward_s: float, rest_s: float
    ) -> trial.Trial:
        """Judge the trial so far. The simulator takes out what a step owes to its inputs' size."""
        times_s = timings.pool_backward_s(self._peers, steps)
        works, _ = timings.pool_works(self._peers, steps, forward_s)
        for index, (work, on_plan) in enumerate(zip(works, cycle(trial.ROUND))):
            if work != 1 and self._peers.rank == 0:
                side = plan if on_plan else problem.ddp
                times_s[index] -= problem.step_s(side, work) - problem.step_s(side)
        return trial.Trial(**self._peers.broadcast(asdict(trial.Trial.of(times_s, rest_s))))

    def _from_estimates(self, graph: BackwardGraph, encoding: str) -> Problem:
        route = self._config.route
        path = route if route in self._routes.open else FLAT
        cost = assumed_cost(self._peers.device.type, self._config.wire_dtype_name, path)
        cost = replace(self._with_forced(cost, encoding), forced=path)
        problem = self._problem(graph, cost, self._offers(graph, None), measured=False)
        note = "no clock was used, because deterministic algorithms are on"
        return replace(problem, notes=[note, *problem.notes])

    def _problem(
        self, graph: BackwardGraph, cost: CostModel, offers: Sequence[Offer], measured: bool
    ) -> Problem:
        notes = list(starmap(ruled_out, self._routes.closed_because.items()))
        planner = self._config.planner_object
        problem = Problem(planner, graph, cost, self.facts.ddp_layout, measured, offers, notes)
        return replace(problem, keeps_ddps_cuts=self._engine.launches_like_ddp)

    def _solve(self, problem: Problem) -> Plan:
        """Every rank keeps the problem, for its report."""
        plan = self._decider.decide(lambda: problem.described(problem.choose()))
        self.problem = problem if plan.predicted_step_s else None
        self._routes.break_even = problem.cost.break_even
        return plan
