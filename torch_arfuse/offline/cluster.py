"""Link curves for a cluster that nobody has measured. docs/command-line.md gives the model."""

import math
from dataclasses import replace

import numpy as np

from ..planning import FLAT, Link
from ..planning.profile import Profile, ProfileError
from ..planning.unmeasured import assumed_cost
from ..topology import Topology

MOST_GPUS = 1024

_NVLINK_BYTES_PER_S = 19e9  # what an allreduce gets of one link's 25 GB/s
_PCIE_BYTES_PER_S = 12e9
_NETWORK_LATENCY_S = 50e-6  # for each doubling of the nodes
_NETWORK_REACHED = 0.8


def assumed_node(topology: Topology | None) -> Profile:
    """Estimate one node's links. With no topology it has eight GPUs with twelve NVLinks each."""
    ranks, bus_bytes_per_s = 8, 12 * _NVLINK_BYTES_PER_S
    if topology is not None:
        ranks, bus_bytes_per_s = len(topology), _bus_bytes_per_s(topology)
    link = Link.assumed(30e-6, bus_bytes_per_s / _ring_share(max(2, ranks)))
    cost = replace(assumed_cost("cuda", None), links={FLAT: link}, forced=None)
    return Profile(cost, ranks, 1, "")


def extended(profile: Profile, per_node: int, nodes: int, network_gbps: float) -> Profile:
    """Extrapolate the flat path's link to this many nodes and GPUs."""
    ranks = per_node * nodes
    if (ranks, nodes) == (profile.ranks, profile.hosts):
        return profile
    if ranks > MOST_GPUS:
        raise ProfileError(f"{nodes} nodes of {per_node} GPUs exceed the limit of {MOST_GPUS} GPUs")
    if profile.ranks == 1 or (profile.hosts > 1 and nodes == 1):
        raise ProfileError(
            f"links measured on {profile.ranks} rank(s) and {profile.hosts} host(s) say nothing "
            f"of {ranks} GPU(s) on {nodes} node(s)"
        )
    link = profile.cost.links[FLAT]
    sizes_bytes = np.array(link.sizes_bytes)
    streaming_s = np.array(link.times_s) - link.latency_s
    if profile.hosts > 1:
        latency_s = link.latency_s * math.log2(ranks) / math.log2(profile.ranks)
        streaming_s *= _ring_share(nodes) / _ring_share(profile.hosts)
    else:
        latency_s = link.latency_s + _NETWORK_LATENCY_S * math.log2(nodes)
        streaming_s *= _ring_share(per_node) / _ring_share(profile.ranks)
        network_s = sizes_bytes * _ring_share(nodes) / (network_gbps * 1e9 / 8 * _NETWORK_REACHED)
        streaming_s = np.maximum(streaming_s, network_s)
    link = Link(link.sizes_bytes, tuple((latency_s + streaming_s).tolist()))
    return Profile(replace(profile.cost, links={FLAT: link}), ranks, nodes, profile.device)


def _ring_share(members: int) -> float:
    """Return the bytes that each sends in an allreduce, for each byte of the message."""
    return 2 * (members - 1) / members


def _bus_bytes_per_s(topology: Topology) -> float:
    if len(topology.islands) > 1 or len(topology) == 1:
        return _PCIE_BYTES_PER_S
    gpus = range(len(topology))
    rows = [[topology.nvlinks(a, b) for b in gpus if b != a] for a in gpus]
    # Behind a switch, every cell counts the same links; no GPU has more than 18 of its own.
    return _NVLINK_BYTES_PER_S * min(max(row) if sum(row) > 18 else sum(row) for row in rows)
