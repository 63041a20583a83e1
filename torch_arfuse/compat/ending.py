"""The end of a backward, which is the only point in a step where we wait for other ranks.

Several wrappers may end in one backward, and their last gradients may come in another order on each
rank. So they take turns by their numbers, which follow the order in which they were wrapped.
"""

import weakref
from collections.abc import Callable
from functools import partial

from .autograd import at_end_of_backward, backward_id
from .tracing import isolated, not_compiled


class _Due(dict[int, Callable[[], None]]):
    """Callbacks by their wrappers' numbers. Only autograd's queue keeps them alive."""

    @isolated
    def run(self) -> None:
        while self:
            self.pop(min(self))()


_queue_again = not_compiled(at_end_of_backward)
_before, _after = (weakref.WeakValueDictionary[int, _Due]() for _ in range(2))


def before_reducers_wait(number: int, callback: Callable[[], None]) -> None:
    """Run ``callback`` at the end of backward. From a comm hook, it precedes DDP's own callback."""
    due = _before.setdefault(backward_id(), _Due())
    due[number] = callback
    at_end_of_backward(due.run)


def finish_due_steps() -> None:
    """Run at once what ``before_reducers_wait`` has queued in this backward."""
    _before.get(backward_id(), _Due()).run()


def after_reducers_wait(number: int, callback: Callable[[], None]) -> None:
    """Run ``callback`` at the end of backward, once every reducer has written its gradients."""
    due = _after.setdefault(backward_id(), _Due())
    due[number] = callback
    after_queued_callbacks(due.run)


def after_queued_callbacks(callback: Callable[[], object]) -> None:
    """Run ``callback`` after all that this backward's nodes queue, DDP's own included."""
    at_end_of_backward(partial(_queue_again, callback))
