"""Building the backward graph: from torch.fx, or from what real steps show."""

from .capture import Capture, trace
from .observe import Clock, Mark, Recorder, Step, describe, dtype_name
from .order import observed_graph, with_unused
from .tracer import Tracer

__all__ = [
    "Capture",
    "Clock",
    "Mark",
    "Recorder",
    "Step",
    "Tracer",
    "describe",
    "dtype_name",
    "observed_graph",
    "trace",
    "with_unused",
]
