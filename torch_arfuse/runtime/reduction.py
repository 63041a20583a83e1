"""The buckets that a DDP has right now, and the hook on them."""

import ctypes
from collections.abc import Callable, Iterable, Sequence

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from .. import compat
from ..compat import Buckets, DdpInternals
from ..config import Config
from ..planning import FLAT, ROWS, Group, Layout
from ..trace import Recorder
from .groups import Lease
from .hook import GroupHook
from .log import logger
from .routes import Route, Routes
from .routes.rows import RowSender
from .sender import Sender, WholeSender
from .sharded import Sharding
from .tables.watch import Watch
from .views import BucketViews, any_gradient_held, gradients_defined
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
        self._dense = [
            p for p, s in zip(internals.parameters, internals.sparse, strict=True) if not s
        ]
        self._asked_for_views: bool = internals.ddp.gradient_as_bucket_view
        self._guarded_views = config.bucket_views and not self._asked_for_views
        self._views: BucketViews | None = None
        self._buckets: Buckets | None = None
        """None on DDP's own reducer."""
        self._read_back: Buckets = []
        self._sent = False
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
    def gradients_are_views(self) -> bool:
        return self._asked_for_views or self._views is not None

    @property
    def has_own_buckets(self) -> bool:
        return self._buckets is not None

    def ddp_layout(self, ready: Iterable[str]) -> Layout:
        """The layout that DDP would keep. Ask after a backward, then call ``use``."""
        if self._buckets is None and not self._internals.static_graph:
            buckets = self._internals.rebuilt_buckets() or self._read_back
        else:
            order = [self._index[name] for name in dict.fromkeys((*ready, *self._index))]
            buckets = self._internals.buckets_for(order)
        return tuple(tuple(self._internals.names[index] for index in bucket) for bucket in buckets)

    def use(self, groups: Sequence[Group]) -> None:
        """Make DDP's buckets these groups."""
        buckets = [[self._index[name] for name in group.params] for group in groups]
        if buckets != self._buckets:
            if self._views.held() if self._views else any_gradient_held(self._watched()):
                self._stop_using_views()
            self._install(buckets)
        if groups != self._groups:
            self._groups = groups
            self._use_row_senders()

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

    def guard_views(self) -> bool:
        """Go over to copies if something holds a gradient. True if that replaced the reducer."""
        if self._buckets is None or self._views is None or not self._views.held():
            return False
        self._stop_using_views()
        self._install(self._buckets)
        return True

    def take_step(self) -> bool:
        """Whether the buckets were sent since the last call."""
        sent, self._sent = self._sent, False
        return sent

    def _watched(self) -> list[Tensor]:
        return self._dense if self._guarded_views else []

    def _stop_using_views(self) -> None:
        self._guarded_views = False
        logger.debug("rank %d: a gradient is held elsewhere, so using copies", self._peers.rank)

    def _install(self, buckets: Buckets) -> None:
        internals = self._internals
        self._views = None  # so that each old bucket is freed as soon as its gradients have moved
        self._buckets, self._read_back = buckets, []
        if self._peers.device.type == "cpu":
            _return_free_memory()
        with gradients_defined(self._watched()):
            views = self._guarded_views or self._asked_for_views
            internals.set_buckets(buckets, views, self._on_bucket)
            if self._guarded_views:
                self._views = BucketViews(internals.parameters, internals.sparse, buckets)

    def _on_bucket(self, bucket: dist.GradBucket) -> Future[Tensor]:
        index = bucket.index()
        if index == 0 and self._buckets is None:
            self._read_back = []
        if index == len(self._read_back):
            self._check(bucket)
        self.hook.collect_at_once = self._buckets is None and self._internals.static_graph
        if index not in self._senders or self._buckets is None:  # DDP rebuilds its own buckets
            self._senders[index] = self._new_sender(bucket)
        if self._views and compat.in_backward():
            self._views.before_send(index, bucket.buffer())
        if self._groups:
            self.tables.before_send(self._groups[index].params)
        if bucket.is_last():
            self._sent = True
            if self.recorder:
                self.recorder.mark_compute_end()
        return self.hook.send(bucket, self._senders[index], self._after_backward)

    def _divisor(self) -> int:
        if self._internals.divides_by_active_ranks:  # DDP knows the count, but tells no hook
            return self._peers.count(compat.in_backward())
        return self._peers.size

    def _check(self, bucket: dist.GradBucket) -> None:
        """Read each bucket back on its first use."""
        found = [self._index_of_id[id(parameter)] for parameter in bucket.parameters()]
        self._read_back.append(found)
        if self._buckets is not None and found != self._buckets[bucket.index()]:
            raise RuntimeError(f"DDP's bucket {bucket.index()} is not the group that was planned")


def _return_free_memory() -> None:
    """glibc maps large buckets afresh while it keeps the freed activations, which adds the two."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
