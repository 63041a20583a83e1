"""Among the layouts that are as good as the best, the one that an error in the times hurts least.

The optimum sends each group just in time, so every delay on a real step is exposed. Starting a
little earlier costs a launch or two.
"""

from .cost import CostModel
from .graph import BackwardGraph, Layout
from .planners import Optimal
from .simulator import simulate

_LINK_TIMES = (0.7, 1.4, 2.0)
"""Other ratios of transfer to compute, which a real step may well have."""
_PREMIUM = 0.005
"""The share of the predicted step that slack may cost."""


def with_slack(
    graph: BackwardGraph, cost: CostModel, best: Layout, limit_s: float = float("inf")
) -> Layout:
    """``best`` or a layout near it, whose predicted step is at most ``limit_s``."""
    guesses = [cost.with_links_scaled(factor) for factor in _LINK_TIMES]
    limit_s = min(limit_s, simulate(graph, cost, best).step_s * (1 + _PREMIUM))
    others = (Optimal().good_layout(graph, guess) for guess in guesses)
    near = [layout for layout in others if simulate(graph, cost, layout).step_s <= limit_s]
    return min(
        [best, *near],
        key=lambda layout: sum(simulate(graph, c, layout).step_s for c in (cost, *guesses)),
    )
