"""Process groups."""

import atexit
import contextlib
import copy
import functools
import os
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import AllgatherOptions, _DistributedBackendOptions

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
    options = getattr(_backend_of(group, device), "options", None)
    return getattr(options, "_timeout", dist.default_pg_timeout)


def set_timeout(group: dist.ProcessGroup, timeout: timedelta) -> None:
    if hasattr(group, "set_timeout"):  # from torch 2.9
        group.set_timeout(timeout)


def store_of(group: dist.ProcessGroup) -> dist.Store:
    return dist.distributed_c10d._get_process_group_store(group)


def backend_name(group: dist.ProcessGroup, device: torch.device) -> str:
    """Return the name of the backend that carries this group's tensors on ``device``, if any."""
    pairs = (entry.split(":") for entry in dist.get_backend_config(group).split(","))
    return next((name for device_type, name in pairs if device_type == device.type), "")


def private_group(
    parent: dist.ProcessGroup,
    name: str,
    ranks: Sequence[int],
    device: torch.device,
    timeout: timedelta,
    connect_timeout: timedelta,
) -> dist.ProcessGroup:
    """Make a process group of some of ``parent``'s ranks. Only they need call it.

    On CUDA it has the parent's backend and options, and on the CPU it is Gloo. torch does not list
    it, because the names of later groups depend on that list, which would then differ by rank.

    Gloo gives up connecting after ``connect_timeout``. From then on it has ``timeout``.
    """
    # A connection of its own: waiting for a rank that never comes would block the parent's store.
    store = dist.PrefixStore(name, store_of(parent).clone())
    place = store, ranks.index(parent.rank()), len(ranks)
    group: Any = dist.ProcessGroup(*place)
    if device.type == "cuda":
        group.bound_device_id = device
        kind, backend = group.BackendType.NCCL, _nccl_like(parent, group, store, name, ranks)
    else:
        kind, backend = group.BackendType.GLOO, dist.ProcessGroupGloo(*place, connect_timeout)
        # In torch 2.8, Gloo keeps the time-out that it connected with.
        if not hasattr(group, "set_timeout"):
            backend = dist.ProcessGroupGloo(dist.PrefixStore("again", store), *place[1:], timeout)
    group._set_default_backend(kind)
    group._register_backend(torch.device(device.type), kind, backend)
    group._set_group_name(name)
    if device.type != "cuda":
        set_timeout(group, timeout)
    if device.type == "cuda" and backend.supports_splitting:  # as torch does, given a device_id
        backend.eager_connect_single_device(device)
    return cast(dist.ProcessGroup, group)


@contextlib.contextmanager
def nccl_errors_raise() -> Iterator[None]:
    """Make NCCL groups whose errors do not end the process. torch has no option for that."""
    name, clean_up_only = "TORCH_NCCL_ASYNC_ERROR_HANDLING", "2"
    before, os.environ[name] = os.environ.get(name), clean_up_only
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before


def _nccl_like(
    parent: dist.ProcessGroup, group: Any, store: dist.Store, name: str, ranks: Sequence[int]
) -> Any:
    device = group.bound_device_id
    options = copy.deepcopy(_backend_of(parent, device).options)
    options.split_from = None  # a split would take every rank of the group that it came from
    options.group_name = name
    options.global_ranks_in_group = [dist.get_global_rank(parent, rank) for rank in ranks]
    plugin = dist.Backend._plugins.get(backend_name(parent, device).upper())
    if plugin is None:  # before torch 2.14, the built-in backends are not in this table
        return dist.ProcessGroupNCCL(store, group.rank(), group.size(), options)
    request: Any = _DistributedBackendOptions()
    request.store, request.process_group, request.group_id = store, group, name
    request.group_rank, request.group_size = group.rank(), group.size()
    request.timeout, request.global_ranks_in_group = options._timeout, options.global_ranks_in_group
    return plugin.creator_fn(request, options)


def _backend_of(group: dist.ProcessGroup, device: torch.device) -> Any:
    backend = group._get_backend(device)
    return getattr(backend, "wrapped_pg", backend)  # under TORCH_DISTRIBUTED_DEBUG=DETAIL


_endings: weakref.WeakKeyDictionary[dist.ProcessGroup, list[Callable[[bool], None]]]
_endings = weakref.WeakKeyDictionary()


def end_with(group: dist.ProcessGroup, end: Callable[[bool], None]) -> None:
    """Call ``end(abort)`` just before ``group`` is shut down or aborted, and at exit."""
    _announce_endings()
    _endings.setdefault(group, []).append(end)
    weakref.finalize(group, end, True)


@functools.cache
def _announce_endings() -> None:
    """Wrap the two methods through which torch ends a process group. It has no hook for them."""
    stock_shutdown, stock_abort = dist.ProcessGroup.shutdown, dist.ProcessGroup.abort

    # pybind11 goes by these functions' names to tell a subclass's override from a call to super.
    def shutdown(self: dist.ProcessGroup) -> None:
        for end in _endings.get(self, ()):
            end(False)
        stock_shutdown(self)

    def abort(self: dist.ProcessGroup) -> None:
        for end in _endings.get(self, ()):
            end(True)
        stock_abort(self)

    dist.ProcessGroup.shutdown, dist.ProcessGroup.abort = shutdown, abort  # type: ignore[method-assign]


def coalesced(
    group: dist.ProcessGroup, device: torch.device, batch: Sequence[tuple[Any, torch.Tensor, int]]
) -> dist.Work:
    """Join sends and receives in one NCCL call. ``batch_isend_irecv`` takes only listed groups."""
    group._start_coalescing(device)
    for start, tensor, rank in batch:
        start([tensor], rank, 0)
    return group._end_coalescing(device)
