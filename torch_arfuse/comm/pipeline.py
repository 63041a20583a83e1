"""Running the hops of a path while backward goes on.

A path sends a chunk of values with a generator, which starts a hop and yields what waits for it.
"""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial

import torch

from .lanes import Lane, new_lane

Wait = Callable[[], object]
"""On CUDA the current stream waits, and the host does not."""
Hops = Iterator[Wait]

_CHUNKS_UNDER_WAY = 8  # each has its own buffers
_TAGS = range(16, 1024)


def wait_for(waits: Iterable[Wait]) -> None:
    for wait in waits:
        wait()


class Pipeline:
    """Models that share a process group share its pipeline, which keeps their hops in order.

    On the CPU, hop ``n`` of every chunk runs on thread ``n``. So the link always has the next chunk
    queued, and a collective that a path starts in a fixed hop starts in one order on every rank.
    On CUDA one stream runs all hops, which the caller launches at once.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._lanes: list[Lane] = []
        self._room = threading.Semaphore(_CHUNKS_UNDER_WAY)
        self._failure: Exception | None = None
        self._tags = itertools.cycle(_TAGS)

    def submit(self, start: Callable[[int], Hops]) -> Wait:
        """Run the hops of one chunk. ``start`` gets a tag that tells its messages from others."""
        hops, lane = start(next(self._tags)), self._lane(0)
        lane.follow_caller()
        if self._device.type == "cuda":
            return lane.submit(partial(wait_for, hops))
        done: Future[None] = Future()
        lane.submit(partial(self._advance, hops, 0, self._room.acquire, done))
        return done.result

    def close(self) -> None:
        for lane in self._lanes:
            lane.close()
        self._lanes, self._failure = [], None

    def _lane(self, number: int) -> Lane:
        if number == len(self._lanes):
            self._lanes.append(new_lane(self._device))
        return self._lanes[number]

    def _advance(self, hops: Hops, number: int, wait: Wait, done: Future[None]) -> None:
        try:
            if self._failure:  # the ranks are out of step
                raise self._failure
            wait()
            if (following := next(hops, None)) is not None:
                task = partial(self._advance, hops, number + 1, following, done)
                self._lane(number + 1).submit(task)
                return
            done.set_result(None)
        except Exception as error:
            self._failure = error
            done.set_exception(error)
        self._room.release()
