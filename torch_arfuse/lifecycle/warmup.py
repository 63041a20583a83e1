"""From the first step to the plan that stays: trace, measure, plan, try.

``Warmup.run`` is a generator. It yields an order for the next step, and is resumed with that step
at the end of its synchronised backward. Every rank gets there equally often, whatever it does in
between, so only there do the ranks talk.
"""

import math
from collections.abc import Generator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain, cycle
from typing import TypeVar

import torch

from ..comm.peers import Peers
from ..compat import DdpInternals, label
from ..config import Config
from ..engine import Engine, Mode
from ..planning import FLAT, RAW, BackwardGraph, CostModel, Gradient, Group, Optimal, Plan
from ..planning.choice import WORTH_AN_ENCODING, Problem
from ..planning.schedule import Schedule
from ..planning.slowdown import fit_links, fit_slowdown
from ..planning.stages import Offer
from ..planning.unmeasured import assumed_cost
from ..probing.codes import unpriced
from ..trace import Tracer
from ..weak import weakly
from . import timings, trial
from .admission import Facts
from .codes import TRIED_FROM, Codes
from .decider import Decider
from .watcher import StepTimes, Watcher

_MEASURED_PAIRS = 4
_REPORTED_STEPS = 2


@dataclass(frozen=True)
class Order:
    """How the next step is to run."""

    groups: Sequence[Group] | None = None
    """None keeps the present ones."""
    mode: Mode = Mode.WATCHED


_T = TypeVar("_T")
Steps = Generator[Order, StepTimes, _T]


def first_step(peers: Peers, watcher: Watcher) -> Steps[StepTimes]:
    """Watch one whole step. It is quiet, because DDP's launch points are not known yet."""
    watcher.watch_gradients(True)
    step = yield Order(mode=Mode.QUIET)
    if not peers.count(step.forward_end is not None):  # we came in the middle of it
        step = yield Order(mode=Mode.QUIET)
    return step


class Warmup:
    def __init__(
        self,
        internals: DdpInternals,
        engine: Engine,
        watcher: Watcher,
        config: Config,
        gradients: Sequence[Gradient],
        facts: Facts,
    ) -> None:
        self._internals, self._engine, self._watcher = internals, engine, watcher
        self._config, self._gradients = config, gradients
        self._peers, self._routes = engine.model.lease.peers, engine.model.routes
        watcher.start()
        device_type = self._peers.device.type
        self.tracer: Tracer | None = Tracer(internals.ddp.module, gradients, device_type)
        self.facts = facts
        self.codes = Codes(self._peers, self._routes, config, gradients)
        self.problem: Problem | None = None
        self.trial: trial.Trial | None = None

    def run(self, probed: CostModel | None, encoding: str) -> Steps[Plan]:
        """Return the plan. Every group takes ``encoding`` that can, unless that is the raw one."""
        peers, names = self._peers, self._internals.names
        first = yield from first_step(peers, self._watcher)
        self.facts = facts = self.facts.after(first, self._engine, self._internals)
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
        with self.codes.sampling(self._engine.model.parameters):
            yield Order(decider.ddp_groups)
        for kind in self._engine.kinds.values():
            kind.rehearse(weakly(self._watcher.mark_stage_ready))
        measured, on_ddp, exposed = yield from self._measure()
        graph = measured.calibrate(graph, names)
        if not math.isfinite(graph.backward_s):
            self._offers(graph, measured.stage_ready_s)  # which ends the rehearsal
            return decider.after_failure("no forward went through the wrapper, to time a step by")
        cost = self._with_codes(graph, probed, exposed, encoding)
        problem = self._problem(graph, cost, self._offers(graph, measured.stage_ready_s), True)
        if insists := bool(cost.encodings and exposed >= TRIED_FROM):
            cost = fit_links(problem, exposed)
        delay = measured.overlap_delay
        cost = fit_slowdown(problem.ddp_graph, cost, facts.ddp_layout, delay.mean_s, delay.error_s)
        plan = self._solve(replace(problem, cost=cost, works=measured.works))
        if self.problem is None:  # planning has failed
            self._watcher.publish(on_ddp)
            return plan
        problem = self.problem
        because = f"it is predicted to be no faster, with {exposed:.0%} of the step exposed"
        self.codes.unused |= dict.fromkeys(self.codes.names, because)
        if {self._config.route, encoding} & plan.choices:
            return plan
        plans = [plan] if plan.planner == Optimal.name else []
        if insists and problem.cost.encoding == RAW and not plan.choices & cost.encodings.keys():
            plans += self._encoded_plans(problem)
        if plans:
            return (yield from self._try(problem, plans, measured.forward_s, on_ddp))
        if plan.planner == "ddp":
            self._watcher.publish(on_ddp)
        return plan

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

    def _with_codes(
        self, graph: BackwardGraph, probed: CostModel, exposed: float, encoding: str
    ) -> CostModel:
        """Price the codes, unless the link is not the limit, and keep to the open paths."""
        codes, routes = self.codes, self._routes
        raw = self._problem(graph, probed, (), True)
        (predicted,) = self._peers.max([Schedule.predicted(raw, raw.ddp).exposed_share])
        if max(exposed, predicted) < WORTH_AN_ENCODING:
            for name in list(codes.names):
                codes.rule_out(name, "the step hardly waits for the link")
        codes.weigh()
        if codes.names and (exposed >= TRIED_FROM or encoding != RAW):
            # A path that is no faster than flat on raw values may well be in a code.
            routes.keep({*routes.kept, *probed.links} - routes.closed_because.keys())
        links = {path: link for path, link in probed.links.items() if path in routes.open}
        return self._with_forced(codes.price(replace(probed, links=links)), encoding)

    def _measure(self) -> Steps[tuple[timings.Timings, list[Schedule], float]]:
        """Quiet steps give the ready times. The others are returned, with their exposed share."""
        quiet, overlapped = [], []
        self._watcher.watch_transfers()
        for _ in range(_MEASURED_PAIRS):
            quiet.append((yield Order(mode=Mode.QUIET)))
            overlapped.append((yield Order()))
        self._watcher.watch_gradients(False)
        on_ddp = [self._watcher.schedules([step]) for step in overlapped]
        self._watcher.watch_transfers(False)
        pooled = timings.pool_timings(self._peers, self._internals.names, quiet, overlapped)
        return pooled, list(chain(*on_ddp)), timings.pool_exposed_share(self._peers, on_ddp)

    def _offers(self, graph: BackwardGraph, ready_s: Mapping[str, float] | None) -> list[Offer]:
        offers = [o for kind in self._engine.kinds.values() for o in kind.offers(graph, ready_s)]
        return [replace(o, required=True) if self._is_forced(o) else o for o in offers]

    def _is_forced(self, offer: Offer) -> bool:
        return offer.payload == self._config.route and bool(offer.stages)

    def _try(
        self, problem: Problem, plans: Sequence[Plan], forward_s: float, on_ddp: Sequence[Schedule]
    ) -> Steps[Plan]:
        """Return the plan that beats stock DDP by most, or DDP's. They share DDP's turns."""
        sides = [plans[0], problem.ddp, *plans[1:]]
        paired: list[list[StepTimes]] = [[] for _ in plans]
        for _ in range(max(1, trial.MOST_STEPS // (len(sides) * trial.TURN_STEPS))):
            turns: list[list[StepTimes]] = [[] for _ in sides]
            for side, turn in zip(sides, turns, strict=True):
                for _ in range(trial.TURN_STEPS):
                    turn.append((yield Order(side.groups, Mode.TRIED)))
            stock = turns.pop(1)
            paired = [[*steps, *turn, *stock] for steps, turn in zip(paired, turns, strict=True)]
            outside_s = timings.pool_outside_s(self._peers, trial.counted(paired[0], on_plan=False))
            results = [
                self._judge(problem, plan, steps, forward_s, outside_s)
                for plan, steps in zip(plans, paired, strict=True)
            ]
            if all(result.decisive for result in results):
                break
        plan, result = plans[0], results[0]
        for other, theirs in zip(plans, results, strict=True):
            if theirs.beats(result):
                plan, result = other, theirs
            for name in other.choices & {*self.codes.names}:
                self.codes.unused[name] = f"the {name} plan did not win its trial"
        self.trial = result
        self.problem = problem = replace(problem, graph=replace(problem.graph, outside_s=outside_s))
        if result.plan_wins:
            yield Order(plan.groups)
            self._watcher.watch_transfers()
            reported = []
            for _ in range(_REPORTED_STEPS):
                reported.append((yield Order()))
            self._watcher.publish(self._watcher.schedules(reported), on_ddp)
        else:
            self._watcher.publish(list(on_ddp))
        winner = plan if result.plan_wins else problem.ddp
        return self._decider.decide(lambda: problem.described(winner, str(result)))

    def _judge(
        self,
        problem: Problem,
        plan: Plan,
        steps: Sequence[StepTimes],
        forward_s: float,
        rest_s: float,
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
        return replace(problem, notes=[note])

    def _problem(
        self, graph: BackwardGraph, cost: CostModel, offers: Sequence[Offer], measured: bool
    ) -> Problem:
        planner = self._config.planner_object
        problem = Problem(planner, graph, cost, self.facts.ddp_layout, measured, offers)
        return replace(problem, keeps_ddps_cuts=self.facts.keeps_ddps_cuts)

    def _solve(self, problem: Problem) -> Plan:
        """Return a plan whose ranks are connected. Each keeps the problem, for its report."""
        plan = self._decider.decide(lambda: problem.described(problem.choose()))
        self.problem = problem if plan.predicted_step_s else None
        if not (closed := self._routes.connect(plan.ways)):
            return plan
        codes = {name: cost for name, cost in problem.cost.encodings.items() if name not in closed}
        cost = replace(problem.cost, encodings=codes, encoding=RAW)
        return self._solve(replace(problem, cost=cost))

    def _encoded_plans(self, problem: Problem) -> list[Plan]:
        """Return a plan in each code that can be sent, although another is predicted to win."""
        plans = [
            self._decider.decide(partial(problem.choose_in, n)) for n in problem.cost.encodings
        ]
        return [p for p in plans if p.planner != "ddp" and not self._routes.connect(p.ways)]
