"""Sets of rows as they travel between hosts: one bit for each row."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .cost import Touched

Mask = NDArray[np.bool_]


def packed(mask: Mask) -> Tensor:
    return torch.from_numpy(np.packbits(mask))


class Masks:
    """The masks of all ranks for one table."""

    def __init__(self, packed_by_rank: Tensor, rows: int) -> None:
        self._packed = packed_by_rank.numpy()
        self._rows = rows
        self._union = self._unpacked(np.bitwise_or.reduce(self._packed))

    def touched(self) -> Touched:
        most = max(np.count_nonzero(self._unpacked(bits)) for bits in self._packed)
        return Touched(len(self._packed), int(most), int(np.count_nonzero(self._union)))

    def all_rows(self) -> NDArray[np.intp]:
        return np.flatnonzero(self._union)

    def rows_by_rank(self) -> list[NDArray[np.intp]]:
        return [np.flatnonzero(self._unpacked(bits)) for bits in self._packed]

    def _unpacked(self, bits: NDArray[np.uint8]) -> Mask:
        return np.unpackbits(bits, count=self._rows).view(np.bool_)
