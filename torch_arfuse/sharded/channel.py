"""The all-gather of the shares of tensors.

Gloo's own goes through a second buffer, so there each share goes straight to its rank, on a process
group of its own. NCCL's runs on the model's communicator, because a second one could not safely run
beside it.
"""

from collections.abc import Callable

from torch import Tensor

from .. import compat
from ..comm.groups import Lease

_GATHER_TAG = 1


class Channel:
    """Starts all-gathers, and returns for each a function that waits for it."""

    def __init__(self, lease: Lease, overlap: bool) -> None:
        """Open a process group for the gathers if they need one. A collective."""
        self._peers = peers = lease.peers
        self._others = [(peers.rank + hop) % peers.size for hop in range(1, peers.size)]
        direct = overlap and lease.is_native and peers.device.type == "cpu"
        self._host = lease.host_group() if direct else None

    def close(self) -> None:
        """Send later gathers on the model's own group."""
        self._host = None

    def all_gather(self, message: Tensor) -> Callable[[], object]:
        """Fill in the other ranks' rows."""
        own = message[self._peers.rank]
        if self._host is not None:
            theirs = [(rank, message[rank]) for rank in self._others]
            return self._host.exchange([(rank, own) for rank in self._others], theirs, _GATHER_TAG)
        work = compat.all_gather_single(
            message.view(-1), own, group=self._peers.group, async_op=True
        )
        wait: Callable[[], object] = work.wait
        return wait
