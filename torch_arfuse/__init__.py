"""Planned gradient fusion for DistributedDataParallel."""

from . import kernels
from .config import Config, ConfigError
from .ddp import FusedDDP, attach
from .deploy import DeployError, deploy
from .fusion import Fusion
from .planning import ByIndex, BySize, EqualCompute, Group, Optimal, Plan, PlanError, TailBudget
from .planning.profile import ProfileError
from .report import Report
from .sharded import ShardedOptimizer
from .topology import Topology, TopologyError

__all__ = [
    "ByIndex",
    "BySize",
    "Config",
    "ConfigError",
    "DeployError",
    "EqualCompute",
    "FusedDDP",
    "Fusion",
    "Group",
    "Optimal",
    "Plan",
    "PlanError",
    "ProfileError",
    "Report",
    "ShardedOptimizer",
    "TailBudget",
    "Topology",
    "TopologyError",
    "attach",
    "deploy",
    "kernels",
]
