"""How GPUs are linked, from NVML or a file; islands, bisection and trees. No torch."""

from .files import load
from .matrix import Gpu, Topology, TopologyError
from .trees import MOST_GPUS_IN_TREES, Tree, trees_of

__all__ = ["MOST_GPUS_IN_TREES", "Gpu", "Topology", "TopologyError", "Tree", "load", "trees_of"]
