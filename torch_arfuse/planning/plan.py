"""The plan: which gradients travel together, in which order, by which route."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from .cost import FLAT, CostModel
from .graph import BackwardGraph, Gradient, Layout
from .simulator import simulate


class PlanError(ValueError):
    """A plan is unreadable, inconsistent, or for another model."""


@dataclass(frozen=True)
class Group:
    params: tuple[str, ...]
    """Names as the wrapped module's ``named_parameters()`` gives them."""
    route: str = FLAT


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

    @classmethod
    def priced(cls, layout: Layout, planner: str, graph: BackwardGraph, cost: CostModel) -> "Plan":
        """A plan for ``layout``, with the simulator's routes and step time."""
        timeline = simulate(graph, cost, layout)
        return cls(
            groups=tuple(map(Group, layout, (t.route for t in timeline.transfers))),
            parameters={g.name: Parameter.of(g) for g in graph.gradients},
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
            lines.append("group  route       MiB  params  first .. last")
        for index, group in enumerate(self.groups):
            ends = " .. ".join(dict.fromkeys((group.params[0], group.params[-1])))
            size_mb = self.size_bytes(group) / 2**20
            lines.append(
                f"{index:5}  {group.route:6} {size_mb:8.2f}  {len(group.params):6}  {ends}"
            )
        return "\n".join(lines)


def _some(names: Iterable[str]) -> str:
    first, *rest = names
    return f"{first!r} (and {len(rest)} more)" if rest else repr(first)
