"""The report's figures as rows of text, for the terminal and the page."""

from statistics import median

from ..planning.schedule import Schedule
from .report import Report

Rows = list[list[str]]
"""The first is the header."""

_BASELINES = {"ddp": "DDP, default buckets"}


def ms(time_s: float) -> str:
    return f"{time_s * 1e3:.{2 if abs(time_s) < 0.01 else 1}f}"


def group_rows(report: Report) -> Rows:
    data = report.as_dict()["groups"]
    kinds = [kind for kind in ("predicted", "measured") if getattr(report, kind)]
    header = ["group", "route", "MiB", "params", *(f"{k} ready/start/end ms" for k in kinds)]
    rows = [[*header, "first .. last"]]
    for index, group in enumerate(data):
        ends = " .. ".join(dict.fromkeys((group["params"][0], group["params"][-1])))
        known = (span for kind in kinds for span in getattr(report, kind).spans)
        stages = {span.stage for span in known if span.group == index and span.stage}
        own = ", ".join(report.plan.groups[index].choices) or group["route"]
        for part, route in (*((f"_{s.replace(' ', '_')}", s) for s in stages), ("", own)):
            spans = [group.get(kind + part) for kind in kinds]
            if not part or any(spans):
                times = [" / ".join(map(ms, span.values())) if span else "" for span in spans]
                size = f"{group['size_bytes'] / 2**20:.2f}"
                rows.append([str(index), route, size, str(len(group["params"])), *times, ends])
    return rows


def schedules(report: Report) -> dict[str, Schedule]:
    found = {
        "DDP's layout, predicted": report.predicted_ddp,
        "this plan, predicted": report.predicted,
        "DDP's layout, measured": report.measured_ddp,
        "this plan, measured": report.measured,
    }
    return {label: schedule for label, schedule in found.items() if schedule}


def step_rows(report: Report) -> Rows:
    rows = [
        [label, ms(s.step_s), ms(s.exposed_s), f"{s.overlap_share:.0%}"]
        for label, s in schedules(report).items()
    ]
    return [["", "step ms", "exposed communication ms", "overlap"], *rows]


def baseline_rows(report: Report) -> Rows:
    labels = _BASELINES | {"best_ddp": f"DDP, best bucket_cap_mb={report.best_bucket_cap_mb}"}
    rows = [
        [labels.get(name, f"planner {name}"), ms(step_s), f"{report.baselines['ddp'] / step_s:.3f}"]
        for name, step_s in report.baselines.items()
    ]
    return [["", "predicted step ms", "x default DDP"], *rows]


def findings(report: Report) -> list[str]:
    lines = list(report.remarks)
    if (rank := report.slowest_rank) is not None:
        compute_s = report.compute_s_by_rank
        lines.append(
            f"Slowest rank: {rank}, {ms(compute_s[rank] - median(compute_s.values()))} ms a step "
            f"behind the median of the {len(compute_s)} that recorded. Measured times are its "
            f"medians over {len(report.recorded[rank])} step(s)."
        )
    return lines
