"""Learning the topology of a process group."""

import os
import socket
from dataclasses import asdict, replace

import torch
import torch.distributed as dist

from ..log import logger
from ..topology import Topology
from ..topology.sightings import Sighting, assemble, placed_on
from .peers import Peers


def discover(peers: Peers, given: Topology | None) -> Topology:
    """A collective, with the same result or error on every rank. GPU ``i`` is rank ``i``'s."""
    sightings = [Sighting(**theirs) for theirs in peers.gather(asdict(_sight(peers.device)))]
    return assemble(sightings) if given is None else placed_on(given, sightings)


def _sight(device: torch.device) -> Sighting:
    # torchrun's nodes count as hosts, even where they share a name.
    seen = Sighting(f"{socket.gethostname()}/{os.environ.get('GROUP_RANK', '')}")
    try:
        if uuid := _uuid_of(device):
            from ..topology import nvml  # so that a missing binding is one more failed query

            seen = nvml.sight(seen.host, uuid)
    except Exception:  # the other ranks are waiting, and the host alone is a valid answer
        logger.debug("rank %d: NVML failed", dist.get_rank(), exc_info=True)
    if seen.index is None:
        return replace(seen, index=int(os.environ.get("LOCAL_RANK", dist.get_rank())))
    return seen


def _uuid_of(device: torch.device) -> str:
    """CUDA's numbers are not NVML's, whatever ``CUDA_VISIBLE_DEVICES`` holds; UUIDs are."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""
