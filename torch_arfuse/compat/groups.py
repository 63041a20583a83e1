"""Process groups."""

import atexit
import functools
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import AllgatherOptions

# torch 2.13 renamed these two.
all_gather_single: Any = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single: Any = (
    getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
)


@functools.cache
def let_gloo_finish_before_exit() -> None:
    """Give up the GIL for a moment at exit.

    Just after a collective ends, Gloo's thread takes the GIL to release its tensors. If the
    interpreter has begun to shut down by then, the process aborts.
    """
    atexit.register(time.sleep, 0.05)


def timeout_of(group: dist.ProcessGroup, device: torch.device) -> timedelta:
    options = getattr(group._get_backend(device), "options", None)
    return getattr(options, "_timeout", dist.default_pg_timeout)


def private_gloo(group: dist.ProcessGroup, name: str, timeout: timedelta) -> Any:
    """A Gloo backend of ``group``'s ranks that torch does not list. It ends when dropped."""
    store = dist.PrefixStore(name, dist.distributed_c10d._get_process_group_store(group))
    return dist.ProcessGroupGloo(store, group.rank(), group.size(), timeout)
