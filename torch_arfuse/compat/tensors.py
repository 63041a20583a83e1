"""Tensors below their Python surface: memory, versions and subclass dispatch."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

without_subclass_hooks = torch._C.DisableTorchFunctionSubclass
check_and_unscale_ = torch._amp_foreach_non_finite_check_and_unscale_
foreach_mul_ = torch._foreach_mul_
foreach_zero_ = torch._foreach_zero_

MODULE_PARAMETERS = "_parameters"
"""The attribute in which a module keeps its own parameters."""


def storage_users(tensor: Tensor) -> int:
    """Return a count that rises by one for each tensor that shares ``tensor``'s memory."""
    storage = tensor.untyped_storage()  # before torch 2.10, it counts only while Python holds it
    return int(torch._C._storage_Use_Count(storage._cdata))


def with_version(tensor: Tensor, version: int) -> Tensor:
    torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))
    return tensor


def plain(tensor: Tensor) -> Tensor:
    """Return an alias of ``tensor`` with no subclass and no history."""
    with without_subclass_hooks():
        return tensor.detach()


def leaves(arguments: object) -> list[object]:
    return list(tree_leaves(arguments))


def chunk_cat(flats: Sequence[Tensor], out: Tensor) -> Tensor:
    """Cut each tensor into one chunk per row of ``out``, padded with zeros, and put them there."""
    return torch._chunk_cat(list(flats), 0, len(out), out=out)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Run operators that no mode, transform or checkpoint around the caller should know of."""
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableFuncTorch(),
        torch.no_grad(),
    ):
        yield


def raw_stream(device_index: int) -> int:
    """Return the current CUDA stream's handle, in a tenth of the time of making a ``Stream``."""
    return int(torch._C._cuda_getCurrentRawStream(device_index))
