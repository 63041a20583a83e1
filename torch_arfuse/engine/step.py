"""One step's sending, from its first stage to the reduced gradients. This is a bucket's life:

1. Backward fills the bucket, and DDP hands it to the comm hook, which calls ``Step.take``.
2. Each stage whose turn has come is run, in one order on every rank. A stage starts a transfer,
   and does not wait for it.
3. At the end of backward, just before DDP's own callback, ``Step.end`` runs the stages that must
   hear from other ranks first, and confirms every transfer, which resends whatever did not fit.
   It then waits for the groups in order, and hands each bucket back.

Nothing before ``Step.end`` waits for another rank, which may itself be waiting for this one in a
collective of the user's. No Python runs on the backend's threads, and on CUDA it is streams that
wait.
"""

from collections import deque
from collections.abc import Callable, Container, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import Protocol

from torch import Tensor
from torch.futures import Future

from .. import compat
from ..comm import Transfer
from ..payloads import LAST, Payload, Turn
from ..payloads.payload import Stages

Queue = Sequence[tuple[Turn, int, Payload]]
"""Each turn, with the number and the payload of its group."""


class Listener(Protocol):
    def compute_ended(self) -> None: ...

    def launched(self, group: int, label: str, transfer: Transfer) -> None: ...

    def holding_up(self) -> AbstractContextManager[None]:
        """Surrounds the sending and waiting that hold backward up from its last bucket on."""

    def collected(self) -> None: ...


def queue_of(payloads: Sequence[Payload]) -> Queue:
    turns = [(t, index, p) for index, p in enumerate(payloads) for t in p.turns(index)]
    return sorted(turns, key=lambda entry: (entry[0].bucket, not entry[0].label))


class Step:
    """Holds all that belongs to one step, and is dropped with it."""

    def __init__(
        self,
        queue: Queue,
        divisor: Callable[[], int],
        launch_points: Container[int] | None,
        listener: Listener | None,
    ) -> None:
        """Given ``launch_points``, stages start only at those buckets and at the last one."""
        self.queue, self._divisor = deque(queue), divisor
        self._launch_points, self._listener = launch_points, listener
        self._released = 0
        """The number of buckets whose stages may start."""
        self._buckets: list[Tensor] = []
        self._results: list[Future[Tensor]] = []
        self._running: dict[int, Stages] = {}
        self._transfers: list[Transfer] = []
        self.taken = 0
        """The number of buckets so far. Their own indices are wrong in a static first step."""
        self.has_ended = False

    def take(self, bucket: Tensor, is_last: bool) -> Future[Tensor]:
        """Take DDP's next bucket, and return the future of its result."""
        if is_last or self._launch_points is None or self.taken in self._launch_points:
            self._released = self.taken + 1
        self.taken += 1
        self._buckets.append(bucket)
        self._results.append(Future())
        if is_last and self._listener:
            self._listener.compute_ended()
        with self._holding_up() if is_last else nullcontext():
            self.advance()
        return self._results[-1]

    def advance(self) -> None:
        """Run the stages whose turn has come."""
        while self.queue and self._is_due(self.queue[0][0]):
            turn, group, payload = self.queue.popleft()
            if group not in self._running:
                bucket = partial(self._buckets.__getitem__, group)
                self._running[group] = payload.send(bucket, self._factor)
            with compat.label(f"send {turn.label or f'group {group}'}"):
                transfer = next(self._running[group])
            if transfer:
                self._transfers.append(transfer)
                if self._listener:
                    self._listener.launched(group, turn.label, transfer)

    def end(self) -> None:
        """Send the rest, wait for it all, and hand the buckets back."""
        self.has_ended = True
        with self._holding_up():
            self.advance()
            while self._transfers:
                self._transfers.pop(0).confirm()
            with compat.label("wait for groups"):
                for group in range(self.taken):
                    next(self._running.pop(group), None)
            self.hand_back()
        self._buckets = []  # new ones may be made before backward ends
        if self._listener:
            self._listener.collected()

    def hand_back(self) -> None:
        """Complete DDP's futures, with the buckets as they are now."""
        for result, bucket in zip(self._results, self._buckets, strict=False):
            result.set_result(bucket)
        self._results = []

    def _holding_up(self) -> AbstractContextManager[None]:
        return self._listener.holding_up() if self._listener else nullcontext()

    @cached_property
    def _factor(self) -> float:
        return 1 / self._divisor()

    def _is_due(self, turn: Turn) -> bool:
        if self.has_ended or turn.bucket < self._released:
            return True
        return self._launch_points is None and turn.bucket != LAST and turn.is_ready()
