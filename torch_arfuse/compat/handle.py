"""``model.reducer`` of a fused DDP: one object for life, although reducers come and go."""

import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Protocol

from torch import Tensor

from .ending import finish_due_steps
from .hook_order import HookOrder
from .tracing import not_compiled

_WORK_OF_JOIN = "_set_forward_pass_work_handle"
_LASTING = (
    _WORK_OF_JOIN,
    "_set_ddp_runtime_logging_sample_rate",
    "_set_manual_finalization_required",
    "_set_sparse_metadata",
)


class ReducerFollower(Protocol):
    """Is told before each of these calls reaches the reducer, and may replace that."""

    def before_step(self) -> None: ...

    def before_backward(self, outputs: list[Tensor]) -> None: ...

    def before_static_graph(self) -> None: ...

    def before_comm_hook(self, name: str) -> None: ...


class ReducerHandle:
    """Passes every call on to the present reducer, and keeps what a new one must be told."""

    def __init__(self, hook_order: HookOrder, forwards: int) -> None:
        self.present: Any = None
        self.hook_order = hook_order
        self.follower: Callable[[], ReducerFollower | None] = lambda: None
        self.forwards = forwards
        """The synchronising forwards so far, which a new reducer's logger is to count on from."""
        self.logged: Mapping[str, Any] = {}
        """What the loggers of earlier reducers knew."""
        self.is_in_forward = False
        self.waits_at_once = False
        """Whether the reducer will wait for its buckets as soon as it has handed them over."""
        self._settings: dict[str, tuple[Any, ...]] = {}

    def replace(self, reducer: Any) -> None:
        self.present = reducer
        for name, arguments in self._settings.items():
            getattr(reducer, name)(*arguments)
        self.hook_order.restore(reducer, partial(_take_gradient, weakref.ref(self)))

    def active_ranks(self) -> int | None:
        """Return the number that DDP divides by under ``join``, if that is not the world size.

        The reducer has waited for it by the time that it hands over a bucket.
        """
        work, uses_world_size = self._settings.get(_WORK_OF_JOIN, (None, True))
        if uses_world_size:
            return None
        work.wait()
        return int(work.result()[0].item())

    @not_compiled
    def __getattr__(self, name: str) -> Callable[..., Any]:
        getattr(self.present, name)
        return partial(self._call, name)

    @not_compiled
    def prepare_for_forward(self) -> None:
        self.forwards, self.is_in_forward = self.forwards + 1, True
        self.present.prepare_for_forward()

    @not_compiled
    def _rebuild_buckets(self) -> bool:
        if follower := self.follower():
            follower.before_step()
        return bool(self.present._rebuild_buckets())

    @not_compiled
    def prepare_for_backward(self, outputs: list[Tensor]) -> None:
        if follower := self.follower():
            follower.before_backward(outputs)
        self.present.prepare_for_backward(outputs)
        self.is_in_forward = False

    def _set_static_graph(self) -> None:
        if follower := self.follower():
            follower.before_static_graph()
        self.present._set_static_graph()

    @not_compiled
    def _delay_all_reduce(self) -> None:
        """Reduce a static graph's first step, from a callback at the end of backward."""
        finish_due_steps()
        self.waits_at_once = True
        try:
            self.present._delay_all_reduce()
        finally:
            self.waits_at_once = False

    def _remove_autograd_hooks(self) -> None:
        self.hook_order.remove()
        self.present._remove_autograd_hooks()

    def _pybind11_conduit_v1_(self, *arguments: Any) -> Any:
        """Give native code the reducer. It asks for that only to register a comm hook."""
        if follower := self.follower():
            follower.before_comm_hook("that was registered on its reducer")
        return self.present._pybind11_conduit_v1_(*arguments)

    @not_compiled
    def _call(self, name: str, /, *arguments: Any, **named: Any) -> Any:
        result = getattr(self.present, name)(*arguments, **named)
        if name in _LASTING:
            self._settings[name] = (*arguments, *named.values())
        return result


@not_compiled
def _take_gradient(reference: Callable[[], ReducerHandle | None], index: int, *_: object) -> None:
    if handle := reference():
        handle.present._autograd_hook(index)
