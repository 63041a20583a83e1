"""Connecting new process groups, so that a failure on one rank ends the attempt on all.

A rank that is connecting waits for the group's other members, and NCCL's wait has no time-out. So
a thread connects, while the caller watches the store for the ranks' common verdict.
"""

import threading
import time
import uuid
from collections.abc import Mapping, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from ... import compat
from ..log import one_line
from ..peers import Peers

_GLOO_TIMEOUT = timedelta(seconds=30)
_POLL_S = 0.005
_CONNECTED = "connected"

Wanted = Mapping[str, tuple[Sequence[int], torch.device]]
"""By name, the ranks and the device of each group."""


class GroupError(RuntimeError):
    """A process group could not be made. Raised on every rank."""


def connect(peers: Peers, wanted: Wanted, timeout: timedelta) -> dict[str, dist.ProcessGroup]:
    """Make all of the groups or none, and return those that this rank is in. A collective."""
    prefix = peers.broadcast(f"torch_arfuse/{uuid.uuid4().hex}")
    store = dist.PrefixStore(prefix, compat.store_of(peers.group))
    made: dict[str, dist.ProcessGroup] = {}

    def decide(verdict: str) -> str:
        """Offer a verdict, and return the first one that any rank has offered."""
        return store.compare_set("verdict", "", verdict).decode()

    def connect_own() -> None:
        for name, (ranks, device) in wanted.items():
            if peers.rank not in ranks:
                continue
            try:
                if device.type == "cuda":
                    torch.cuda.set_device(device)
                made[name] = group = compat.private_group(
                    peers.group, f"{prefix}/{name}", ranks, device, min(_GLOO_TIMEOUT, timeout)
                )
                if device.type == "cuda":  # NCCL connects and takes its memory on first use
                    group.allreduce([token := torch.zeros(1, device=device)]).wait()
                    token.item()
            except Exception as error:
                advice = "; set GLOO_SOCKET_IFNAME" if device.type == "cpu" else ""
                cause = f"{one_line(error)} on rank {peers.rank}"
                decide(f"the group {name!r} could not connect{advice} ({cause})")
                return
        if store.add("ranks", 1) == peers.size:
            decide(_CONNECTED)

    thread = threading.Thread(target=connect_own, name="torch_arfuse connect", daemon=True)
    thread.start()
    deadline_s = time.monotonic() + timeout.total_seconds()
    while not store.check(["verdict"]) and time.monotonic() < deadline_s:
        time.sleep(_POLL_S)
    if (verdict := decide("the new process groups did not connect in time")) != _CONNECTED:
        for group in list(made.values()):
            group.abort()
        raise GroupError(verdict)
    thread.join()
    return made
