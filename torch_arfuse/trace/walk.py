"""Copying an autograd graph into a torch.fx graph, without running or changing it."""

import heapq
import math
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, cast

from torch import Tensor, fx
from torch.autograd.graph import Node

from ..compat import autograd
from ..planning import Gradient
from . import op_cost

MAX_NODES = 200_000
_LONGEST_RECURSION = 128  # in nodes, so that a thread with a small stack can free them


class Walk:
    """The backward of ``outputs``, priced. ``gradients`` is keyed by the parameter's ``id``."""

    def __init__(
        self, outputs: Sequence[Tensor], gradients: Mapping[int, Gradient], rates: op_cost.Roofline
    ) -> None:
        self.graph = fx.Graph()
        self.gradients: dict[str, Gradient] = {}
        """Those that the outputs lead to, in the order that backward produces them."""
        self.forward_s = 0.0
        self.is_partial = False
        """Whether some node, such as a compiled region, hides the operators that it runs."""

        # For each autograd node, the fx nodes that send it a gradient.
        senders: defaultdict[Node, list[fx.Node]] = defaultdict(list)
        for output in (tensor for tensor in outputs if tensor.requires_grad):
            root = output.grad_fn or autograd.accumulator(output)
            senders[root].append(self.graph.placeholder("grad_output"))
        if not senders:
            raise ValueError("forward returns no tensor that requires a gradient")

        flops = traffic_bytes = now_s = 0.0
        results = {}
        for node, edges in _in_engine_order(list(senders)):
            kind, args = op_cost.kind_of(node), tuple(senders.pop(node))
            if kind.name == "accumulate_grad":
                if gradient := gradients.get(id(node.variable)):  # type: ignore[attr-defined]
                    results[gradient.name] = args
                    self._add(gradient, args, flops, traffic_bytes, now_s)
                continue
            work = op_cost.work(node, kind, edges, rates)
            flops, traffic_bytes = flops + work.flops, traffic_bytes + work.traffic_bytes
            now_s += work.backward_s
            self.forward_s += work.forward_s
            self.is_partial |= kind.is_opaque
            made = self.graph.create_node("call_method", node.name(), args, name=kind.label)
            made.meta.update(kind=kind.name, shape=work.shape, flops=work.flops, done_s=now_s)
            made.meta["arithmetic"] = work.arithmetic
            for after, _ in edges:
                if after is not None:
                    senders[after].append(made)
        self.graph.output(results)

    def _add(
        self, gradient: Gradient, parts: Sequence[fx.Node], flops: float, moved: float, at_s: float
    ) -> None:
        lookups = [part for part in parts if part.meta.get("kind") == "embedding"]
        dense_s = [p.meta.get("done_s", 0.0) for p in parts if p.meta.get("kind") != "embedding"]
        self.gradients[gradient.name] = replace(
            gradient,
            users=_users(parts),
            flops=flops,
            traffic_bytes=moved,
            ready_s=at_s,
            lookups=sum(math.prod(part.meta["shape"][:-1]) for part in lookups),
            dense_ready_s=max(dense_s) if lookups and dense_s else None,
        )


class _Successors:
    """Lives in a node's metadata, and frees the nodes after it in a loop.

    torch has such a loop, but recurses into each node that has a Python object, and in torch 2.13
    a node keeps that object for life. A deep graph that we have visited would otherwise overflow
    the stack when the user drops it.
    """

    _thread = threading.local()

    def __init__(self, edges: op_cost.Edges) -> None:
        self._edges = [edges]

    def __del__(self) -> None:
        state = vars(self._thread)
        if "to_free" in state:
            state["to_free"].append(self._edges.pop())
            return
        try:
            state["to_free"] = self._edges
            while self._edges:
                self._edges.pop()
        finally:
            del state["to_free"]


def visit(roots: Sequence[Node]) -> Iterator[tuple[Node, op_cost.Edges]]:
    """Yield each node with its edges, nearest to the roots first. The caller may stop early."""
    numbers = {root: number for number, root in enumerate(dict.fromkeys(roots))}
    unvisited = deque(numbers)
    while unvisited:
        node = unvisited.popleft()
        edges, block = node.next_functions, numbers[node] // _LONGEST_RECURSION
        for after, _ in edges:
            if after is None:
                continue
            if after not in numbers:
                numbers[after] = len(numbers)
                unvisited.append(after)
            # A chain with no cut stays inside one block of numbers, so it is short.
            if numbers[after] // _LONGEST_RECURSION != block:
                metadata = cast(dict[str, Any], node.metadata)
                if __name__ not in metadata:
                    metadata[__name__] = _Successors(edges)
        yield node, edges


def _in_engine_order(roots: Sequence[Node]) -> Iterator[tuple[Node, op_cost.Edges]]:
    """Yield nodes as autograd runs them: of those whose inputs exist, the one made last."""
    edges = dict(islice(visit(roots), MAX_NODES + 1))
    if len(edges) > MAX_NODES:
        raise ValueError(f"the autograd graph has more than {MAX_NODES:,} nodes")
    waiting = Counter(after for each in edges.values() for after, _ in each)
    entries = {node: (-autograd.sequence_number(node), i, node) for i, node in enumerate(edges)}
    ready = sorted(entries[root] for root in roots if not waiting[root])
    while ready:
        node = heapq.heappop(ready)[2]
        yield node, edges[node]
        for after, _ in edges[node]:
            if after is not None:
                waiting[after] -= 1
                if not waiting[after]:
                    heapq.heappush(ready, entries[after])


def _users(parts: Sequence[fx.Node]) -> tuple[str, ...]:
    """Name the operators behind the parts of a gradient, looking through views and casts."""
    users: dict[str, None] = {}
    stack = list(parts)
    while stack:
        node = stack.pop()
        if node.meta.get("kind") in op_cost.VIEWS_AND_CASTS:
            stack += node.all_input_nodes
        elif node.op != "placeholder":
            users[node.name] = None
    return tuple(users)
