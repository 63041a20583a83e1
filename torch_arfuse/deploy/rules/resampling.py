"""Upsampling and adaptive pooling on rows."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..part import Part, Range, Value, shares
from ..registry import Call, rule
from .rows import HEIGHT, as_result, by_rows, joined, on_rows, pair

_HALO_ROWS = {"nearest": 0, "nearest-exact": 0, "bilinear": 1, "bicubic": 2}
_MODES = (*_HALO_ROWS, "area")


@rule(functional.interpolate, starts=True)
def interpolate(
    call: Call,
    input: Value,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    **options: Any,
) -> Any:
    if not by_rows(call, input) or not call.result.is_floating_point() or mode not in _MODES:
        return NotImplemented
    height, (new_height, new_width) = input.shape[HEIGHT], call.result.shape[2:]
    scales = None if scale_factor is None else pair(scale_factor)
    ratio = new_height // height
    even = ratio * height == new_height and (scales is None or scales[0] == ratio)

    def resize(rows: Tensor) -> Tensor:
        if scales is None:
            shape = rows.shape[HEIGHT] * ratio, new_width
            return functional.interpolate(rows, shape, None, mode, **options)
        return functional.interpolate(rows, None, (float(ratio), float(scales[1])), mode, **options)

    # With a power of two, a block of rows rounds its coordinates just as the whole image does.
    if even and ratio.bit_count() == 1 and mode in _HALO_ROWS and not options.get("align_corners"):
        halo = _HALO_ROWS[mode]

        def block(start: int, end: int) -> Range:
            return max(0, start // ratio - halo), min(height, -(-end // ratio) + halo)

        local = on_rows(call, input, block, resize)
        return as_result(call, local, block(*call.comm.share(new_height))[0] * ratio)

    # Otherwise the rows that a result mixes depend on how torch rounds, and that decides where an
    # infinity goes. So torch's kernel runs on the whole height, with zeros in the other rows.
    margin = 3 + math.ceil(3 * height / new_height)

    def band(start: int, end: int) -> Range:
        low, high = start * height // new_height, -(-end * height // new_height)
        return max(0, low - margin), min(height, high + margin)

    def in_whole_height(rows: Tensor) -> Tensor:
        start, end = call.comm.share(new_height)
        low, high = band(start, end)
        results = []
        with torch.autograd.graph.saved_tensors_hooks(_without_values, lambda saved: saved):
            # So few channels at a time take only the memory of a share.
            for first, last in shares(rows.shape[1], min(rows.shape[1], call.comm.ranks)):
                padded = functional.pad(rows[:, first:last], (0, 0, low, height - high))
                whole = functional.interpolate(padded, size, scale_factor, mode, **options)
                results.append(whole[:, :, start:end].clone())
        return joined(results, 1)

    return as_result(call, on_rows(call, input, band, in_whole_height))


def _without_values(saved: Tensor) -> Tensor:
    """Resampling is linear, so its backward needs only the shape of its input."""
    return saved.new_zeros(()).expand(saved.shape)


@rule(functional.adaptive_avg_pool2d, functional.adaptive_max_pool2d)
def adaptive_pool(call: Call, input: Part, output_size: Any, return_indices: bool = False) -> Any:
    if (input.ndim, input.axis) != (4, HEIGHT) or return_indices:
        return NotImplemented
    shape, is_mean = call.result.shape[2:], call.function is functional.adaptive_avg_pool2d
    if shape[0] > 1:
        return interpolate(call, input, shape, mode="area") if is_mean else NotImplemented
    own = call.function(input.local, shape)
    if is_mean:
        shares = call.comm.stack(own * (input.local.shape[HEIGHT] / input.size))
        return shares.sum(0).to(call.result.dtype)
    # The same kernel again, so that the same one of several maxima or NaNs gets the gradient.
    return call.function(call.comm.stack(own[:, :, 0]).movedim(0, HEIGHT), shape)
