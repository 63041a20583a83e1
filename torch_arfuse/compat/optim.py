"""What ShardedOptimizer needs of torch.optim's and DDP's private sides."""

import functools
import gc
from operator import attrgetter

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from .tensors import with_version

_HOOKED_STEP = Optimizer.profile_hook_step(lambda: None).__code__

version = attrgetter("_version")
"""Return a tensor's count of changes in place. For a subclass, turn its hooks off first."""


@functools.cache
def versions_are_counted() -> bool:
    """Try on a toy that a change through a view is counted, and not one through ``.data``."""
    toy = torch.zeros(2, device="cpu")
    before = version(toy)
    toy.data.add_(1)
    unchanged = version(toy)
    toy.detach()[:1].add_(1)
    changed = version(toy)
    return bool(before == unchanged == version(with_version(toy, before)) != changed)


def step_without_hooks(optimizer: Optimizer) -> None:
    """Take a step that the hooks for all optimizers do not see: they have seen the outer one."""
    step = optimizer.step
    if getattr(step, "__code__", None) is _HOOKED_STEP:
        step.__wrapped__(optimizer)  # type: ignore[attr-defined]
    else:
        step()


def has_hooks(optimizer: Optimizer) -> bool:
    return any(
        getattr(optimizer, f"_optimizer_{method}_{when}_hooks")
        for method in ("step", "state_dict", "load_state_dict")
        for when in ("pre", "post")
    )


def ddps_that_have_run() -> list[DistributedDataParallel]:
    """Find every DDP in the process that has run a forward. Slow: torch keeps no list of them."""
    return [
        found
        for found in gc.get_objects()
        if issubclass(type(found), DistributedDataParallel) and vars(found).get("_lazy_init_ran")
    ]
