"""The plain sentence that opens the log line, the report and the page."""

import math

from ..lifecycle.trial import Trial
from ..planning import Plan
from ..planning.schedule import Schedule
from .settling import Settling

_SMALL_SHARE = 0.05  # of the step: with less exposed, it is not the link that limits it
_FEWER_BYTES = 0.98


def measured_verdict(
    settling: Settling, is_alone: bool, step: Schedule | None, sent_bytes: int, ddp_sent_bytes: int
) -> str:
    """Say what was measured. ``step`` is the plan's, and bytes that are unknown are 0."""
    if settling.stock:
        return sentence(settling.stock)
    extras = " and ".join(settling.extras)
    rival = f"DDP's layout with {extras}" if extras else "stock DDP"
    staying = f"Running on {rival}." if extras else "Running as stock DDP."
    alone = "There is one rank, so nothing is sent." if is_alone else ""
    if is_alone:
        sent_bytes = ddp_sent_bytes = 0

    if settling.untried:
        parts = [sentence(settling.untried), "Nothing was compared with stock DDP.", alone]
        if step:
            sending = f" and sends {_sizes(sent_bytes)}" if sent_bytes else ""
            parts.append(f"A step takes {_ms(step.step_s)} ms{sending}.")
    elif (trial := settling.trial) is None:
        parts = [alone or _nothing_found(step), staying]
    elif trial.plan_wins:
        plan_s = trial.ddp_step_s - trial.saved_s
        parts = [_gain(rival, trial.ddp_step_s, plan_s, sent_bytes, ddp_sent_bytes), alone]
        if extras:
            parts.append("Stock DDP was not timed.")
    else:
        parts = [_not_won(trial, rival), alone, "That layout stays." if extras else staying]
    parts += [f"Nothing is sent {name}, because {why}." for name, why in settling.unused.items()]
    return " ".join(filter(None, parts))


def predicted_verdict(plan: Plan, step: Schedule | None, ddp: Schedule | None) -> str:
    if not (step and ddp):
        return "Nothing has been measured or predicted."
    if plan.planner == "ddp" or step.step_s >= ddp.step_s:
        return (
            f"Predicted, not measured: no gain over stock DDP, whose exposed communication is "
            f"{_exposed(ddp)}."
        )
    sent_bytes = (sum(span.sent_bytes for span in each.spans) for each in (step, ddp))
    return f"Predicted, not measured: {_gain('stock DDP', ddp.step_s, step.step_s, *sent_bytes)}"


def sentence(clause: str) -> str:
    return f"{clause[:1].upper()}{clause[1:].rstrip('.')}."


def _gain(rival: str, ddp_s: float, plan_s: float, sent_bytes: float, ddp_bytes: float) -> str:
    if plan_s <= 0:  # a mean of differences can exceed the median step if the steps vary wildly
        return f"The plan saves {_ms(ddp_s - plan_s)} ms a step against {rival}."
    ratio = ddp_s / plan_s
    digits = 1 if ratio >= 1.5 else 2 if ratio >= 1.01 else 3
    is_fewer = 0 < sent_bytes < _FEWER_BYTES * ddp_bytes
    sending = f", sending {_sizes(sent_bytes, ddp_bytes)}" if is_fewer else ""
    return f"{ratio:.{digits}f}x {rival}: {_ms(ddp_s)} -> {_ms(plan_s)} ms a step{sending}."


def _not_won(trial: Trial, rival: str) -> str:
    if not math.isfinite(trial.error_s + trial.ddp_step_s):
        return f"No gain was shown over {rival}, because the trial's steps could not be timed."
    side = "faster" if trial.saved_s > 0 else "slower"
    step = f"{rival}, which takes {_ms(trial.ddp_step_s)} ms a step"
    if trial.is_clear:
        return f"No gain: the best plan found was {_ms(-trial.saved_s)} ms slower than {step}."
    amount = f"{_ms(abs(trial.saved_s))} +/- {_ms(trial.error_s)} ms"
    return f"No gain beyond the noise: the best plan found was {amount} {side} than {step}."


def _nothing_found(step: Schedule | None) -> str:
    if step is None:
        return "No faster plan was found."
    if step.exposed_s < _SMALL_SHARE * step.step_s:
        return f"No gain on this link: exposed communication is {_exposed(step)}."
    return f"No faster plan was found, although exposed communication is {_exposed(step)}."


def _exposed(step: Schedule) -> str:
    share = step.exposed_share
    return f"{f'{share:.0%}' if share >= 0.01 else 'under 1%'} of the {_ms(step.step_s)} ms step"


def _ms(time_s: float) -> str:
    return _number(time_s * 1e3)


def _sizes(size_bytes: float, other_bytes: float = 0) -> str:
    unit, name = (2**20, "MiB") if size_bytes >= 2**17 else (2**10, "KiB")
    other = f" in place of {_number(other_bytes / unit)}" if other_bytes else ""
    return f"{_number(size_bytes / unit)} {name}{other}"


def _number(value: float) -> str:
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f}"
