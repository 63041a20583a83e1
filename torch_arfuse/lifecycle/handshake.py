"""Checking the Config on every rank at once, so that all raise the same error or none does."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import torch

from ..comm import PATHS
from ..comm.peers import Peers
from ..compat import DdpInternals
from ..config import Config, ConfigError
from ..encodings import ENCODINGS
from ..payloads import PAYLOADS
from ..planning import Gradient, Plan, PlanError
from ..planning.profile import Profile, ProfileError
from ..switch import is_off
from ..topology import Topology, TopologyError
from .obstacles import SWITCHED_OFF, comm_hook_obstacle


@dataclass(frozen=True)
class Handshake:
    """The same on every rank."""

    obstacle: str
    """Why the model must stay stock DDP; empty if nothing does."""
    saved_plan: Plan | None = None
    topology: Topology | None = None
    """The one that Config gives."""
    profile: Profile | None = None
    closed_encodings: Mapping[str, str] = field(default_factory=dict)
    """Those that some rank cannot run, each with the reason."""
    deterministic: bool = False
    has_run: bool = False
    """Whether DDP has run a forward, so that a step may be under way."""


def agree(
    peers: Peers,
    internals: DdpInternals,
    config: object,
    gradients: Sequence[Gradient],
) -> Handshake:
    """A rank that is switched off takes part too, because the others may not be."""
    plan = topology = profile = failure = None
    mine: dict[str, Any] = {}
    try:
        if not isinstance(config, Config):
            raise ConfigError(f"config must be an arfuse.Config, not {config!r:.80}")
        if not is_off():
            config.planner_object.check(len(gradients))
            plan = _saved_plan(config, internals, gradients)
            topology, profile = config.given_topology(), _profile(config, peers)
            mine = {"settings": _settings(config, plan, topology, profile)}
            mine |= _circumstances(internals, peers.device)
    except Exception as error:  # whatever it is, the other ranks are waiting to hear
        failure = ConfigError(error) if isinstance(error, TypeError) else error

    everyone = peers.unanimous(mine, failure, ConfigError, PlanError, ProfileError, TopologyError)
    if {} in everyone:
        return Handshake(SWITCHED_OFF + (f" on rank {everyone.index({})}" if any(everyone) else ""))
    for rank, theirs in enumerate(everyone):
        for name, value in everyone[0]["settings"].items():
            if theirs["settings"][name] != value:
                raise ConfigError(
                    f"every rank must pass the same Config, but {name} is {value} on rank 0 "
                    f"and {theirs['settings'][name]} on rank {rank}"
                )
    found = {name: [theirs["encodings"].get(name, "") for theirs in everyone] for name in ENCODINGS}
    closed = {name: why for name in ENCODINGS if (why := _why_closed(found[name]))}
    assert isinstance(config, Config), "or every rank has raised"
    if why := closed.get(config.forced_encoding, ""):
        raise ConfigError(f"Config: the encoding {config.forced_encoding!r} cannot be used: {why}")
    return Handshake(
        obstacle=max(theirs["obstacle"] for theirs in everyone),
        saved_plan=plan,
        topology=topology,
        profile=profile,
        closed_encodings=closed,
        deterministic=any(theirs["deterministic"] for theirs in everyone),
        has_run=any(theirs["has_run"] for theirs in everyone),
    )


def _circumstances(internals: DdpInternals, device: torch.device) -> dict[str, Any]:
    hook = internals.comm_hook_name  # some obstacles bring a hook of DDP's own, so they come first
    return {
        "obstacle": internals.fixed_obstacle() or (hook and comm_hook_obstacle(hook)),
        "encodings": {
            name: e.obstacle(device) or e.version(device) for name, e in ENCODINGS.items()
        },
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "has_run": internals.has_run,
    }


def _why_closed(by_rank: Sequence[str | int]) -> str:
    """Each rank has given an encoding's version, or the reason that it cannot run it."""
    for rank, theirs in enumerate(by_rank):
        if isinstance(theirs, str):
            where = "" if len(set(by_rank)) == 1 else f"on rank {rank}, "
            return where + (theirs or "it is unknown")
        if theirs != by_rank[0]:
            return f"the builds differ, with version {by_rank[0]} on rank 0 and {theirs} on {rank}"
    return ""


def _saved_plan(
    config: Config, internals: DdpInternals, gradients: Sequence[Gradient]
) -> Plan | None:
    if config.plan is None:
        return None
    plan = config.plan if isinstance(config.plan, Plan) else Plan.load(config.plan)
    plan = plan.named_as(internals.names)
    plan.check_model(gradients)
    for index, group in enumerate(plan.groups):
        for what, name, known in (
            ("route", group.route, [*PATHS, *PAYLOADS] if group.via is None else PAYLOADS),
            ("path", group.path, PATHS),
            ("encoding", group.encoding, ENCODINGS),
        ):
            if name not in known:
                raise PlanError(
                    f"group {index} of the plan takes the {what} {name!r}, but the {what}s "
                    f"are {', '.join(map(repr, known))}"
                )
        own = [internals.parameters[internals.names.index(group.params[0])]]
        if group.payload and (obstacle := PAYLOADS[group.payload].obstacle(own)):
            raise PlanError(
                f"the plan sends {group.params[0]!r} by {group.payload}, but {obstacle}"
            )
    return plan


def _profile(config: Config, peers: Peers) -> Profile | None:
    if config.links is None:
        return None
    profile = Profile.load(config.links)
    # A file that names no device is from nccl-tests, which runs on GPUs alone.
    theirs = profile.ranks, "cpu" if profile.device == "cpu" else "cuda"
    if theirs != (peers.size, peers.device.type):
        raise ProfileError(
            f"the links were measured on {theirs[0]} {theirs[1]} rank(s), and this group has "
            f"{peers.size} on {peers.device.type}. Probe again, or leave out Config(links=...)."
        )
    return profile


def _settings(
    config: Config, plan: Plan | None, topology: Topology | None, profile: Profile | None
) -> dict[str, str]:
    """Paths may differ between hosts, so files are compared by what they hold."""
    settings = {f.name: repr(getattr(config, f.name)) for f in fields(config)}
    settings["planner"] = repr(config.planner_object)
    if plan is not None:
        settings["plan"] = (
            f"one of {len(plan.groups)} group(s) with checksum {_digest(plan.groups)}"
        )
    if topology is not None:
        settings["topology"] = f"one of {len(topology)} GPU(s) with checksum {_digest(topology)}"
    if profile is not None:
        settings["links"] = f"a profile with checksum {_digest(profile)}"
    return settings


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]
