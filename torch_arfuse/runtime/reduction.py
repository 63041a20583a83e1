"""The buckets that a DDP has right now, and the hook on them."""

import ctypes
from collections.abc import Callable, Sequence

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from .. import compat
from ..compat import Buckets, DdpInternals
from ..config import Config
from ..planning import FLAT, ROWS, Group
from ..trace import Recorder
from .groups import Lease
from .hook import GroupHook
from .routes import Route, Routes
from .routes.rows import RowSender
from .sender import Sender, WholeSender
from .sharded import Sharding
from .tables.watch import Watch
from .weak import weakly


class Reduction:
    """Starts on DDP's own reducer. Changing buckets is local; all ranks must do it at one step."""

    def __init__(
        self,
        internals: DdpInternals,
        lease: Lease,
        routes: Routes,
        config: Config,
        after_backward: Callable[[], None],
    ) -> None:
        self._internals = internals
        self._peers = lease.peers
        self._after_backward = after_backward
        self._index = {name: index for index, name in enumerate(internals.names)}
        self._index_of_id = {id(p): index for index, p in enumerate(internals.parameters)}
        self.views: bool = config.bucket_views or internals.ddp.gradient_as_bucket_view
        self._buckets: Buckets | None = None
        """None on DDP's own reducer."""
        self._checked: dict[int, int] = {}
        """The address of each bucket that has been read back."""
        self._pending: Sequence[Group] | None = None
        self._step_is_open = False
        self.routes = routes
        self._wire_dtype = config.wire_dtype
        self._forced = config.route
        self._groups: Sequence[Group] = ()
        self._senders: dict[int, Sender] = {}
        self.host_group = lease.host_group
        """A collective the first time."""
        self.hook = GroupHook(weakly(self._divisor))
        self.tables = Watch(dict(zip(internals.names, internals.parameters, strict=True)))
        self.sharding: Sharding | None = None
        self.recorder: Recorder | None = None
        internals.register(self._on_bucket)

    @property
    def has_own_buckets(self) -> bool:
        return self._buckets is not None or self._pending is not None

    def use(self, groups: Sequence[Group]) -> None:
        """Make DDP's buckets these groups at the next forward.

        By then ``zero_grad`` and the backend have let go of the old buckets, so the two sets do
        not take memory side by side.
        """
        self._pending = groups

    def install_pending(self) -> None:
        if (groups := self._pending) is None:
            return
        self._pending = None
        buckets = [[self._index[name] for name in group.params] for group in groups]
        if buckets != self._buckets:
            self._install(buckets)
        if groups != self._groups:
            self._groups = groups
            self._use_row_senders()

    def forget_failed_step(self) -> bool:
        """Drop what a backward that raised has left behind, and say whether there was any."""
        rebuilt = self._buckets is not None and self._internals.has_rebuilt
        if not (self._step_is_open or rebuilt) or compat.in_backward():
            return False
        self._step_is_open = False
        self.hook.forget_step()
        if self._buckets is not None:  # a reducer that is reset goes back to DDP's layout
            self._install(self._buckets)
            self._use_row_senders()
        return True

    def shard(self, sharding: Sharding) -> None:
        """From the next step, reduce-scatter every bucket that ``sharding`` wholly covers."""
        self.sharding = sharding
        self._senders = {i: s for i, s in self._senders.items() if isinstance(s, RowSender)}

    def sharded_names(self) -> set[str]:
        pairs = zip(self._internals.names, self._internals.parameters, strict=True)
        return {name for name, p in pairs if self.sharding and self.sharding.covers([p])}

    def _use_row_senders(self) -> None:
        tables = {i: group for i, group in enumerate(self._groups) if group.route == ROWS}
        self.tables.follow({g.params[0]: g.dense_part_before is not None for g in tables.values()})
        self._senders = {}
        dense_parts: dict[int, list[tuple[int, RowSender]]] = {}
        for index, group in tables.items():
            finder = self.tables.finders[group.params[0]]
            self._senders[index] = sender = RowSender(
                finder, self._peers, self.host_group(), self._carrier(), self._wire_dtype
            )
            if group.dense_part_before is not None:
                dense_parts.setdefault(group.dense_part_before, []).append((index, sender))
        self.hook.use(dense_parts)

    def _carrier(self) -> Route:
        """For the allreduces of the rows route: the route of the largest other group."""
        if self._forced in self.routes.open:
            return self.routes.open[self._forced]
        parameters = self._internals.parameters
        largest = max(
            (group for group in self._groups if group.route != ROWS),
            key=lambda group: sum(parameters[self._index[name]].nbytes for name in group.params),
            default=Group(()),
        )
        return self.routes.open[largest.route]

    def _new_sender(self, bucket: dist.GradBucket) -> Sender:
        if self.sharding and self.sharding.covers(bucket.parameters()):
            return self.sharding.sender(bucket.parameters(), self._wire_dtype)
        route = self._groups[bucket.index()].route if self._groups else FLAT
        return WholeSender(self.routes.open[route], self._wire_dtype)

    def take_step(self) -> bool:
        """Whether the buckets were sent since the last call."""
        sent, self._step_is_open = self._step_is_open, False
        return sent

    def _install(self, buckets: Buckets) -> None:
        self._buckets, self._checked, self._senders = buckets, {}, {}
        if self._peers.device.type == "cpu":
            _return_free_memory()
        self._internals.set_buckets(buckets, self.views, self._on_bucket)

    def _on_bucket(self, bucket: dist.GradBucket) -> Future[Tensor]:
        index = bucket.index()
        self._step_is_open = True
        self._check(bucket)
        self.hook.collect_at_once = self._buckets is None and self._internals.static_graph
        if index not in self._senders or self._buckets is None:  # DDP rebuilds its own buckets
            self._senders[index] = self._new_sender(bucket)
        if self._groups:
            self.tables.before_send(self._groups[index].params)
        if bucket.is_last() and self.recorder:
            self.recorder.mark_compute_end()
        return self.hook.send(bucket, self._senders[index], self._after_backward)

    def _divisor(self) -> int:
        if self._internals.divides_by_active_ranks:  # DDP knows the count, but tells no hook
            return self._peers.count(compat.in_backward())
        return self._peers.size

    def _check(self, bucket: dist.GradBucket) -> None:
        """Read each bucket back on its first use."""
        index, buffer = bucket.index(), bucket.buffer()
        if (
            self._buckets is None
            or buffer.is_sparse
            or self._checked.get(index) == buffer.data_ptr()
        ):
            return
        self._checked[index] = buffer.data_ptr()
        if [self._index_of_id[id(p)] for p in bucket.parameters()] != self._buckets[index]:
            raise RuntimeError(f"DDP's bucket {bucket.index()} is not the group that was planned")


def _return_free_memory() -> None:
    """glibc maps large buckets afresh while it keeps the freed activations, which adds the two."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
