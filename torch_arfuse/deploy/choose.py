"""Pricing each cut by a dry run on fake tensors, and choosing one."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..planning import Link
from ..trace.op_cost import roofline
from .capture import Forward
from .comm import Comm
from .info import Collective
from .interpreter import Interpreter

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
    def of(cls, forward: Forward, cut: str, rank: int, ranks: int, device_type: str) -> "Candidate":
        nodes = list(forward.graph.nodes)
        inputs = [
            n.meta["val"] for n in nodes if n.op == "placeholder" and "constant" not in n.meta
        ]
        interpreter = Interpreter(forward, cut, comm := Comm(rank, ranks, None), device_type)
        with forward.fake_mode:
            interpreter.run(inputs)
        times_s = {
            n: roofline(device_type).time_s(*n.meta["work"]) for n in nodes if "work" in n.meta
        }
        cut_s = sum(time_s for node, time_s in times_s.items() if node in interpreter.cut_nodes)
        return cls(cut, tuple(comm.log), cut_s, sum(times_s.values()) - cut_s)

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


def cheapest(costs_s: Sequence[tuple[float, float]]) -> int:
    """Of those that no other beats in both compute and communication, the least in all."""
    front = [
        index
        for index, ours in enumerate(costs_s)
        if not any(theirs[0] < ours[0] and theirs[1] < ours[1] for theirs in costs_s)
    ]
    return min(front, key=lambda index: sum(costs_s[index]))
