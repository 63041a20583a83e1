"""The torch.fx graph of one call, recorded as it runs. It is priced, and never replayed."""

import operator
from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor, fx

from ..trace.op_cost import roofline
from .proxy import Proxy, mapped, tensors_in
from .shapes import FakeResult, Shapes, Spec

OUTPUT = "the output"


class Recording:
    """Builds the graph of one call.

    A node's ``meta`` has the ``spec`` of its tensor; a call's also its ``operator``, its
    ``outcome`` if rules may take it, and its ``time_s`` in one process.
    """

    def __init__(self, shapes: Shapes) -> None:
        self.graph, self.shapes = fx.Graph(), shapes
        self.cut_nodes: set[fx.Node] = set()

    def begin(self, key: Any, name: str, function: Any, args: Any, kwargs: Any) -> fx.Node:
        args, kwargs = mapped((args, kwargs), self._node_of)
        node = self.graph.create_node("call_function", function, tuple(args), kwargs, name)
        node.meta["operator"] = key
        return node

    def end(self, node: fx.Node, outcome: FakeResult | None, result: Any) -> None:
        specs = [read.meta["spec"] for read in node.all_input_nodes]
        for index, tensor in enumerate(tensors_in(result)):
            maker = node
            if tensor is not result:
                maker = self.graph.call_function(operator.getitem, (node, index))
            specs.append(maker.meta.setdefault("spec", Spec.of(tensor)))
            if isinstance(tensor, Proxy):
                tensor.node = maker
        traffic_bytes = sum(spec.size_bytes for spec in specs)
        is_free = outcome and outcome.is_view and not outcome.mutates
        time_s = roofline(self.shapes.device_type).time_s(
            outcome.flops if outcome else 0, 0 if is_free else traffic_bytes
        )
        node.meta.update(outcome=outcome, time_s=time_s)

    def finish(self, outputs: Sequence[Tensor]) -> None:
        self.graph.output(list(map(self._node_of, outputs)))

    def times_s(self, cut_nodes: Collection[fx.Node]) -> tuple[float, float]:
        """Return the compute of ``cut_nodes`` in one process, and that of the other nodes."""
        times_s = {node: node.meta.get("time_s", 0.0) for node in self.graph.nodes}
        cut_s = sum(time_s for node, time_s in times_s.items() if node in cut_nodes)
        return cut_s, sum(times_s.values()) - cut_s

    def _node_of(self, tensor: Tensor) -> fx.Node:
        if isinstance(tensor, Proxy) and tensor.node and tensor.node.graph is self.graph:
            return tensor.node
        node = self.graph.placeholder("tensor")
        node.meta["spec"] = Spec.of(tensor)
        return node
