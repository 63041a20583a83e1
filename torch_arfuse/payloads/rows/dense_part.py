"""Copying a tied table's gradient as soon as the output head has given its part.

Autograd is only watched, and the copy is private. Whatever it holds, the sender ends with the right
sum, so a part that is missed or mistaken here costs only bytes.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import cast

import torch
from torch import Tensor
from torch.autograd.graph import Node

from ... import compat
from ...compat import autograd
from ...trace.walk import MAX_NODES, visit
from ...weak import weakly

Grads = tuple[Tensor | None, ...]


class _Edge:
    """Lives as long as a node that will hand the table a part of its gradient."""


class DensePart:
    """Sums the ``.grad`` that a table has kept, and the parts that are not from look-ups."""

    def __init__(
        self, weight: Tensor, on_complete: Callable[[], None], columns: slice = slice(None)
    ) -> None:
        """Only ``columns`` are kept. A few are enough to estimate how many rows change."""
        self._weight, self._on_complete, self._columns = weight, on_complete, columns
        self.accumulator = compat.accumulator(weight)
        self._hook = compat.isolated(weakly(self._on_part))
        self.idle = False
        """The coming step has no use for it."""
        self.is_complete = False
        self._awaiting_backward = False
        self._edges: weakref.WeakSet[_Edge] = weakref.WeakSet()
        self._sum: Tensor | None = None
        self._written: torch.cuda.Event | None = None

    def watch(self, users: Sequence[Node]) -> None:
        """DDP will reduce the next backward. ``users`` are the nodes that lead to the weight."""
        self._awaiting_backward = True
        for node in _without_lookups(users):
            watchers = cast(dict[int, bool], node.metadata)
            if id(self) in watchers:  # autocast shares a cast between forwards
                continue
            watchers[id(self)] = True
            self._edges.add(edge := _Edge())
            outlets = [i for i, (n, _) in enumerate(node.next_functions) if n is self.accumulator]
            node.register_hook(partial(self._hook, edge, outlets))

    def complete(self) -> Tensor | None:
        """Take no more parts in this step, and return the sum, or None for zero."""
        # A rank that has joined is in no backward, and DDP sends none of its .grad.
        if not self.is_complete and compat.in_backward():
            self._add(self._weight.grad)
        self.is_complete = True
        return self._sum_on_this_stream()

    def end_step(self) -> Tensor | None:
        """Return the same sum for the last time, and forget it."""
        total, self._sum = self._sum_on_this_stream(), None
        self._awaiting_backward = self.is_complete = False
        self._edges.clear()
        return total

    def _on_part(self, edge: _Edge, outlets: list[int], grads: Grads, _: Grads) -> None:
        if self.is_complete or self.idle or not self._awaiting_backward:
            return
        if not compat.will_run(self.accumulator):  # as in autograd.grad
            return
        for outlet in outlets:
            self._add(grads[outlet])
        self._edges.discard(edge)
        if not self._edges:
            self.complete()
            self._on_complete()

    def _add(self, part: Tensor | None) -> None:
        if part is None or part.is_sparse:
            return
        part = compat.plain(part)[:, self._columns]
        if (total := self._sum_on_this_stream()) is not None:
            total.add_(part)
        else:  # adding zero turns -0.0 into 0.0, as the zeros of a look-up's part will
            self._sum = torch.add(part, 0.0, out=part.new_empty(part.shape))
        if part.is_cuda:
            self._written = torch.cuda.current_stream(part.device).record_event()

    def _sum_on_this_stream(self) -> Tensor | None:
        """Return the sum, safe to use and then to free on the current stream.

        Backward makes it on the stream of forward, but the comm hook runs on the stream that DDP
        was built on.
        """
        if self._sum is not None and self._written is not None:
            stream = torch.cuda.current_stream(self._sum.device)
            stream.wait_event(self._written)
            self._sum.record_stream(stream)
        return self._sum


def _without_lookups(users: Sequence[Node]) -> Sequence[Node]:
    """Leave out the look-ups. If none shows, the first of several compiled regions will hold it."""
    others = [node for node in users if not compat.is_lookup(node)]
    if len(others) == len(users) > 1:
        others.sort(key=autograd.sequence_number)
        return others[1:] if autograd.is_function(others[0]) else others
    return others


def users_of(accumulators: Sequence[Node], roots: Sequence[Node]) -> dict[Node, list[Node]]:
    """For each accumulator, the nodes below ``roots`` that lead straight to it."""
    users: dict[Node, list[Node]] = {accumulator: [] for accumulator in accumulators}
    for node, edges in islice(visit(roots), MAX_NODES):  # a head is among the nearest
        for after in dict.fromkeys(after for after, _ in edges):
            if after in users:
                users[after].append(node)
    return users
