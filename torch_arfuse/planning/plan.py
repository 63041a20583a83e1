"""The plan: which gradients travel together, in which order, by which route."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import msgspec

from .. import stored
from ..text_table import text_table
from . import plan_file
from .cost import FLAT, RAW, CostModel
from .graph import BackwardGraph, Gradient, Layout
from .simulator import simulate

_COMPILED = "_orig_mod"  # what torch.compile's wrapper calls the module inside it
_SHORTEST_STEP_S, _LONGEST_STEP_S = 1e-9, 1e7
_LARGEST_PARAMETER_BYTES = 2**50


class PlanError(ValueError):
    """A plan is unreadable, inconsistent, or for another model."""


@dataclass(frozen=True)
class Group:
    """Gradients that are sent together, and their route."""

    params: tuple[str, ...]
    """Names as the wrapped module's ``named_parameters()`` gives them."""
    route: str = FLAT
    """The path, if the group is sent whole. Otherwise the payload, which goes along ``via``."""
    dense_part_before: int | None = None
    """If the payload sends a stage ahead: the group that this stage goes before."""
    via: str | None = None
    encoding: str = RAW

    def __post_init__(self) -> None:
        if self.route == plan_file.VERSION_2_PAYLOAD and self.via is None:
            object.__setattr__(self, "via", FLAT)

    @property
    def payload(self) -> str | None:
        return None if self.via is None else self.route

    @property
    def packed(self) -> bool:
        return self.encoding == "packed"

    @property
    def path(self) -> str:
        return self.via or self.route

    @property
    def choices(self) -> list[str]:
        """Its payload, its path and its encoding, as far as they are not DDP's."""
        return [c for c in (self.payload, self.path, self.encoding) if c and c not in (FLAT, RAW)]

    @property
    def label(self) -> str:
        """Its route, as tables show it."""
        return ", ".join(self.choices) or self.route

    @property
    def ends(self) -> str:
        """Its first and last parameter, as tables show them."""
        return " .. ".join(dict.fromkeys((self.params[0], self.params[-1])))

    def without(self, name: str) -> "Group":
        """Return the group with DDP's choice in place of this payload, path or encoding."""
        path = FLAT if self.path == name else self.path
        encoding = RAW if self.encoding == name else self.encoding
        if self.payload in (None, name):
            return Group(self.params, path, encoding=encoding)
        return replace(self, via=path, encoding=encoding)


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
    """The groups of a model's gradients, with what the planner predicted for them."""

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
            if group.payload and len(group.params) > 1:
                raise PlanError(
                    f"the plan is inconsistent: group {index} takes the route {group.route!r}, "
                    "which is for one parameter alone"
                )
            allowed = range(index + 1 if group.payload else 0)
            if group.dense_part_before not in (None, *allowed):
                raise PlanError(
                    f"the plan is inconsistent: dense_part_before of group {index} must be null "
                    f"or, if its route is a payload, a group from 0 to {index}"
                )

    @classmethod
    def priced(cls, layout: Layout, planner: str, graph: BackwardGraph, cost: CostModel) -> "Plan":
        """Make a plan for ``layout``, with the simulator's routes and step time."""
        timeline = simulate(graph, cost, layout)
        groups: list[Group] = []
        ahead: dict[str, int] = {}
        for names, transfer in zip(layout, timeline.transfers, strict=True):
            first = graph.by_name[names[0]]
            if first.part_of:
                ahead[first.part_of] = len(groups)
            elif first.alone:
                before = ahead.get(first.name)
                groups.append(Group(names, first.payload, before, transfer.path, transfer.encoding))
            else:
                groups.append(Group(names, transfer.path, encoding=transfer.encoding))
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

    @property
    def choices(self) -> set[str]:
        """The payloads, paths and encodings that it uses beside DDP's."""
        return {choice for group in self.groups for choice in group.choices}

    @property
    def ways(self) -> set[tuple[str, str]]:
        """The path and the encoding of each group."""
        return {(group.path, group.encoding) for group in self.groups}

    @property
    def sends(self) -> list[tuple[int, bool]]:
        """The transfers in order: each one's group, and whether it is a stage sent ahead of it."""
        end = len(self.groups)  # a payload's own stage starts at the end of backward
        own = [(end if g.payload else index, 1, index) for index, g in enumerate(self.groups)]
        before = [(group.dense_part_before, index) for index, group in enumerate(self.groups)]
        ahead = [(place, 0, index) for place, index in before if place is not None]
        return [(index, not is_own) for _, is_own, index in sorted((*own, *ahead))]

    def size_bytes(self, group: Group) -> int:
        return sum(self.parameters[name].size_bytes for name in group.params)

    def without(self, name: str, because: str) -> "Plan":
        """Return the plan with DDP's choice in place of this payload, path or encoding."""
        if name not in self.choices:
            return self
        return replace(
            self,
            groups=tuple(group.without(name) for group in self.groups),
            predicted_step_s=None,
            notes=(*self.notes, ruled_out(name, because)),
        )

    def cut_like(self, layout: Layout) -> "Plan":
        """Return the plan in the order of ``layout``, with no group across part of a bucket.

        A group is then inside one of its buckets, or is several of them whole.
        """
        bucket_of = {name: bucket for bucket, names in enumerate(layout) for name in names}
        parts: list[tuple[int, int, tuple[str, ...]]] = []
        for index, group in enumerate(self.groups):
            inside: dict[int, list[str]] = {}
            for name in group.params:
                inside.setdefault(bucket_of[name], []).append(name)
            if len(group.params) == sum(map(len, layout[min(inside) : max(inside) + 1])):
                parts.append((max(inside), index, group.params))
            else:
                parts += [(bucket, index, tuple(names)) for bucket, names in inside.items()]
        parts.sort()
        groups = []
        for _, index, params in parts:
            if (before := self.groups[index].dense_part_before) is not None:
                before = next(place for place, part in enumerate(parts) if part[1] >= before)
            groups.append(replace(self.groups[index], params=params, dense_part_before=before))
        if tuple(groups) == self.groups:
            return self
        return replace(self, groups=tuple(groups), predicted_step_s=None)

    def named_as(self, names: Sequence[str]) -> "Plan":
        """Return the plan with these names wherever its own differ only by ``torch.compile``."""
        own, given = _by_uncompiled_name(self.parameters), _by_uncompiled_name(names)
        new = {name: given.get(uncompiled, name) for uncompiled, name in own.items()}
        return replace(
            self,
            groups=tuple(
                replace(group, params=tuple(new.get(name, name) for name in group.params))
                for group in self.groups
            ),
            parameters={new.get(name, name): each for name, each in self.parameters.items()},
        )

    def check_model(self, gradients: Sequence[Gradient]) -> None:
        """Raise PlanError unless the plan is for a model with exactly these gradients."""
        if not self.groups:
            raise PlanError(
                "the plan has no groups, because it is that of a model that ran as stock DDP. "
                "Leave out Config(plan=...) to make a plan."
            )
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
        if rerouted := [n for g in self.groups if g.choices for n in g.params if n in sparse]:
            faults.append(f"{_some(rerouted)} has a sparse gradient, so it must go by {FLAT!r}")
        if faults:
            raise PlanError(
                f"the plan is for another model: {'; '.join(faults)}. "
                "Leave out Config(plan=...) to plan for this one."
            )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write versioned JSON atomically. Several ranks may save to one path at once."""
        stored.write_text(path, self.to_json())

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Plan":
        """Read a plan that this release or an earlier one has saved."""
        with stored.reading(path, "plan", PlanError) as text:
            return Plan.from_json(text)

    def to_json(self) -> str:
        return plan_file.dumps(msgspec.to_builtins(self))

    @staticmethod
    def from_json(text: str) -> "Plan":
        plan = msgspec.convert(plan_file.loads(text), Plan)
        steps_s = {f"the baseline {name!r}": step_s for name, step_s in plan.baselines.items()}
        for name, step_s in {"predicted_step_s": plan.predicted_step_s, **steps_s}.items():
            if step_s:
                stored.check_range(name, step_s, _SHORTEST_STEP_S, _LONGEST_STEP_S)
        for name, parameter in plan.parameters.items():
            what = f"size_bytes of {name!r}"
            stored.check_range(what, parameter.size_bytes, 0, _LARGEST_PARAMETER_BYTES)
        return plan

    def summary(self) -> str:
        """Say in one line what was chosen, and the predicted gain."""
        chosen = "DDP's own layout" if self.planner == "ddp" else f"planner {self.planner!r}"
        parts = [f"{chosen}, {len(self.groups)} group(s)" if self.groups else chosen]
        paths = Counter(group.path for group in self.groups if group.path != FLAT)
        parts[0] += "".join(f", {count} by {path}" for path, count in paths.items())
        encodings = Counter(group.encoding for group in self.groups if group.encoding != RAW)
        parts[0] += "".join(f", {count} {encoding}" for encoding, count in encodings.items())
        for payload in sorted({group.payload for group in self.groups if group.payload}):
            names = [group.params[0] for group in self.groups if group.payload == payload]
            parts[0] += f", {_some(names)} by {payload}"
        if self.predicted_step_s:
            basis = "measured" if self.measured else "estimated"
            line = f"predicted step {self.predicted_step_s * 1e3:.1f} ms from {basis} times"
            if ddp_s := self.baselines.get("ddp"):
                line += f", {ddp_s / self.predicted_step_s:.3f}x DDP's layout"
            parts.append(line)
        return "; ".join((*parts, *self.notes))

    def __str__(self) -> str:
        rows = [["group", "route", "MiB", "params", "first .. last"]]
        for index, group in enumerate(self.groups):
            ends = group.ends
            if group.dense_part_before is not None:
                ends += f" (its first stage goes before group {group.dense_part_before})"
            size_mb = f"{self.size_bytes(group) / 2**20:.2f}"
            rows.append([str(index), group.label, size_mb, str(len(group.params)), ends])
        return f"{self.summary()}\n{text_table(rows, left=(1, 4))}".rstrip()


def ruled_out(route: str, because: str) -> str:
    return f"the route {route!r} is ruled out: {because}"


def _by_uncompiled_name(names: Iterable[str]) -> dict[str, str]:
    """Return the names by what they would be with no module compiled, except any that collide."""
    uncompiled = {n: ".".join(part for part in n.split(".") if part != _COMPILED) for n in names}
    counts = Counter(uncompiled.values())
    return {plain: name for name, plain in uncompiled.items() if counts[plain] == 1}


def _some(names: Iterable[str]) -> str:
    first, *rest = names
    return f"{first!r} (and {len(rest)} more)" if rest else repr(first)
