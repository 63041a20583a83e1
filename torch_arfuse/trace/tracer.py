"""Building the backward graph of a model from the autograd graph of one forward."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ..compat import find_tensors
from ..log import one_line
from ..planning import BackwardGraph, Gradient
from .op_cost import Roofline, roofline
from .order import in_order, with_unused
from .walk import Walk


class Tracer:
    """Traces the latest forward. It installs nothing, holds no tensor and never raises."""

    def __init__(
        self,
        module: nn.Module,
        gradients: Sequence[Gradient],
        device_type: str,
        rates: Roofline | None = None,
    ) -> None:
        self._module, self._gradients = module, gradients
        self._rates = rates or roofline(device_type)
        self._indices = 0
        self._walk: Walk | None = None
        self._untraced_because = "this rank ran no forward"

    def before_forward(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Note the size of the largest integer input, which stands in for hidden look-ups."""
        inputs = [t for t in find_tensors((args, kwargs)) if t.dtype in (torch.int32, torch.int64)]
        self._indices = max((t.numel() for t in inputs if not t.is_nested), default=0)

    def after_forward(self, output: object) -> None:
        """Walk the autograd graph behind ``output``."""
        try:
            by_name = dict(self._module.named_parameters(remove_duplicate=False))
            gradients = {id(by_name[g.name]): g for g in self._gradients}
            self._walk = Walk(find_tensors(output), gradients, self._rates)
        except Exception as error:
            self._untraced_because = one_line(error)

    def graph(self, order: Sequence[str]) -> BackwardGraph:
        """Return the graph. ``order`` names the gradients as the backward has produced them."""
        walk = self._walk
        walked = walk.gradients if walk else {}
        known = {g.name: walked.get(g.name, g) for g in self._gradients}
        order = order or list(walked) or list(reversed(known))
        seen = in_order([known[name] for name in order], walked, self._rates)
        gradients = with_unused(seen, list(known.values()))
        if not walk or walk.is_partial or not walked.keys() >= set(order):
            gradients = tuple(self._with_hidden_lookups(gradients))
        backward_s = seen[-1].ready_s
        if not walk:
            return BackwardGraph(gradients, backward_s, backward_s / 2, self._untraced_because)
        return BackwardGraph(gradients, backward_s, walk.forward_s, "", walk.forward_s, walk.graph)

    def close(self) -> None:
        """Let go of the step, whether or not it has ended."""
        self._walk = None

    def _with_hidden_lookups(self, gradients: Sequence[Gradient]) -> Iterator[Gradient]:
        """Take each ``nn.Embedding`` as looked up, and as tied if another module has its weight."""
        tables, others = set[int](), set[int]()
        for module in self._module.modules():
            owned = map(id, module.parameters(recurse=False))
            (tables if isinstance(module, nn.Embedding) else others).update(owned)
        ids = {n: id(p) for n, p in self._module.named_parameters(remove_duplicate=False)}
        for gradient in gradients:
            if ids.get(gradient.name) in tables and gradient.shape:
                lookups = gradient.lookups or self._indices or gradient.shape[0]
                dense_s = gradient.dense_ready_s
                if dense_s is None and ids[gradient.name] in others:
                    dense_s = gradient.ready_s
                yield replace(gradient, lookups=lookups, dense_ready_s=dense_s)
            else:
                yield gradient
