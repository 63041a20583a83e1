"""From what is known of a model and its link to a plan."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from .cost import FLAT, CostModel
from .graph import ROWS, BackwardGraph, Layout
from .plan import Group, Plan
from .planners import Optimal, Planner
from .rows import DENSE_SHARE, Table, dense_part_of, fastest_with_rows, with_rows, with_tables_apart
from .simulator import Timeline, simulate
from .slack import with_slack
from .unmeasured import safest_layout


@dataclass(frozen=True)
class Choice:
    """A layout, and the tables in it that take the rows route."""

    layout: Layout
    by_rows: tuple[Table, ...] = ()
    all_flat: bool = False


@dataclass(frozen=True)
class Problem:
    planner: Planner
    graph: BackwardGraph
    cost: CostModel
    ddp_layout: Layout
    measured: bool
    tables: Sequence[Table] = ()
    force_rows: bool = False
    dense_because: Mapping[str, str] = field(default_factory=dict)
    """For the tables that were ruled out."""
    notes: Sequence[str] = ()
    works: Sequence[float] = (1.0,)
    """If inputs vary in size: the compute of each measured step, relative to the graph's."""

    @property
    def ddp(self) -> Choice:
        """What stock DDP does."""
        return Choice(self.ddp_layout, all_flat=True)

    def choose(self) -> Choice:
        if not isinstance(self.planner, Optimal):
            layout = self.planner.layout(self.graph, self.cost)
            tables = tuple(self.tables if self.force_rows else ())
            return Choice(with_tables_apart(layout, self._graph(tables)), tables)
        if self.force_rows:
            graph = self._graph(self.tables)
            layout = self.planner.layout(graph, self.cost)
        else:
            graph, layout = fastest_with_rows(self.planner, self.graph, self.cost, self.tables)
        tables = tuple(table for table in self.tables if graph.by_name[table.name].route == ROWS)
        graph = self._graph(tables)
        like_ddp = with_tables_apart(self.ddp_layout, graph)
        if not self.measured:
            return Choice(safest_layout(self.planner, graph, self.cost, like_ddp), tables)
        # DDP's layout need not be a cutting of the ready order, so the search may not cover it.
        choices = [Choice(like_ddp, tables), Choice(layout, tables)]
        if not self.force_rows and self.cost.forced in (None, FLAT):
            choices.insert(0, self.ddp)
        best = min(choices, key=self.step_s)
        if best != choices[0]:
            best = Choice(
                with_slack(graph, self.cost, best.layout, self.step_s(choices[0])), tables
            )
        extremes = sorted({min(self.works), max(self.works)} - {1.0})
        others = [
            Choice(self.planner.good_layout(graph.scaled(work), self.cost), tables)
            for work in extremes
        ]
        return min(
            [choices[0], best, *others],
            key=lambda choice: sum(self.step_s(choice, work) for work in self.works),
        )

    def plan(self, choice: Choice, *notes: str) -> Plan:
        notes = (*self.notes, *notes)
        by_rows = {table.name for table in choice.by_rows}
        reasons = {table.name: self._why_dense(table) for table in self.tables}
        for name, reason in {**reasons, **self.dense_because}.items():
            if name not in by_rows:
                notes += (f"{name} goes dense: {reason}",)
        if because := self.graph.untraced_because:
            notes += (f"not traced ({because}), so planned from the observed order",)
        graph, cost = self._graph(choice.by_rows), self._cost(choice)
        plan = Plan.priced(choice.layout, self.planner.name, graph, cost)
        if plan.groups == tuple(map(Group, self.ddp_layout)) and plan.planner == Optimal.name:
            plan = replace(plan, planner="ddp")
        baselines = {"ddp": self.step_s(self.ddp)}
        return replace(plan, baselines=baselines, measured=self.measured, notes=notes)

    def _graph(self, tables: Sequence[Table]) -> BackwardGraph:
        return with_rows(self.graph, self.cost, tables)

    def _cost(self, choice: Choice) -> CostModel:
        return self.cost.flat if choice.all_flat else self.cost

    def step_s(self, choice: Choice, work: float = 1.0) -> float:
        return self.timeline(choice, work).step_s

    def timeline(self, choice: Choice, work: float = 1.0) -> Timeline:
        return simulate(self.graph_of(choice).scaled(work), self._cost(choice), choice.layout)

    def graph_of(self, choice: Choice) -> BackwardGraph:
        return self._graph(choice.by_rows)

    def choice_of(self, plan: Plan) -> Choice:
        """The inverse of ``plan``."""
        tables = {group.params[0]: group for group in plan.groups if group.route == ROWS}
        layout: list[tuple[str, ...]] = []
        for index, group in enumerate(plan.groups):
            layout += [
                (dense_part_of(n),) for n, g in tables.items() if g.dense_part_before == index
            ]
            layout.append(group.params)
        by_rows = tuple(table for table in self.tables if table.name in tables)
        return Choice(tuple(layout), by_rows, all_flat=set(plan.routes) <= {FLAT, ROWS})

    @staticmethod
    def _why_dense(table: Table) -> str:
        if table.sent_share >= DENSE_SHARE:
            return f"a step changes {min(1.0, table.sent_share):.0%} of its rows"
        return "sending only its rows is no faster"
