"""Grouping the weights that a sharded optimizer gathers under the next forward.

That is backward's problem with time reversed. A gradient cannot leave before it exists, and the
step ends when the last has arrived; a weight must arrive before it is needed, and the step starts
when the first leaves. So the same planner and simulator serve.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from .cost import CostModel
from .graph import BackwardGraph, Gradient
from .plan import Plan
from .planners import Optimal
from .slack import with_slack


def gather_plan(
    weights: Sequence[Gradient], needed_s: Mapping[str, float], forward_s: float, cost: CostModel
) -> Plan:
    """Plan the gathers. The predicted step runs from the first launch to the end of forward."""
    mirrored = [replace(w, ready_s=max(0.0, forward_s - needed_s[w.name])) for w in weights[::-1]]
    graph = BackwardGraph(tuple(sorted(mirrored, key=lambda weight: weight.ready_s)), forward_s)
    layout = with_slack(graph, cost, Optimal().layout(graph, cost))
    plan = Plan.priced(layout, Optimal.name, graph, cost)
    groups = tuple(replace(group, params=group.params[::-1]) for group in plan.groups[::-1])
    return replace(plan, groups=groups, traced=False, measured=True)
