"""One step in time, predicted or measured. Times run from the start of backward."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from .choice import Problem
from .plan import Plan


@dataclass(frozen=True)
class Span:
    """One transfer."""

    group: int
    stage: str
    """The label of a stage that is sent ahead of its group; otherwise empty."""
    ready_s: float
    start_s: float
    end_s: float
    sent_bytes: float | None = None
    """Of an allreduce that loads the link as much. Only a prediction has it."""


@dataclass(frozen=True)
class Schedule:
    spans: tuple[Span, ...]
    compute_s: float
    """When backward's own work ends."""
    end_s: float
    """When the gradients are reduced."""
    outside_s: float
    """The rest of the step, before backward."""

    @property
    def step_s(self) -> float:
        return self.outside_s + self.end_s

    @property
    def exposed_s(self) -> float:
        return self.end_s - self.compute_s

    @property
    def overlap_share(self) -> float:
        """Of the link's busy time, the share that backward hides."""
        busy_s = sum(span.end_s - span.start_s for span in self.spans)
        hidden_s = sum(max(0.0, min(s.end_s, self.compute_s) - s.start_s) for s in self.spans)
        return hidden_s / busy_s if busy_s else 1.0

    @classmethod
    def predicted(cls, problem: Problem, plan: Plan) -> "Schedule":
        graph, timeline = problem.graph, problem.timeline(plan)
        labels = {
            offer.gradient: offer.stages[0].label for offer in problem.taken(plan) if offer.alone
        }
        spans = (
            Span(
                i,
                labels[plan.groups[i].params[0]] if ahead else "",
                t.launch_s,
                t.start_s,
                t.end_s,
                t.sent_bytes,
            )
            for (i, ahead), t in zip(plan.sends, timeline.transfers, strict=True)
        )
        end_s = timeline.step_s - graph.outside_s
        # As measured: compute ends when the last group is ready.
        return cls(tuple(spans), timeline.transfers[-1].launch_s, end_s, graph.outside_s)

    @classmethod
    def typical(cls, steps: Sequence["Schedule"]) -> "Schedule":
        """Return the step with the median of each time."""
        alike: dict[tuple[int, str], list[tuple[float, float, float]]] = {}
        for span in (span for step in steps for span in step.spans):
            times_s = span.ready_s, span.start_s, span.end_s
            alike.setdefault((span.group, span.stage), []).append(times_s)
        spans = (Span(*key, *map(median, zip(*rows, strict=True))) for key, rows in alike.items())
        totals_s = zip(*((s.compute_s, s.end_s, s.outside_s) for s in steps), strict=True)
        return cls(tuple(spans), *map(median, totals_s))
