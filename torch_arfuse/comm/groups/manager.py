"""Named groups inside one parent group, after MindSpore's group manager.

torch does not list them. Making them therefore takes only the parent's ranks, where ``new_group``
takes the whole job, and leaves the names that torch gives to later groups as they were.
"""

import enum
import weakref
from collections.abc import Iterable
from dataclasses import dataclass

import torch
import torch.distributed as dist

from ... import compat
from ..peers import Peers
from .communicator import Communicator
from .connect import GroupError, connect, swap_tokens

_CPU = torch.device("cpu")


class Kind(enum.Enum):
    SHARED = enum.auto()
    """If it has every rank, it is the parent itself."""
    SEPARATE = enum.auto()
    """On the CPU, its messages never queue behind the parent's. On CUDA it is ``SHARED``, because
    two NCCL communicators must not run at the same time."""
    HOST = enum.auto()
    """A Gloo group of its own, for tensors in host memory."""


@dataclass(frozen=True)
class GroupSpec:
    name: str
    ranks: tuple[int, ...]
    """Numbered as in the parent."""
    kind: Kind = Kind.SHARED


class GroupManager:
    """Every rank of the parent creates and destroys every group, member or not, in one order."""

    def __init__(self, parent: dist.ProcessGroup, device: torch.device) -> None:
        self._parent = weakref.ref(parent)
        self._device = device
        self._rank, self._size = parent.rank(), parent.size()
        self._timeout = compat.timeout_of(parent, device)
        self._specs: dict[str, GroupSpec] = {}
        self._made: dict[str, Communicator] = {}
        self._paired: set[str] = set()
        """The groups in which every pair of ranks is connected."""
        self._ends_with_parent = False

    @property
    def record(self) -> tuple[GroupSpec, ...]:
        """In the order of creation. ``create`` makes the same groups again from it."""
        return tuple(self._specs.values())

    def create(self, specs: Iterable[GroupSpec]) -> None:
        """A collective, unless all of them exist. On failure, none of the new ones does."""
        new: dict[str, GroupSpec] = {}
        for spec in specs:
            self._check(spec, new.get(spec.name) or self._specs.get(spec.name))
            if spec.name not in self._specs:
                new[spec.name] = spec
        self._specs |= new
        if needed := [spec for spec in new.values() if not self._is_parent(spec)]:
            try:
                self._connect(needed)
            except GroupError:
                self.destroy(new)
                raise

    def connect_pairs(self, names: Iterable[str], least_size: int) -> None:
        """Connect every pair of ranks in those of these groups that are so large. A collective.

        NCCL would do that at a pair's first message, and a failure there breaks the communicator.
        So it is first tried on copies of the groups, and if that fails, these are still sound.
        """
        new = [n for n in names if n not in self._paired and self.size(n) >= least_size]
        if not new or self._device.type != "cuda":  # Gloo connects all pairs when it makes a group
            return
        peers = Peers(self._live_parent(), self._device)
        wanted = {name: (self.ranks(name), self._device) for name in new}
        with compat.nccl_errors_raise():
            copies = connect(peers, wanted, self._timeout, pairs=True)
        for copy in copies.values():
            copy.shutdown()
        peers.count(True)  # every rank has freed its copies' shared memory
        for name in new:
            if self.index(name) is not None:
                swap_tokens(self[name].group, self._device)
        self._paired.update(new)

    def follow_timeout(self) -> None:
        """Give every group the parent's time-out, if the user has changed that. Local."""
        if (timeout := compat.timeout_of(self._live_parent(), self._device)) != self._timeout:
            self._timeout = timeout
            for made in self._made.values():
                made.set_timeout(timeout)

    def destroy(self, names: Iterable[str] | None = None) -> None:
        """These groups or all, the newest first."""
        doomed = set(self._specs if names is None else names)
        for name in [name for name in reversed(self._specs) if name in doomed]:
            del self._specs[name]
            if made := self._made.pop(name, None):
                self._paired.discard(name)
                made.close()

    def __contains__(self, name: str) -> bool:
        return name in self._specs

    def __getitem__(self, name: str) -> Communicator:
        if self.index(name) is None:
            raise KeyError(f"rank {self._rank} is not in the group {name!r}")
        if self._is_parent(self._specs[name]):  # not kept, so that the parent can be freed
            return Communicator(self._live_parent(), self._device, self._timeout)
        return self._made[name]

    def ranks(self, name: str) -> tuple[int, ...]:
        return self._specs[name].ranks

    def size(self, name: str) -> int:
        return len(self.ranks(name))

    def index(self, name: str) -> int | None:
        """This rank's place in the group; None if it is no member."""
        ranks = self.ranks(name)
        return ranks.index(self._rank) if self._rank in ranks else None

    def _check(self, spec: GroupSpec, existing: GroupSpec | None) -> None:
        if existing not in (None, spec):
            raise ValueError(f"the name {spec.name!r} is taken by {existing}")
        if not spec.ranks or len(set(spec.ranks) & set(range(self._size))) < len(spec.ranks):
            raise ValueError(f"{spec} needs distinct ranks from 0 to {self._size - 1}")

    def _is_parent(self, spec: GroupSpec) -> bool:
        shared = spec.kind is Kind.SHARED or (spec.kind is Kind.SEPARATE and self._device != _CPU)
        return shared and spec.ranks == tuple(range(self._size))

    def _live_parent(self) -> dist.ProcessGroup:
        if (parent := self._parent()) is None:
            raise GroupError("the process group has been destroyed")
        return parent

    def _connect(self, specs: list[GroupSpec]) -> None:
        parent = self._live_parent()
        wanted = {s.name: (s.ranks, _CPU if s.kind is Kind.HOST else self._device) for s in specs}
        for name, group in connect(Peers(parent, self._device), wanted, self._timeout).items():
            self._made[name] = Communicator(group, wanted[name][1], self._timeout)
        if self._device.type == "cuda" and not self._ends_with_parent:  # Gloo needs no shutdown
            self._ends_with_parent = True
            compat.end_with(parent, self._end)

    def _end(self, abort: bool) -> None:
        """End every group along with the parent. An abort waits for no other rank."""
        if abort:
            for made in reversed(self._made.values()):
                made.group.abort()
            self._made.clear()
        self.destroy()
