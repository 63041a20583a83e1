"""Opening the paths that a plan may choose, and pricing them. A collective."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch.distributed as dist

from ..comm import PATHS, Peers, Routes
from ..config import Config
from ..log import announce
from ..planning import RAW, CostModel, Gradient, Plan
from ..planning.plan import ruled_out
from ..planning.profile import Profile
from ..planning.unmeasured import assumed_cost
from ..probing.codes import unpriced
from ..probing.links import LARGEST_BYTES, probe, summing
from ..probing.traffic import Machine
from ..progress import Show, progress

_BAR_DELAY_S = 2.0  # most probes are over by then


def as_configured(plan: Plan, config: Config, gradients: Sequence[Gradient]) -> Plan:
    """Return a saved plan with the encoding that the user forces, and without a forbidden one."""
    for name in config.forbidden_encodings:
        plan = plan.without(name, "Config forbids it")
    if (forced := config.forced_encoding) == RAW:
        return plan
    cost = replace(assumed_cost("cpu", config.wire_dtype_name), encoding=forced)
    cost = replace(cost, encodings={forced: unpriced(forced)})
    by_name = {gradient.name: gradient for gradient in gradients}
    groups = (replace(g, encoding=cost.encoding_of(by_name[g.params[0]])) for g in plan.groups)
    return replace(plan, groups=tuple(groups))


def price_routes(
    routes: Routes,
    peers: Peers,
    config: Config,
    profile: Profile | None,
    gradient_bytes: int,
    deterministic: bool,
) -> CostModel | None:
    """Return None if no clock may be used. The cost may have paths that are closed again."""
    wanted = [config.route]
    if config.route not in PATHS and not deterministic:
        wanted = routes.promising()
    in_use, forced = routes.kept, config.forced_encoding
    routes.keep({*in_use, config.route, forced, *(wanted if profile is None else ())})
    if peers.rank == 0 and (because := routes.closed_because.get(config.route)):
        announce(logging.WARNING, ruled_out(config.route, because))
    if deterministic:
        return None
    if profile is None:
        launches = {path: summing(routes.new(path, narrow=False)) for path in routes.open}
        largest_bytes = min(gradient_bytes, LARGEST_BYTES[peers.device.type])
        with progress_between_timings(peers, _BAR_DELAY_S) as show:
            on_size = sweep_shown(show, list(launches), largest_bytes)
            cost = probe(peers, launches, gradient_bytes, config.wire_dtype_object, None, on_size)
    else:
        cost = Machine.of(routes.topology, peers.device.type == "cuda").with_estimates(profile.cost)
        paths = [*routes.open, *(path for path in wanted if path in cost.links)]
        links = {path: cost.links.get(path, cost.baseline) for path in paths}
        cost = replace(cost, links=links, wire_dtype=config.wire_dtype_name)
    # A NCCL communicator holds hundreds of megabytes, so a path that cannot win ends before the
    # first forward. Those that the present plan runs on stay until the next one has settled.
    useful = {path for path, link in cost.links.items() if link.beats(cost.baseline)}
    routes.keep({config.route, forced, *in_use, *useful} - routes.closed_because.keys())
    return cost


@contextlib.contextmanager
def progress_between_timings(peers: Peers, delay_s: float) -> Iterator[Show]:
    """Yield a function that draws a bar on the job's rank 0. Calling it is a collective."""
    rank = dist.get_rank() if dist.is_initialized() else peers.rank
    with progress(rank == 0, animated=False, delay_s=delay_s) as show:

        def show_and_meet(doing: str, done: float) -> None:
            show(doing, done)
            peers.max([0.0])  # or the other ranks would time their wait for the one that draws

        yield show_and_meet


def sweep_shown(show: Show, paths: Sequence[str], largest_bytes: int) -> Callable[[str, int], None]:
    """Return an ``on_size`` for the probe, which fills a bar."""

    def on_size(path: str, size_bytes: int) -> None:
        # Sizes grow fourfold, and the small ones take far longer than their bytes would suggest.
        swept = (size_bytes / max(size_bytes, largest_bytes)) ** 0.25
        show(f"timing the {path} path", (paths.index(path) + swept) / len(paths))

    return on_size
