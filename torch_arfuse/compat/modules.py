"""What the deploy pass needs of modules, autograd and DDP."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

MODULE_TABLES = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")

# torch 2.13 renamed it.
_RENAMED = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
NO_BUFFER_SYNC: dict[str, Any] = {
    "forward_sync_buffers" if _RENAMED else "broadcast_buffers": False
}

batch_norm_backward = torch.ops.aten.native_batch_norm_backward


def storage_id(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def remove_reducer_hooks(ddp: DistributedDataParallel) -> None:
    ddp.reducer._remove_autograd_hooks()
