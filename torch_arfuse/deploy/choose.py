"""Pricing each cut by a dry run on fake tensors, and choosing one."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from ..planning import Link
from .comm import Comm
from .info import Collective
from .part import Part
from .recording import OUTPUT, Recording
from .registry import Call, by_rule

_GAMMA = 0.001
"""The weight of the parameters' gradients, which travel under backward."""


@dataclass(frozen=True)
class Candidate:
    cut: str
    collectives: tuple[Collective, ...]
    cut_s: float
    whole_s: float
    """Forward's compute in one process: of the operators that are cut, and of the others."""

    @classmethod
    def of(cls, recording: Recording, cut: str, rank: int, ranks: int) -> "Candidate":
        """Apply the rules to a recorded call, with nothing computed and nothing sent."""
        comm = Comm(rank, ranks, None)
        values: dict[fx.Node, Any] = {}
        cut_nodes, gathered = set(), set()
        with recording.shapes.faking(), torch.no_grad():
            for node in recording.graph.nodes:
                comm.operator = OUTPUT if node.op == "output" else node.name
                if node.target is operator.getitem:
                    if node.args[0] in cut_nodes:
                        values[node] = values[node.args[0]][node.args[1]]  # type: ignore[index]
                elif (result := _dry_run(node, values, cut, comm)) is not NotImplemented:
                    values[node] = result
                    cut_nodes.add(node)
                else:
                    for read in node.all_input_nodes:
                        if isinstance(values.get(read), Part) and read not in gathered:
                            gathered.add(read)
                            comm.gather(values[read])
        return cls(cut, tuple(comm.log), *recording.times_s(cut_nodes))

    def costs_s(self, link: Link, share: float, gradient_bytes: int | None) -> tuple[float, float]:
        """Compute and communication. ``gradient_bytes`` is None in inference.

        ``share`` is that of the busiest rank. Backward computes twice as much as forward, and
        sends as much; gathering or swapping bytes costs half of their allreduce.
        """
        compute_s = self.whole_s + self.cut_s * share
        sent_s = sum(float(link.time_s(c.size_bytes / 2)) for c in self.collectives)
        if gradient_bytes is None:
            return compute_s, sent_s
        return 3 * compute_s, 2 * sent_s + _GAMMA * float(link.time_s(gradient_bytes))


def _dry_run(node: fx.Node, values: dict[fx.Node, Any], cut: str, comm: Comm) -> Any:
    if (outcome := node.meta.get("outcome")) is None:
        return NotImplemented
    args: Any
    kwargs: Any
    args, kwargs = fx.node.map_arg(
        (node.args, node.kwargs), lambda n: values[n] if n in values else n.meta["spec"].fake()
    )
    if outcome.mutates and not isinstance(args[0], Part):
        return NotImplemented
    call = Call(node.target, args, kwargs, outcome.result, cut, comm, outcome.first)  # type: ignore[arg-type]
    return by_rule(node.meta["operator"], call)


def cheapest(costs_s: Sequence[tuple[float, float]]) -> int:
    """Pick the least total among those that none beats in both compute and communication."""
    front = [
        index
        for index, ours in enumerate(costs_s)
        if not any(theirs[0] < ours[0] and theirs[1] < ours[1] for theirs in costs_s)
    ]
    return min(front, key=lambda index: sum(costs_s[index]))
