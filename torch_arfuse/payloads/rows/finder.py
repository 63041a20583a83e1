"""Finding the rows of a table's gradient that differ from its base. Autograd is only watched."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import Node

from ... import compat, kernels
from ...weak import weakly
from .masks import Mask

Grads = tuple[Tensor | None, ...]


class _Edge:
    """Lives as long as a node that will hand the table a part of its gradient."""


class Finder:
    """Compares the finished gradient with the base. The host reads it, so this is for the CPU."""

    def __init__(self, weight: Tensor, tied: bool) -> None:
        self.weight = weight
        self.tied = tied
        self.accumulator = compat.accumulator(weight)
        self.columns = slice(None)
        """Those that the base keeps. A few are enough to estimate how many rows change."""
        self.idle = False
        """The coming step has no use for rows."""
        self.when_dense_part_exists: Callable[[], None] = lambda: None
        self.blind_because = ""
        """Why the latest step had to count every row."""
        self._awaiting_backward = False
        self._edges: weakref.WeakSet[_Edge] = weakref.WeakSet()
        self._base: Tensor | None = None
        self._base_written: Any = None
        self._base_version = 0
        self._base_fixed = False

    @property
    def _keeps_parts(self) -> bool:
        """Whether autograd's own tensor can serve as the base, in place of a copy."""
        is_whole = self.columns == slice(None)
        return is_whole and not compat.has_foreign_hooks(self.weight)

    @property
    def dense_part_exists(self) -> bool:
        return self._base_fixed

    @property
    def needs_graph(self) -> bool:
        return self.tied and not self.idle

    def after_forward(self, roots: Sequence[Node], users: Sequence[Node]) -> None:
        """DDP will reduce the next backward. ``users`` are the nodes that lead to the weight."""
        self._awaiting_backward = True
        for node in users:
            watchers = cast(dict[int, bool], node.metadata)
            if id(self) not in watchers:  # autocast shares a cast between forwards
                watchers[id(self)] = True
                self._watch(node)

    def take_base(self) -> Tensor | None:
        """The gradient as far as it is known; None for zero."""
        if not self._base_fixed:
            self._fix_base()
        return self._base_on_this_stream()

    def changed(self, gradient: Tensor) -> Mask:
        """At least the rows that differ from the base. Ends the step."""
        joined = not compat.in_backward()
        mask = np.zeros(len(gradient), np.bool_) if joined else self._changed(gradient)
        self._awaiting_backward = self._base_fixed = False
        self._base = None
        self._edges.clear()
        return mask

    def _fix_base(self) -> None:
        self._base_fixed = True
        if (kept := self.weight.grad) is not None and not kept.is_sparse:
            self._add_to_base(compat.plain(kept), may_keep=False)

    def _add_to_base(self, part: Tensor, may_keep: bool) -> None:
        base = self._base_on_this_stream()
        if base is not None:
            self._base = torch.add(base, part[:, self.columns]).contiguous()
        elif may_keep and self._keeps_parts and part.is_contiguous():
            self._base = part  # autograd changes nothing in place that has a second holder
        else:
            self._base = part[:, self.columns].clone(memory_format=torch.contiguous_format)
        self._base_version = compat.identity_and_version(self._base)[1]
        if part.is_cuda:
            self._base_written = torch.cuda.current_stream(part.device).record_event()

    def _base_on_this_stream(self) -> Tensor | None:
        """Return the base, safe to use and then to free on the current stream.

        Backward makes it on the stream of forward, but the comm hook runs on the stream that DDP
        was built on.
        """
        if self._base is not None and self._base_written is not None:
            stream = torch.cuda.current_stream(self._base.device)
            stream.wait_event(self._base_written)
            self._base.record_stream(stream)
        return self._base

    def _changed(self, gradient: Tensor) -> Mask:
        if (
            self._base is not None
            and compat.identity_and_version(self._base)[1] != self._base_version
        ):
            return np.ones(len(gradient), np.bool_)
        compared = gradient if self._base is None else gradient[:, self.columns].contiguous()
        return kernels.changed_rows(compared, self._base).numpy()

    def _watch(self, node: Node) -> None:
        if self.tied and not compat.is_lookup(node):
            self._edges.add(edge := _Edge())
            node.register_hook(partial(weakly(self._on_dense_part), edge, self._outlets(node)))

    def _outlets(self, node: Node) -> list[int]:
        return [i for i, (after, _) in enumerate(node.next_functions) if after is self.accumulator]

    def _is_reduced_backward(self) -> bool:
        """False in ``autograd.grad``, and in a backward that leaves the weight out."""
        return self._awaiting_backward and compat.will_run(self.accumulator)

    @compat.not_compiled
    @torch.no_grad()
    def _on_dense_part(self, edge: _Edge, outlets: list[int], grads: Grads, _: Grads) -> None:
        if self._base_fixed or self.idle or not self._is_reduced_backward():
            return
        for grad in (grads[outlet] for outlet in outlets):
            if grad is not None and not grad.is_sparse:
                self._add_to_base(grad, may_keep=True)
        self._edges.discard(edge)
        if not self._edges:
            self._fix_base()
            self.when_dense_part_exists()


def users_of(accumulators: Sequence[Node], roots: Sequence[Node]) -> dict[Node, list[Node]]:
    """For each accumulator, the nodes below ``roots`` that lead straight to it."""
    users: dict[Node, list[Node]] = {accumulator: [] for accumulator in accumulators}
    seen, unvisited = set(roots), list(roots)
    while unvisited:
        node = unvisited.pop()
        for after, _ in node.next_functions:
            if after in users:
                users[after].append(node)
            elif after is not None and after not in seen:
                seen.add(after)
                unvisited.append(after)
    return users
