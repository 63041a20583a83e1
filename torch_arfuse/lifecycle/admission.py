"""The rules of safety that every plan passes, whether it was searched, forced or loaded."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ..compat import DdpInternals
from ..engine import Engine
from ..planning import Layout, Plan
from .watcher import StepTimes

_STATIC = (
    "DDP keeps its own buckets, because static_graph is on and some parameter gets no gradient in "
    "a step, or several"
)


@dataclass(frozen=True)
class Facts:
    """What is known of the job. It is the same on every rank."""

    closed_routes: Mapping[str, str] = field(default_factory=dict)
    """The payloads, paths and encodings that cannot be taken, each with the reason."""
    ddp_layout: Layout = ()
    irregular_static_graph: bool = False
    """A static graph in which each gradient comes exactly once is an ordinary one."""
    keeps_ddps_cuts: bool = False
    """Whether groups are launched only where DDP would launch a bucket."""

    def after(self, step: StepTimes, engine: Engine, internals: DdpInternals) -> "Facts":
        """Add what the first step showed, and tell the engine. A collective."""
        peers, irregular = (
            engine.model.lease.peers,
            step.repeats or len(step.ready) < len(internals.names),
        )
        is_final = internals.has_rebuilt and not engine.has_own_buckets
        own = engine.stock_layout if is_final else internals.ddp_layout(step.ready)
        layout = tuple(map(tuple, peers.broadcast(self.ddp_layout or own)))
        engine.keep_to(layout)
        return replace(
            self,
            ddp_layout=layout,
            irregular_static_graph=internals.static_graph and bool(peers.count(irregular)),
            keeps_ddps_cuts=engine.launches_like_ddp,
        )


def admit(plan: Plan, facts: Facts) -> Plan:
    """Return the plan, without whatever could give a wrong gradient or a hang in this job."""
    if facts.irregular_static_graph:
        return Plan((), {}, "ddp", notes=(_STATIC,))
    for route, because in facts.closed_routes.items():
        plan = plan.without(route, because)
    return plan.cut_like(facts.ddp_layout) if facts.keeps_ddps_cuts and plan.groups else plan
