"""Lanes run tasks, in order, while backward goes on.

On CUDA a lane is a stream, and its tasks are launched at once by the caller, so that every rank
launches in one order. On the CPU it is a thread: waiting blocks there, and
Gloo's own threads finish out of order, so they must launch nothing.
"""

import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol, TypeVar

import torch

_T = TypeVar("_T")
_Tasks = queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]


class Lane(Protocol):
    def follow_caller(self) -> None:
        """Later tasks see what the caller has done so far."""

    def submit(self, task: Callable[[], _T]) -> Callable[[], _T]:
        """The result waits for the task, and returns its value. On CUDA only a stream waits."""

    def close(self) -> None: ...


def new_lane(device: torch.device) -> Lane:
    return _StreamLane(device) if device.type == "cuda" else _ThreadLane()


class _StreamLane:
    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device, priority=-1)

    def follow_caller(self) -> None:
        self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))

    def submit(self, task: Callable[[], _T]) -> Callable[[], _T]:
        with torch.cuda.stream(self._stream):
            value = task()
        done = self._stream.record_event()

        def wait() -> _T:
            torch.cuda.current_stream(self._stream.device).wait_event(done)
            return value

        return wait

    def close(self) -> None:
        """Do nothing: shutting a communicator down waits for its own work."""


class _ThreadLane:
    def __init__(self) -> None:
        self._tasks: _Tasks = queue.SimpleQueue()
        # A daemon, or a rank that raises would wait at exit for peers that are waiting for it.
        self._thread = threading.Thread(
            target=_serve, args=(self._tasks,), name="torch_arfuse lane", daemon=True
        )
        self._thread.start()
        self._stop = weakref.finalize(self, self._tasks.put, None)

    def follow_caller(self) -> None:
        """Do nothing: on the CPU, the caller's work is done by the time that it calls."""

    def submit(self, task: Callable[[], _T]) -> Callable[[], _T]:
        future: Future[_T] = Future()
        self._tasks.put((task, future))
        return future.result

    def close(self) -> None:
        self._stop()
        if self._thread is not threading.current_thread():
            self._thread.join()


def _serve(tasks: _Tasks) -> None:
    """After one failure the ranks are out of step, so every later task fails at once."""
    failure: Exception | None = None
    while item := tasks.get():
        task, future = item
        try:
            if failure is None:
                future.set_result(task())
        except Exception as error:
            failure = error
        if failure:
            future.set_exception(failure)
        del item, task, future  # they hold the message
