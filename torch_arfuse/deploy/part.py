"""A tensor of which each rank holds a share.

Gradients follow DDP's convention. The true gradient of a whole tensor is the mean of what the ranks
hold, and that of a share is what its rank holds, over the number of ranks. So slicing needs no
communication in backward, and the parameters' gradients come out right under DDP's average.
Any other whole tensor that a rule reads has that mean taken at once, so that the user's hooks and
autograd Functions see its true gradient.
"""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

Range = tuple[int, int]


def shares(size: int, ranks: int) -> list[Range]:
    """Return each rank's range. It depends on the size alone, so equal tensors line up."""
    return list(pairwise(size * rank // ranks for rank in range(ranks + 1)))


@dataclass(frozen=True, eq=False)
class Part:
    local: Tensor
    """This rank's share, which is never empty."""
    axis: int
    shape: torch.Size
    """Of the whole tensor."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        """Of the whole tensor, along the axis."""
        return self.shape[self.axis]

    def is_cut_along(self, dims: int | tuple[int, ...] | list[int]) -> bool:
        return self.axis in [d % self.ndim for d in ([dims] if isinstance(dims, int) else dims)]


Value = Tensor | Part
