"""Cutting a buffer into chunks, and running their hops so that coding overlaps sending.

A collective on a chunk is a generator. It does its own work on the chunk, such as encoding it,
then yields a *hop*, and goes on when that hop has arrived.
"""

import itertools
import queue
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial

import torch
from torch import Tensor

from .lanes import Lane, new_lane

Wait = Callable[[], object]
"""On CUDA the current stream waits, and the host does not."""
Hop = Callable[[], Wait]
"""Starts one collective of the backend, or one batch of sends and receives."""
Hops = Iterator[Hop]
Start = Callable[["Slot"], Hops]

# Smaller chunks fill a pipeline sooner. Larger ones pay less latency, and take fewer launches.
_CHUNK_BYTES = {"cpu": (2**19, 2**21), "cuda": (2**22, 2**24)}
_FINE_CHUNKS = 8
_ALIGNMENT = 64  # elements, so that the slices of a chunk are equal and start on 16 bytes
_CPU_SLOTS, _CUDA_SLOTS = 8, 2
_TAGS = range(16, 1024)


def wait_for(waits: Iterable[Wait]) -> None:
    for wait in waits:
        wait()


def chunks_of(values: Tensor, ranks: int, finely: bool = False, sharers: int = 1) -> list[Tensor]:
    """Cut the last axis into nearly equal chunks: on a GPU into few, unless ``finely``.

    If several ``sharers`` each send one part of a chunk, it is so many times as large.
    """
    smallest, largest = _CHUNK_BYTES[values.device.type]
    wanted = min(_FINE_CHUNKS, values.nbytes // smallest) if finely or values.is_cpu else 1
    count = max(1, wanted, -(-values.nbytes // (largest * sharers)))
    if count == 1:
        return [values]
    unit = _ALIGNMENT * (ranks if values.ndim == 1 else 1)
    return list(values.split(max(1, -(-values.shape[-1] // (count * unit))) * unit, -1))


class Slot:
    """What a chunk has to itself while it is under way. Its buffers serve chunk after chunk."""

    def __init__(self, device: torch.device) -> None:
        self.tag = 0
        """Tells the chunk's sends and receives from those of others."""
        self._boxes = [torch.empty(0, dtype=torch.uint8, device=device)] * 2
        self._counters = torch.empty(0, dtype=torch.int32, device=device)

    def outbox(self, messages: int, size_bytes: int) -> Tensor:
        return self._box(0, messages, size_bytes)

    def inbox(self, messages: int, size_bytes: int) -> Tensor:
        return self._box(1, messages, size_bytes)

    def counters(self, messages: int) -> Tensor:
        """Return the zeros that a code needs to write so many messages."""
        if len(self._counters) < 2 + messages:
            self._counters = self._counters.new_zeros(2 + messages)
        return self._counters

    def _box(self, which: int, messages: int, size_bytes: int) -> Tensor:
        if len(self._boxes[which]) < messages * size_bytes:
            self._boxes[which] = self._boxes[which].new_empty(messages * size_bytes)
        return self._boxes[which].as_strided((messages, size_bytes), (size_bytes, 1))


class Pipeline:
    """Runs chunks in one order on every rank. Models that share a process group share one."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._runner: _OnStreams | _OnThreads | None = None

    def submit(self, chunks: Sequence[Start]) -> Wait:
        """Start each chunk's hops, after what the caller has done so far."""
        if self._runner is None:
            self._runner = (_OnStreams if self._device.type == "cuda" else _OnThreads)(self._device)
        return self._runner.submit(chunks)

    def close(self) -> None:
        """Free the threads and the buffers."""
        if isinstance(self._runner, _OnThreads):
            self._runner.close()
        self._runner = None


class _OnStreams:
    """Two chunks take turns, each on its own stream, so one is coded while the other travels.

    The caller launches everything at once. A stream's order makes it safe to reuse its buffers,
    however far the host runs ahead. The hops of the two chunks also follow one another on the
    device, because two NCCL communicators must never run at the same time.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._ready, self._arrived = device, torch.cuda.Event(), torch.cuda.Event()
        self._turns = deque(
            (torch.cuda.Stream(device, priority=-1), Slot(device)) for _ in range(_CUDA_SLOTS)
        )

    def submit(self, chunks: Sequence[Start]) -> Wait:
        caller, turns = torch.cuda.current_stream(self._device), []
        self._ready.record(caller)
        for _ in chunks:
            self._turns.rotate()
            turns.append(self._turns[0])
        for stream, _ in turns[:_CUDA_SLOTS]:
            stream.wait_event(self._ready)
        started = [(stream, go(slot)) for go, (stream, slot) in zip(chunks, turns, strict=True)]
        with torch.cuda.device(self._device):
            try:
                for first in range(0, len(chunks), _CUDA_SLOTS):
                    self._run(deque(started[first : first + _CUDA_SLOTS]))
            finally:
                torch.cuda.set_stream(caller)
        return partial(self._wait, [stream.record_event() for stream, _ in turns[:_CUDA_SLOTS]])

    def _wait(self, ends: Iterable[torch.cuda.Event]) -> None:
        for end in ends:
            torch.cuda.current_stream(self._device).wait_event(end)

    def _run(self, running: deque[tuple[torch.cuda.Stream, Hops]]) -> None:
        follows = False
        while running:
            stream, hops = running.popleft()
            torch.cuda.set_stream(stream)
            if hop := next(hops, None):
                if follows:
                    stream.wait_event(self._arrived)
                hop()()
                if follows := bool(running):
                    self._arrived.record(stream)
                running.append((stream, hops))


class _OnThreads:
    """Hop ``n`` of every chunk runs on thread ``n``.

    So the link always has the next chunk queued, and a collective that a path starts in a fixed hop
    starts in one order on every rank.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._lanes: list[Lane] = []
        self._free: queue.LifoQueue[Slot] = queue.LifoQueue()
        for _ in range(_CPU_SLOTS):
            self._free.put(Slot(device))
        self._failure: Exception | None = None
        self._tags = itertools.cycle(_TAGS)

    def submit(self, chunks: Sequence[Start]) -> Wait:
        results: list[Future[None]] = [Future() for _ in chunks]
        for start, done in zip(chunks, results, strict=True):
            self._lane(0).submit(partial(self._begin, start, next(self._tags), done))
        return partial(wait_for, [done.result for done in results])

    def close(self) -> None:
        for lane in self._lanes:
            lane.close()

    def _lane(self, number: int) -> Lane:
        if number == len(self._lanes):
            self._lanes.append(new_lane(self._device))
        return self._lanes[number]

    def _begin(self, start: Start, tag: int, done: Future[None]) -> None:
        slot = self._free.get()
        slot.tag = tag
        done.add_done_callback(lambda _: self._free.put(slot))
        self._advance(start(slot), 0, lambda: None, done)

    def _advance(self, hops: Hops, number: int, wait: Wait, done: Future[None]) -> None:
        try:
            if self._failure:  # the ranks are out of step
                raise self._failure
            wait()
            if hop := next(hops, None):
                self._lane(number + 1).submit(partial(self._advance, hops, number + 1, hop(), done))
            else:
                done.set_result(None)
        except Exception as error:
            self._failure = error
            done.set_exception(error)
