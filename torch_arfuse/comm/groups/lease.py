"""One model's use of its process groups.

On CUDA, the models on one parent group share theirs, because a communicator is large. A group then
ends when its last user gives it back, which all ranks do at one point of the program. A model that
is merely dropped gives nothing back, because each rank's collector would pick its own moment; the
next model reuses its groups, and they end with the parent.

On the CPU each model has groups of its own, so that its messages need no order among another's.
"""

import weakref
from collections import Counter
from collections.abc import Sequence

import torch
import torch.distributed as dist

from ... import compat
from ..peers import Peers
from ..pipeline import Pipeline
from .communicator import Communicator
from .connect import GroupError
from .manager import GroupManager, GroupSpec, Kind

_NATIVE = {"cuda": ("nccl", "nccl2", "nccl-legacy"), "cpu": ("gloo",)}

EVERYONE = "paths"
"""The name of the group for the pipeline's messages."""

_Shared = tuple[GroupManager, Counter[str], Pipeline]
_shared: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[torch.device, _Shared]]
_shared = weakref.WeakKeyDictionary()


class Lease:
    def __init__(self, peers: Peers) -> None:
        self.peers = peers
        by_device = {} if peers.device.type == "cpu" else _shared.setdefault(peers.group, {})
        if peers.device not in by_device:
            by_device[peers.device] = (
                GroupManager(peers.group, peers.device),
                Counter(),
                Pipeline(peers.device),
            )
        self.manager, self._users, self.pipeline = by_device[peers.device]
        self._taken: dict[str, list[str]] = {}
        self.obstacle = "" if self.is_native else "it needs NCCL on CUDA, or Gloo on the CPU"
        """Why there is no group for the pipeline's messages, if there is none."""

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

    def names(self, purpose: str) -> list[str]:
        """Return the groups that have been taken for this purpose, with or without this rank."""
        return self._taken.get(purpose, [])

    def group_of_all(self, purpose: str, kind: Kind) -> Communicator:
        return self.take(purpose, [GroupSpec(purpose, tuple(range(self.peers.size)), kind)])[0]

    def host_group(self) -> Communicator:
        return self.group_of_all("host", Kind.HOST)

    @property
    def everyone(self) -> Communicator | None:
        """The group for the pipeline's messages, while it is open."""
        return self.manager[EVERYONE] if EVERYONE in self._taken else None

    def keep_everyone(self, wanted: bool) -> None:
        """Open that group if it can be made, or give it back. A collective."""
        try:
            if wanted and not self.obstacle:
                self.group_of_all(EVERYONE, Kind.SEPARATE)
            else:
                self.give_back(EVERYONE)
        except GroupError as error:
            self.obstacle = str(error)

    def give_back(self, purpose: str | None = None) -> None:
        """The groups for one purpose, or all."""
        purposes = list(self._taken) if purpose is None else [purpose]
        names = [name for purpose in purposes for name in self._taken.pop(purpose, ())]
        self._users.subtract(names)
        if EVERYONE in names and not self._users[EVERYONE]:
            self.pipeline.close()
        self.manager.destroy(name for name in names if not self._users[name])
