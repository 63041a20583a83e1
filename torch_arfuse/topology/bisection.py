"""Kernighan-Lin bisection of a weighted graph."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Weights = NDArray[np.float64]
"""Symmetric, and zero where there is no link."""

_TIE = 1e-9
_STARTS = 4


def bisect(weights: Weights, nodes: Sequence[int]) -> tuple[list[int], list[int]]:
    """Two halves of ``nodes``, differing in size by at most one, with a light cut between them.

    The method ends in a local optimum, so it starts from a few clusters grown greedily.
    """
    inner = weights[np.ix_(nodes, nodes)]
    seeds = range(0, len(nodes), max(1, len(nodes) // _STARTS)) if len(nodes) > 2 else [0]
    sides = (_improved(inner, _grown(inner, seed)) for seed in seeds)
    side = min(sides, key=lambda side: round(inner[side][:, ~side].sum(), 9))
    members = np.array(nodes)
    return members[side].tolist(), members[~side].tolist()


def _grown(weights: Weights, seed: int) -> NDArray[np.bool_]:
    side: NDArray[np.bool_] = np.arange(len(weights)) == seed
    for _ in range(len(weights) // 2 - 1):
        side[np.where(side, -1.0, weights[side].sum(0)).argmax()] = True
    return side


def _improved(weights: Weights, side: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Each pass swaps every node once, best pair first, and keeps the best prefix of its swaps."""
    while True:
        sign, free = np.where(side, 1.0, -1.0), np.ones(len(side), np.bool_)
        total, best, best_side = 0.0, _TIE, None
        for _ in range(len(side) // 2):
            outward = -sign * (weights @ sign)  # weight to the other side, less that to its own
            gains = outward[:, None] + outward - 2 * weights
            gains[~np.outer(free & side, free & ~side)] = -np.inf
            pair = list(divmod(int(gains.argmax()), len(side)))
            total += gains[pair[0], pair[1]]
            sign[pair], free[pair] = -sign[pair], False
            if total > best:
                best, best_side = total + _TIE, sign > 0
        if best_side is None:
            return side
        side = best_side
