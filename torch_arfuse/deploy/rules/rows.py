"""What the height rules share."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ... import compat
from ..part import Part, Range, Value, shares
from ..registry import Call

HEIGHT = 2


def pair(value: Any) -> tuple[Any, Any]:
    values = list(value) if isinstance(value, Sequence) else [value]
    return values[0], values[-1]


def by_rows(call: Call, input: Value) -> bool:
    """Say whether this is a batch of images, with input and result rows for every rank."""
    return (
        call.cut == "height"
        and isinstance(call.result, Tensor)
        and input.ndim == 4
        and min(input.shape[HEIGHT], call.result.shape[HEIGHT]) >= call.comm.ranks
        and all(part is input and part.axis == HEIGHT for part in call.parts)
    )


def on_rows(
    call: Call,
    input: Value,
    needs: Callable[[int, int], Range],
    operator: Callable[[Tensor], Tensor],
    fill: float = 0.0,
) -> Tensor:
    """Apply ``operator`` to the input rows that this rank's output rows need, wherever they are."""
    wanted = [needs(*rows) for rows in shares(call.result.shape[HEIGHT], call.comm.ranks)]
    if isinstance(input, Tensor):
        (low, high), size = wanted[call.comm.rank], input.shape[HEIGHT]
        start, end = (min(max(row, 0), size) for row in (low, high))
        above = min(high, 0) - min(low, 0)
        padding = 0, 0, above, high - low - above - (end - start)
        return operator(torch.nn.functional.pad(input[:, :, start:end], padding, value=fill))
    if wanted == shares(input.size, call.comm.ranks):
        return operator(input.local)
    pieces = call.comm.halo(input, wanted, fill)
    rows = joined(pieces)
    if compat.saved_tensors_hook():  # such as a checkpoint's, which ours would hide
        return operator(rows)
    # Backward joins the pieces again. Kept, the copy would double the activations.
    kept, key = [piece.detach() for piece in pieces], id(rows)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda saved: None if id(saved) == key else saved.detach(),
        partial(_unpacked, kept),
    ):
        return operator(rows)


@compat.not_compiled
def _unpacked(pieces: list[Tensor], saved: Tensor | None) -> Tensor:
    return joined(pieces) if saved is None else saved


def joined(pieces: Sequence[Tensor], axis: int = HEIGHT) -> Tensor:
    # Under autocast to one 16-bit type, ``cat`` refuses the other.
    with torch.autocast(pieces[0].device.type, enabled=False):
        return torch.cat(list(pieces), axis)


def as_result(call: Call, local: Tensor, first: int | None = None) -> Part:
    """Make ``local`` this rank's share. If it has more rows, ``first`` numbers its first."""
    start, end = call.comm.share(call.result.shape[HEIGHT])
    if first is not None and local.shape[HEIGHT] != end - start:
        local = local.narrow(HEIGHT, start - first, end - start).clone()
    return Part(local, HEIGHT, call.result.shape)
