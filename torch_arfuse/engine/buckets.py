"""The buckets that a DDP has right now, and the comm hook on them if they need one."""

import ctypes
import enum
import time
from collections.abc import Callable, Sequence

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from .. import compat
from ..comm import Routes
from ..comm.groups import Lease
from ..compat import Buckets, DdpInternals, ReducerProgress
from ..payloads import PAYLOADS, Dense, Payload, PayloadKind, Turn, Wrapped
from ..planning import Group, Layout
from ..weak import weakly
from .launch_points import launch_points
from .step import Listener, Queue, Step, queue_of

_RELEASE_S = 2e-3  # for Gloo's threads, which need the GIL to let go of the old buckets


class Mode(enum.Enum):
    """How steps run. It is the same on every rank."""

    QUIET = enum.auto()
    """Through the hook, which sends nothing until backward has ended."""
    WATCHED = enum.auto()
    """Through the hook, which tells the listener of each transfer."""
    TRIED = enum.auto()
    """As if settled, but the end of each step is announced even if there is no hook."""
    SETTLED = enum.auto()
    """On the reducer alone, if that can send the groups and this rank has no listener."""


class Engine:
    """Starts on DDP's own reducer. Changing buckets is local; all ranks must do it at one step."""

    def __init__(
        self,
        internals: DdpInternals,
        progress: ReducerProgress,
        lease: Lease,
        routes: Routes,
        views: bool,
        same_backward: bool,
        after_backward: Callable[[], None],
    ) -> None:
        self._internals, self._peers, self._after_backward = internals, lease.peers, after_backward
        self.views = views or internals.views
        self._same_backward = same_backward
        self.stock_layout: list[tuple[str, ...]] = []
        """The buckets of the latest step on DDP's own reducer."""
        parameters = dict(zip(internals.names, internals.parameters, strict=True))
        self.model = Wrapped(parameters, lease, routes, weakly(self._advance))
        self.kinds: dict[str, PayloadKind] = {n: kind(self.model) for n, kind in PAYLOADS.items()}
        self.listener: Listener | None = None
        self._index = {name: index for index, name in enumerate(internals.names)}
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        self._groups: Sequence[Group] = ()
        """Empty on DDP's own reducer."""
        self._pending: Sequence[Group] | None = None
        self._mode = Mode.QUIET
        self._is_hooked, self._needs_hook, self._is_stale = False, True, False
        self._ddp_layout: Layout = ()
        self._launch_points: frozenset[int] | None = None
        self._progress = progress
        self._queue: Queue = ()
        self._checked: dict[int, int] = {}
        """The address of each bucket that has been read back."""
        self._step: Step | None = None
        self._untaken = 0
        """The number of parameters whose buckets the step has yet to take."""
        self._hook()

    @property
    def has_own_buckets(self) -> bool:
        return bool(self._groups or self._pending)

    @property
    def launches_like_ddp(self) -> bool:
        """Whether sending must keep to DDP's ``launch_points``."""
        return not (self._same_backward or self.model.routes.flat.is_apart)

    def keep_to(self, ddp_layout: Layout) -> None:
        """Learn where DDP would launch. Till then, only the last bucket is known to be safe."""
        self._ddp_layout, self._is_stale = ddp_layout, bool(self._groups)

    def use(self, groups: Sequence[Group] | None, mode: Mode) -> None:
        """Run the coming steps on these groups, or with None on the present ones.

        The buckets change at the next forward. By then ``zero_grad`` and the backend have let go
        of the old ones, so the two sets do not take memory side by side.
        """
        self._pending, self._mode = groups or self._pending, mode
        # On both sides of a trial, so that both pay for it.
        self._progress.announce(weakly(self._after_reducer) if mode is Mode.TRIED else None)
        if mode in (Mode.QUIET, Mode.WATCHED):
            self._hook()

    def install_pending(self, keep_hook: bool = False) -> None:
        """Get the reducer ready for a step. Only a new reducer can be rid of the hook."""
        groups, self._pending = self._pending or self._groups, None
        # A reducer sends on the process group that it was built with.
        moved = bool(groups) and self._internals.group is not self.model.routes.flat.group
        if moved or self._is_stale or (groups is not self._groups and groups != self._groups):
            moved |= [g.params for g in groups] != [g.params for g in self._groups]
            self._groups = groups
            self._make_payloads()
        wanted = self._wants_hook
        if moved or (self._is_hooked and not (wanted or keep_hook)):
            self._install_buckets()
        if wanted:
            self._hook()

    def add_kind(self, name: str, kind: PayloadKind) -> None:
        """From the next step on, let ``kind`` send the groups that are of no other kind."""
        self.kinds[name], self._needs_hook = kind, True
        self._hook()
        # The payloads that the plan names are kept, because they may be watching this step.
        kept = {index: payload for _, index, payload in self._queue if self._groups[index].payload}
        groups = enumerate(self._groups)
        self._queue = queue_of([kept.get(i) or self._payload_for(group) for i, group in groups])

    def after_forward(self, output: object) -> None:
        for kind in self.kinds.values() if self._is_hooked else ():
            kind.after_forward(output)

    def end_step(self) -> None:
        if self._step and self._step.taken and not self._step.has_ended:  # this rank has joined
            self._step.end()
        self._step = None
        self._progress.poll()

    def forget_failed_step(self) -> bool:
        """Drop what a backward that raised has left behind, and say whether there was any."""
        has_buckets = self._step and self._step.taken
        if not (has_buckets or (self._groups and self._internals.has_rebuilt)):
            return False
        if compat.in_backward():
            return False
        self._step = None
        self.model.routes.forget_step()
        if self._groups:  # a reducer that has been reset goes back to DDP's layout
            self._install_buckets()
            self._make_payloads()
            self.install_pending()
        return True

    @property
    def _wants_hook(self) -> bool:
        if self._needs_hook or self._mode in (Mode.QUIET, Mode.WATCHED):
            return True
        return self._mode is Mode.SETTLED and self.listener is not None

    def _hook(self) -> None:
        if not self._is_hooked:
            self._internals.register(self._on_bucket)
        self._is_hooked = True

    def _after_reducer(self) -> None:
        if not self._is_hooked:
            self._after_backward()

    def _install_buckets(self) -> None:
        self._checked, self._is_hooked = {}, False
        if self._peers.device.type == "cpu":
            _return_free_memory()
        buckets: Buckets = [[self._index[name] for name in g.params] for g in self._groups]
        group, is_timed = self.model.routes.flat.group, self._mode is Mode.WATCHED
        self._internals.set_buckets(buckets, self.views, group, is_timed)
        self._progress.poll()

    def _make_payloads(self) -> None:
        for kind in self.kinds.values():
            kind.reset()
        self._is_stale = False
        self._step, self._queue = None, queue_of(list(map(self._payload_for, self._groups)))
        self._launch_points, is_held = None, False
        if self.launches_like_ddp:
            self._launch_points = launch_points(self._groups, self._ddp_layout or [self._index])
            is_held = len(self._launch_points) < len(self._groups)
        is_plain = self.kinds.keys() == PAYLOADS.keys() and not self.model.routes.narrows
        self._needs_hook = is_held or not is_plain or any(g.choices for g in self._groups)

    def _payload_for(self, group: Group) -> Payload:
        for kind in self.kinds.values():
            if payload := kind.payload(group):
                return payload
        return Dense(self.model.routes.new(group.path, group.encoding))

    def _current_step(self) -> Step:
        if self._step is None:
            points = () if self._mode is Mode.QUIET else self._launch_points
            self._step = Step(self._queue, weakly(self._divisor), points, self.listener)
        return self._step

    def _advance(self) -> None:
        self._current_step().advance()

    def _on_bucket(self, bucket: dist.GradBucket) -> Future[Tensor]:
        step = self._current_step()
        if self._groups:
            group = self._groups[step.taken]
            self._check(bucket, step.taken)
            for kind in self.kinds.values():
                kind.before_send(group.params)
        else:
            group = Group(self._params(bucket))
            self.stock_layout[step.taken :] = [group.params]
            step.queue.append((Turn(step.taken), step.taken, self._payload_for(group)))
        self._untaken = (self._untaken if step.taken else len(self._index)) - len(group.params)
        result = step.take(bucket.buffer(), is_last=not self._untaken)
        if not self._untaken:
            self._after_last_bucket(step)
        return result

    def _after_last_bucket(self, step: Step) -> None:
        if not compat.in_backward():
            # This rank has joined, and has no use for the sums. It goes on when it has matched
            # all that DDP sends after the last bucket, as the others do.
            step.hand_back()
            return
        if self._internals.handle.waits_at_once:
            step.end()
        else:
            compat.before_reducers_wait(self._internals.number, step.end)
        compat.after_reducers_wait(self._internals.number, self._after_backward)

    def _divisor(self) -> int:
        return self._internals.handle.active_ranks() or self._peers.size

    def _params(self, bucket: dist.GradBucket) -> tuple[str, ...]:
        return tuple(self._names[id(parameter)] for parameter in bucket.parameters())

    def _check(self, bucket: dist.GradBucket, index: int) -> None:
        """Read each bucket back on its first use."""
        buffer = bucket.buffer()
        if buffer.is_sparse or self._checked.get(index) == buffer.data_ptr():
            return
        self._checked[index] = buffer.data_ptr()
        if self._params(bucket) != self._groups[index].params:
            raise RuntimeError(f"DDP's bucket {index} is not the group that was planned")


def _return_free_memory() -> None:
    """glibc maps large buckets afresh while it keeps the freed activations, which adds the two."""
    time.sleep(_RELEASE_S)
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
