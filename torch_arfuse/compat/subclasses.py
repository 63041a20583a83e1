"""What a tensor subclass with no memory of its own needs of torch."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes as without_dispatch_modes

from .autograd import is_checkpoints

_T = TypeVar("_T", bound=Tensor)


def hollow(kind: type[_T], like: Any, stride: Sequence[int]) -> _T:
    """Make a tensor with no values. Native code that asks for its address raises."""
    tensor: _T = Tensor._make_wrapper_subclass(  # type: ignore[assignment]
        kind,  # type: ignore[arg-type]
        like.shape,
        stride,
        dtype=like.dtype,
        device=like.device,
    )
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def revived(tensor: _T) -> _T:
    """Make a tensor that came from a weak reference safe to use.

    Before torch 2.10, it would otherwise die with the native code that holds it.
    """
    tensor._fix_weakref()  # type: ignore[attr-defined]
    return tensor


def held_by_python(references: Sequence[Callable[[], Tensor | None]]) -> list[bool]:
    """Say for each weak reference whether more than autograd keeps its tensor alive."""
    # From torch 2.10, native code that holds a tensor also holds a reference to its Python object.
    # So we count on two samples: a tensor that nothing holds, and one that only native code holds.
    holder = torch.empty(0)
    holder.grad = torch.empty(0)
    tensors: list[Any] = [torch.empty(0), holder.grad, *(reference() for reference in references)]
    tensors = [None if tensor is None else revived(tensor) for tensor in tensors]
    unheld, natively_held, *counts = map(sys.getrefcount, tensors)
    with torch._C.DisableTorchFunctionSubclass():
        return [
            tensor is not None and count > (natively_held if tensor._use_count() > 1 else unheld)
            for tensor, count in zip(tensors[2:], counts, strict=True)
        ]


def saved_tensors_hook() -> Callable[..., Any] | None:
    """Return the hook that now packs the tensors that autograd saves, if there is one."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks[0] if hooks else None


def in_checkpoint() -> bool:
    """Say whether the code runs under non-reentrant activation checkpointing."""
    return is_checkpoints(saved_tensors_hook())


def version_of(tensor: Tensor) -> int:
    """Return the count of changes in place. A tensor from inference mode keeps none."""
    return 0 if tensor.is_inference() else tensor._version
