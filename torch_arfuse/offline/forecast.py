"""From a model and a description of the cluster to a predicted report."""

import textwrap
from dataclasses import dataclass, replace
from typing import Any

from ..payloads.rows.cost import estimated_offer, on_gpu
from ..planning import PLANNERS, Optimal
from ..planning.choice import Problem
from ..planning.ddp import ddp_layout
from ..planning.exchange import priced, terms_of
from ..progress import Show, hide
from ..report import Report
from .cluster import cluster_of, machine_of
from .compute import estimate
from .model import Model
from .packing import packing_assumption, typical_packing
from .setting import Setting

_COLUMNS = 80


@dataclass(frozen=True)
class Forecast:
    report: Report
    assumptions: dict[str, str]
    """For each topic, what the report rests on."""
    extrapolated: bool

    def as_dict(self) -> dict[str, Any]:
        own = {"extrapolated": self.extrapolated, "assumptions": self.assumptions}
        return self.report.as_dict() | own

    def save_html(self, path: str) -> None:
        said = (f"{topic.capitalize()}: {text}" for topic, text in self.assumptions.items())
        replace(self.report, remarks=(*self.report.remarks, *said)).save_html(path)

    def __str__(self) -> str:
        indent = max(map(len, self.assumptions)) + 4
        lines = [
            textwrap.fill(
                text,
                _COLUMNS,
                initial_indent=f"  {topic}".ljust(indent),
                subsequent_indent=" " * indent,
                break_on_hyphens=False,
            )
            for topic, text in self.assumptions.items()
        ]
        return "\n".join([str(self.report), "", "Assumptions", *lines])


def forecast(model: Model, setting: Setting, show: Show = hide) -> Forecast:
    """Plan the model's gradients with every planner, and predict the steps."""
    cluster = cluster_of(setting)
    ranks, nodes = cluster.profile.ranks, cluster.profile.hosts
    show("tracing a step", 0.0)
    compute = estimate(model, setting)
    graph = compute.graph
    show("searching for a plan", 0.6)
    tables = [
        estimated_offer(g, ranks)
        for g in graph.gradients
        if g.lookups and not g.sparse and len(g.shape) == 2 and g.size_bytes
    ]
    offers = tables if compute.on_cpu else list(map(on_gpu, tables))
    machine = machine_of(setting, cluster.profile, not compute.on_cpu)
    cost = machine.with_estimates(cluster.profile.cost)
    traffic = machine.traffic(cost.links)
    packing = typical_packing(compute, terms_of(traffic), setting.autocast)
    price = priced(packing, traffic, cost, graph.gradients, machine.on_gpu)
    cost = replace(cost, encodings={"packed": price})
    problem = Problem(Optimal(), graph, cost, ddp_layout(graph), True, offers)
    problem = replace(problem, keeps_ddps_cuts=machine.on_gpu and not setting.same_backward)
    problems = {name: replace(problem, planner=planner) for name, planner in PLANNERS.items()}
    choices = {name: each.choose() for name, each in problems.items()}
    show("comparing with DDP", 0.8)
    report = Report(
        replace(problem.described(choices[Optimal.name]), measured=False),
        setting.topology,
        (f"Predicted for {ranks} ranks on {nodes} node(s).",),
        baselines={name: problem.step_s(choice) for name, choice in choices.items()},
        device_type="cpu" if compute.on_cpu else "cuda",
        links_extrapolated=cluster.extrapolated,
    ).priced(problem)
    assumptions = {"model": model.description, **compute.assumptions, **cluster.assumptions}
    assumptions["overlap"] = f"Backward loses {cost.slowdown:.0%} of its speed during a transfer."
    assumptions["packing"] = packing_assumption(graph, packing, report.plan)
    if tables:
        assumptions["embeddings"] = "No index is looked up twice in a step."
    return Forecast(report, assumptions, cluster.extrapolated)
