"""Graphs, link curves, the simulator, planners and plans. numpy only: no processes, no devices."""

from .cost import FLAT, RAW, CostModel
from .graph import BackwardGraph, Gradient, Layout
from .link import Link
from .plan import Group, Parameter, Plan, PlanError
from .planners import PLANNERS, ByIndex, BySize, EqualCompute, Optimal, Planner, TailBudget
from .simulator import Timeline, simulate

__all__ = [
    "FLAT",
    "PLANNERS",
    "RAW",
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
