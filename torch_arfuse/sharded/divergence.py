"""Checksums, with which the ranks compare their weights.

DDP never makes weights equal again. If forward changes one in place, as an embedding's ``max_norm``
does, each rank goes on from its own values. Torch does not count a write through ``.data``, so only
the values can tell, and every step compares them.
"""

import torch
from torch import Tensor

from .. import compat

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


def _digest(tensor: Tensor) -> list[Tensor]:
    """Lay the bits out as a matrix, and return its row sums, its column sums and the remainder."""
    words = compat.plain(tensor).reshape(-1).view(_WORDS[tensor.itemsize])
    rows = len(words) // _COLUMNS
    if rows < 4:
        return [words]
    matrix = words[: rows * _COLUMNS].view(rows, _COLUMNS)
    return [*(matrix.sum(dim, dtype=words.dtype) for dim in (0, 1)), words[rows * _COLUMNS :]]
