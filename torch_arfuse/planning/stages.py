"""How a payload describes itself to the planner: as stages, each of which is one transfer."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from .cost import CostModel
from .graph import BackwardGraph, Gradient, Layout

END = math.inf
"""The ``ready_s`` of a stage that can start only when backward is over."""


@dataclass(frozen=True)
class Stage:
    sent_share: float
    """Its load on the link, as a share of that of the gradient's allreduce."""
    ready_s: float | None = None
    """When it can start. None is as soon as the gradient exists."""
    label: str = ""
    """The name of a stage that is sent ahead of its group."""
    passes: int = 0
    """How often it reads the whole gradient, beyond the once that any transfer does."""
    notice_bytes: float = 0.0
    """The size of a message that goes first, to say what follows."""


@dataclass(frozen=True)
class Offer:
    """A way to send one gradient other than whole and at once."""

    gradient: str
    payload: str
    stages: tuple[Stage, ...]
    """The last is the group's own. One before it, with a label, may be sent ahead."""
    alone: bool = True
    """Whether the gradient then has a group to itself, which a plan names by its payload."""
    paths: frozenset[str] | None = None
    """The paths on which it sends as little as it says; None for all."""
    required: bool = False
    objection: str = ""
    """Why the planner need not try it."""
    step_s: float = 0.0
    """What a step loses if any gradient is sent so, as to a wait on the host."""


def staged(graph: BackwardGraph, cost: CostModel, offers: Iterable[Offer]) -> BackwardGraph:
    """Return the graph in which the gradient of each offer is replaced by its stages."""
    # Of two offers for one gradient, the one that gives it a group of its own counts.
    chosen = {o.gradient: o for o in sorted(offers, key=lambda o: (o.gradient, o.alone))}
    if not chosen:
        return graph
    link, gradients = cost.baseline, dict(graph.by_name)
    end_s = max(graph.backward_s, graph.gradients[-1].ready_s)
    for offer in chosen.values():
        whole = gradients.pop(offer.gradient)
        for stage in offer.stages:
            end_s += stage.passes * cost.pack_s_per_byte * whole.size_bytes
            share = stage.sent_share
            if stage.notice_bytes:
                end_s += cost.launch_s
                notice_bytes = stage.notice_bytes + link.latency_s / link.s_per_byte
                share += notice_bytes / max(1.0, cost.unencoded_bytes(whole))
            ready_s = whole.ready_s if stage.ready_s is None else stage.ready_s
            part = replace(
                whole,
                name=f"{whole.name} ({stage.label})" if stage.label else whole.name,
                ready_s=end_s if ready_s == END else ready_s,
                sent_share=share,
                payload=offer.payload,
                alone=offer.alone,
                paths=offer.paths,
                stage=stage.label,
                part_of=whole.name if stage.label else "",
            )
            gradients[part.name] = part
    ordered = tuple(sorted(gradients.values(), key=lambda gradient: gradient.ready_s))
    outside_s = graph.outside_s + max(offer.step_s for offer in chosen.values())
    return replace(graph, gradients=ordered, backward_s=end_s, outside_s=outside_s)


def fitted_to_stages(layout: Layout, graph: BackwardGraph) -> Layout:
    """Give the stages that go alone their own places in a layout of whole gradients."""
    kept = (tuple(name for name in names if not graph.by_name[name].alone) for names in layout)
    groups = [names for names in kept if names]

    def place_of(stage: Gradient) -> int:
        ready_s = (max(graph.by_name[name].ready_s for name in names) for names in groups)
        return next((i for i, at_s in enumerate(ready_s) if at_s > stage.ready_s), len(groups))

    for stage in graph.gradients:
        if stage.alone:
            groups.insert(place_of(stage) if stage.part_of else len(groups), (stage.name,))
    return tuple(groups)
