"""The one simulator, which prices every layout."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from .cost import CostModel
from .graph import BackwardGraph, Layout


@dataclass(frozen=True)
class SimulatedTransfer:
    """One group on the link. Times run from the start of backward."""

    path: str
    encoding: str
    sent_bytes: float
    launch_s: float
    start_s: float
    end_s: float


@dataclass(frozen=True)
class Timeline:
    transfers: tuple[SimulatedTransfer, ...]
    step_s: float


def simulate(
    graph: BackwardGraph, cost: CostModel, layout: Layout, ways: Sequence[tuple[str, str]] = ()
) -> Timeline:
    """Predict a step.

    As in DDP, groups are launched in order, each when its last gradient exists. The link carries
    one group at a time, and slows backward down while it does. Coding a group takes time from what
    follows its launch. ``ways`` gives each group's path and encoding; without it, a group takes
    the cost model's encoding and the fastest path for it.
    """
    speed = 1 - cost.slowdown
    now_s = link_free_s = done_s = coding_s = 0.0

    def compute(work_s: float) -> float:
        """When ``work_s`` more of undisturbed compute ends."""
        busy_s = max(0.0, link_free_s - now_s)
        if work_s < busy_s * speed:
            return now_s + work_s / speed
        return now_s + work_s + busy_s * cost.slowdown

    transfers = []
    priced = {way: replace(cost, forced=way[0], encoding=way[1]) for way in set(ways)}
    for names, own in zip(
        layout, [priced[way] for way in ways] or [cost] * len(layout), strict=True
    ):
        gradients = [graph.by_name[name] for name in names]
        ready_s = max(done_s, *(gradient.ready_s for gradient in gradients))
        work_s = ready_s - done_s + sum(map(own.preparing_s, gradients)) + own.group_launch_s
        now_s, done_s = compute(coding_s + work_s), ready_s
        coding_s = sum(map(own.coding_s, gradients))
        first, sent_bytes = gradients[0], sum(map(own.wire_bytes, gradients))
        start_s = max(now_s, link_free_s)
        link_free_s = start_s + float(own.transfer_s(first, sent_bytes))
        way = own.path(first, sent_bytes), own.encoding_of(first)
        transfers.append(SimulatedTransfer(*way, sent_bytes, now_s, start_s, link_free_s))
    end_s = max(link_free_s, compute(coding_s + max(0.0, graph.backward_s - done_s)))
    used = {transfer.encoding for transfer in transfers} & cost.encodings.keys()
    end_s += max((cost.encodings[name].step_s for name in used), default=0.0)
    return Timeline(tuple(transfers), graph.outside_s + end_s)
