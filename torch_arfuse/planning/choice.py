"""From what is known of a model and its links to a plan."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from .cost import FLAT, RAW, CostModel
from .graph import BackwardGraph, Layout
from .plan import Group, Parameter, Plan
from .planners import Optimal, Planner
from .simulator import Timeline, simulate
from .slack import with_slack
from .stages import Offer, fitted_to_stages, staged
from .unmeasured import safest_layout

_TRIED_ONE_BY_ONE = 4
_MOST_GROUPS_TO_RECODE = 64
_WORTH_A_PLAN = 0.005
WORTH_AN_ENCODING = 0.02
"""The share of a step that an encoding must save."""


@dataclass(frozen=True)
class Problem:
    planner: Planner
    graph: BackwardGraph
    cost: CostModel
    """If it names an encoding, every group that can takes that one."""
    ddp_layout: Layout
    measured: bool
    offers: Sequence[Offer] = ()
    notes: Sequence[str] = ()
    works: Sequence[float] = (1.0,)
    """If inputs vary in size: the compute of each measured step, relative to the graph's."""
    keeps_ddps_cuts: bool = False
    """Whether groups are launched only when DDP's would be, so that finer cuts gain little."""

    @cached_property
    def ddp(self) -> Plan:
        """What stock DDP does."""
        parameters = {gradient.name: Parameter.of(gradient) for gradient in self.graph.gradients}
        return Plan(tuple(map(Group, self.ddp_layout)), parameters, "ddp")

    @property
    def ddp_graph(self) -> BackwardGraph:
        """The graph as it is sent on DDP's layout."""
        return staged(self.graph, self.cost, self.taken(self.ddp))

    def choose(self) -> Plan:
        best = min(map(self._search, self._costs(self.cost.encoding)), key=self._total_s)
        if self.cost.encoding != RAW or not (self.measured and isinstance(self.planner, Optimal)):
            return best
        limit_s = self._total_s(best) * (1 - WORTH_AN_ENCODING)
        if limit_s < self._compute_s:
            return best
        costs = (cost for name in self.cost.encodings for cost in self._costs(name))
        encoded = (self._recoded(self._search(cost)) for cost in costs)
        faster = [plan for plan in encoded if self._total_s(plan) < limit_s]
        return min(faster, key=self._total_s, default=best)

    def choose_in(self, encoding: str) -> Plan:
        """Return the best plan that takes this encoding, however it compares with the others."""
        return replace(self, cost=replace(self.cost, encoding=encoding)).choose()

    def described(self, plan: Plan, *notes: str) -> Plan:
        """Return the plan with its predictions, and with notes on the offers that it leaves."""
        taken = {offer.gradient for offer in self.taken(plan) if offer.alone}
        left = [
            f"{o.gradient} goes dense: "
            + (o.objection or f"sending only its {o.payload} is no faster")
            for o in self.offers
            if o.alone and o.gradient not in taken
        ]
        if because := self.graph.untraced_because:
            left.append(f"not traced ({because}), so planned from the observed order")
        is_ddps = plan.groups == self.ddp.groups and isinstance(self.planner, Optimal)
        return replace(
            plan,
            planner="ddp" if is_ddps else self.planner.name,
            predicted_step_s=self.step_s(plan),
            baselines={"ddp": self.step_s(self.ddp)},
            traced=not because,
            measured=self.measured,
            notes=(*self.notes, *notes, *left),
        )

    def as_sent(self, cost: CostModel, offers: Sequence[Offer]) -> BackwardGraph:
        """Return the graph with these offers' stages, each ready when it may be launched."""
        graph = staged(self.graph, cost, offers)
        return graph.held_to(self.ddp_layout) if self.keeps_ddps_cuts else graph

    def taken(self, plan: Plan) -> list[Offer]:
        named = {(group.params[0], group.payload) for group in plan.groups}
        return [o for o in self.offers if (o.gradient, o.payload) in named or not o.alone]

    def step_s(self, plan: Plan, work: float = 1.0) -> float:
        return self.timeline(plan, work).step_s

    def timeline(self, plan: Plan, work: float = 1.0) -> Timeline:
        """Predict a step. It has one transfer for each of ``plan.sends``."""
        graph = self.as_sent(self.cost, self.taken(plan)).scaled(work)
        ahead = {gradient.part_of: (gradient.name,) for gradient in graph.gradients}
        groups = [(plan.groups[index], is_ahead) for index, is_ahead in plan.sends]
        layout = tuple(ahead[g.params[0]] if is_ahead else g.params for g, is_ahead in groups)
        return simulate(graph, self.cost, layout, [(g.path, g.encoding) for g, _ in groups])

    @property
    def _required(self) -> list[Offer]:
        return [offer for offer in self.offers if offer.required]

    @property
    def _compute_s(self) -> float:
        """The total that no plan can beat."""
        return sum(self.graph.outside_s + self.graph.backward_s * work for work in self.works)

    def _plan(self, layout: Layout, graph: BackwardGraph, cost: CostModel) -> Plan:
        plan = Plan.priced(layout, self.planner.name, graph, cost)
        return plan.cut_like(self.ddp_layout) if self.keeps_ddps_cuts else plan

    def _total_s(self, plan: Plan) -> float:
        return sum(self.step_s(plan, work) * count for work, count in Counter(self.works).items())

    def _costs(self, encoding: str) -> list[CostModel]:
        """Return a cost model for each path on which this encoding could be sent."""
        cost = replace(self.cost, encoding=encoding)
        paths = [] if encoding == RAW or cost.forced else cost.encodings[encoding].paths
        limits = {offer.paths for offer in self._required if offer.paths is not None}
        allowed = (path for path in paths if all(path in limit for limit in limits))
        return [replace(cost, encoded_path=path) for path in allowed] or [cost]

    def _search(self, cost: CostModel) -> Plan:
        if not isinstance(planner := self.planner, Optimal):  # the others are obeyed
            graph = staged(self.graph, cost, self._required)
            layout = fitted_to_stages(planner.layout(self.ddp_graph, cost), graph)
            return self._plan(layout, graph, cost)
        graph, layout = min(
            ((graph, planner.layout(graph, cost)) for graph in self._graphs(cost)),
            key=lambda pair: simulate(pair[0], cost, pair[1]).step_s,
        )
        like_ddp = fitted_to_stages(self.ddp_layout, graph)
        if not self.measured:
            return self._plan(safest_layout(planner, graph, cost, like_ddp), graph, cost)
        safe = self._plan(like_ddp, graph, cost)
        forces = any(o.alone for o in self._required) or cost.forced not in (None, FLAT)
        if not forces and self.cost.encoding == RAW:
            safe = self.ddp
        # DDP's layout need not be a cutting of the ready order, so the search may not cover it.
        best = min(like_ddp, layout, key=lambda layout: simulate(graph, cost, layout).step_s)
        layouts = [with_slack(graph, cost, best, self.step_s(safe))]
        extremes = sorted({min(self.works), max(self.works)} - {1.0})
        layouts += [planner.good_layout(graph.scaled(work), cost) for work in extremes]
        plan = min((self._plan(layout, graph, cost) for layout in layouts), key=self._total_s)
        return plan if self._total_s(plan) < self._total_s(safe) * (1 - _WORTH_A_PLAN) else safe

    def _graphs(self, cost: CostModel) -> Iterator[BackwardGraph]:
        """Yield graphs that take ever more of the offers, those that save the most bytes first."""
        sizes = {gradient.name: gradient.size_bytes for gradient in self.graph.gradients}
        ranked = sorted(
            (offer for offer in self.offers if not (offer.required or offer.objection)),
            key=lambda offer: (offer.stages[-1].sent_share - 1) * sizes[offer.gradient],
        )
        for count in range(len(ranked) + 1):
            if count <= _TRIED_ONE_BY_ONE or count.bit_count() == 1 or count == len(ranked):
                yield self.as_sent(cost, [*self._required, *ranked[:count]])

    def _recoded(self, plan: Plan) -> Plan:
        """Send a group in DDP's own encoding, and then on its path, wherever that is no slower."""
        if len(plan.groups) > _MOST_GROUPS_TO_RECODE:
            return plan
        step_s = self.step_s(plan)
        for index, group in enumerate(plan.groups):
            raw = replace(group, encoding=RAW)
            for new in dict.fromkeys([raw, raw if self.cost.forced else raw.without(raw.path)]):
                other = replace(plan, groups=(*plan.groups[:index], new, *plan.groups[index + 1 :]))
                if (other_s := self.step_s(other)) <= step_s:
                    plan, step_s = other, other_s
        return plan
