"""The buckets that stock DDP would make, for planning with no DDP at hand."""

from .cost import CostModel
from .graph import BackwardGraph, Layout
from .simulator import simulate

_CAPS_MB = (1, 2, 5, 10, 25, 50, 100, 200, 500, 1000)


def ddp_layout(graph: BackwardGraph, cap_mb: float | None = None) -> Layout:
    """Return DDP's buckets. Each closes at the cap; only the default's first one is small."""
    buckets: list[tuple[str, ...]] = []
    open_buckets: dict[str, tuple[list[str], int]] = {}
    started: set[str] = set()
    for gradient in graph.gradients:
        if gradient.sparse:
            buckets.append((gradient.name,))
            continue
        names, size_bytes = open_buckets.pop(gradient.dtype, ([], 0))
        names.append(gradient.name)
        size_bytes += gradient.size_bytes
        if size_bytes >= (cap_mb or (25 if gradient.dtype in started else 1)) * 2**20:
            buckets.append(tuple(names))
            started.add(gradient.dtype)
        else:
            open_buckets[gradient.dtype] = names, size_bytes
    return (*buckets, *(tuple(names) for names, _ in open_buckets.values()))


def best_cap(graph: BackwardGraph, cost: CostModel) -> tuple[int, float]:
    """Return the fastest plain ``bucket_cap_mb``, and its step."""
    steps_s = {
        cap: simulate(graph, cost.like_ddp, ddp_layout(graph, cap)).step_s for cap in _CAPS_MB
    }
    return min(steps_s.items(), key=lambda item: item[1])
