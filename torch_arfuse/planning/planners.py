"""Planners: each turns a graph and a cost model into a layout."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import ClassVar

from .cost import CostModel
from .graph import BackwardGraph, Gradient, Layout
from .search import WORK_LIMIT, best_cuts
from .simulator import simulate


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


@dataclass(frozen=True)
class Planner(ABC):
    name: ClassVar[str]

    @abstractmethod
    def layout(self, graph: BackwardGraph, cost: CostModel) -> Layout: ...

    def check(self, gradient_count: int) -> None:  # noqa: B027
        """Raise ValueError if the settings cannot apply to a model of this size."""

    def _require(self, field: str, valid: bool, rule: str) -> None:
        if not valid:
            value = getattr(self, field)
            raise ValueError(f"{type(self).__name__}: {field} must be {rule}, not {value!r}")


@dataclass(frozen=True)
class Optimal(Planner):
    """Cuts the ready order where the simulator finds it fastest."""

    name = "optimal"

    def layout(self, graph: BackwardGraph, cost: CostModel) -> Layout:
        return self._search(graph, cost, WORK_LIMIT)

    def good_layout(self, graph: BackwardGraph, cost: CostModel) -> Layout:
        """Find a layout that is nearly as good, in a fraction of the time."""
        return self._search(graph, cost, WORK_LIMIT / 100 if len(graph.gradients) < 500 else 0)

    def _search(self, graph: BackwardGraph, cost: CostModel, work_limit: float) -> Layout:
        kinds = _by_kind(graph.gradients)
        layouts = [best_cuts(graph.gradients, graph.backward_s, cost, work_limit)]
        if len(kinds) > 1:
            # Where kinds alternate, the ready order forces a cut at each change. Planning each
            # kind alone gives a second order, in which a gradient waits for others of its kind.
            groups = [
                names
                for kind in kinds
                for names in best_cuts(kind, graph.backward_s, cost, work_limit=0)
            ]
            order = [graph.by_name[name] for names in _as_ready(graph, groups) for name in names]
            if tuple(order) != graph.gradients:
                layouts.append(best_cuts(order, graph.backward_s, cost, work_limit))
        return min(layouts, key=lambda layout: simulate(graph, cost, layout).step_s)


@dataclass(frozen=True)
class EqualCompute(Planner):
    """Gives the last group the ``tail`` share of backward, and the others equal shares."""

    name = "equal_compute"
    groups: int = 8
    tail: float = 0.1

    def __post_init__(self) -> None:
        self._require("groups", type(self.groups) is int and self.groups >= 2, "an integer >= 2")
        self._require("tail", _is_number(self.tail) and 0 <= self.tail < 1, "in [0, 1)")

    def layout(self, graph: BackwardGraph, cost: CostModel) -> Layout:
        tail_start_s = graph.gradients[-1].ready_s * (1 - self.tail)

        def interval(gradient: Gradient) -> int:
            if gradient.ready_s == 0:
                return 1
            # Rounded, so that a depth on a boundary stays in the interval that it closes.
            position = round(gradient.ready_s / tail_start_s * (self.groups - 1), 9)
            return min(self.groups, max(1, math.ceil(position)))

        return _from_runs(graph, (list(run) for _, run in groupby(graph.gradients, interval)))


@dataclass(frozen=True)
class TailBudget(Planner):
    """Makes each group, from the last, as large as the compute after it can hide.

    Fields left at None come from the measured link. ``tail_s`` is the time allowed for the last
    group: by default the latency plus a tenth of backward.
    """

    name = "tail_budget"
    tail_s: float | None = None
    latency_s: float | None = None
    s_per_byte: float | None = None
    s_per_depth: float = 1.0
    """Depth is the ready time, which is already in seconds."""

    def __post_init__(self) -> None:
        for field in ("tail_s", "latency_s", "s_per_byte", "s_per_depth"):
            value = getattr(self, field)
            unset = value is None and field != "s_per_depth"
            self._require(field, unset or (_is_number(value) and value > 0), "a positive number")
        if self.tail_s and self.latency_s:
            self._require("tail_s", self.tail_s > self.latency_s, "above latency_s")

    def layout(self, graph: BackwardGraph, cost: CostModel) -> Layout:
        link = cost.baseline
        latency_s = self.latency_s or link.latency_s
        s_per_byte = self.s_per_byte or link.s_per_byte
        budget_s = (self.tail_s or latency_s + graph.backward_s / 10) - latency_s
        runs: list[list[Gradient]] = [[]]
        size_bytes, previous_depth = 0.0, graph.gradients[-1].ready_s
        for depth, equals in groupby(reversed(graph.gradients), lambda g: g.ready_s):
            for gradient in equals:
                runs[-1].append(gradient)
                size_bytes += cost.wire_bytes(gradient)
            if 0 < budget_s <= size_bytes * s_per_byte:
                budget_s = self.s_per_depth * (previous_depth - depth) - latency_s
                size_bytes, previous_depth = 0.0, depth
                runs.append([])
        return _from_runs(graph, (run[::-1] for run in runs))


@dataclass(frozen=True)
class BySize(Planner):
    """Makes groups of at most ``size_mb`` MiB, in ready order. A larger gradient goes alone."""

    name = "size"
    size_mb: float = 64

    def __post_init__(self) -> None:
        self._require("size_mb", _is_number(self.size_mb) and self.size_mb > 0, "a positive number")

    def layout(self, graph: BackwardGraph, cost: CostModel) -> Layout:
        runs: list[list[Gradient]] = []
        for kind in _by_kind(graph.gradients):
            size_bytes = math.inf
            for gradient in kind:
                size_bytes += gradient.size_bytes
                if size_bytes > self.size_mb * 2**20:
                    runs.append([])
                    size_bytes = gradient.size_bytes
                runs[-1].append(gradient)
        return _from_runs(graph, runs)


@dataclass(frozen=True)
class ByIndex(Planner):
    """Ends groups at the given 0-based positions of the ready order; the rest form one more."""

    name = "index"
    last: Sequence[int]

    def __post_init__(self) -> None:
        self._require(
            "last",
            isinstance(self.last, Sequence)
            and all(type(index) is int for index in self.last)
            and all(a < b for a, b in pairwise((-1, *self.last))),
            "a rising sequence of positions from 0",
        )
        object.__setattr__(self, "last", tuple(self.last))

    def check(self, gradient_count: int) -> None:
        rule = f"below the model's {gradient_count} trainable parameters"
        self._require("last", all(index < gradient_count for index in self.last), rule)

    def layout(self, graph: BackwardGraph, cost: CostModel) -> Layout:
        self.check(len(graph.gradients))
        cuts = (0, *(index + 1 for index in self.last), len(graph.gradients))
        return _from_runs(graph, (graph.gradients[start:end] for start, end in pairwise(cuts)))


PLANNERS: dict[str, Planner] = {
    planner.name: planner for planner in (Optimal(), EqualCompute(), TailBudget(), BySize())
}
"""The planners that need no settings, by name."""


def _by_kind(gradients: Iterable[Gradient]) -> list[list[Gradient]]:
    """Split into lists whose members can share a group."""
    kinds: dict[tuple[str, ...], list[Gradient]] = {}
    for gradient in gradients:
        kinds.setdefault(gradient.kind, []).append(gradient)
    return list(kinds.values())


def _as_ready(graph: BackwardGraph, groups: Iterable[tuple[str, ...]]) -> Layout:
    position = {gradient.name: index for index, gradient in enumerate(graph.gradients)}
    return tuple(sorted(groups, key=lambda names: position[names[-1]]))


def _from_runs(graph: BackwardGraph, runs: Iterable[Sequence[Gradient]]) -> Layout:
    groups = (tuple(g.name for g in kind) for run in runs for kind in _by_kind(run))
    return _as_ready(graph, groups)
