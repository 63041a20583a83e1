"""What to change, priced by the simulator."""

from dataclasses import dataclass

from ..planning.choice import Problem
from ..planning.plan import Plan
from . import what_if

_WORTH_IT = 0.01  # of the step


@dataclass(frozen=True)
class Advice:
    setting: str
    saved_s: float
    """Predicted for each step; it can be negative only if the advice is about memory."""
    text: str


def advise(problem: Problem, plan: Plan) -> tuple[Advice, ...]:
    """Return the settings that would save time or memory."""
    step_s, advice = problem.step_s(plan), []
    reachable_s = what_if.reachable_step_s(problem, plan)
    for setting, predict_s, remark, memory in (
        ("The default planner", what_if.default_planner_s, "It needs no tuning.", ""),
        (
            "Config(same_backward=True)",
            what_if.same_backward_s,
            "It is safe if every rank's backward runs the same operators in the same order.",
            "",
        ),
        ("Config(wire_dtype=torch.bfloat16)", what_if.bf16_wire_s, "It is lossy.", ""),
        (
            "ShardedOptimizer",
            what_if.sharded_optimizer_s,
            "That is with overlap=True.",
            "It divides the optimizer's state among the ranks.",
        ),
    ):
        if (saved_s := predict_s(problem, plan, reachable_s)) is None:
            continue
        if saved_s >= _WORTH_IT * step_s:
            effect = f"{saved_s * 1e3:.1f} ms a step ({saved_s / step_s:.0%}). {remark}"
        elif memory:
            effect = "memory, but no time."
        else:
            continue
        advice.append(Advice(setting, saved_s, f"{setting} would save {effect} {memory}".strip()))
    return tuple(sorted(advice, key=lambda item: -item.saved_s))
