"""The embedding tables of one model: finding them, and watching how many rows a step touches."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from ... import compat
from ...planning import BackwardGraph, Gradient, Group
from ...planning.stages import Offer
from ..payload import Payload, PayloadKind, Wrapped
from . import cost
from .dense_part import DensePart, users_of
from .masks import Masks, changed_bits, gather_bits
from .sender import Rows

_REHEARSED_COLUMNS = slice(4)


def candidates(parameters: Mapping[str, Tensor], graph: BackwardGraph) -> dict[str, bool]:
    """Return the parameters that forward looks rows up in, and for each whether it is tied."""
    return {
        g.name: g.dense_ready_s is not None
        for g in graph.gradients
        if g.lookups and not g.sparse and _is_table(parameters[g.name])
    }


def _is_table(weight: Tensor) -> bool:
    """Say whether each row is one run of its bucket."""
    is_matrix = weight.dim() == 2 and weight.numel() > 0
    return is_matrix and weight.is_contiguous() and weight.is_floating_point()


class Tables(PayloadKind):
    def __init__(self, model: Wrapped) -> None:
        super().__init__(model)
        self._tied: dict[str, bool] = {}
        self._rehearsed: dict[str, Callable[[], None]] = {}
        """For each table that is being watched, what marks its dense part as ready."""
        self._samples: dict[str, list[Tensor]] = {}
        """For each step, the bits of the rows that differ from zero, and from the dense part."""
        self.reset()

    @staticmethod
    def obstacle(parameters: Sequence[Tensor]) -> str:
        return "" if _is_table(parameters[0]) else "it is not a real, contiguous matrix"

    def reset(self) -> None:
        self._dense_parts = {
            name: DensePart(self.model.parameters[name], mark_ready, _REHEARSED_COLUMNS)
            for name, mark_ready in self._rehearsed.items()
        }

    def payload(self, group: Group) -> Payload | None:
        if group.payload != cost.NAME:
            return None
        name = group.params[0]
        if group.dense_part_before is None:
            return Rows(group, self.model, None)
        self._dense_parts[name] = DensePart(self.model.parameters[name], self.model.on_ready)
        return Rows(group, self.model, self._dense_parts[name])

    def after_forward(self, output: object) -> None:
        if parts := [part for part in self._dense_parts.values() if not part.idle]:
            roots = list({t.grad_fn: 0 for t in compat.find_tensors(output) if t.grad_fn})
            users = users_of([part.accumulator for part in parts], roots)
            for part in parts:
                part.watch(users[part.accumulator])

    def survey(self, graph: BackwardGraph) -> None:
        self._tied = self.model.lease.peers.broadcast(candidates(self.model.parameters, graph))

    def rehearse(self, mark_ready: Callable[[str], None]) -> None:
        # The untied too, because compiled code can hide a head from the trace.
        self._rehearsed = {name: partial(mark_ready, name) for name in self._tied}
        self._samples = {name: [] for name in self._tied}
        self.reset()

    def before_send(self, names: Sequence[str]) -> None:
        for name in filter(self._samples.__contains__, names) if self._samples else ():
            weight, base = self.model.parameters[name], self._dense_parts[name].end_step()
            if weight.grad is None or weight.grad.is_sparse or not compat.in_backward():
                columns, base = weight.new_zeros(len(weight), 1), None
            else:
                columns = compat.plain(weight.grad)[:, _REHEARSED_COLUMNS].contiguous()
            self._samples[name].append(
                torch.stack([changed_bits(columns, b) for b in (None, base)])
            )

    def offers(self, graph: BackwardGraph, ready_s: Mapping[str, float] | None) -> list[Offer]:
        offers = self._offers(graph, ready_s)
        is_gpu = self.model.lease.peers.device.type == "cuda"
        return list(map(cost.on_gpu, offers)) if is_gpu else offers

    def _offers(self, graph: BackwardGraph, ready_s: Mapping[str, float] | None) -> list[Offer]:
        tables, self._tied = self._tied, {}
        if ready_s is not None:
            offers = [
                self._measured_offer(graph.by_name[name], tied, ready_s.get(name))
                for name, tied in tables.items()
            ]
            self._rehearsed, self._samples = {}, {}
            self.reset()
            return offers
        if graph.untraced_because:
            objection = "no trace has counted its look-ups"
            return [Offer(name, cost.NAME, (), objection=objection) for name in tables]
        ranks = self.model.lease.peers.size
        return [cost.estimated_offer(graph.by_name[name], ranks) for name in tables]

    def _measured_offer(self, table: Gradient, tied: bool, dense_ready_s: float | None) -> Offer:
        """Describe a table by its median step. A collective."""
        samples = self._samples[table.name]
        (fewest,) = self.model.lease.peers.max([-len(samples)])  # a failed step may add one
        if not fewest:
            return Offer(table.name, cost.NAME, (), objection="no step has shown its rows")
        bits = gather_bits(torch.stack(samples[int(fewest) :]), self.model)()
        from_zero, from_base = (
            sorted((Masks(step).touched() for step in steps), key=lambda count: count.in_all)
            for steps in bits.transpose(2, 1, 0, 3)
        )
        median = len(from_zero) // 2
        untied = cost.offer(table, from_zero[median], None)
        if dense_ready_s is None or not (tied or untied.objection):
            return untied
        return cost.offer(table, from_base[median], dense_ready_s)
