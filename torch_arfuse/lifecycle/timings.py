"""Turning every rank's recorded steps into one set of times. Each function is a collective."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median

from ..comm.peers import Peers
from ..planning import BackwardGraph
from ..planning.schedule import Schedule
from ..trace import Clock, Mark, with_unused
from .estimate import Difference
from .watcher import StepTimes

_NOT_SEEN = -math.inf


@dataclass(frozen=True)
class Timings:
    ready_s: dict[str, float]
    """Of the gradients that some rank produced, with no communication running."""
    backward_s: float
    overlap_delay: Difference
    """How much longer backward takes when its groups are sent as they become ready."""
    outside_s: float
    stage_ready_s: dict[str, float]
    """Of the stages that could be sent ahead, as far as some rank saw them."""
    works: list[float]
    """Each step's compute relative to the typical one, to which the times above are scaled."""
    forward_s: float
    """Of the typical step."""

    def calibrate(self, graph: BackwardGraph, defined: Sequence[str]) -> BackwardGraph:
        seen = [replace(graph.by_name[name], ready_s=at_s) for name, at_s in self.ready_s.items()]
        timed = with_unused(seen, [graph.by_name[name] for name in defined])
        graph = replace(graph, forward_s=max(0.0, self.forward_s))
        return graph.calibrated({g.name: g.ready_s for g in timed}, self.backward_s, self.outside_s)


def pool_timings(
    peers: Peers, names: Sequence[str], quiet: Sequence[StepTimes], overlapped: Sequence[StepTimes]
) -> Timings:
    """A collective waits for the slowest rank, so its times count."""
    clock = Clock(peers.device)
    steps = [*quiet, *overlapped]
    works, forward_s = pool_works(peers, steps)
    timed = [(s, work) for s, work in zip(quiet, works, strict=False) if s.forward_end is not None]

    def pool(marks: Callable[[StepTimes], Mapping[str, Mark]]) -> dict[str, float]:
        def times_s(name: str) -> list[float]:
            return [
                clock.between_s(s.forward_end, marks(s)[name]) / work
                for s, work in timed
                if name in marks(s)
            ]

        pooled_s = peers.max([_median(times_s(name)) for name in names])
        return {name: at_s for name, at_s in zip(names, pooled_s, strict=True) if at_s != _NOT_SEEN}

    computes_s = _longest(peers, steps, lambda s: clock.between_s(s.forward_end, s.compute_end))
    computes_s = [time_s / work for time_s, work in zip(computes_s, works, strict=True)]
    quiet_s, overlapped_s = computes_s[: len(quiet)], computes_s[len(quiet) :]
    return Timings(
        pool(lambda step: step.ready),
        _median(quiet_s),
        Difference.of(overlapped_s, quiet_s),
        pool_outside_s(peers, steps),
        pool(lambda step: step.stage_ready),
        works,
        forward_s,
    )


def pool_works(
    peers: Peers, steps: Sequence[StepTimes], typical_s: float | None = None
) -> tuple[list[float], float]:
    """How much compute each step had, going by its forward; and the forward that counts as 1.

    If the inputs kept their shapes, any difference is noise, and every step counts as 1.
    """
    clock = Clock(peers.device)
    forwards_s = peers.max(
        [
            _NOT_SEEN
            if s.forward_start is None or s.forward_end is None
            else clock.between_s(s.forward_start, s.forward_end)
            for s in steps
        ]
    )
    typical_s = typical_s or _median(forwards_s)
    varied = peers.count(len({step.input_shapes for step in steps if step.input_shapes}) > 1)
    return [
        s / typical_s if varied and min(s, typical_s) > 0 else 1.0 for s in forwards_s
    ], typical_s


def pool_outside_s(peers: Peers, steps: Sequence[StepTimes]) -> float:
    clock = Clock(peers.device)
    return _median(_longest(peers, steps, lambda s: clock.between_s(s.start, s.forward_end)))


def pool_exposed_share(peers: Peers, steps: Sequence[Sequence[Schedule]]) -> float:
    """Return the share of a typical step that waits for the link, on the rank that waited least.

    Each step comes as its schedule, or as nothing if this rank could not time it.
    """
    negated = peers.max([-step[0].exposed_share if step else _NOT_SEEN for step in steps])
    return median([-share for share in negated if share != _NOT_SEEN] or [0.0])


def pool_backward_s(peers: Peers, steps: Sequence[StepTimes]) -> list[float]:
    """For each step, the time from the end of forward until the gradients are reduced.

    The shortest over the ranks is that of the last to arrive, which waited for nobody's data.
    """
    clock = Clock(peers.device)
    return [-s for s in _longest(peers, steps, lambda s: -clock.between_s(s.forward_end, s.end))]


def _longest(
    peers: Peers, steps: Sequence[StepTimes], span_s: Callable[[StepTimes], float]
) -> list[float]:
    return peers.max([_NOT_SEEN if s.forward_end is None else span_s(s) for s in steps])


def _median(times_s: Iterable[float]) -> float:
    return median([time_s for time_s in times_s if time_s != _NOT_SEEN] or [_NOT_SEEN])
