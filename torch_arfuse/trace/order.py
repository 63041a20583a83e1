"""Placing gradients by the order in which a real backward produces them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate

from ..planning import BackwardGraph, Gradient
from .op_cost import roofline

# With no trace and no clock, each byte of gradient is taken to cost this much memory traffic.
_ASSUMED_TRAFFIC_PER_BYTE = 100


def observed_graph(
    gradients: Sequence[Gradient], order: Sequence[str], device_type: str, untraced_because: str
) -> BackwardGraph:
    """The graph of a model that could not be traced: its order, with work guessed from sizes."""
    by_name = {gradient.name: gradient for gradient in gradients}
    seen = [by_name[name] for name in order] or list(reversed(gradients))
    time_s = partial(roofline(device_type).time_s, 0)
    ready_s = accumulate(time_s(g.size_bytes * _ASSUMED_TRAFFIC_PER_BYTE) for g in seen)
    seen = [replace(g, ready_s=at_s) for g, at_s in zip(seen, ready_s, strict=True)]
    backward_s = seen[-1].ready_s
    return BackwardGraph(with_unused(seen, gradients), backward_s, backward_s / 2, untraced_because)


def with_unused(seen: Sequence[Gradient], defined: Sequence[Gradient]) -> tuple[Gradient, ...]:
    """Add the gradients that no step has produced yet, each beside the parameter defined after it.

    Sent first, one would hold up every group on the day that its branch is taken.
    """
    ready_s = {gradient.name: gradient.ready_s for gradient in seen}
    unused, neighbour_s = [], 0.0
    for gradient in reversed(defined):
        neighbour_s = ready_s.get(gradient.name, neighbour_s)
        if gradient.name not in ready_s:
            unused.append(replace(gradient, ready_s=neighbour_s))
    return tuple(sorted((*seen, *unused), key=lambda gradient: gradient.ready_s))
