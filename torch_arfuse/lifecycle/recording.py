"""Sharing the timed steps of each rank through the store, for the report.

No collective is involved, so any rank may record or report alone, and none can hang.
"""

import contextlib
import time
import uuid
from collections.abc import Sequence

import msgspec

from .. import compat
from ..comm.peers import Peers
from ..planning.schedule import Schedule

_PATIENCE_S = 2.0

Recorded = dict[int, list[Schedule]]
_Window = tuple[int, list[Schedule], list[Schedule]]
"""The number of its last step, the plan's steps, and those on DDP's layout."""


class Windows:
    """The latest window of each rank."""

    def __init__(self, peers: Peers) -> None:
        """A collective."""
        self._peers = peers
        self._prefix = peers.broadcast(f"torch_arfuse/{uuid.uuid4().hex}")
        self._own: _Window | None = None

    def forget(self) -> None:
        self._own = None

    def publish(self, last_step: int, ours: list[Schedule], on_ddp: Sequence[Schedule]) -> None:
        """Replace this rank's window. Its steps on DDP's layout stay, unless there are new ones."""
        self._own = last_step, ours, list(on_ddp or (self._own[2] if self._own else ()))
        key = f"{self._prefix}/{self._peers.rank}"
        compat.store_of(self._peers.group).set(key, msgspec.json.encode(self._own).decode())

    def collect(self) -> tuple[Recorded, Recorded]:
        """The plan's steps and DDP's, of the ranks that recorded the window that this one did."""
        if self._own is None:
            return {}, {}
        found = {self._peers.rank: self._own}
        deadline_s = time.monotonic() + _PATIENCE_S
        with contextlib.suppress(RuntimeError, KeyError):  # the group, or the store's host, is gone
            store = compat.store_of(self._peers.group)
            for rank in range(self._peers.size):
                while rank not in found:
                    key = f"{self._prefix}/{rank}"
                    text = store.get(key) if store.check([key]) else None
                    theirs = msgspec.json.decode(text, type=_Window) if text else None
                    if theirs and theirs[0] == self._own[0]:
                        found[rank] = theirs
                    elif time.monotonic() > deadline_s:
                        break
                    else:
                        time.sleep(0.01)
        windows = sorted(found.items())
        return {r: w[1] for r, w in windows if w[1]}, {r: w[2] for r, w in windows if w[2]}
