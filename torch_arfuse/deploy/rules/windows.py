"""Convolution, pooling and padding on rows, with a halo from the neighbours."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ... import compat
from ..part import Part, Range, Value, shares
from ..registry import Call, rule
from .rows import HEIGHT, as_result, by_rows, on_rows, pair


def _window(kernel: int, stride: int, padding: int, dilation: int) -> Callable[[int, int], Range]:
    reach = dilation * (kernel - 1) + 1
    return lambda start, end: (start * stride - padding, (end - 1) * stride - padding + reach)


@rule(functional.conv2d, starts=True)
def conv2d(
    call: Call,
    input: Value,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    if not by_rows(call, input):
        return NotImplemented
    stride, dilation = pair(stride), pair(dilation)
    reach = [d * (k - 1) for d, k in zip(dilation, weight.shape[2:], strict=True)]
    uneven = padding == "same" and reach[1] % 2
    if isinstance(padding, str):
        padding = [r // 2 if padding == "same" else 0 for r in reach]
    above, beside = pair(padding)

    def convolve(rows: Tensor, bias: Tensor | None = bias, above: int = 0) -> Tensor:
        rows = functional.pad(rows, (0, 1)) if uneven else rows
        return functional.conv2d(rows, weight, bias, stride, (above, beside), dilation, groups)

    keeps_rows = stride[0] == 1 and reach[0] == 2 * above
    if isinstance(input, Part) and keeps_rows and 0 < above <= input.size // call.comm.ranks:
        # Convolution is linear: convolve our own rows, then add what the halos contribute.
        wanted = [(a - above, b + above) for a, b in shares(input.size, call.comm.ranks)]
        top, own, bottom = call.comm.halo(input, wanted)
        top = convolve(functional.pad(top, (0, 0, 0, reach[0])), None)
        bottom = convolve(functional.pad(bottom, (0, 0, reach[0], 0)), None)
        return as_result(call, _AddEdges.apply(convolve(own, bias, above), top, bottom))
    needs = _window(weight.shape[2], stride[0], above, dilation[0])
    return as_result(call, on_rows(call, input, needs, convolve))


class _AddEdges(torch.autograd.Function):
    """Adds the halos' part in place. Adding to a slice would copy the gradient in backward."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, top: Tensor, bottom: Tensor) -> Tensor:
        ctx.count = top.shape[HEIGHT]
        ctx.mark_dirty(rows)
        ctx.set_materialize_grads(False)
        rows[:, :, : ctx.count].add_(top)
        rows[:, :, -ctx.count :].add_(bottom)
        return rows

    @staticmethod
    @compat.not_compiled
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None
        return grad, grad[:, :, : ctx.count], grad[:, :, -ctx.count :]


@rule(functional.conv_transpose2d, starts=True)
def conv_transpose2d(
    call: Call,
    input: Value,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Any:
    if not by_rows(call, input):
        return NotImplemented
    step, (cropped, beside) = pair(stride)[0], pair(padding)
    reach = pair(dilation)[0] * (weight.shape[2] - 1)

    def needs(start: int, end: int) -> Range:
        """Return the rows that add to these, and enough for the result to span them."""
        first, last = start + cropped, end - 1 + cropped
        low = min(math.ceil((first - reach) / step), first // step)
        return low, max(last // step, math.ceil((last - reach) / step)) + 1

    def convolve(rows: Tensor) -> Tensor:
        extra = 0, pair(output_padding)[1]
        return functional.conv_transpose2d(
            rows, weight, bias, stride, (0, beside), extra, groups, dilation
        )

    low, _ = needs(*call.comm.share(call.result.shape[HEIGHT]))
    return as_result(call, on_rows(call, input, needs, convolve), low * step - cropped)


@rule(functional.max_pool2d, torch.max_pool2d, starts=True)
def max_pool2d(
    call: Call,
    input: Value,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    if not by_rows(call, input) or not call.result.is_floating_point():
        return NotImplemented
    options = kernel_size, stride or kernel_size, padding, dilation
    return _pooled(call, input, lambda x: functional.max_pool2d(x, *options, ceil_mode), *options)


@rule(functional.avg_pool2d, starts=True)
def avg_pool2d(
    call: Call,
    input: Value,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    if not by_rows(call, input) or not call.result.is_floating_point():
        return NotImplemented
    options = kernel_size, stride or kernel_size, padding

    def pool(rows: Tensor) -> Tensor:
        return functional.avg_pool2d(rows, *options, ceil_mode, count_include_pad, divisor_override)

    return _pooled(call, input, pool, *options, 1)


def _pooled(call: Call, input: Value, pool: Callable[[Tensor], Tensor], *options: Any) -> Part:
    """Pool a block of rows as if it were an image, and drop the results at its false edges.

    Torch's kernel then pads the true edges itself. No fill could stand in for that: the padding
    never wins a maximum, even against minus infinity, and a mean may not count it.
    """
    kernel, stride, padding, dilation = (pair(option)[0] for option in options)
    window, height = _window(kernel, stride, padding, dilation), input.shape[HEIGHT]
    last_start = height - dilation * (kernel - 1) - 1  # a block holds a full window

    def block(start: int, end: int) -> Range:
        low, high = window(start, end)
        return max(0, min(low, last_start)) // stride * stride, min(high, height)

    low, _ = block(*call.comm.share(call.result.shape[HEIGHT]))
    return as_result(call, on_rows(call, input, block, pool), low // stride)


@rule(functional.pad)
def pad(
    call: Call, input: Part, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Any:
    at = 2 * (input.ndim - 1 - input.axis)
    if not any(pad[at : at + 2]):
        return call.locally() if any(pad) else call.part(input.local.clone(), input.axis)
    if not by_rows(call, input) or (mode != "constant" and min(pad) < 0):
        return NotImplemented
    above, size, others = pad[2], input.size, (*pad[:2], 0, 0, *pad[4:])
    if mode == "constant":
        rest = partial(functional.pad, pad=others, value=value)
        return as_result(
            call, on_rows(call, input, lambda a, b: (a - above, b - above), rest, value or 0)
        )

    def sources(start: int, end: int) -> list[int]:
        rows = range(start - above, end - above)
        if mode == "reflect":
            return [min(abs(row), 2 * (size - 1) - row) for row in rows]
        return [row % size if mode == "circular" else min(max(row, 0), size - 1) for row in rows]

    def pick(rows: Tensor) -> Tensor:
        own = sources(*call.comm.share(call.result.shape[HEIGHT]))
        picked = rows.index_select(HEIGHT, torch.tensor(own, device=rows.device) - min(own))
        return functional.pad(picked, others, mode)

    def needs(start: int, end: int) -> Range:
        return min(sources(start, end)), max(sources(start, end)) + 1

    return as_result(call, on_rows(call, input, needs, pick))
