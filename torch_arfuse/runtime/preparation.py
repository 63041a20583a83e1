"""Opening the routes that a plan needs or may choose, and pricing them. Both are collectives."""

import logging
from dataclasses import replace

from ..config import Config
from ..planning import FLAT, ROWS, CostModel, Plan
from ..planning.plan import ruled_out
from ..planning.profile import Profile
from .groups import Lease
from .log import announce
from .peers import Peers
from .probe import probe
from .routes import Routes


def open_routes_of(plan: Plan, routes: Routes, lease: Lease) -> None:
    if ROWS in plan.routes:
        lease.host_group()
    routes.keep(plan.routes)


def price_routes(
    routes: Routes,
    peers: Peers,
    config: Config,
    profile: Profile | None,
    gradient_bytes: int,
    deterministic: bool,
) -> CostModel | None:
    """None if no clock may be used."""
    wanted = [config.route]
    if config.route in ("auto", ROWS) and not deterministic:
        wanted = [r for r in routes.promising() if profile is None or r in profile.cost.links]
    in_use = set(routes.open)
    routes.keep({*in_use, *wanted})
    if peers.rank == 0 and (because := routes.closed_because.get(config.route)):
        announce(logging.WARNING, ruled_out(config.route, because))
    if deterministic:
        return None
    if profile is None:
        cost = probe(peers, routes.open, gradient_bytes, config.wire_dtype)
    else:
        links = {r: profile.cost.links.get(r, profile.cost.links[FLAT]) for r in routes.open}
        cost = replace(profile.cost, links=links, wire_dtype=config.wire_dtype_name)
    # A NCCL communicator holds hundreds of megabytes, so a route that cannot win ends before the
    # first forward. Those that the present plan runs on stay until the next one has settled.
    useful = {r for r, link in cost.links.items() if link.beats(cost.links[FLAT])}
    routes.keep({config.route, *in_use, *useful} & routes.open.keys())
    return replace(cost, links={r: link for r, link in cost.links.items() if r in routes.open})
