"""The one simulator, which prices every layout."""

from dataclasses import dataclass

from .cost import CostModel
from .graph import BackwardGraph, Layout


@dataclass(frozen=True)
class Transfer:
    """One group on the link. Times run from the start of backward."""

    route: str
    launch_s: float
    start_s: float
    end_s: float


@dataclass(frozen=True)
class Timeline:
    transfers: tuple[Transfer, ...]
    step_s: float


def simulate(graph: BackwardGraph, cost: CostModel, layout: Layout) -> Timeline:
    """Predict a step.

    As in DDP, groups are launched in order, each when its last gradient exists. The link carries
    one group at a time, and slows backward down while it does.
    """
    speed = 1 - cost.slowdown
    now_s = link_free_s = done_s = 0.0

    def compute(work_s: float) -> float:
        """When ``work_s`` more of undisturbed compute ends."""
        busy_s = max(0.0, link_free_s - now_s)
        if work_s < busy_s * speed:
            return now_s + work_s / speed
        return now_s + work_s + busy_s * cost.slowdown

    transfers = []
    for names in layout:
        gradients = [graph.by_name[name] for name in names]
        ready_s = max(done_s, *(gradient.ready_s for gradient in gradients))
        pack_s = cost.pack_s_per_byte * sum(g.size_bytes for g in gradients if not g.sparse)
        now_s, done_s = compute(ready_s - done_s + pack_s + cost.launch_s), ready_s
        wire_bytes = sum(map(cost.wire_bytes, gradients))
        start_s = max(now_s, link_free_s)
        routes = cost.of(gradients[0])
        link_free_s = start_s + float(routes.transfer_s(wire_bytes))
        transfers.append(Transfer(routes.route(wire_bytes), now_s, start_s, link_free_s))
    end_s = max(link_free_s, compute(max(0.0, graph.backward_s - done_s)))
    return Timeline(tuple(transfers), graph.outside_s + end_s)
