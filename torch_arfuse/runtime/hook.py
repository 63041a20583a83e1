"""The comm hook: the order in which buckets are sent and collected.

The hook launches on backward's stream. One callback at the end of backward, just before DDP's
own, waits for the groups in order on the caller's stream. So no Python runs on
the backend's threads, and on CUDA the host never waits for backward.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from .. import compat
from .routes.rows import RowSender
from .sender import Sender
from .weak import weakly

DenseParts = Mapping[int, Sequence[tuple[int, RowSender]]]
"""By bucket: the tied tables, with their own buckets, that send their dense part ahead of it."""


@dataclass
class _Transfer:
    sender: Sender
    bucket: Tensor
    result: Future[Tensor]


class GroupHook:
    def __init__(self, divisor: Callable[[], int]) -> None:
        self._divisor = divisor
        self._factor: float | None = None
        self._dense_parts: DenseParts = {}
        self._transfers: list[_Transfer] = []
        self._launched = 0
        self.hold = False
        """Launch nothing until the last bucket, so that backward can be timed undisturbed."""
        self.watch: Callable[[int, bool, Callable[[], object]], None] | None = None
        """Hears of each transfer: its group, whether it is a dense part, and what waits for it."""
        self.collect_at_once = False
        """For a static reducer, which in its first step waits right after the last bucket."""

    def use(self, dense_parts: DenseParts) -> None:
        self._dense_parts = dense_parts
        for senders in dense_parts.values():
            for _, sender in senders:
                sender.finder.when_dense_part_exists = weakly(self._send_dense_parts)

    def forget_step(self) -> None:
        self._transfers, self._factor, self._launched = [], None, 0

    def send(
        self, bucket: dist.GradBucket, sender: Sender, when_done: Callable[[], None]
    ) -> Future[Tensor]:
        """``when_done`` runs after DDP finishes backward."""
        transfer = _Transfer(sender, bucket.buffer(), Future())
        self._transfers.append(transfer)
        if self.hold and not bucket.is_last():
            return transfer.result
        for waiting in self._transfers[self._launched :]:
            self._send_dense_parts(overdue=True)
            with compat.label(f"send group {self._launched}"):
                waiting.sender.send(waiting.bucket, self._step_factor())
            self._report(self._launched, waiting.sender)
            self._launched += 1
        if not bucket.is_last():
            self._send_dense_parts()
            return transfer.result

        transfers, factor = self._transfers, self._step_factor()
        self.forget_step()
        # Here and not later: what DDP sends after the last bucket must follow on every rank.
        with compat.label("send rows"):
            for index, sent in enumerate(transfers):
                sent.sender.follow_up(sent.bucket, factor)
                self._report(index, sent.sender)

        if self.collect_at_once:
            _collect(transfers)
            transfers = []

        def finish() -> None:
            _collect(transfers)
            compat.at_end_of_backward(when_done)

        if compat.in_backward():
            compat.at_end_of_backward(finish)
        else:  # a rank that has joined sends zeros, with no backward around them
            _collect(transfers)
        return transfer.result

    def _send_dense_parts(self, overdue: bool = False) -> None:
        """Each has a fixed place among the buckets, and keeps it even if it does not exist yet."""
        for index, sender in self._dense_parts.get(self._launched, ()):
            if not (overdue or (sender.dense_part_is_due and not self.hold)):
                return
            with compat.label("send dense part"):
                sender.send_dense_part(self._step_factor())
            self._report(index, sender, dense_part=True)

    def _report(self, group: int, sender: Sender, dense_part: bool = False) -> None:
        wait, sender.launched = sender.launched, None
        if wait and self.watch:
            self.watch(group, dense_part, wait)

    def _step_factor(self) -> float:
        if self._factor is None:
            self._factor = 1 / self._divisor()
        return self._factor


def _collect(transfers: list[_Transfer]) -> None:
    with compat.label("wait for groups"):
        for transfer in transfers:
            transfer.sender.collect(transfer.bucket)
            transfer.result.set_result(transfer.bucket)
    transfers.clear()  # autograd keeps our callback, and new buckets may be made before it ends
