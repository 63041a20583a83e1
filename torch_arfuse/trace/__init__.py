"""Building the backward graph: from torch.fx, or from what real steps show."""

from .capture import Capture, trace
from .observe import Clock, Mark, Recorder, Step, describe, dtype_name, observed_graph, with_unused

__all__ = [
    "Capture",
    "Clock",
    "Mark",
    "Recorder",
    "Step",
    "describe",
    "dtype_name",
    "observed_graph",
    "trace",
    "with_unused",
]
