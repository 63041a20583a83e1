"""Connecting new process groups, so that a failure on one rank ends the attempt on all.

A rank that is connecting waits for the group's other members, and NCCL's wait has no time-out. So
a thread connects, while the caller watches the store for the ranks' common verdict.
"""

import threading
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from ... import compat
from ...log import one_line
from ..peers import Peers

_GLOO_TIMEOUT = timedelta(seconds=30)
_POLL_S, _PATIENCE_S = 0.005, 1.0
_CONNECTED = "connected"

Wanted = Mapping[str, tuple[Sequence[int], torch.device]]
"""By name, the ranks and the device of each group."""


class GroupError(RuntimeError):
    """A process group could not be made. Raised on every rank."""


def swap_tokens(group: dist.ProcessGroup, device: torch.device) -> None:
    """Send one value between every two ranks of a NCCL group, and wait for it."""
    options: Any = dist.AllToAllOptions()
    options.asyncOp = False
    tokens = torch.zeros(2, group.size(), dtype=torch.float32, device=device)
    work = group.alltoall_base(tokens[0], tokens[1], [], [], options)
    if work is not None:
        work.wait()
    tokens.tolist()


def connect(
    peers: Peers, wanted: Wanted, timeout: timedelta, pairs: bool = False
) -> dict[str, dist.ProcessGroup]:
    """Make all of the groups or none, and return those that this rank is in. A collective.

    With ``pairs``, every two ranks of a NCCL group also connect to each other. Such groups must
    be made under ``compat.nccl_errors_raise``.
    """
    if any(device.type == "cuda" for _, device in wanted.values()):
        torch.cuda.empty_cache()  # after a step, it may hold all of the memory that NCCL needs
    prefix = peers.broadcast(f"torch_arfuse/{uuid.uuid4().hex}")
    store = dist.PrefixStore(prefix, compat.store_of(peers.group))
    own = [name for name, (ranks, _) in wanted.items() if peers.rank in ranks]
    made: dict[str, dist.ProcessGroup] = {}
    lock, given_up = threading.Lock(), False

    def make(name: str) -> None:
        ranks, device = wanted[name]
        if device.type == "cuda":
            torch.cuda.set_device(device)
        group = compat.private_group(
            peers.group, f"{prefix}/{name}", ranks, device, timeout, min(_GLOO_TIMEOUT, timeout)
        )
        with lock:
            if not given_up:
                made[name] = group
                return
        group.abort()  # the caller has gone on without it
        raise GroupError("another rank has failed")

    def use(name: str) -> None:
        """Run one collective, because NCCL takes some of its memory only on first use."""
        if (device := wanted[name][1]).type != "cuda" or given_up:
            return
        options: Any = dist.AllreduceOptions()
        options.asyncOp = False  # on the token's own stream, so that it can be freed at any time
        torch.cuda.set_device(device)
        with torch.cuda.stream(torch.cuda.Stream(device)):  # the caller may go on without us
            if pairs:
                swap_tokens(made[name], device)
            else:
                token = torch.zeros(1, dtype=torch.float32, device=device)
                made[name].allreduce([token], options)
                token.item()

    def run_on_own(stage: Callable[[str], None]) -> None:
        for name in own:
            try:
                stage(name)
            except Exception as error:
                advice = "; set GLOO_SOCKET_IFNAME" if wanted[name][1].type == "cpu" else ""
                cause = f"{one_line(error)} on rank {peers.rank}"
                message = f"the group {name!r} could not connect{advice} ({cause})"
                if pairs:
                    advice = "/dev/shm or the GPU's memory may be too small"
                    message = f"the ranks could not connect in pairs; {advice} ({cause})"
                raise GroupError(message) from error

    try:
        # No kernel starts until every rank has its groups: if its peer had aborted by then,
        # NCCL's watchdog would end this process.
        for stage in (make, use):
            votes = dist.PrefixStore(stage.__name__, store)
            thread = _voting(partial(run_on_own, stage), votes, peers.size)
            _await_verdict(votes, timeout)
            thread.join()
    except GroupError:
        with lock:
            given_up = True
        # An abort can wake a thread that waits inside NCCL, but crashes one that is on its way in.
        # Other groups cannot wait, because their watchdog would see the peers go.
        thread.join(_PATIENCE_S * pairs)
        for group in made.values():
            group.abort()
        raise
    return made


def _voting(action: Callable[[], None], store: dist.Store, size: int) -> threading.Thread:
    """Start ``action`` in a thread. The verdict is from the first to fail, or the last to end."""

    def run() -> None:
        try:
            action()
        except GroupError as error:
            _decide(store, str(error))
            return
        if store.add("ranks", 1) == size:
            _decide(store, _CONNECTED)

    thread = threading.Thread(target=run, name="torch_arfuse connect", daemon=True)
    thread.start()
    return thread


def _await_verdict(store: dist.Store, timeout: timedelta) -> None:
    deadline_s = time.monotonic() + timeout.total_seconds()
    while not store.check(["verdict"]) and time.monotonic() < deadline_s:
        time.sleep(_POLL_S)
    if (verdict := _decide(store, "the new process groups did not connect in time")) != _CONNECTED:
        raise GroupError(verdict)


def _decide(store: dist.Store, verdict: str) -> str:
    """Offer a verdict, and return the first one that any rank has offered."""
    return store.compare_set("verdict", "", verdict).decode()
