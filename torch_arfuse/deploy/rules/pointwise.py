"""Element-wise operators, with broadcasting, and dropout."""

from typing import Any

from torch import Tensor
from torch.nn import functional

from ..part import Part
from ..registry import Call, rule, spellings

_NAMES = """
    abs add addcdiv addcmul and atan2 bfloat16 bool ceil celu clamp clamp_max clamp_min clip clone
    contiguous cos detach div divide double elu eq erf exp expm1 float floor ge gelu gt half
    hardsigmoid hardswish hardtanh invert le leaky_relu lerp log log1p logical_and logical_not
    logical_or logsigmoid lt masked_fill maximum minimum mish mul multiply nan_to_num ne neg or pow
    reciprocal relu relu6 round rsqrt selu sigmoid sign silu sin softplus softsign sqrt square sub
    subtract tanh threshold true_divide truediv where
"""


@rule(*(f for f in spellings(_NAMES) if f not in (bool, float, Tensor.__bool__, Tensor.__float__)))
def pointwise(call: Call, *args: Any, **kwargs: Any) -> Any:
    first = call.parts[0]
    back = first.axis - first.ndim
    if not isinstance(call.result, Tensor) or call.result.ndim < first.ndim:
        return NotImplemented  # such as where(condition)
    if any(part.axis - part.ndim != back for part in call.parts):
        return NotImplemented

    def local(value: Any) -> Any:
        if isinstance(value, Tensor) and value.ndim >= -back and value.shape[back] > 1:
            return call.comm.slice(value, value.ndim + back).local
        return value.local if isinstance(value, Part) else value

    return call.locally(back, local)


@rule(Tensor.to, Tensor.type_as)
def cast(call: Call, input: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(input, Part) or call.result.device != input.local.device:
        return NotImplemented
    return call.locally()


@rule(functional.prelu)
def prelu(call: Call, input: Part, weight: Any) -> Any:
    return call.locally() if call.parts == [input] and input.axis != 1 else NotImplemented


@rule(functional.dropout, functional.dropout2d)
def dropout(
    call: Call, input: Part, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Any:
    """Drop out with the mask of one process: every rank draws all of it from one seed."""
    if not training or p == 0:
        return input
    # Torch's kernels draw in the order of memory, and another one runs in place.
    shape, stride = list(input.shape), call.first.stride()
    if call.function is functional.dropout2d:
        if input.ndim != 4:
            return NotImplemented
        shape[2:], stride = (1, 1), (shape[1], 1, 1, 1)
    ones = input.local.new_empty_strided(shape, stride).fill_(1)
    mask = call.function(ones, p, True, inplace)
    if shape[input.axis] > 1:
        mask = call.comm.slice(mask, input.axis).local.clone()
    return call.part(input.local * mask, input.axis)
