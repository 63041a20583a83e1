"""The report in a terminal."""

from . import tables
from .report import Report
from .tables import Rows

_ENDS_SHOWN = 15


def as_text(report: Report) -> str:
    groups = tables.group_rows(report)
    if (hidden := len(groups) - 1 - 2 * _ENDS_SHOWN) > 1:
        gap = [""] * (len(groups[0]) - 1) + [f"({hidden} more; the page and as_dict() have all)"]
        groups[1 + _ENDS_SHOWN : -_ENDS_SHOWN] = [gap]
    blocks = [
        report.plan.summary(),
        _table(groups, left=(1, len(groups[0]) - 1)),
        _table(tables.step_rows(report), left=(0,)),
        _table(tables.baseline_rows(report), left=(0,)),
        "\n".join(tables.findings(report)),
        "\n".join(f"Advice, predicted: {advice.text}" for advice in report.advice),
    ]
    return "\n\n".join(filter(None, blocks))


def _table(rows: Rows, left: tuple[int, ...]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join(f"{cell:{'<' if i in left else '>'}{widths[i]}}" for i, cell in enumerate(row))
        for row in rows
    )
    return "\n".join(map(str.rstrip, lines)) if len(rows) > 1 else ""
