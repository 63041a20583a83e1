"""Graphs, link curves, the simulator, planners and plans. numpy only: no processes, no devices."""

from .cost import FLAT, ROUTES, TREES, TWO_LEVEL, CostModel
from .graph import DENSE_PART, ROWS, BackwardGraph, Gradient, Layout
from .link import Link
from .plan import Group, Parameter, Plan, PlanError
from .planners import PLANNERS, ByIndex, BySize, EqualCompute, Optimal, Planner, TailBudget
from .simulator import Timeline, simulate

__all__ = [
    "DENSE_PART",
    "FLAT",
    "PLANNERS",
    "ROUTES",
    "ROWS",
    "TREES",
    "TWO_LEVEL",
    "BackwardGraph",
    "ByIndex",
    "BySize",
    "CostModel",
    "EqualCompute",
    "Gradient",
    "Group",
    "Layout",
    "Link",
    "Optimal",
    "Parameter",
    "Plan",
    "PlanError",
    "Planner",
    "TailBudget",
    "Timeline",
    "simulate",
]
