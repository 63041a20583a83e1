"""Building the backward graph from a step's autograd graph, and timing real steps."""

from .capture import trace
from .observe import Clock, Mark, describe, dtype_name
from .order import with_unused
from .tracer import Tracer

__all__ = [
    "Clock",
    "Mark",
    "Tracer",
    "describe",
    "dtype_name",
    "trace",
    "with_unused",
]
