"""The report's figures as rows of text, for the terminal and the page."""

from statistics import median

from ..planning.schedule import Schedule
from ..text_table import text_table
from .figures import Figures

Rows = list[list[str]]
"""The first is the header."""

_ENDS_SHOWN = 15


def as_text(report: Figures) -> str:
    """Lay out the whole report for a terminal."""
    groups = group_rows(report)
    if (hidden := len(groups) - 1 - 2 * _ENDS_SHOWN) > 1:
        gap = [""] * (len(groups[0]) - 1) + [f"({hidden} more; the page and as_dict() have all)"]
        groups[1 + _ENDS_SHOWN : -_ENDS_SHOWN] = [gap]
    blocks = [
        report.plan.summary(),
        text_table(groups, left=(1, len(groups[0]) - 1)),
        text_table(step_rows(report), left=(0,)),
        text_table(baseline_rows(report), left=(0,)),
        "\n".join(findings(report)),
        "\n".join(f"Advice, predicted: {advice.text}" for advice in report.advice),
    ]
    return "\n\n".join(filter(None, blocks))


def ms(time_s: float) -> str:
    return f"{time_s * 1e3:.{2 if abs(time_s) < 0.01 else 1}f}"


def group_rows(report: Figures) -> Rows:
    known = {"predicted": report.predicted, "measured": report.measured}
    times = {
        f"{kind} ready/start/end ms": {
            (s.group, s.stage): " / ".join(map(ms, (s.ready_s, s.start_s, s.end_s)))
            for s in schedule.spans
        }
        for kind, schedule in known.items()
        if schedule
    }
    spans = report.predicted.spans if report.predicted else ()
    sent = {(s.group, s.stage): f"{(s.sent_bytes or 0) / 2**20:.2f}" for s in spans}
    ahead = dict.fromkeys(key for column in times.values() for key in column if key[1])
    rows = [["group", "route", "MiB", "sent MiB", "params", *times, "first .. last"]]
    for index, group in enumerate(report.plan.groups):
        size, count = f"{report.plan.size_bytes(group) / 2**20:.2f}", str(len(group.params))
        for stage in (*(stage for owner, stage in ahead if owner == index), ""):
            cells = (column.get((index, stage), "") for column in times.values())
            rows.append(
                [
                    str(index),
                    stage or group.label,
                    size,
                    sent.get((index, stage), ""),
                    count,
                    *cells,
                    group.ends,
                ]
            )
    return rows


def schedules(report: Figures) -> dict[str, Schedule]:
    found = {
        "DDP's layout, predicted": report.predicted_ddp,
        "this plan, predicted": report.predicted,
        "DDP's layout, measured": report.measured_ddp,
        "this plan, measured": report.measured,
    }
    return {label: schedule for label, schedule in found.items() if schedule}


def step_rows(report: Figures) -> Rows:
    rows = [
        [label, ms(s.step_s), ms(s.exposed_s), f"{s.overlap_share:.0%}"]
        for label, s in schedules(report).items()
    ]
    return [["", "step ms", "exposed communication ms", "overlap"], *rows]


def baseline_rows(report: Figures) -> Rows:
    labels = {
        "ddp": "DDP, default buckets",
        "best_ddp": f"DDP, best bucket_cap_mb={report.best_bucket_cap_mb}",
    }
    rows = [
        [labels.get(name, f"planner {name}"), ms(step_s), f"{report.baselines['ddp'] / step_s:.3f}"]
        for name, step_s in report.baselines.items()
    ]
    return [["", "predicted step ms", "x default DDP"], *rows]


def findings(report: Figures) -> list[str]:
    lines = list(report.remarks)
    if (rank := report.slowest_rank) is not None:
        compute_s = report.compute_s_by_rank
        lines.append(
            f"Slowest rank: {rank}, {ms(compute_s[rank] - median(compute_s.values()))} ms a step "
            f"behind the median of the {len(compute_s)} that recorded. Measured times are its "
            f"medians over {len(report.recorded[rank])} step(s)."
        )
    return lines
