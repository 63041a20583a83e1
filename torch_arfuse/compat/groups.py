"""Process groups."""

import atexit
import functools
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, cast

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


def store_of(group: dist.ProcessGroup) -> dist.Store:
    return dist.distributed_c10d._get_process_group_store(group)


def collectives_launched(group: dist.ProcessGroup) -> int:
    try:
        return int(group._get_sequence_number_for_group())  # type: ignore[attr-defined]
    except RuntimeError:  # this backend does not count
        return 0


def private_group(
    parent: dist.ProcessGroup,
    name: str,
    ranks: Sequence[int],
    device: torch.device,
    timeout: timedelta,
) -> dist.ProcessGroup:
    """A group of some of ``parent``'s ranks that torch does not list. Only they need call."""
    store = dist.PrefixStore(name, store_of(parent))
    place = store, ranks.index(parent.rank()), len(ranks)
    group: Any = dist.ProcessGroup(*place)
    backend: Any
    if device.type == "cuda":
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = timeout
        kind, backend = group.BackendType.NCCL, dist.ProcessGroupNCCL(*place, options)
    else:
        kind, backend = group.BackendType.GLOO, dist.ProcessGroupGloo(*place, timeout)
    group._set_default_backend(kind)
    group._register_backend(torch.device(device.type), kind, backend)
    return cast(dist.ProcessGroup, group)


def coalesced(
    group: dist.ProcessGroup, device: torch.device, batch: Sequence[tuple[Any, torch.Tensor, int]]
) -> dist.Work:
    """Sends and receives as one NCCL call. ``batch_isend_irecv`` takes only listed groups."""
    group._start_coalescing(device)
    for start, tensor, rank in batch:
        start([tensor], rank, 0)
    return group._end_coalescing(device)
