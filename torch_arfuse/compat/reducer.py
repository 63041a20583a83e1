"""Building a reducer that has exactly the buckets that we give it."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from .groups import backend_name

Buckets = list[list[int]]
"""Indices into the reducer's parameters."""


class LoneGroup(dist.ProcessGroup):
    """Stands in for the process group while a reducer rebuilds its buckets.

    A rebuild broadcasts two messages: every index followed by the bucket count, then the bucket
    lengths. This group puts ``answers`` in their place.
    """

    def __init__(self, answers: Sequence[list[int]]) -> None:
        super().__init__(0, 2)  # type: ignore[call-arg, arg-type]
        self._answers = iter(answers)

    def borrow_backend(self, group: Any, device: torch.device) -> None:
        """Let the reducer allocate its new buckets from the memory pool of ``group``'s backend."""
        if device.type == "cuda" and backend_name(group, device).startswith("nccl"):
            self.bound_device_id = group.bound_device_id  # registering passes it to the backend
            self._set_default_backend(self.BackendType.NCCL)
            self._register_backend(device, self.BackendType.NCCL, group._get_backend(device))

    def broadcast(self, tensors: list[Tensor], opts: object = None) -> dist.Work:  # type: ignore[override]
        tensors[0].copy_(torch.tensor(next(self._answers), device="cpu"))
        done: Future[list[Tensor]] = Future()
        done.set_result(tensors)
        work: dist.Work = torch._C._distributed_c10d._create_work_from_future(done)  # type: ignore[attr-defined]
        return work


def _rebuild(reducer: Any, group: dist.ProcessGroup, device: torch.device, into: Buckets) -> None:
    """Spend a reducer's one rebuild on exactly these buckets, without communicating."""
    indices = [index for bucket in into for index in bucket]
    stand_in = LoneGroup([[*indices, len(into)], list(map(len, into))])
    stand_in.borrow_backend(group, device)
    reducer._push_all_rebuilt_params()
    reducer._update_process_group(stand_in)
    try:
        reducer._rebuild_buckets()
    finally:
        reducer._update_process_group(group)


def exact_reducer(
    parameters: list[Tensor],
    buckets: Buckets,
    group: dist.ProcessGroup,
    sparse: list[bool],
    find_unused: bool,
    views: bool,
    names: dict[int, str],
    batched_copy: bool,
) -> Any:
    cap = dist._DEFAULT_FIRST_BUCKET_BYTES  # no cap has any effect here
    # Unless it looks for unused parameters, a reducer gets its buckets from its one rebuild. It
    # then starts with a token bucket, so that the gradients are allocated and moved just once.
    first = buckets if find_unused else [buckets[0][:1]]
    arguments = [parameters, first, [cap] * len(first), group, sparse, cap, find_unused, views]
    arguments += [names, cap, False, False]
    # Each of these options came to DDP together with one more argument of the reducer.
    newer = {"bucket_cap_mb_list": [], "batched_grad_copy": batched_copy}
    known = inspect.signature(DistributedDataParallel.__init__).parameters
    arguments += [value for option, value in newer.items() if option in known]
    # Below this key, the bucket views are not views to autograd, so `.grad.detach_()` works.
    with torch._C._AutoDispatchBelowADInplaceOrView():
        reducer = dist.Reducer(*arguments)  # type: ignore[arg-type]
        _rebuild(reducer, group, parameters[0].device, into=buckets)
    return reducer


def has_finished(reducer: Any) -> bool:
    """Say whether the reducer has no reduction under way."""
    try:
        reducer._check_reducer_finalized()
    except RuntimeError:
        return False
    return True
