"""Batch, group and instance norm, with statistics over all ranks."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from ... import compat
from ..comm import Comm
from ..part import Part
from ..registry import Call, rule


@rule(functional.batch_norm)
def batch_norm(
    call: Call,
    input: Any,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    if call.parts != [input] or input.axis == 1:
        return NotImplemented
    if not training:
        return call.locally()
    local, mean, variance = _normalise(call.comm, input, input.local.shape, 1, weight, bias, eps)
    if running_mean is not None and running_var is not None:
        count = input.shape.numel() // input.shape[1]
        # Through .data, as torch's own kernel leaves their versions alone.
        running_mean.data.mul_(1 - momentum).add_(mean, alpha=momentum)
        running_var.data.mul_(1 - momentum).add_(variance, alpha=momentum * count / (count - 1))
    return call.part(local, input.axis)


@rule(functional.group_norm)
def group_norm(
    call: Call,
    input: Any,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Any:
    if call.parts != [input] or input.axis < 2:
        return NotImplemented
    input = replace(input, local=input.local.to(call.result.dtype))  # autocast may widen it
    samples, channels = input.shape[:2]
    weight, bias = (None if t is None else t.repeat(samples) for t in (weight, bias))
    shape = 1, samples * channels, -1
    local, _, _ = _normalise(call.comm, input, shape, channels // num_groups, weight, bias, eps)
    return call.part(local, input.axis)


@rule(functional.instance_norm)
def instance_norm(
    call: Call,
    input: Any,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    if call.parts != [input] or running_mean is not None or input.axis == 1:
        return NotImplemented
    return (
        group_norm(call, input, input.shape[1], weight, bias, eps) if input.axis else call.locally()
    )


def _normalise(
    comm: Comm,
    input: Part,
    shape: Any,
    group: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Any:
    """Normalise ``input`` seen in ``shape``, with statistics for each ``group`` of channels."""
    local, channels = input.local, shape[1]
    exact = torch.promote_types(local.dtype, torch.float32)
    weight = local.new_ones(channels, dtype=exact) if weight is None else weight.to(exact)
    bias = local.new_zeros(channels, dtype=exact) if bias is None else bias.to(exact)
    comm.note("statistics allreduce", 2 * channels * exact.itemsize)
    if comm.dry:
        return local.clone(), bias.detach(), bias.detach()
    start, end = comm.share(input.size)
    share = (end - start) / input.size
    return _Normalise.apply(comm, local, weight, bias, shape, group, share, eps)


class _Normalise(torch.autograd.Function):
    """Normalises on torch's batch-norm kernels, and like them keeps only the input."""

    @staticmethod
    def forward(
        ctx: Any,
        comm: Comm,
        local: Tensor,
        weight: Tensor,
        bias: Tensor,
        shape: Any,
        group: int,
        share: float,
        eps: float,
    ) -> tuple[Tensor, ...]:
        x = _reshaped(local, shape)
        own = torch.stack(
            torch.batch_norm_update_stats(x.to(weight.dtype), None, None, 0.0)
        ).double()
        # In float64, where the square of the mean does not swamp the variance.
        moments = comm.sum_(torch.stack((own[0], own[1] + own[0].square())) * share)
        mean, square = _over_groups(moments, group)
        mean, variance = (t.to(weight.dtype) for t in (mean, (square - mean.square()).clamp(min=0)))
        ctx.save_for_backward(local, weight, mean, variance)
        ctx.comm, ctx.shape, ctx.group, ctx.eps = comm, shape, group, eps
        ctx.count = x.numel() / x.shape[1] / share
        ctx.mark_non_differentiable(mean, variance)
        ctx.set_materialize_grads(False)
        result = functional.batch_norm(x, mean, variance, weight, bias, False, 0.0, eps)
        return _reshaped(result, local.shape).data, mean, variance  # a view can't be changed later

    @staticmethod
    @compat.not_compiled
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None, *_: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 8
        local, weight, mean, variance = ctx.saved_tensors
        x, scale = _reshaped(local, ctx.shape), (variance + ctx.eps).rsqrt()
        direct, by_weight, by_bias = compat.batch_norm_backward(
            _reshaped(grad, ctx.shape),
            x,
            weight,
            mean,
            variance,
            mean,
            scale,
            False,
            ctx.eps,
            [True] * 3,
        )
        sums = ctx.comm.sum_(torch.stack((by_weight, by_bias)) * weight)
        via_variance, via_mean = _over_groups(sums, ctx.group) / ctx.count
        slope = -via_variance * scale.square()
        per_channel = (-1, *[1] * (x.ndim - 2))
        direct.addcmul_(x, slope.view(per_channel))
        direct.sub_((via_mean * scale + slope * mean).view(per_channel))
        return None, _reshaped(direct, local.shape), by_weight, by_bias, None, None, None, None


def _reshaped(tensor: Tensor, shape: Any) -> Tensor:
    """Reshape, and give a batch of one sample the stride that a larger batch has.

    ``reshape`` gives it a smaller one, with which the CPU's kernel misreads channels-last tensors.
    """
    tensor = tensor.reshape(shape)
    if len(tensor) > 1:
        return tensor
    return tensor.as_strided(tensor.shape, (tensor.numel(), *tensor.stride()[1:]))


def _over_groups(rows: Tensor, group: int) -> Tensor:
    return rows.view(len(rows), -1, group).mean(2).repeat_interleave(group, 1)
