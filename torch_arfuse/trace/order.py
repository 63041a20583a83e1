"""Placing gradients by the order in which a real backward produces them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..planning import Gradient
from .op_cost import Roofline, hidden_traffic_bytes


def in_order(
    order: Sequence[Gradient], walked: Mapping[str, Gradient], rates: Roofline
) -> list[Gradient]:
    """Give ``order`` rising ready times: the walk's, with room for gradients that it missed."""
    times_s = iter(sorted(walked[g.name].ready_s for g in order if g.name in walked))
    placed, walked_s, hidden_s = [], 0.0, 0.0
    for gradient in order:
        if gradient.name in walked:
            walked_s = next(times_s)
        else:
            hidden_s += rates.time_s(0, hidden_traffic_bytes(gradient.size_bytes))
        dense_s = gradient.dense_ready_s
        dense_s = None if dense_s is None else min(dense_s, walked_s) + hidden_s
        placed.append(replace(gradient, ready_s=walked_s + hidden_s, dense_ready_s=dense_s))
    return placed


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
