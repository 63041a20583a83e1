"""The embedding tables of one model: finding them, and watching how many rows a step touches."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ... import compat
from ...comm.groups import GroupError
from ...planning import BackwardGraph, Group
from ...planning.stages import Offer
from ..payload import Model, Payload, PayloadKind
from . import cost
from .finder import Finder, users_of
from .masks import Masks, packed
from .sender import Rows
from .witness import Witness

_REHEARSED_COLUMNS = 4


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


def _finder_for(weight: Tensor) -> type[Finder]:
    return Finder if weight.is_cpu else Witness


class Tables(PayloadKind):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._tied: dict[str, bool] = {}
        self._failure = ""
        self.reset()

    @staticmethod
    def obstacle(parameters: Sequence[Tensor]) -> str:
        return "" if _is_table(parameters[0]) else "it is not a real, contiguous matrix"

    def reset(self) -> None:
        self.finders: dict[str, Finder] = {}
        self._samples: dict[str, list[Tensor]] = {}
        self._blind_because: dict[str, str] = {}

    def payload(self, group: Group) -> Payload | None:
        if group.payload != cost.NAME:
            return None
        finder = self._follow(group.params[0], tied=group.dense_part_before is not None)
        finder.when_dense_part_exists = self.model.on_ready
        return Rows(finder, group, self.model)

    def after_forward(self, output: object) -> None:
        if finders := [finder for finder in self.finders.values() if finder.needs_graph]:
            roots = list({t.grad_fn: 0 for t in compat.find_tensors(output) if t.grad_fn})
            users = users_of([finder.accumulator for finder in finders], roots)
            for finder in finders:
                finder.after_forward(roots, users[finder.accumulator])

    def survey(self, graph: BackwardGraph) -> None:
        self._tied = self.model.lease.peers.broadcast(candidates(self.model.parameters, graph))
        self._failure = ""
        try:
            if self._tied:
                self.model.lease.host_group()
        except GroupError as error:
            self._failure = str(error)

    def rehearse(self, mark_ready: Callable[[str], None]) -> None:
        for name, tied in () if self._failure else self._tied.items():
            finder, self._samples[name] = self._follow(name, tied), []
            finder.columns = slice(_REHEARSED_COLUMNS)
            finder.when_dense_part_exists = partial(mark_ready, name)

    def before_send(self, names: Sequence[str]) -> None:
        for name in filter(self._samples.__contains__, names) if self._samples else ():
            finder = self.finders[name]
            gradient = finder.weight.grad
            if gradient is None or gradient.is_sparse:
                gradient = torch.zeros_like(finder.weight)
            self._samples[name].append(packed(finder.changed(compat.plain(gradient))))
            if finder.blind_because:
                self._blind_because[name] = finder.blind_because

    def offers(self, graph: BackwardGraph, ready_s: Mapping[str, float] | None) -> list[Offer]:
        tied, self._tied = self._tied, {}
        unknown = "no trace has counted its look-ups" if graph.untraced_because else ""
        if objection := self._failure or (unknown if ready_s is None else ""):
            return [Offer(name, cost.NAME, (), objection=objection) for name in tied]
        if ready_s is None:
            ranks = self.model.lease.peers.size
            return [cost.estimated_offer(graph.by_name[name], ranks) for name in tied]
        return self._measured_offers(graph, ready_s) if tied else []

    def _measured_offers(self, graph: BackwardGraph, ready_s: Mapping[str, float]) -> list[Offer]:
        """Describe each table by its median step."""
        lease, offers = self.model.lease, []
        blind = {n: why for r in lease.peers.gather(self._blind_because) for n, why in r.items()}
        for name, samples in self._samples.items():
            table = graph.by_name[name]
            steps = lease.host_group().all_gather(torch.stack(samples))().unbind(1)
            counts = [Masks(step, table.shape[0]).touched() for step in steps]
            median = sorted(counts, key=lambda count: count.in_all)[len(counts) // 2]
            offer = cost.offer(table, median, ready_s.get(name))
            offers.append(
                replace(offer, objection=offer.objection and blind.get(name, offer.objection))
            )
        self.reset()
        return offers

    def _follow(self, name: str, tied: bool) -> Finder:
        weight = self.model.parameters[name]
        self.finders[name] = _finder_for(weight)(weight, tied)
        return self.finders[name]
