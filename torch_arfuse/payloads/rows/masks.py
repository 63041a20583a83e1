"""Sets of rows as they travel between the ranks: one bit for each row."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ... import kernels
from ..payload import Wrapped
from .cost import Touched

_Bits = NDArray[np.uint8]


def changed_bits(table: Tensor, base: Tensor | None) -> Tensor:
    """Return a bit for each row that differs from ``base``, or from zero, on the table's device."""
    flags = kernels.changed_rows(table, base).view(torch.uint8)
    words = torch.nn.functional.pad(flags, (0, -len(flags) % 8)).view(torch.int64)
    for shift in (7, 14, 28):  # moves each word's eight flags into its lowest byte
        words |= words >> shift
    return words.to(torch.uint8)


def gather_bits(bits: Tensor, model: Wrapped) -> Callable[[], _Bits]:
    """Start an all-gather on the device. Calling the result makes the host wait for it."""
    peers = model.lease.peers
    by_rank = bits.new_empty(peers.size, *bits.shape)
    by_rank[peers.rank].copy_(bits)
    wait = model.routes.flat.launch_gather(by_rank.flatten(1))
    return lambda: (wait(), by_rank.cpu().numpy())[1]


class Masks:
    """The rows of one table that each rank has changed."""

    def __init__(self, bits_by_rank: _Bits) -> None:
        self._bits = bits_by_rank
        self._union = _unpacked(np.bitwise_or.reduce(self._bits))

    def touched(self) -> Touched:
        most = max(np.count_nonzero(_unpacked(bits)) for bits in self._bits)
        return Touched(len(self._bits), int(most), int(np.count_nonzero(self._union)))

    def rows_of_any_rank(self) -> NDArray[np.intp]:
        return np.flatnonzero(self._union)

    def rows_of_every_rank(self) -> NDArray[np.intp]:
        return np.flatnonzero(_unpacked(np.bitwise_and.reduce(self._bits)))

    def rows_by_rank(self) -> list[NDArray[np.intp]]:
        return [np.flatnonzero(_unpacked(bits)) for bits in self._bits]


def _unpacked(bits: _Bits) -> NDArray[np.bool_]:
    return np.unpackbits(bits, bitorder="little").view(np.bool_)
