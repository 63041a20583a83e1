"""The methods of DDP in which a fusion follows it.

They live in a subclass. The launcher must not change an object's type, so it moves them to DDP's
own class, where they do nothing for a DDP that has no fusion.
"""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any, Protocol

import torch.distributed as dist
from torch.distributed.algorithms.join import JoinHook
from torch.nn.parallel import DistributedDataParallel

from .ddp import DdpInternals
from .tracing import not_compiled


class Follower(Protocol):
    """A fusion, as a DDP sees it."""

    internals: DdpInternals

    @property
    def active(self) -> bool: ...

    def check_join(self, joined: bool) -> None: ...

    def before_forward(self) -> None: ...

    def before_module(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None: ...

    def after_module(self, output: object) -> None: ...

    def after_backward(self) -> None: ...

    def before_new_group(self) -> None: ...

    def before_comm_hook(self, name: str) -> None: ...


class InterceptedDDP(DistributedDataParallel):
    @not_compiled
    def _pre_forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if fusion := fusion_of(self):
            fusion.check_join(joined=False)
        if fusion := _active(self):
            fusion.before_forward()
        inputs, kwargs = _stock(self, "_pre_forward")(*inputs, **kwargs)
        if fusion and fusion.active:
            fusion.before_module(inputs, kwargs)
        return inputs, kwargs

    @not_compiled
    def _post_forward(self, output: Any) -> Any:
        if fusion := _active(self):
            fusion.after_module(output)
        return _stock(self, "_post_forward")(output)

    def join_hook(self, **kwargs: Any) -> JoinHook:
        return _JoinHook(_stock(self, "join_hook")(**kwargs), self)

    def _match_unused_params_allreduce(self) -> None:
        if fusion := _active(self):
            fusion.internals.group.allreduce(self.reducer._get_local_used_map())
        else:
            _stock(self, "_match_unused_params_allreduce")()

    def register_comm_hook(self, state: object, hook: Any) -> None:
        self._check_comm_hook(hook)
        with _making_way_for_hook(self, hook.__qualname__):
            _stock(self, "register_comm_hook")(state, hook)

    def _register_builtin_comm_hook(self, comm_hook_type: Any) -> None:
        with _making_way_for_hook(self, str(comm_hook_type)):
            _stock(self, "_register_builtin_comm_hook")(comm_hook_type)

    def _update_process_group(self, new_process_group: dist.ProcessGroup) -> None:
        if fusion := _active(self):
            fusion.before_new_group()
        _stock(self, "_update_process_group")(new_process_group)

    def _get_ddp_logging_data(self) -> dict[str, Any]:
        now: dict[str, Any] = _stock(self, "_get_ddp_logging_data")()
        return fusion.internals.with_earlier_logs(now) if (fusion := fusion_of(self)) else now

    def __getstate__(self) -> dict[str, Any]:
        """A copy trains as stock DDP: planning takes all ranks, and copying may take just one."""
        state: dict[str, Any] = _stock(self, "__getstate__")()
        if fusion_of(self):
            del state["fusion"]
        return state


_displaced: dict[str, Any] = {}
"""DDP's own methods, if ours have taken their place."""


def intercept_every_ddp() -> None:
    """Move the methods of ``InterceptedDDP`` to DDP's own class."""
    for name, method in list(vars(InterceptedDDP).items()):
        if inspect.isfunction(method) and hasattr(DistributedDataParallel, name):
            _displaced[name] = getattr(DistributedDataParallel, name)
            setattr(DistributedDataParallel, name, method)
            delattr(InterceptedDDP, name)


def is_intercepted(ddp: DistributedDataParallel) -> bool:
    return bool(_displaced) or isinstance(ddp, InterceptedDDP)


def fusion_of(ddp: object) -> Any:
    """Return a DDP's fusion, or None. An attribute of the user's may have the same name."""
    fusion = getattr(ddp, "__dict__", {}).get("fusion")
    return fusion if isinstance(getattr(fusion, "internals", None), DdpInternals) else None


def _active(ddp: DistributedDataParallel) -> Follower | None:
    fusion: Follower | None = fusion_of(ddp)
    if fusion is None:
        return None
    fusion.internals.follow(ddp)
    return fusion if fusion.active else None


def _stock(ddp: InterceptedDDP, name: str) -> Any:
    if _displaced:
        return _displaced[name].__get__(ddp)
    return getattr(super(InterceptedDDP, ddp), name)


@contextlib.contextmanager
def _making_way_for_hook(ddp: DistributedDataParallel, name: str) -> Iterator[None]:
    """End the fusion, and show the real reducer for a moment."""
    if fusion := _active(ddp):
        fusion.before_comm_hook(name)
    handle = ddp.reducer
    ddp.reducer = getattr(handle, "present", handle)
    try:
        yield
    finally:
        ddp.reducer = handle


class _JoinHook(JoinHook):
    """Keeps a rank that has run out of inputs in step with the others."""

    def __init__(self, stock: JoinHook, ddp: DistributedDataParallel) -> None:
        self._stock, self.ddp = stock, ddp

    def main_hook(self) -> None:
        if fusion := fusion_of(self.ddp):
            fusion.check_join(joined=True)
        self._stock.main_hook()
        # The stock hook leaves in that flag whether the others have synchronised.
        if self.ddp.require_forward_param_sync and (fusion := _active(self.ddp)):
            fusion.after_backward()

    def post_hook(self, is_last_joiner: bool) -> None:
        self._stock.post_hook(is_last_joiner)
