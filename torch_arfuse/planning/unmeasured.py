"""Planning with no clock, for runs that must repeat bit for bit."""

from dataclasses import replace

from .cost import FLAT, CostModel
from .graph import BackwardGraph, Layout
from .link import Link
from .planners import Planner
from .simulator import simulate

HOST_WAIT_S = 2e-3
"""What a GPU step loses if the host waits for backward, and only then launches the optimizer."""

# The time that all gradients would take on the link, as a multiple of backward.
_WIRE_TO_BACKWARD = (1 / 16, 1 / 4, 1 / 2, 1.0, 2.0, 4.0)


def assumed_cost(device_type: str, wire_dtype: str | None, path: str = FLAT) -> CostModel:
    """Typical figures: NCCL between a node's GPUs, or Gloo over 10 Gbit/s Ethernet."""
    if device_type == "cuda":
        link, launch_s, pack_s_per_byte = Link.assumed(30e-6, 100e9), 20e-6, 1e-12
    else:
        link, launch_s, pack_s_per_byte = Link.assumed(300e-6, 1e9), 200e-6, 5e-11
    return CostModel({FLAT: link, path: link}, launch_s, pack_s_per_byte, 0.1, wire_dtype, path)


def safest_layout(
    planner: Planner, graph: BackwardGraph, cost: CostModel, ddp_layout: Layout
) -> Layout:
    """The layout that stays closest to the best one, however fast the link turns out to be.

    A layout tuned to one guess at the bandwidth can be far slower than DDP's at another, and no
    trial will catch it.
    """
    total_bytes = max(1.0, sum(map(cost.wire_bytes, graph.gradients)))
    latency_s = cost.baseline.latency_s
    links = (Link.assumed(latency_s, total_bytes / graph.backward_s / r) for r in _WIRE_TO_BACKWARD)
    costs = [replace(cost, links=dict.fromkeys(cost.links, link)) for link in links]
    layouts = [ddp_layout, *(planner.layout(graph, guess) for guess in costs)]
    steps_s = {
        layout: [simulate(graph, guess, layout).step_s for guess in costs] for layout in layouts
    }
    best_s = [min(column) for column in zip(*steps_s.values(), strict=True)]
    return min(
        layouts, key=lambda layout: max(a / b for a, b in zip(steps_s[layout], best_s, strict=True))
    )
