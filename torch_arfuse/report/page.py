"""The report as HTML and SVG, with no script and nothing to fetch."""

import math
from collections.abc import Mapping
from itertools import cycle
from typing import Any

import jinja2
import numpy as np

from ..planning import FLAT, Link
from . import tables
from .figures import Figures

_MOST_GPUS_SHOWN = 16
_COLOURS = ("#2f6fdb", "#8a4fd3", "#1c9a55", "#0e8f9e", "#b8860b", "#c2478f")  # of the routes
_TIMELINE_X = (10.0, 890.0)
_CURVE_X, _CURVE_Y = (70.0, 620.0), (230.0, 15.0)


def render(report: Figures, template: str) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["ms"] = tables.ms
    return environment.get_template(template).render(
        report=report,
        tables=tables,
        timelines=_timelines(report),
        curves=_curves(report.links) if report.links else None,
        gpus=range(min(_MOST_GPUS_SHOWN, len(report.topology or ()))),
    )


def _timelines(report: Figures) -> dict[str, Any]:
    schedules = tables.schedules(report)
    longest_s = max((schedule.end_s for schedule in schedules.values()), default=0) or 1e-3
    power = 10.0 ** math.floor(math.log10(longest_s / 5))
    tick_s = next(power * f for f in (1, 2, 5, 10) if longest_s / (power * f) <= 10)

    def x(time_s: float) -> float:
        return round(float(np.interp(time_s, (0, longest_s), _TIMELINE_X)), 2)

    routes = dict.fromkeys((FLAT, *report.links, *report.plan.routes))
    colours = dict(zip(routes, cycle(_COLOURS)))

    def colour(label: str, group: int) -> str:
        return colours[FLAT if label.startswith("DDP") else report.plan.groups[group].route]

    ticks = {x(at_s): f"{at_s * 1e3:g}" for at_s in np.arange(0, longest_s, tick_s)}
    return {"schedules": schedules, "x": x, "colour": colour, "colours": colours, "ticks": ticks}


def _curves(links: Mapping[str, Link]) -> dict[str, Any]:
    """Return the points and ticks of the links' chart, whose axes are logarithmic."""
    sizes_bytes = 2.0 ** np.arange(10, 31)
    logs = {name: np.log10(link.time_s(sizes_bytes) + 1e-9) for name, link in links.items()}
    low = math.floor(min(log.min() for log in logs.values()))
    high = math.floor(max(log.max() for log in logs.values())) + 1
    xs = np.linspace(*_CURVE_X, len(sizes_bytes)).round(1).tolist()

    def y(log: float) -> float:
        return round(float(np.interp(log, (low, high), _CURVE_Y)), 1)

    return {
        "lines": {
            name: " ".join(f"{x},{y(value)}" for x, value in zip(xs, log, strict=True))
            for name, log in logs.items()
        },
        "x_ticks": dict(zip(xs[::5], ("1 KiB", "32 KiB", "1 MiB", "32 MiB", "1 GiB"), strict=True)),
        "y_ticks": {y(power): f"{10.0**power * 1e3:g} ms" for power in range(low, high + 1)},
    }
