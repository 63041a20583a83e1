"""The cost of the rows route, and the choice of the tables that take it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from .cost import FLAT, CostModel
from .graph import DENSE_PART, ROWS, BackwardGraph, Gradient, Layout
from .planners import Planner
from .simulator import simulate

DENSE_SHARE = 0.75
"""From this share of a table's bytes, packing its rows is not worth it."""

_TRIED_ONE_BY_ONE = 4


@dataclass(frozen=True)
class Touched:
    """How many rows of a table a step touches."""

    ranks: int
    most_on_a_rank: float
    in_all: float

    def exchanged(self, tied: bool) -> bool:
        """Whether the ranks swap their own rows, and do not allreduce the rows of all.

        In a tied table a row's sum takes every rank's value, so there is no such choice.
        """
        return not tied and self._exchanged_rows <= self.in_all

    def sent_rows(self, tied: bool) -> float:
        """The rows of an allreduce that loads the link as much."""
        return self._exchanged_rows if self.exchanged(tied) else self.in_all

    @property
    def _exchanged_rows(self) -> float:
        return self.ranks * self.most_on_a_rank / 2


@dataclass(frozen=True)
class Table:
    """A parameter that may take the rows route."""

    name: str
    sent_share: float
    """Of its bytes, at the end of backward."""
    dense_ready_s: float | None = None
    """For a tied table: when the part of its gradient that is not from look-ups exists."""

    @classmethod
    def of(cls, gradient: Gradient, touched: Touched, dense_ready_s: float | None) -> "Table":
        sent_rows = touched.sent_rows(tied=dense_ready_s is not None)
        return cls(gradient.name, sent_rows / gradient.shape[0], dense_ready_s)

    @classmethod
    def estimated(cls, gradient: Gradient, ranks: int) -> "Table":
        """From the trace alone, as if no index came twice."""
        rows = gradient.shape[0]
        touched = Touched(ranks, min(rows, gradient.lookups), min(rows, ranks * gradient.lookups))
        return cls.of(gradient, touched, gradient.dense_ready_s)


def dense_part_of(table: str) -> str:
    return f"{table} ({DENSE_PART})"


def with_rows(graph: BackwardGraph, cost: CostModel, tables: Sequence[Table]) -> BackwardGraph:
    """The graph in which each table is its rows, last of all, and its dense part if it has one."""
    if not tables:
        return graph
    link = cost.links[FLAT]
    gradients = dict(graph.by_name)
    end_s = max(graph.backward_s, graph.gradients[-1].ready_s)
    for table in sorted(tables, key=lambda table: table.name):
        whole = replace(gradients.pop(table.name), sent_share=1.0)
        end_s += cost.launch_s  # of the message that says which rows follow
        if table.dense_ready_s is not None:
            part = replace(whole, name=dense_part_of(table.name), part_of=table.name)
            gradients[part.name] = replace(part, route=DENSE_PART, ready_s=table.dense_ready_s)
            end_s += 2 * cost.pack_s_per_byte * whole.size_bytes  # copied out, and back
        mask_bytes = whole.shape[0] / 8 + link.latency_s / link.s_per_byte
        share = table.sent_share + mask_bytes / max(1.0, cost.wire_bytes(whole))
        gradients[table.name] = replace(whole, route=ROWS, sent_share=share, ready_s=end_s)
    ordered = tuple(sorted(gradients.values(), key=lambda gradient: gradient.ready_s))
    return replace(graph, gradients=ordered, backward_s=end_s)


def with_tables_apart(layout: Layout, graph: BackwardGraph) -> Layout:
    """``layout``, which knows nothing of rows, made to fit a graph from ``with_rows``."""
    kept = (tuple(n for n in names if graph.by_name[n].route != ROWS) for names in layout)
    groups = [names for names in kept if names]
    for gradient in graph.gradients:
        if gradient.route == DENSE_PART:
            ready_s = (max(graph.by_name[name].ready_s for name in names) for names in groups)
            later = (index for index, at_s in enumerate(ready_s) if at_s > gradient.ready_s)
            groups.insert(next(later, len(groups)), (gradient.name,))
    return (*groups, *((g.name,) for g in graph.gradients if g.route == ROWS))


def fastest_with_rows(
    planner: Planner, graph: BackwardGraph, cost: CostModel, tables: Sequence[Table]
) -> tuple[BackwardGraph, Layout]:
    """Try the tables in order of the bytes that they save, and keep the fastest set."""
    ranked = sorted(
        (table for table in tables if table.sent_share < DENSE_SHARE),
        key=lambda table: (table.sent_share - 1) * graph.by_name[table.name].size_bytes,
    )
    graphs = [
        with_rows(graph, cost, ranked[:count])
        for count in range(len(ranked) + 1)
        if count <= _TRIED_ONE_BY_ONE or count.bit_count() == 1 or count == len(ranked)
    ]
    return min(
        ((candidate, planner.layout(candidate, cost)) for candidate in graphs),
        key=lambda pair: simulate(pair[0], cost, pair[1]).step_s,
    )
