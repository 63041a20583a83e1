"""One model's use of the groups that all models on a parent group share.

A group ends when its last user gives it back, which all ranks do at one point of the program. A
model that is merely dropped gives nothing back, because each rank's collector would pick its own
moment; the next model reuses its groups, and they end with the parent.
"""

import weakref
from collections import Counter
from collections.abc import Sequence

import torch
import torch.distributed as dist

from ... import compat
from ..peers import Peers
from .communicator import Communicator
from .manager import GroupManager, GroupSpec, Kind

_NATIVE = {"cuda": ("nccl", "nccl2", "nccl-legacy"), "cpu": ("gloo",)}

_Shared = tuple[GroupManager, Counter[str]]
_shared: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[torch.device, _Shared]]
_shared = weakref.WeakKeyDictionary()


class Lease:
    def __init__(self, peers: Peers) -> None:
        self.peers = peers
        by_device = _shared.setdefault(peers.group, {})
        if peers.device not in by_device:
            by_device[peers.device] = GroupManager(peers.group, peers.device), Counter()
        self.manager, self._users = by_device[peers.device]
        self._taken: dict[str, list[str]] = {}

    @property
    def is_native(self) -> bool:
        """Whether the parent is on NCCL or Gloo, so that we can make groups like it."""
        device = self.peers.device
        return compat.backend_name(self.peers.group, device) in _NATIVE.get(device.type, ())

    def take(self, purpose: str, specs: Sequence[GroupSpec]) -> list[Communicator]:
        """Those of the groups that this rank is in. A collective the first time."""
        if purpose not in self._taken:
            self.manager.create(specs)
            self._taken[purpose] = names = [spec.name for spec in specs]
            self._users.update(names)
        return [self.manager[spec.name] for spec in specs if self.peers.rank in spec.ranks]

    def everyone(self, purpose: str, kind: Kind) -> Communicator:
        return self.take(purpose, [GroupSpec(purpose, tuple(range(self.peers.size)), kind)])[0]

    def host_group(self) -> Communicator:
        return self.everyone("host", Kind.HOST)

    def give_back(self, purpose: str | None = None) -> None:
        """The groups for one purpose, or all."""
        purposes = list(self._taken) if purpose is None else [purpose]
        names = [name for purpose in purposes for name in self._taken.pop(purpose, ())]
        self._users.subtract(names)
        self.manager.destroy(name for name in names if not self._users[name])
