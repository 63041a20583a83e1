"""One step in time, predicted or measured. Times run from the start of backward."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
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
    sent_bytes: float = 0.0
    """Of an allreduce that loads the link as much."""


@dataclass(frozen=True)
class Schedule:
    spans: tuple[Span, ...]
    compute_s: float
    """The length of backward's own work. The rest, up to ``end_s``, is exposed communication."""
    end_s: float
    """When the gradients are reduced."""
    outside_s: float
    """The rest of the step: DDP's copies out of its buckets, the optimizer, data and forward."""

    @property
    def step_s(self) -> float:
        return self.outside_s + self.end_s

    @property
    def exposed_s(self) -> float:
        return self.end_s - self.compute_s

    @property
    def exposed_share(self) -> float:
        return self.exposed_s / self.step_s if self.step_s > 0 else 0.0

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
        *spans, last = (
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
        # The simulator lets the last transfer hide the work that follows the last gradient. That is
        # DDP's copy into the bucket, which really comes first.
        after_s = graph.backward_s - max(gradient.ready_s for gradient in graph.gradients)
        shift_s = max(0.0, min(after_s, end_s - last.end_s))
        ready_s, start_s = last.ready_s + shift_s, last.start_s + shift_s
        last = replace(last, ready_s=ready_s, start_s=start_s, end_s=last.end_s + shift_s)
        return cls((*spans, last), ready_s, end_s, graph.outside_s)

    @classmethod
    def typical(cls, steps: Sequence["Schedule"]) -> "Schedule":
        """Return the step with the median of each time."""
        alike: dict[tuple[int, str], list[tuple[float, float, float, float]]] = {}
        for span in (span for step in steps for span in step.spans):
            row = span.ready_s, span.start_s, span.end_s, span.sent_bytes
            alike.setdefault((span.group, span.stage), []).append(row)
        spans = (Span(*key, *map(median, zip(*rows, strict=True))) for key, rows in alike.items())
        totals_s = zip(*((s.compute_s, s.exposed_s, s.outside_s) for s in steps), strict=True)
        compute_s, exposed_s, outside_s = map(median, totals_s)
        return cls(tuple(spans), compute_s, compute_s + exposed_s, outside_s)
