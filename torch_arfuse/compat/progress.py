"""Following a reducer that has no comm hook, and so tells nobody when it has reduced."""

from collections.abc import Callable
from functools import partial

from torch.utils.hooks import RemovableHandle

from .autograd import accumulator, backward_id
from .ddp import DdpInternals
from .ending import after_reducers_wait
from .reducer import has_finished
from .tracing import not_compiled


class ReducerProgress:
    """A reducer notes, in nanoseconds, when it takes each gradient. We look at those notes.

    ``reducer_fault`` has tried on a toy that it does.
    """

    def __init__(self, internals: DdpInternals) -> None:
        self._internals = internals
        self._handles: list[RemovableHandle] = []
        self._arrived: set[int] = set()
        self._backwards: set[int] = set()
        self._taken_ns: list[int] = self._notes()

    def poll(self) -> bool:
        """Say whether the reducer has taken gradients since the last call."""
        before_ns, self._taken_ns = self._taken_ns, self._notes()
        self._arrived.clear()
        self._backwards.clear()
        return before_ns != self._taken_ns

    def announce(self, on_reduced: Callable[[], None] | None) -> None:
        """Call ``on_reduced`` at the end of each backward that completes a reduction.

        That takes a hook on every parameter. None removes them.
        """
        if on_reduced is None:
            while self._handles:
                self._handles.pop().remove()
        elif not self._handles:
            self._handles = [
                accumulator(parameter).register_prehook(partial(self._arrive, index, on_reduced))
                for index, parameter in enumerate(self._internals.parameters)
            ]

    def _notes(self) -> list[int]:
        reducer = self._internals.reducer
        return [] if reducer is None else reducer.get_backward_stats()

    @not_compiled
    def _arrive(self, index: int, on_reduced: Callable[[], None], *grads: object) -> None:
        self._arrived.add(index)
        if backward_id() not in self._backwards:  # a reentrant checkpoint runs one inside another
            self._backwards.add(backward_id())
            after_reducers_wait(self._internals.number, partial(self._check, on_reduced))

    def _check(self, on_reduced: Callable[[], None]) -> None:
        internals = self._internals
        if internals.ddp is None or self._notes() == self._taken_ns:  # as under no_sync
            self._arrived.clear()
        elif len(self._arrived) == len(internals.parameters) or (
            internals.finds_unused and has_finished(internals.reducer)
        ):
            on_reduced()
