"""Operators that treat each sample alone. They start a batch cut."""

from dataclasses import replace
from typing import Any

from torch.nn import functional

from ..part import Value
from ..registry import Call, rule

_WINDOWS = (
    "conv{}d conv_transpose{}d max_pool{}d avg_pool{}d adaptive_avg_pool{}d adaptive_max_pool{}d"
)

# The least number of axes with which the first is a batch.
_AXES: dict[Any, int] = {
    **{getattr(functional, n.format(d)): d + 2 for n in _WINDOWS.split() for d in (1, 2, 3)},
    functional.interpolate: 3,
    functional.pixel_shuffle: 4,
    functional.pixel_unshuffle: 4,
    functional.linear: 2,
    functional.group_norm: 3,
}


@rule(*_AXES, starts=True)
def per_sample(call: Call, input: Value, *args: Any, **kwargs: Any) -> Any:
    return _cut_first(call, input) if input.ndim >= _AXES[call.function] else NotImplemented


@rule(functional.embedding, starts=True)
def embedding(call: Call, input: Value, weight: Any, **options: Any) -> Any:
    counts_rows = options.get("max_norm") is not None or options.get("scale_grad_by_freq")
    return NotImplemented if counts_rows or not input.ndim else _cut_first(call, input)


def _cut_first(call: Call, input: Value) -> Any:
    if call.cut != "batch" or not call.args or any(part is not input for part in call.parts):
        return NotImplemented
    part = call.cut_along(input, 0)
    return replace(call, args=(part, *call.args[1:])).locally() if part else NotImplemented
