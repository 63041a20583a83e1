"""Hooks on the gradient of a proxy. They see the whole gradient, as in one process."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import compat
from ..compat.modules import is_module_tracker, wait_for_instead
from .agreement import DeployError
from .comm import Comm
from .part import Part
from .proxy import Proxy

Hook = Callable[[Tensor], Tensor | None]


def is_local(proxy: Proxy, hook: Hook | None) -> bool:
    """Say whether the hook changes nothing that the ranks do together, so one may have it alone."""
    return hook is not None and (proxy.has_own_history or is_module_tracker(hook))


def watch_gradient(proxy: Proxy, hook: Hook | None, may_gather: bool) -> Any:
    """Do ``register_hook``, or without a hook ``retain_grad``."""
    with compat.without_subclass_hooks():
        if hook and proxy.has_own_history:
            return proxy.register_hook(hook)
        link = proxy.grad_fn
    registered: Any = hook
    if is_local(proxy, hook):
        pass
    elif proxy.part and not may_gather:
        raise _refusal(hook, "after the call that made it")
    elif hook and proxy.part and not proxy.is_view:
        registered = partial(_on_whole, hook, proxy.handler.comm, proxy.part.axis, proxy.part.shape)
    elif proxy.serial in proxy.memory.used_as_shares:
        raise _refusal(hook, "that other operators have used already")
    elif proxy.part:
        proxy.whole()
        proxy.part = None
        proxy.link()
    if hook is None:
        return proxy.held.retain_grad()
    wait_for_instead(hook, link, proxy.held.grad_fn)
    return proxy.held.register_hook(registered)


@compat.not_compiled
def _on_whole(
    hook: Hook, comm: Comm, axis: int, shape: torch.Size, grad: Tensor | None
) -> Tensor | None:
    if grad is None:
        return hook(grad)  # type: ignore[arg-type]
    whole = comm.gather(Part(grad / comm.ranks, axis, shape))
    result = hook(whole)
    return comm.slice(whole if result is None else result, axis).local * comm.ranks


def _refusal(hook: Hook | None, when: str) -> DeployError:
    return DeployError(
        f"{'register_hook' if hook else 'retain_grad'} would see only a part of the gradient of a "
        f"cut tensor {when}. Call it in forward or in a forward hook, as soon as the tensor exists."
    )
