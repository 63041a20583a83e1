"""What the deploy pass needs of modules, autograd and DDP."""

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd.function import _SingleLevelFunction
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_flatten as flatten
from torch.utils._pytree import tree_unflatten as unflatten

from .tracing import MODULE_HOOK_TABLES

MODULE_TABLES = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")

# torch 2.13 renamed it.
_RENAMED = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
NO_BUFFER_SYNC: dict[str, Any] = {
    "forward_sync_buffers" if _RENAMED else "broadcast_buffers": False
}

batch_norm_backward = torch.ops.aten.native_batch_norm_backward


def storage_id(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def hook_ids(module: nn.Module) -> list[int]:
    return [key for table in MODULE_HOOK_TABLES for key in getattr(module, table)]


def remove_reducer_hooks(ddp: DistributedDataParallel) -> None:
    ddp.reducer._remove_autograd_hooks()


@contextlib.contextmanager
def intercepting_autograd_functions(handle: Callable[..., Any]) -> Iterator[None]:
    """On this thread, ``handle(class, run, args, kwargs)`` takes the place of each ``apply``.

    It goes below ``Function.apply``, of which callers may hold a bound copy.
    """
    thread = threading.get_ident()

    def apply(kind: Any, *args: Any, **kwargs: Any) -> Any:
        run = super(_SingleLevelFunction, kind).apply
        return (
            handle(kind, run, args, kwargs)
            if threading.get_ident() == thread
            else run(*args, **kwargs)
        )

    _SingleLevelFunction.apply = classmethod(apply)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        del _SingleLevelFunction.apply  # type: ignore[attr-defined]
