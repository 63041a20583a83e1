"""Operators that move, join or reduce axes."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..part import Part, Value
from ..registry import Call, rule, spellings


@rule(torch.cat, torch.concat, torch.concatenate)
def cat(call: Call, tensors: Sequence[Value], dim: int = 0) -> Any:
    first = call.parts[0]
    if first.is_cut_along(dim) or any(tensor.ndim != first.ndim for tensor in tensors):
        return NotImplemented
    parts = [part for tensor in tensors if (part := call.cut_along(tensor, first.axis))]
    if len(parts) < len(tensors):
        return NotImplemented
    return call.part(torch.cat([part.local for part in parts], dim), first.axis)


@rule(*spellings("chunk split"))
def split(call: Call, input: Part, pieces: Any, dim: int = 0) -> Any:
    return NotImplemented if input.is_cut_along(dim) else call.locally()


@rule(*spellings("softmax log_softmax"))
def softmax(call: Call, input: Part, dim: int | None = None, **kwargs: Any) -> Any:
    return NotImplemented if dim is None or input.is_cut_along(dim) else call.locally()


@rule(torch.permute, Tensor.permute)
def permute(call: Call, input: Part, *dims: Any) -> Any:
    order = dims if isinstance(dims[0], int) else dims[0]
    return call.locally([dim % input.ndim for dim in order].index(input.axis))


@rule(torch.transpose, Tensor.transpose)
def transpose(call: Call, input: Part, dim0: int, dim1: int) -> Any:
    swapped = {dim0 % input.ndim: dim1, dim1 % input.ndim: dim0}
    return call.locally(swapped.get(input.axis, input.axis))


@rule(
    Tensor.view,
    Tensor.unflatten,
    *(
        getattr(o, n)
        for o in (torch, Tensor)
        for n in ("reshape", "flatten", "squeeze", "unsqueeze")
    ),
)
def reshape(call: Call, input: Any, *args: Any, **kwargs: Any) -> Any:
    """Reshape a share. The cut survives if its axis does, with as many elements before it."""
    if not isinstance(input, Part) or call.result.dtype != input.local.dtype:
        return NotImplemented
    shape, before = list(call.result.shape), math.prod(input.shape[: input.axis])
    for axis, size in enumerate(shape):
        if size == input.size and math.prod(shape[:axis]) == before:
            shape[axis] = input.local.shape[input.axis]
            return call.part(input.local.reshape(shape), axis)
    return NotImplemented


@rule(Tensor.__getitem__)
def index(call: Call, input: Any, key: Any) -> Any:
    key = key if isinstance(key, tuple) else (key,)
    if not isinstance(input, Part) or not all(type(k) in (int, slice) for k in key):
        return NotImplemented
    if key[input.axis : input.axis + 1] not in ((), (slice(None),)):
        return NotImplemented
    return call.locally(input.axis - sum(type(k) is int for k in key[: input.axis]))


@rule(torch.mean, Tensor.mean, torch.sum, Tensor.sum)
def total(call: Call, input: Part, dim: Any = None, keepdim: bool = False) -> Any:
    dims = [dim] if isinstance(dim, int) else list(dim or range(input.ndim))
    if not input.is_cut_along(dims):
        gone = sum(d % input.ndim < input.axis for d in dims)
        return call.locally(input.axis - (0 if keepdim else gone))
    own = call.function(input.local, dims, keepdim)
    if call.function in (torch.mean, Tensor.mean):
        own = own * (input.local.shape[input.axis] / input.size)
    return call.comm.stack(own).sum(0).to(call.result.dtype)


@rule(functional.layer_norm)
def layer_norm(call: Call, input: Any, normalized_shape: Any, *args: Any, **kwargs: Any) -> Any:
    if call.parts == [input] and input.axis < input.ndim - len(normalized_shape):
        return call.locally()
    return NotImplemented


@rule(functional.linear)
def linear(call: Call, input: Any, weight: Any, bias: Any = None) -> Any:
    return (
        call.locally() if call.parts == [input] and not input.is_cut_along(-1) else NotImplemented
    )


@rule(torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.bmm, Tensor.bmm)
def matmul(call: Call, input: Value, other: Value) -> Any:
    return _batched(call) if min(input.ndim, other.ndim) > 1 else NotImplemented


@rule(functional.scaled_dot_product_attention)
def attention(
    call: Call,
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if dropout_p or query.ndim < 4:
        return NotImplemented
    return _batched(call)


def _batched(call: Call) -> Any:
    """Run an operator on the last two axes that broadcasts over the first."""
    ndim = call.result.ndim
    if ndim < 3 or any(part.axis or part.ndim != ndim for part in call.parts):
        return NotImplemented

    def local(value: Any) -> Any:
        if isinstance(value, Tensor) and value.ndim == ndim and len(value) > 1:
            value = call.comm.slice(value, 0)
        return value.local if isinstance(value, Part) else value

    return call.locally(0, local)
