"""Upsampling and adaptive pooling on rows."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..part import Part, Range, Value
from ..registry import Call, rule
from .rows import HEIGHT, as_result, by_rows, on_rows, pair

_HALO_ROWS = {"nearest": 0, "nearest-exact": 0, "bilinear": 1, "bicubic": 2}
_ROWS_AT_ONCE = 256


@rule(functional.interpolate, starts=True)
def interpolate(
    call: Call,
    input: Value,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    **options: Any,
) -> Any:
    if not by_rows(call, input) or not call.result.is_floating_point():
        return NotImplemented
    height, (new_height, new_width) = input.shape[HEIGHT], call.result.shape[2:]
    scales = None if scale_factor is None else pair(scale_factor)
    ratio = new_height // height
    even = ratio * height == new_height and (scales is None or scales[0] == ratio)

    def resize(rows: Tensor, times: int) -> Tensor:
        if scales is None:
            shape = rows.shape[HEIGHT] * times, new_width
            return functional.interpolate(rows, shape, None, mode, **options)
        return functional.interpolate(rows, None, (float(times), float(scales[1])), mode, **options)

    # With a power of two, a block of rows rounds its coordinates just as the whole image does.
    if even and ratio.bit_count() == 1 and mode in _HALO_ROWS and not options.get("align_corners"):
        halo = _HALO_ROWS[mode]

        def block(start: int, end: int) -> Range:
            return max(0, start // ratio - halo), min(height, -(-end // ratio) + halo)

        local = on_rows(call, input, block, lambda rows: resize(rows, ratio))
        return as_result(call, local, block(*call.comm.share(new_height))[0] * ratio)

    # Otherwise use that it is linear, and acts on the two axes apart.
    margin = 3 + math.ceil(3 * height / new_height)

    def band(start: int, end: int) -> Range:
        low, high = start * height // new_height, -(-end * height // new_height)
        return max(0, low - margin), min(height, high + margin)

    def mix(rows: Tensor) -> Tensor:
        own = call.comm.share(new_height)
        if call.comm.dry:
            return rows.new_empty(own[1] - own[0], rows.shape[HEIGHT]) @ resize(rows, 1)
        target = ("size", (new_height, 2)) if scales is None else ("scale_factor", (scales[0], 1.0))
        settings = (target, ("mode", mode), *options.items())
        weights = _row_weights(height, band(*own), own, settings, rows.dtype, rows.device)
        with torch.autocast(rows.device.type, enabled=False):
            return weights @ resize(rows, 1)

    return as_result(call, on_rows(call, input, band, mix))


@functools.lru_cache(maxsize=64)
def _row_weights(
    height: int,
    sources: Range,
    targets: Range,
    settings: Any,
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    """Find how much each source row adds to each target row, by resampling unit rows."""
    exact = torch.promote_types(dtype, torch.float32)
    with torch.inference_mode(False), torch.autocast(device.type, enabled=False):
        columns = []
        for rows in torch.arange(*sources, device=device).split(_ROWS_AT_ONCE):
            units = functional.one_hot(rows, height).to(exact)[None, :, :, None].repeat(1, 1, 1, 2)
            columns.append(
                functional.interpolate(units, **dict(settings))[0, :, slice(*targets), 0]
            )
        return torch.cat(columns).T.to(dtype)


@rule(functional.adaptive_avg_pool2d, functional.adaptive_max_pool2d)
def adaptive_pool(call: Call, input: Part, output_size: Any, return_indices: bool = False) -> Any:
    if (input.ndim, input.axis) != (4, HEIGHT) or return_indices:
        return NotImplemented
    shape, is_mean = call.result.shape[2:], call.function is functional.adaptive_avg_pool2d
    if shape[0] > 1:
        return interpolate(call, input, shape, mode="area") if is_mean else NotImplemented
    own = call.function(input.local, shape)
    if is_mean:
        return call.comm.stack(own * (input.local.shape[HEIGHT] / input.size)).sum(0)
    return call.comm.stack(own).max(0).values
