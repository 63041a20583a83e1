"""What the first step shows that binds every plan. Each function is a collective."""

from collections.abc import Sequence

from ..planning import Plan
from ..trace import Step
from .peers import Peers

STATIC_GRAPH = Plan(
    (),
    {},
    "ddp",
    notes=(
        "DDP keeps its own buckets, because static_graph is on and some parameter gets no "
        "gradient in a step, or several",
    ),
)


def needs_static_reducer(peers: Peers, step: Step, names: Sequence[str]) -> bool:
    """A static graph in which each gradient comes exactly once is an ordinary one."""
    return bool(peers.count(step.repeats or len(step.ready) < len(names)))


def backward_communicates(peers: Peers, step: Step) -> bool:
    """Whether something else, such as SyncBatchNorm, uses the model's group during backward.

    Our launches must then fall between its launches in the same way on every rank.
    """
    return bool(peers.count(step.collectives > 0))
