"""The plan: which gradients travel together, in which order, by which route."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from .cost import FLAT, CostModel
from .graph import DENSE_PART, ROWS, BackwardGraph, Gradient, Layout
from .simulator import simulate


class PlanError(ValueError):
    """A plan is unreadable, inconsistent, or for another model."""


@dataclass(frozen=True)
class Group:
    params: tuple[str, ...]
    """Names as the wrapped module's ``named_parameters()`` gives them."""
    route: str = FLAT
    dense_part_before: int | None = None
    """For a tied table on the rows route: the group that its dense part is sent ahead of."""


@dataclass(frozen=True)
class Parameter:
    """What a plan remembers of a parameter, to recognise its model."""

    shape: tuple[int, ...]
    dtype: str
    size_bytes: int

    @classmethod
    def of(cls, gradient: Gradient) -> "Parameter":
        return cls(gradient.shape, gradient.dtype, gradient.size_bytes)


@dataclass(frozen=True)
class Plan:
    groups: tuple[Group, ...]
    """In the order that they are sent."""
    parameters: Mapping[str, Parameter] = field(repr=False)
    planner: str
    """The planner's name, or ``"ddp"`` for DDP's own layout."""
    predicted_step_s: float | None = None
    baselines: Mapping[str, float] = field(default_factory=dict)
    """The predicted step of other layouts; ``"ddp"`` is DDP's own."""
    traced: bool = False
    """Whether torch.fx built the graph. If not, the order is the observed one."""
    measured: bool = False
    """Whether the times behind the predictions were measured or estimated."""
    notes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        counts = Counter(name for group in self.groups for name in group.params)
        for names, fault in (
            ([name for name, count in counts.items() if count > 1], "is in a group more than once"),
            ([name for name in self.parameters if name not in counts], "is in no group"),
            ([name for name in counts if name not in self.parameters], "has no shape and dtype"),
        ):
            if names:
                raise PlanError(f"the plan is inconsistent: {_some(names)} {fault}")
        for index, group in enumerate(self.groups):
            dtypes = sorted({self.parameters[name].dtype for name in group.params})
            if len(dtypes) != 1:
                fault = f"mixes {' and '.join(dtypes)}" if dtypes else "is empty"
                raise PlanError(f"the plan is inconsistent: group {index} {fault}")
            shapes = [self.parameters[name].shape for name in group.params]
            if group.route == ROWS and (len(shapes) != 1 or len(shapes[0]) != 2 or 0 in shapes[0]):
                raise PlanError(
                    f"the plan is inconsistent: group {index} takes the route {ROWS!r}, which is "
                    "for one table of two dimensions"
                )
            allowed = range(index + 1 if group.route == ROWS else 0)
            if group.dense_part_before not in (None, *allowed):
                raise PlanError(
                    f"the plan is inconsistent: dense_part_before of group {index} must be null "
                    f"or, on the route {ROWS!r}, a group from 0 to {index}"
                )

    @classmethod
    def priced(cls, layout: Layout, planner: str, graph: BackwardGraph, cost: CostModel) -> "Plan":
        """A plan for ``layout``, with the simulator's routes and step time."""
        timeline = simulate(graph, cost, layout)
        groups: list[Group] = []
        dense_parts: dict[str, int] = {}
        for names, transfer in zip(layout, timeline.transfers, strict=True):
            first = graph.by_name[names[0]]
            if first.route == DENSE_PART:
                dense_parts[first.part_of] = len(groups)
            elif first.route == ROWS:
                groups.append(Group(names, ROWS, dense_parts.get(first.name)))
            else:
                groups.append(Group(names, transfer.route))
        return cls(
            groups=tuple(groups),
            parameters={g.name: Parameter.of(g) for g in graph.gradients if not g.part_of},
            planner=planner,
            predicted_step_s=timeline.step_s,
            traced=not graph.untraced_because,
        )

    @property
    def layout(self) -> Layout:
        return tuple(group.params for group in self.groups)

    @property
    def routes(self) -> tuple[str, ...]:
        return tuple(group.route for group in self.groups)

    def size_bytes(self, group: Group) -> int:
        return sum(self.parameters[name].size_bytes for name in group.params)

    def without(self, route: str, because: str) -> "Plan":
        """The same groups, with flat in place of ``route``."""
        if route not in self.routes:
            return self
        return replace(
            self,
            groups=tuple(Group(g.params) if g.route == route else g for g in self.groups),
            predicted_step_s=None,
            notes=(*self.notes, ruled_out(route, because)),
        )

    def check_model(self, gradients: Sequence[Gradient]) -> None:
        """Raise PlanError unless the plan is for a model with exactly these gradients."""
        model = {gradient.name: Parameter.of(gradient) for gradient in gradients}
        faults = []
        if missing := [name for name in model if name not in self.parameters]:
            faults.append(f"the plan lacks {_some(missing)}")
        if extra := [name for name in self.parameters if name not in model]:
            faults.append(f"the model does not train {_some(extra)}")
        for name, ours in model.items():
            if (theirs := self.parameters.get(name, ours)) != ours:
                faults.append(
                    f"{name!r} is {ours.dtype} {list(ours.shape)} in the model but "
                    f"{theirs.dtype} {list(theirs.shape)} in the plan"
                )
                break
        sparse = {gradient.name for gradient in gradients if gradient.sparse}
        if shared := [n for names in self.layout if len(names) > 1 for n in names if n in sparse]:
            faults.append(f"{_some(shared)} has a sparse gradient, which needs a group of its own")
        if dense := [n for g in self.groups if g.route != FLAT for n in g.params if n in sparse]:
            faults.append(f"{_some(dense)} has a sparse gradient, so it must go by {FLAT!r}")
        if faults:
            raise PlanError(
                f"the plan is for another model: {'; '.join(faults)}. "
                "Leave out Config(plan=...) to plan for this one."
            )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write versioned JSON atomically. Several ranks may save to one path at once."""
        from .plan_file import write

        write(self, path)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Plan":
        from .plan_file import read

        return read(path)

    def summary(self) -> str:
        """One line: what was chosen, and the predicted gain."""
        chosen = "DDP's own layout" if self.planner == "ddp" else f"planner {self.planner!r}"
        parts = [f"{chosen}, {len(self.groups)} group(s)" if self.groups else chosen]
        for route, count in Counter(self.routes).items():
            if route not in (FLAT, ROWS):
                parts[0] += f", {count} by {route}"
        if tables := [group.params[0] for group in self.groups if group.route == ROWS]:
            parts[0] += f", {_some(tables)} by rows"
        if self.predicted_step_s:
            basis = "measured" if self.measured else "estimated"
            line = f"predicted step {self.predicted_step_s * 1e3:.1f} ms from {basis} times"
            if ddp_s := self.baselines.get("ddp"):
                line += f", {ddp_s / self.predicted_step_s:.3f}x DDP's layout"
            parts.append(line)
        return "; ".join((*parts, *self.notes))

    def __str__(self) -> str:
        lines = [self.summary()]
        if self.groups:
            lines.append("group  route          MiB  params  first .. last")
        for index, group in enumerate(self.groups):
            ends = " .. ".join(dict.fromkeys((group.params[0], group.params[-1])))
            if group.dense_part_before is not None:
                ends += f" (its dense part goes before group {group.dense_part_before})"
            size_mb = self.size_bytes(group) / 2**20
            lines.append(
                f"{index:5}  {group.route:9} {size_mb:8.2f}  {len(group.params):6}  {ends}"
            )
        return "\n".join(lines)


def ruled_out(route: str, because: str) -> str:
    return f"the route {route!r} is ruled out: {because}"


def _some(names: Iterable[str]) -> str:
    first, *rest = names
    return f"{first!r} (and {len(rest)} more)" if rest else repr(first)
