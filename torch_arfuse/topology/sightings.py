"""From what each rank sees of its own GPU to one topology. A container may see no other."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from .matrix import Gpu, Topology, TopologyError


@dataclass(frozen=True)
class Sighting:
    """Other GPUs are named by their PCI bus id."""

    host: str
    bus: str = ""
    index: int | None = None
    """Its row in the output of nvidia-smi."""
    numa: int | None = None
    switch_links: int = 0
    nvlinks: dict[str, int] = field(default_factory=dict)
    pcie: dict[str, str] = field(default_factory=dict)
    domain: str = ""
    """Of multi-node NVLink."""


def assemble(sightings: Sequence[Sighting]) -> Topology:
    gpus = {}
    for host, ranks in enumerate(_by_host(sightings)):
        for a in ranks:
            seen = sightings[a]
            links = {b: _link(*(sightings[r] for r in sorted((a, b)))) for b in ranks if b != a}
            fabric = (seen.domain or f"host {host}") if seen.switch_links else ""
            gpus[a] = Gpu(host, seen.numa, links if seen.bus else {}, fabric, seen.switch_links)
    return Topology(tuple(gpus[rank] for rank in range(len(sightings))))


def placed_on(machine: Topology, sightings: Sequence[Sighting]) -> Topology:
    """Place the ranks on the user's topology, which is of the whole job or of each host."""
    hosts = _by_host(sightings)
    if len(machine) == len(sightings) and (len(hosts) > 1 or len(machine.hosts) > 1):
        return machine
    if len(machine.hosts) > 1 or len(machine) < max(map(len, hosts)):
        raise TopologyError(
            f"the topology has {len(machine)} GPU(s) on {len(machine.hosts)} host(s), but the "
            f"group has {len(sightings)} rank(s), and up to {max(map(len, hosts))} on a host"
        )
    gpus = {}
    for host, ranks in enumerate(hosts):
        rows = [row for rank in ranks if (row := sightings[rank].index) is not None]
        if len(set(rows)) < len(ranks) or max(rows) >= len(machine):
            rows = list(range(len(ranks)))
        for rank, gpu in zip(ranks, machine.subset(rows).gpus, strict=True):
            links = {ranks[b]: cell for b, cell in gpu.links.items()}
            gpus[rank] = replace(gpu, host=host, links=links, fabric=gpu.fabric and f"host {host}")
    return Topology(tuple(gpus[rank] for rank in range(len(sightings))))


def _by_host(sightings: Sequence[Sighting]) -> list[list[int]]:
    hosts: dict[str, list[int]] = {}
    for rank, seen in enumerate(sightings):
        hosts.setdefault(seen.host, []).append(rank)
    return list(hosts.values())


def _link(a: Sighting, b: Sighting) -> str:
    if not (a.bus and b.bus):
        return "SYS"
    if a.bus == b.bus:
        return "PIX"
    if count := min(a.nvlinks.get(b.bus, 0), b.nvlinks.get(a.bus, 0)):
        return f"NV{count}"
    by_numa = "NODE" if a.numa is not None and a.numa == b.numa else "SYS"
    return a.pcie.get(b.bus) or b.pcie.get(a.bus) or by_numa
