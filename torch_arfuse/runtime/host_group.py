"""A private Gloo group of the same ranks, for tensors in host memory.

Its messages do not queue behind the model's collectives, and involve no device.
"""

import uuid
from collections.abc import Callable, Mapping
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from .. import compat
from .log import one_line
from .peers import Peers

_CONNECT_TIMEOUT = timedelta(seconds=30)


class HostGroupError(RuntimeError):
    """Raised on every rank."""


class HostGroup:
    def __init__(self, peers: Peers) -> None:
        """A collective. Unlike ``new_group``, it needs only the ranks of ``peers``."""
        self._size = peers.size
        self._timeout = compat.timeout_of(peers.group, peers.device)
        self._exchanges = 0
        name = peers.broadcast(f"torch_arfuse/{uuid.uuid4().hex}")
        fault = ""
        try:
            self._gloo = compat.private_gloo(peers.group, name, _CONNECT_TIMEOUT)
        except Exception as error:
            fault = one_line(error)
        if fault := max(peers.gather(fault)):
            raise HostGroupError(
                f"the ranks could not connect over Gloo; set GLOO_SOCKET_IFNAME ({fault})"
            )

    def all_gather(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Start to gather. The result waits, and returns one row for each rank."""
        everyone = tensor.new_empty(self._size, *tensor.shape)
        options = compat.AllgatherOptions()
        options.timeout = self._timeout
        work = self._gloo.allgather([list(everyone)], [tensor], options)
        return lambda: (work.wait(), everyone)[1]

    def exchange(
        self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]
    ) -> Callable[[], None]:
        """Start to move tensors to and from ranks, with no copy. The result waits."""
        self._exchanges = tag = (self._exchanges + 1) % 2**30
        works: list[dist.Work] = [
            start([tensor.view(torch.uint8)], rank, tag)
            for start, tensors in ((self._gloo.recv, receives), (self._gloo.send, sends))
            for rank, tensor in tensors.items()
            if tensor.numel()
        ]

        def wait() -> None:
            while works:  # Gloo's would wait for ever the second time
                works[-1].wait(self._timeout)
                works.pop()

        return wait
