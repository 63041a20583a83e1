"""The tables that a model's steps are following, and what the first steps show of them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from ... import compat
from ...planning import BackwardGraph
from ...planning.rows import Touched
from ..groups import Communicator
from .finder import Finder, users_of
from .masks import Masks, packed
from .witness import Witness

_REHEARSED_COLUMNS = 4


def candidates(module: nn.Module, graph: BackwardGraph) -> dict[str, bool]:
    """The parameters that forward looks rows up in, and for each whether it is tied."""
    return {
        g.name: g.dense_ready_s is not None
        for g in graph.gradients
        if g.lookups and not g.sparse and is_table(module.get_parameter(g.name))
    }


def is_table(weight: Tensor) -> bool:
    """Whether each row is one run of its bucket."""
    return (
        weight.dim() == 2
        and weight.numel() > 0
        and weight.is_contiguous()
        and weight.is_floating_point()
    )


def _finder_for(weight: Tensor) -> type[Finder]:
    return Finder if weight.is_cpu else Witness


class Watch:
    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self._parameters = parameters
        self.finders: dict[str, Finder] = {}
        self._samples: dict[str, list[Tensor]] = {}
        self._reasons: dict[str, str] = {}

    def follow(self, tied: Mapping[str, bool]) -> None:
        """From the next forward on, follow these tables and no others."""
        self.finders, self._samples, self._reasons = {}, {}, {}
        for name, is_tied in tied.items():
            weight = self._parameters[name]
            self.finders[name] = _finder_for(weight)(weight, is_tied)

    def after_forward(self, output: object) -> None:
        if finders := [finder for finder in self.finders.values() if finder.needs_graph]:
            roots = list({t.grad_fn: 0 for t in compat.find_tensors(output) if t.grad_fn})
            users = users_of([finder.accumulator for finder in finders], roots)
            for finder in finders:
                finder.after_forward(roots, users[finder.accumulator])

    def rehearse(self, tied: Mapping[str, bool], mark_dense_part: Callable[[str], None]) -> None:
        """Follow these tables while they travel dense, and note what they would have sent."""
        self.follow(tied)
        self._samples = {name: [] for name in tied}
        for name, finder in self.finders.items():
            finder.columns = slice(_REHEARSED_COLUMNS)
            finder.when_dense_part_exists = partial(mark_dense_part, name)

    def before_send(self, names: Iterable[str]) -> None:
        for name in filter(self._samples.__contains__, names) if self._samples else ():
            finder = self.finders[name]
            gradient = finder.weight.grad
            if gradient is None or gradient.is_sparse:
                gradient = torch.zeros_like(finder.weight)
            self._samples[name].append(packed(finder.changed(compat.plain(gradient))))
            if finder.blind_because:
                self._reasons[name] = finder.blind_because

    def end_rehearsal(self, host: Communicator) -> tuple[dict[str, Touched], dict[str, str]]:
        """A collective. Each table's median step, and why this rank had to count every row."""
        touched, reasons = {}, self._reasons
        for name, samples in self._samples.items():
            steps: Sequence[Tensor] = host.all_gather(torch.stack(samples))().unbind(1)
            counts = [Masks(step, len(self._parameters[name])).touched() for step in steps]
            touched[name] = sorted(counts, key=lambda count: count.in_all)[len(counts) // 2]
        self.follow({})
        return touched, reasons
