"""What the simulator expects of settings that are not in use. Each returns the time saved."""

from dataclasses import replace

from .choice import Choice, Problem
from .cost import FLAT, CostModel
from .gather import gather_plan
from .graph import SHARDED, BackwardGraph
from .planners import Optimal
from .rows import with_rows
from .simulator import simulate


def default_planner_s(problem: Problem, choice: Choice) -> float | None:
    if isinstance(problem.planner, Optimal):
        return None
    return problem.step_s(choice) - _reachable_s(problem, choice)


def bf16_wire_s(problem: Problem, choice: Choice) -> float | None:
    cost = problem.cost
    narrow = replace(cost, wire_dtype="bfloat16", pack_s_per_byte=2 * cost.pack_s_per_byte)
    if cost.wire_dtype or all(
        narrow.wire_bytes(g) == cost.wire_bytes(g) for g in problem.graph.gradients
    ):
        return None
    return _reachable_s(problem, choice) - _best_s(problem.graph, narrow, choice)


def sharded_optimizer_s(problem: Problem, choice: Choice) -> float | None:
    """Leaves out the shorter update. Forward is taken to mirror backward."""
    graph, cost = problem.graph, problem.cost
    weights = [gradient for gradient in graph.gradients if not gradient.sparse]
    if not weights or not graph.backward_s or any(g.route == SHARDED for g in weights):
        return None
    backward_s = _best_s(graph.sharded({weight.name for weight in weights}), cost, choice)
    needed_s = {w.name: graph.forward_s * (1 - w.ready_s / graph.backward_s) for w in weights}
    gathers = replace(
        cost, links={FLAT: cost.links[FLAT].scaled(0.5)}, wire_dtype=None, forced=None
    )
    forward_s = gather_plan(weights[::-1], needed_s, graph.forward_s, gathers).predicted_step_s
    return _reachable_s(problem, choice) - backward_s - ((forward_s or 0.0) - graph.forward_s)


def _reachable_s(problem: Problem, choice: Choice) -> float:
    """So that no setting gets the credit for better grouping."""
    return min(problem.step_s(choice), _best_s(problem.graph, problem.cost, choice))


def _best_s(graph: BackwardGraph, cost: CostModel, choice: Choice) -> float:
    graph = with_rows(graph, cost, choice.by_rows)
    return simulate(graph, cost, Optimal().good_layout(graph, cost)).step_s
