"""Link curves for a cluster that nobody has measured. docs/command-line.md gives the model."""

import math
from dataclasses import dataclass, replace

import numpy as np

from ..planning import FLAT, Link
from ..planning.link import Floats
from ..planning.profile import Profile
from ..planning.unmeasured import assumed_cost
from ..probing.traffic import (
    NVLINK_BYTES_PER_S,
    PCIE_BYTES_PER_S,
    Machine,
    fewest_nvlinks,
    ring_share,
)
from ..topology import Topology
from .devices import CPU, SHEETS
from .errors import SettingError
from .setting import Setting

MOST_GPUS = 1024
DEFAULT_GPUS = 8
DEFAULT_NETWORK_GBPS = 400.0

_GBPS = 1e9 / 8  # in bytes per second
_NETWORK_LATENCY_S = 50e-6  # for each doubling of the nodes
_NETWORK_REACHED = 0.8
_NOT_OVERLAPPED = 0.1  # of the shorter of the transfers inside the nodes and between them
_SIZES_BYTES = 2.0 ** np.arange(10, 37)


@dataclass(frozen=True)
class Cluster:
    profile: Profile
    assumptions: dict[str, str]
    extrapolated: bool = False


def cluster_of(setting: Setting) -> Cluster:
    """Return the links of the whole job, and what they rest on."""
    node = setting.topology and _one_node(setting.topology)
    per_node = len(node) if node else setting.gpus
    if setting.profile:
        base = setting.profile
        source = f"Measured on {base.ranks} rank(s) and {base.hosts} node(s)."
    else:
        base, source = _assumed(setting, node, per_node or DEFAULT_GPUS)
    listed = len(setting.topology) // len(node) if setting.topology and node else 1
    nodes = setting.nodes or max(listed, base.hosts)
    ranks = per_node * nodes if per_node else base.ranks * nodes // base.hosts
    if setting.network_gbps and (nodes == 1 or base.hosts > 1):
        why = "on one node; give --nodes" if nodes == 1 else "on links measured across the network"
        raise SettingError(f"--network-gbps has no effect {why}")
    if ranks > MOST_GPUS:
        raise SettingError(f"{ranks} GPUs on {nodes} node(s) exceed the limit of {MOST_GPUS} GPUs")
    if ranks == 1:
        raise SettingError("a single GPU sends no gradients; describe at least two")
    if (ranks, nodes) == (base.ranks, base.hosts):
        return Cluster(base, {"links": source})

    other_nodes = base.hosts > 1 and (nodes == 1 or ranks != base.ranks * nodes // base.hosts)
    if setting.profile and (base.ranks == 1 or other_nodes):
        raise SettingError(
            f"links measured on {base.ranks} rank(s) and {base.hosts} host(s) say nothing "
            f"of {ranks} GPU(s) on {nodes} node(s)"
        )
    said = {"links": f"{source} They are extrapolated to {ranks} GPUs."}
    if base.hosts > 1:
        times_s = _on_other_nodes(base, ranks, nodes)
    else:
        times_s, network = _from_one_node(base, ranks, nodes, setting.network_gbps)
        said |= {"network": network} if nodes > 1 else {}
    link = Link(tuple(_SIZES_BYTES.tolist()), tuple(np.maximum.accumulate(times_s).tolist()))
    cost = replace(base.cost, links={FLAT: link})
    return Cluster(replace(base, cost=cost, ranks=ranks, hosts=nodes), said, extrapolated=True)


def machine_of(setting: Setting, job: Profile, on_gpu: bool) -> Machine:
    """Say how the job's ranks lie on its nodes, and how fast the links inside a node are."""
    if job.hosts == 1 and setting.topology and len(setting.topology) == job.ranks:
        return Machine.of(setting.topology, on_gpu)
    sizes = [len(ranks) for ranks in np.array_split(np.arange(job.ranks), job.hosts)]
    node = setting.profile
    if node is None or node.hosts > 1:
        topology = setting.topology and _one_node(setting.topology)
        node, _ = _assumed(setting, topology, sizes[0])
    return Machine(sizes, on_gpu, ring_share(max(2, node.ranks)) / node.cost.baseline.s_per_byte)


def _one_node(topology: Topology) -> Topology:
    """Return the first host, or all of them if NVLink joins them."""
    return topology if len(topology.islands) == 1 else topology.subset(topology.hosts[0])


def _assumed(setting: Setting, node: Topology | None, gpus: int) -> tuple[Profile, str]:
    """Estimate the links inside one node, and say how."""
    device, _ = setting.chosen_device()
    cost = assumed_cost(CPU if device == CPU else "cuda", None)
    nvlinks = fewest_nvlinks(node) if node else SHEETS.get(device or "", SHEETS["a100"]).nvlinks
    if setting.bus_gbps and gpus == 1:
        raise SettingError("--bus-gbps has no effect with one GPU in a node; give --network-gbps")
    if setting.bus_gbps:
        bytes_per_s, origin = setting.bus_gbps * _GBPS, "from --bus-gbps"
    elif device == CPU:
        bytes_per_s, origin = 1 / cost.baseline.s_per_byte, "assumed for Gloo"
    elif nvlinks:
        bytes_per_s, origin = nvlinks * NVLINK_BYTES_PER_S, "assumed for NVLink"
    else:
        bytes_per_s, origin = PCIE_BYTES_PER_S, "assumed for PCIe, on which machines vary widely"
    latency_s = cost.baseline.latency_s
    link = Link.assumed(latency_s, bytes_per_s / ring_share(max(2, gpus)))
    source = f"The latency is assumed to be {latency_s * 1e6:.0f} us."
    if gpus > 1:
        source = f"The bus bandwidth in a node is {_rate(bytes_per_s)}, {origin}. {source}"
    return Profile(replace(cost, links={FLAT: link}, forced=None), gpus, 1, ""), source


def _on_other_nodes(base: Profile, ranks: int, nodes: int) -> Floats:
    """Extrapolate a link that already crosses the network."""
    link = base.cost.baseline
    latency_s = link.latency_s * math.log2(ranks) / math.log2(base.ranks)
    return latency_s + _streaming_s(link) * ring_share(nodes) / ring_share(base.hosts)


def _from_one_node(base: Profile, ranks: int, nodes: int, gbps: float | None) -> tuple[Floats, str]:
    """Extrapolate the link of one node, and describe the network that joins the nodes."""
    link, bytes_per_s = base.cost.baseline, (gbps or DEFAULT_NETWORK_GBPS) * _GBPS
    # A ring through every GPU crosses each link inside the nodes, if they have any.
    growth = ring_share(ranks) / ring_share(base.ranks) if ranks > nodes else 0.0
    inside_s = _streaming_s(link) * growth
    between_s = _SIZES_BYTES * ring_share(nodes) / (bytes_per_s * _NETWORK_REACHED)
    times_s = np.maximum(inside_s, between_s) + _NOT_OVERLAPPED * np.minimum(inside_s, between_s)
    slower = "It is" if between_s[-1] > inside_s[-1] else "The links inside a node are"
    return link.latency_s + _NETWORK_LATENCY_S * math.log2(nodes) + times_s, (
        f"Each node has {_rate(bytes_per_s)}, {'from' if gbps else 'assumed; set'} "
        f"--network-gbps. An allreduce gets {_NETWORK_REACHED:.0%} of it. {slower} the bottleneck."
    )


def _streaming_s(link: Link) -> Floats:
    return link.time_s(_SIZES_BYTES) - link.latency_s


def _rate(bytes_per_s: float) -> str:
    return f"{bytes_per_s / _GBPS:.5g} Gbit/s ({bytes_per_s / 1e9:.4g} GB/s)"
