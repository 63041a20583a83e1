"""The operations on a tensor that do not look at its values, as __torch_function__ names them."""

from typing import Any

from torch import Tensor

_PROPERTIES = "shape dtype device layout ndim itemsize nbytes requires_grad grad grad_fn is_leaf"
_PROPERTIES += " is_sparse is_cuda is_cpu is_meta"
_METHODS = "size dim numel nelement stride element_size is_contiguous is_floating_point is_complex"

METADATA: frozenset[Any] = frozenset(
    (
        *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
        *(getattr(Tensor, name) for name in _METHODS.split()),
        Tensor.grad.__set__,  # type: ignore[union-attr]
    )
)
