"""The buckets that a DDP has right now, and the comm hook on them."""

import ctypes
import time
from collections.abc import Callable, Sequence

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from .. import compat
from ..comm import Routes
from ..comm.groups import Lease
from ..compat import Buckets, DdpInternals
from ..payloads import PAYLOADS, Dense, Model, Payload, PayloadKind, Turn
from ..planning import Group
from ..weak import weakly
from .step import Listener, Queue, Step, queue_of

_RELEASE_S = 2e-3  # for Gloo's threads, which need the GIL to let go of the old buckets


class Engine:
    """Starts on DDP's own reducer. Changing buckets is local; all ranks must do it at one step."""

    def __init__(
        self,
        internals: DdpInternals,
        lease: Lease,
        routes: Routes,
        views: bool,
        after_backward: Callable[[], None],
    ) -> None:
        self._internals, self._peers, self._after_backward = internals, lease.peers, after_backward
        self.views: bool = views or internals.ddp.gradient_as_bucket_view
        parameters = dict(zip(internals.names, internals.parameters, strict=True))
        self.model = Model(parameters, lease, routes, weakly(self._advance))
        self.kinds: dict[str, PayloadKind] = {n: kind(self.model) for n, kind in PAYLOADS.items()}
        self.listener: Listener | None = None
        self._index = {name: index for index, name in enumerate(internals.names)}
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        self._groups: Sequence[Group] = ()
        """Empty on DDP's own reducer."""
        self._pending: Sequence[Group] | None = None
        self._quiet = False
        self._queue: Queue = ()
        self._checked: dict[int, int] = {}
        """The address of each bucket that has been read back."""
        self._step: Step | None = None
        internals.register(self._on_bucket)

    @property
    def has_own_buckets(self) -> bool:
        return bool(self._groups or self._pending)

    def use(self, groups: Sequence[Group] | None, quiet: bool = False) -> None:
        """Run the coming steps on these groups, or with None on the present ones.

        The buckets change at the next forward. By then ``zero_grad`` and the backend have let go
        of the old ones, so the two sets do not take memory side by side.
        """
        self._pending, self._quiet = groups or self._pending, quiet

    def install_pending(self) -> None:
        groups, self._pending = self._pending, None
        if groups and groups != self._groups:
            changed = [g.params for g in groups] != [g.params for g in self._groups]
            self._groups = groups
            if changed:
                self._install_buckets()
            self._make_payloads()

    def add_kind(self, name: str, kind: PayloadKind) -> None:
        """From the next step on, let ``kind`` send the groups that are of no other kind."""
        self.kinds[name] = kind
        # The payloads that the plan names are kept, because they may be watching this step.
        self._queue = [
            (
                turn,
                index,
                payload if self._groups[index].payload else self._payload_for(self._groups[index]),
            )
            for turn, index, payload in self._queue
        ]

    def after_forward(self, output: object) -> None:
        for kind in self.kinds.values():
            kind.after_forward(output)

    def end_step(self) -> bool:
        """Drop the step, and say whether DDP had handed over any bucket."""
        if not (self._step and self._step.has_buckets):
            return False
        self._step = None
        return True

    def forget_failed_step(self) -> bool:
        """Drop what a backward that raised has left behind, and say whether there was any."""
        if compat.in_backward():
            return False
        if not (self.end_step() or (self._groups and self._internals.has_rebuilt)):
            return False
        self.model.routes.forget_step()
        if self._groups:  # a reducer that has been reset goes back to DDP's layout
            self._install_buckets()
            self._make_payloads()
        return True

    def _install_buckets(self) -> None:
        self._checked = {}
        if self._peers.device.type == "cpu":
            _return_free_memory()
        buckets: Buckets = [[self._index[name] for name in g.params] for g in self._groups]
        self._internals.set_buckets(buckets, self.views, self._on_bucket)

    def _make_payloads(self) -> None:
        for kind in self.kinds.values():
            kind.reset()
        self._step, self._queue = None, queue_of(list(map(self._payload_for, self._groups)))

    def _payload_for(self, group: Group) -> Payload:
        for kind in self.kinds.values():
            if payload := kind.payload(group):
                return payload
        return Dense(self.model.routes.new(group.path, group.encoding))

    def _current_step(self) -> Step:
        if self._step is None:
            self._step = Step(self._queue, weakly(self._divisor), self._quiet, self.listener)
        return self._step

    def _advance(self) -> None:
        self._current_step().advance()

    def _on_bucket(self, bucket: dist.GradBucket) -> Future[Tensor]:
        step, index = self._current_step(), bucket.index()
        if self._groups:
            self._check(bucket)
            for kind in self.kinds.values():
                kind.before_send(self._groups[index].params)
        else:
            step.queue.append((Turn(index), index, self._payload_for(Group(self._params(bucket)))))
        result = step.take(bucket.buffer(), bucket.is_last())
        if bucket.is_last():
            self._finish(step)
        return result

    def _finish(self, step: Step) -> None:
        after_backward = self._after_backward
        # A rank that has joined has no backward. A static reducer's first step waits at once.
        if not compat.in_backward() or (self._internals.static_graph and not self._groups):
            step.collect()

        def finish() -> None:
            step.collect()
            compat.at_end_of_backward(after_backward)  # so that it follows DDP's own callback

        if compat.in_backward():
            compat.at_end_of_backward(finish)

    def _divisor(self) -> int:
        if self._internals.divides_by_active_ranks:  # DDP knows the count, but tells no hook
            return self._peers.count(compat.in_backward())
        return self._peers.size

    def _params(self, bucket: dist.GradBucket) -> tuple[str, ...]:
        return tuple(self._names[id(parameter)] for parameter in bucket.parameters())

    def _check(self, bucket: dist.GradBucket) -> None:
        """Read each bucket back on its first use."""
        index, buffer = bucket.index(), bucket.buffer()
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
