"""Correcting the probe's figures by what real steps have shown."""

from bisect import bisect_left
from dataclasses import replace

import numpy as np

from .choice import Problem
from .cost import CostModel
from .graph import BackwardGraph, Layout
from .schedule import Schedule
from .simulator import simulate

# At 1, overlap would be worth nothing, and an overestimate would make the planner give it up.
_CANDIDATES = np.linspace(0.0, 0.9, 46).tolist()
_PRIOR_SPREAD = 0.1
_LINK_FACTORS = np.geomspace(1, 64, 64).tolist()
_UNEXPLAINED = 0.1  # of the step


def fit_links(problem: Problem, exposed_share: float) -> CostModel:
    """Return the cost with slower links, if DDP's layout waits far longer than they explain."""

    def predicted(factor: float) -> float:
        slower = replace(problem, cost=problem.cost.with_links_scaled(factor))
        return Schedule.predicted(slower, problem.ddp).exposed_share

    if exposed_share - predicted(1.0) < _UNEXPLAINED:
        return problem.cost
    index = bisect_left(_LINK_FACTORS, exposed_share, hi=len(_LINK_FACTORS) - 1, key=predicted)
    return problem.cost.with_links_scaled(_LINK_FACTORS[index])


def fit_slowdown(
    graph: BackwardGraph, cost: CostModel, layout: Layout, delay_s: float, error_s: float
) -> CostModel:
    """Return ``cost`` with the slow-down that best explains ``layout``'s delay of backward.

    ``cost.slowdown`` is the prior. It prevails where the steps are too noisy, or overlap too
    little, to say.
    """

    def misfit(slowdown: float) -> float:
        timeline = simulate(graph, replace(cost.like_ddp, slowdown=slowdown), layout)
        miss_s = timeline.transfers[-1].launch_s - graph.backward_s - delay_s
        return (miss_s / max(error_s, 1e-9)) ** 2 + (
            (slowdown - cost.slowdown) / _PRIOR_SPREAD
        ) ** 2

    def rises(index: int) -> bool:
        return misfit(_CANDIDATES[index + 1]) >= misfit(_CANDIDATES[index])

    best = bisect_left(range(len(_CANDIDATES) - 1), True, key=rises)
    return replace(cost, slowdown=_CANDIDATES[best])
