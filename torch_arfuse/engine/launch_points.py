"""The moments of backward at which stock DDP starts its collectives.

The user's backward may run collectives of its own, on any process group and from any step on, and
the ranks may complete their gradients in different orders. A launch at a moment of our choosing
could then come before such a collective on one rank, and after it on another. Nothing can show in
time that this will not happen. But where stock DDP launches, the user's program is known to work.
"""

from collections.abc import Collection, Sequence
from itertools import accumulate

from ..planning import Group


def launch_points(groups: Sequence[Group], ddp_layout: Sequence[Collection[str]]) -> frozenset[int]:
    """Return the groups that are handed over just when DDP would launch one of its buckets.

    Buckets go in order, so these are the groups up to which both layouts hold the same gradients.
    """
    place = {name: i for i, name in enumerate(name for names in ddp_layout for name in names)}
    ends = set(accumulate(map(len, ddp_layout)))
    counts = accumulate(len(group.params) for group in groups)
    reaches = accumulate((max(place[name] for name in g.params) + 1 for g in groups), max)
    return frozenset(
        index
        for index, (count, reach) in enumerate(zip(counts, reaches, strict=True))
        if count == reach and count in ends
    )
