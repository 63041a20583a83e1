"""Learning how much room packed messages need, and whether packing is worth it.

NCCL must know a message's length before its data exists, and a host that waited for the data would
hold up backward. So on a GPU each message is sent with the room that earlier steps suggest. The
host reads all outcomes once, at the end of backward, and sends again the chunks that overflowed.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import islice

import torch
from torch import Tensor

from ...encodings import DamagedMessageError, Outcome
from ..pipeline import Wait, wait_for

_REMEMBERED_STEPS = _STEPS_BETWEEN_CHECKS = 16
_HEADROOM = 1.02
_SPARE_BYTES = 512  # for a small chunk, whose size varies more
_REST_STEPS = 100
_MOST_DEBT = 2.0  # steps' worth of raw bytes, so that any 100 steps send at most 1.02 times those


Rooms = list[list[float] | None]
"""For each chunk, the room for its terms and for its sums; or None, for exact lengths."""


class Lengths:
    """What one buffer's chunks have needed. It is the same on every rank, as its inputs are."""

    def __init__(self, break_even: float) -> None:
        """Above a share of ``break_even`` of the values' bytes, packing is not worth its time."""
        self.wants_outcomes = True
        """Whether ``learn`` must be given those of this step."""
        self._break_even, self._steps, self._rest_steps = break_even, 0, 0
        self._needs: dict[int, list[deque[float]]] = defaultdict(lambda: [_recent(), _recent()])
        self._totals = deque[float](maxlen=2)
        self._debt = 0.0
        """The most that any run of steps up to now has sent beyond the raw bytes, in steps."""
        self._weights: list[float] = []
        self._rooms: Rooms = []

    def next_step(self, most_bytes: Sequence[int], raw_bytes: int, is_exact: bool) -> Rooms:
        """Return nothing if this step is to go raw.

        ``most_bytes`` has the size of each chunk's longest messages, of which a room is a share.
        """
        self._weights = [size_bytes / raw_bytes for size_bytes in most_bytes]
        growth, is_useless = sum(self._weights), min(self._totals, default=0) > self._break_even
        # At worst, a step sends nearly all that it can need, overflows, and sends all of it again.
        if (is_useless or self._debt + 2 * growth - 1 > _MOST_DEBT) and not self._rest_steps:
            self._steps, self._rest_steps, self._debt = 0, _REST_STEPS, 0.0
            self._needs.clear()
            self._totals.clear()
        if self._rest_steps:
            self._rest_steps -= 1
            return []
        is_harmless = is_exact and growth < 1 + _MOST_DEBT / _REST_STEPS
        self.wants_outcomes = not (is_harmless and self._steps % _STEPS_BETWEEN_CHECKS)
        self._steps += 1
        self._rooms = [
            None if is_exact else [_room(needs, size_bytes) for needs in self._needs[chunk]]
            for chunk, size_bytes in enumerate(most_bytes)
        ]
        return self._rooms

    def learn(self, outcomes: Sequence[Outcome]) -> None:
        """Take in the outcome of each of the step's chunks."""
        needed = sent = 0.0
        for chunk, outcome in enumerate(outcomes):
            if outcome.damaged:
                raise DamagedMessageError
            hops, room = [hop for hop in range(2) if outcome[hop]], self._rooms[chunk] or outcome
            for hop in hops:
                self._needs[chunk][hop].append(outcome[hop])
                needed += self._weights[chunk] * outcome[hop] / len(hops)
                sent += self._weights[chunk] * (room[hop] + outcome.overflowed) / len(hops)
        self._totals.append(needed)
        self._debt = max(0.0, self._debt + sent - 1)


def _recent() -> deque[float]:
    return deque(maxlen=_REMEMBERED_STEPS)


def _room(needs: deque[float], most_bytes: int) -> float:
    """Return a share for the next step, which is no less than the last one needed."""
    if not needs:
        return 1.0
    ranked = sorted(needs, reverse=True)
    # The room that would have sent least, resending included. A rare spike is cheaper to resend.
    _, cheapest = min((need + i / len(ranked), need) for i, need in enumerate(ranked))
    # Where sizes scatter, as with the rows of a table, the next may be as far above that again.
    expected = max(needs[-1], 2 * cheapest - ranked[len(ranked) // 2])
    return min(1.0, expected * _HEADROOM + _SPARE_BYTES / most_bytes)


class Outcomes:
    """Brings the outcomes of all of a step's chunks to the host at once, with one wait."""

    def __init__(self) -> None:
        self._unread: list[tuple[Wait, Tensor, list[Outcome]]] = []
        self._on_device = self._on_host = torch.empty(0, device="cpu")

    def add(self, wait: Wait, rows: Tensor) -> list[Outcome]:
        """Return a list that ``read`` fills with the ``rows``, once ``wait`` has returned."""
        found: list[Outcome] = []
        self._unread.append((wait, rows, found))
        return found

    def read(self) -> None:
        if not self._unread:
            return
        (waits, parts, lists), self._unread = zip(*self._unread, strict=True), []
        wait_for(waits)
        if len(self._on_host) != (count := sum(map(len, parts))):
            self._on_device = parts[0].new_empty(count, len(Outcome._fields))
            self._on_host = torch.empty_like(self._on_device, device="cpu", pin_memory=True)
        self._on_host.copy_(torch.cat(parts, out=self._on_device), non_blocking=True)
        torch.cuda.current_stream(self._on_device.device).synchronize()
        outcomes = map(Outcome._make, self._on_host.tolist())
        for found, part in zip(lists, parts, strict=True):
            found.extend(islice(outcomes, len(part)))
