"""Checksums of every bit of some tensors, with which the ranks compare their weights and inputs.

Torch does not count a write through ``.data``, so only the values can show that they have changed.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from . import compat

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_COLUMNS = 1021  # a prime, so that it lines up with no layer's width
_MULTIPLIER = 0x2545F4914F6CDD1D


def checksums(groups: list[list[Tensor]]) -> Tensor:
    """Return a 64-bit checksum of the bits of each group of tensors.

    The arithmetic is on integers and wraps round, so no order of summation changes the result.
    """
    digests = [[piece for tensor in group for piece in _digest(tensor)] for group in groups]
    words = torch.cat([piece for digest in digests for piece in digest]).long()
    words += torch.arange(len(words), device=words.device).mul_(_MULTIPLIER)
    for _ in range(2):  # mix each word with its position, so that changes do not cancel
        words ^= words >> 29
        words *= _MULTIPLIER
    lengths = [sum(map(len, digest)) for digest in digests]
    return torch.stack([part.sum() for part in words.split_with_sizes(lengths)])


class Checksum:
    """Reads each tensor when it is added, on its own device. Only ``str`` waits for the device."""

    def __init__(self, tensors: Iterable[Tensor] = ()) -> None:
        self._digests: dict[torch.device, list[Tensor]] = {}
        for tensor in tensors:
            self.add(tensor)

    def add(self, tensor: Tensor) -> None:
        for part in _dense_parts(tensor.detach()):
            values = part.resolve_conj().resolve_neg()
            values = torch.view_as_real(values) if values.is_complex() else values
            self._digests.setdefault(values.device, []).append(torch.cat(_digest(values)).long())

    def __str__(self) -> str:
        sums = (checksums([[torch.cat(digests)]]).item() for digests in self._digests.values())
        return f"checksum {int(sum(sums)) % 2**64:016x}"


def _dense_parts(tensor: Tensor) -> list[Tensor]:
    if tensor.is_meta or not tensor.numel():
        return []
    if flatten := getattr(tensor, "__tensor_flatten__", None):  # a subclass that wraps others
        return [part for name in flatten()[0] for part in _dense_parts(getattr(tensor, name))]
    if tensor.is_nested:
        return list(tensor.unbind())
    if tensor.is_quantized:
        return [tensor.dequantize()]
    if tensor.is_mkldnn:
        return [tensor.to_dense()]
    if tensor.layout != torch.strided:
        sparse = tensor.to_sparse().coalesce()
        return [sparse.indices(), sparse.values()]
    return [tensor]


def _digest(tensor: Tensor) -> list[Tensor]:
    """Lay the bits out as a matrix, and return its row sums, its column sums and the remainder."""
    words = compat.plain(tensor).reshape(-1).view(_WORDS[tensor.itemsize])
    rows = len(words) // _COLUMNS
    if rows < 4:
        return [words]
    matrix = words[: rows * _COLUMNS].view(rows, _COLUMNS)
    return [*(matrix.sum(dim, dtype=words.dtype) for dim in (0, 1)), words[rows * _COLUMNS :]]
