"""What the simulator expects of settings that are not in use. Most return the time saved."""

from collections.abc import Sequence
from dataclasses import replace

from ..payloads.share import share_offer
from ..planning import FLAT, RAW, CostModel, Optimal, Plan, simulate
from ..planning.choice import Problem
from ..planning.gather import gather_plan
from ..planning.stages import Offer


def reachable_step_s(problem: Problem, plan: Plan) -> float:
    """Return the step with the best grouping, so that no setting gets the credit for that."""
    return min(problem.step_s(plan), _best_s(problem, problem.cost, plan))


def default_planner_s(problem: Problem, plan: Plan, reachable_s: float) -> float | None:
    if isinstance(problem.planner, Optimal):
        return None
    return problem.step_s(plan) - reachable_s


def same_backward_s(problem: Problem, plan: Plan, reachable_s: float) -> float | None:
    if not problem.keeps_ddps_cuts:
        return None
    return reachable_s - _best_s(replace(problem, keeps_ddps_cuts=False), problem.cost, plan)


def bf16_wire_s(problem: Problem, plan: Plan, reachable_s: float) -> float | None:
    cost = problem.cost
    # An encoding has already dropped most of the bits that the cast would.
    narrow = replace(cost, wire_dtype="bfloat16", pack_s_per_byte=2 * cost.pack_s_per_byte)
    narrow = replace(narrow, encodings={}, encoding=RAW)
    if cost.wire_dtype or all(
        narrow.unencoded_bytes(g) == cost.unencoded_bytes(g) for g in problem.graph.gradients
    ):
        return None
    return reachable_s - _best_s(problem, narrow, plan)


def sharded_optimizer_s(problem: Problem, plan: Plan, reachable_s: float) -> float | None:
    """Predict the saving, without the shorter update. Forward is taken to mirror backward."""
    graph, cost = problem.graph, problem.cost
    weights = [gradient for gradient in graph.gradients if not gradient.sparse]
    if not weights or not graph.backward_s or any(not offer.alone for offer in problem.offers):
        return None
    backward_s = _best_s(problem, cost, plan, [share_offer(weight.name) for weight in weights])
    needed_s = {w.name: graph.forward_s * (1 - w.ready_s / graph.backward_s) for w in weights}
    gathers = CostModel(
        {FLAT: cost.baseline.scaled(0.5)}, cost.launch_s, cost.pack_s_per_byte, cost.slowdown
    )
    forward_s = gather_plan(weights[::-1], needed_s, graph.forward_s, gathers).predicted_step_s
    return reachable_s - backward_s - ((forward_s or 0.0) - graph.forward_s)


def _best_s(problem: Problem, cost: CostModel, plan: Plan, more: Sequence[Offer] = ()) -> float:
    graph = problem.as_sent(cost, [*problem.taken(plan), *more])
    costs = [replace(cost, encoded_path=path, encoding=name) for path, name in sorted(plan.ways)]
    return min(simulate(graph, c, Optimal().good_layout(graph, c)).step_s for c in costs)
