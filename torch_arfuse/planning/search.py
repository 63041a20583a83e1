"""The best places to cut one send order: dynamic programming with Pareto pruning.

Time is counted on backward's own clock, which runs at ``1 - slowdown`` during a transfer and
stops during a launch. A plan for the first ``j`` gradients then comes down to two numbers:

* ``lost``, its computation cost: the time that launches and slow-down have taken from backward;
* ``free``, its communication cost: when its last transfer ends, on that clock.

Their sum is the wall time at which the link is free. What follows depends on nothing else, and
is delayed by at most the amount that ``free`` is, so a plan is dropped when another is no worse
in both ``lost`` and the sum. A lower bound on the rest of the step drops most of what remains.
"""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from .cost import CostModel
from .graph import Gradient, Layout
from .link import Floats

_TIE = 1e-12  # relative: steps this close are equal

# At most this / gradients^2 plans are kept per cut, which bounds the run time on any input. The
# search is exact while the fronts fit; past that, an even spread of each front goes on.
WORK_LIMIT = 6e7
MOST_CUTS = 400
"""In a longer order, about this many places are considered for a cut."""


def best_cuts(
    order: Sequence[Gradient],
    backward_s: float,
    cost: CostModel,
    work_limit: float = WORK_LIMIT,
    most_cuts: int = MOST_CUTS,
) -> Layout:
    """The fastest layout whose groups are runs of ``order``; with no work allowed, a good one."""
    search = _Search(order, backward_s, cost, most_cuts)
    cuts, end_s = search.sweep(width=1, below_s=np.inf)
    if work_limit:
        width = max(8, int(work_limit / len(order) ** 2))
        cuts = search.sweep(width, below_s=end_s * (1 - _TIE))[0] or cuts
    places = search.places[cuts].tolist()
    return tuple(tuple(g.name for g in order[start:end]) for start, end in pairwise(places))


def _places(
    sent_bytes: Floats, ready_s: Floats, forced: Sequence[int], most: int
) -> NDArray[np.intp]:
    """Choose where a cut may lie: evenly in bytes and in time, and most densely at both ends."""
    count = len(sent_bytes) - 1
    if count <= most:
        return np.arange(count + 1)
    # The first group decides when the link starts, and the last one is exposed whole.
    shares = (1 - np.cos(np.linspace(0, np.pi, most // 4))) / 2
    after = np.concatenate([np.searchsorted(x, shares * x[-1]) for x in (sent_bytes, ready_s)])
    # Cuts on both sides of the gradient that crosses a mark, because it may be a large one.
    return np.unique(np.clip([0, count, *forced, *after, *(after - 1)], 0, count))


def _running_total(values: Sequence[float]) -> Floats:
    return np.cumsum((0.0, *values))


class _Search:
    """Arrays are indexed by cut: cut ``j`` lies after the first ``places[j]`` gradients."""

    def __init__(
        self, order: Sequence[Gradient], backward_s: float, cost: CostModel, most_cuts: int
    ) -> None:
        self.cost = cost
        sent_bytes = _running_total([cost.wire_bytes(g) for g in order])
        packed_s = _running_total([cost.preparing_s(g) for g in order])
        coding_s = _running_total([cost.coding_s(g) for g in order])
        ready_s = np.maximum.accumulate((0.0, *(g.ready_s for g in order)))
        kinds = [gradient.kind for gradient in order]
        forced = [0, *(i for i in range(1, len(order)) if kinds[i - 1] != kinds[i])]
        self.places = places = _places(sent_bytes, ready_s, forced, most_cuts)
        self.count = len(places) - 1
        self.transfer_s = [partial(cost.transfer_s, order[place - 1]) for place in places]
        self.sent_bytes, self.ready_s = sent_bytes[places], (ready_s + packed_s)[places]
        # A group is ready later by the coding of those before it, but not by its own.
        self.coding_s = coding_s[places]
        self.compute_end_s = max(backward_s, ready_s[-1]) + packed_s[-1] + coding_s[-1]
        # A group that ends at cut j starts at earliest[j] or later.
        starts = np.searchsorted(places, forced)
        self.earliest = starts[np.maximum(0, np.searchsorted(forced, places) - 1)].tolist()
        self.least_wire_s, self.least_end_s = self._bounds()

    def _bounds(self) -> tuple[Floats, Floats]:
        """From each cut on: the least time on the link, and the earliest end if it is idle."""
        wire_s = np.full(self.count + 1, np.inf)
        end_s = np.full(self.count + 1, np.inf)
        wire_s[-1], end_s[-1] = 0.0, self.compute_end_s
        for cut in range(self.count, 0, -1):
            starts = slice(self.earliest[cut], cut)
            transfer_s = self.transfer_s[cut](self.sent_bytes[cut] - self.sent_bytes[starts])
            rest_s = transfer_s + wire_s[cut]
            np.minimum(wire_s[starts], rest_s, out=wire_s[starts])
            by_link = rest_s + self.ready_s[cut] + self.coding_s[starts]
            by_compute = transfer_s * self.cost.slowdown + end_s[cut]
            np.minimum(
                end_s[starts],
                np.maximum(by_link, by_compute) + self.cost.group_launch_s,
                out=end_s[starts],
            )
        return wire_s, end_s

    def sweep(self, width: int, below_s: float) -> tuple[list[int], float]:
        """The cuts and end of the best plan that ends below ``below_s``; no cuts if none does."""
        cost, launch_s = self.cost, self.cost.group_launch_s
        # Row i of each array is one partial plan; the rows are in order of `at`, their last cut.
        at, parent = np.zeros(1, np.intp), np.zeros(1, np.intp)
        free_s, lost_s = np.zeros(1), np.zeros(1)
        for cut in range(1, self.count + 1):
            first = int(np.searchsorted(at, self.earliest[cut]))
            transfer_s = self.transfer_s[cut](self.sent_bytes[cut] - self.sent_bytes[at[first:]])
            new_lost_s = lost_s[first:] + launch_s + cost.slowdown * transfer_s
            ready_s = self.ready_s[cut] + self.coding_s[at[first:]]
            new_free_s = np.maximum(free_s[first:] - launch_s, ready_s)
            new_free_s += (1 - cost.slowdown) * transfer_s
            bound_s = new_lost_s + np.maximum(
                new_free_s + self.least_wire_s[cut], self.least_end_s[cut]
            )
            keep = _survivors(new_lost_s, new_free_s, bound_s, width, below_s)
            if cut == self.count and len(keep):
                row, cuts = first + int(keep[0]), [cut]
                while cuts[-1]:
                    cuts.append(int(at[row]))
                    row = int(parent[row])
                return cuts[::-1], float(bound_s[keep[0]])
            at = np.append(at, np.full(len(keep), cut))
            parent = np.append(parent, first + keep)
            free_s = np.append(free_s, new_free_s[keep])
            lost_s = np.append(lost_s, new_lost_s[keep])
        return [], np.inf


def _survivors(
    lost_s: Floats, free_s: Floats, bound_s: Floats, width: int, below_s: float
) -> NDArray[np.intp]:
    """Up to ``width`` plans of the Pareto front, lowest bound first."""
    if width == 1:
        return np.array([bound_s.argmin()])
    if not len(bound_s):
        return np.empty(0, np.intp)
    wall_s = lost_s + free_s
    rows = np.flatnonzero((bound_s < below_s) & (lost_s <= lost_s[np.argmin(wall_s)]))
    rows = rows[np.argsort(lost_s[rows], kind="stable")]
    best_before_s = np.minimum.accumulate(np.append(np.inf, wall_s[rows]))[:-1]
    rows = rows[wall_s[rows] < best_before_s * (1 - _TIE)]
    ranked = rows[np.argsort(bound_s[rows], kind="stable")]
    if len(rows) <= width:
        return ranked
    spread = rows[np.linspace(0, len(rows) - 1, width - 1).astype(np.intp)]
    return np.append(ranked[0], spread[spread != ranked[0]])
