"""Named groups inside one parent group, after MindSpore's group manager.

torch does not list them. Making them therefore takes only the parent's ranks, where ``new_group``
takes the whole job, and leaves the names that torch gives to later groups as they were.
"""

import enum
import uuid
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from ... import compat
from ..log import one_line
from ..peers import Peers
from .communicator import Communicator

_CONNECT_TIMEOUT = timedelta(seconds=30)
_CPU = torch.device("cpu")


class GroupError(RuntimeError):
    """Raised on every rank."""


class Kind(enum.Enum):
    SHARED = enum.auto()
    """If it has every rank, it is the parent itself."""
    SEPARATE = enum.auto()
    """Its messages never queue behind the parent's."""
    HOST = enum.auto()
    """The same, on Gloo for tensors in host memory."""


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

    def destroy(self, names: Iterable[str] | None = None) -> None:
        """These groups or all, the newest first."""
        doomed = set(self._specs if names is None else names)
        for name in [name for name in reversed(self._specs) if name in doomed]:
            del self._specs[name]
            if made := self._made.pop(name, None):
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
        return spec.kind is Kind.SHARED and spec.ranks == tuple(range(self._size))

    def _live_parent(self) -> dist.ProcessGroup:
        if (parent := self._parent()) is None:
            raise GroupError("the process group has been destroyed")
        return parent

    def _connect(self, specs: list[GroupSpec]) -> None:
        peers = Peers(self._live_parent(), self._device)
        prefix = peers.broadcast(f"torch_arfuse/{uuid.uuid4().hex}")
        own, fault = [spec for spec in specs if self._rank in spec.ranks], ""
        for spec in own:
            device = _CPU if spec.kind is Kind.HOST else self._device
            try:
                group = compat.private_group(
                    peers.group,
                    f"{prefix}/{spec.name}",
                    spec.ranks,
                    device,
                    min(_CONNECT_TIMEOUT, self._timeout) if device == _CPU else self._timeout,
                )
                self._made[spec.name] = Communicator(group, device, self._timeout)
            except Exception as error:
                advice = "; set GLOO_SOCKET_IFNAME" if device == _CPU else ""
                fault = f"the group {spec.name!r} could not connect{advice} ({one_line(error)})"
                break
        if fault := max(peers.gather(fault)):
            raise GroupError(fault)
        for spec in own:  # NCCL connects on first use, which must be by all members
            if spec.kind is not Kind.HOST and self._device != _CPU:
                self._made[spec.name].all_reduce(torch.zeros(1, device=self._device))()
