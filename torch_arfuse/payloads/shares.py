"""How a tensor is shared out: flattened in logical order, and cut as ``torch.chunk`` cuts.

No plan and no memory format has any bearing on it, so optimizer state never has to move. A message
is a matrix with a row for each rank, which holds that rank's share of each tensor, padded.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import compat


def padded_size(tensor: Tensor, ranks: int) -> int:
    return -(-tensor.numel() // ranks)


def share_of(tensor: Tensor, rank: int, ranks: int) -> Tensor:
    """A view if ``tensor`` is contiguous. The last ranks' shares may be short, or empty."""
    size = padded_size(tensor, ranks)
    return compat.plain(tensor).reshape(-1)[rank * size : (rank + 1) * size]


def new_message(tensors: Sequence[Tensor], ranks: int) -> Tensor:
    width = sum(padded_size(tensor, ranks) for tensor in tensors)
    return torch.empty(ranks, width, dtype=tensors[0].dtype, device=tensors[0].device)


def pack(tensors: Sequence[Tensor], ranks: int) -> Tensor:
    message = new_message(tensors, ranks)
    flats = [tensor.reshape(-1) for tensor in tensors if tensor.numel()]
    return compat.chunk_cat(flats, message) if flats else message


def pack_row(row: Tensor, tensors: Sequence[Tensor], shares: Sequence[Tensor], ranks: int) -> None:
    pieces = []
    for tensor, share in zip(tensors, shares, strict=True):
        pieces.append(share)
        if missing := padded_size(tensor, ranks) - len(share):
            pieces.append(share.new_zeros(missing))
    torch.cat(pieces, out=row)


def unpack_row(row: Tensor, tensors: Sequence[Tensor], rank: int, ranks: int) -> list[Tensor]:
    sizes = [padded_size(tensor, ranks) for tensor in tensors]
    return [
        padded[: max(0, tensor.numel() - rank * len(padded))]
        for tensor, padded in zip(tensors, row.split_with_sizes(sizes), strict=True)
    ]


def unpack(message: Tensor, tensors: Sequence[Tensor]) -> None:
    ranks = len(message)
    sizes = [padded_size(tensor, ranks) for tensor in tensors]
    direct = [tensor.is_contiguous() and tensor.numel() % ranks == 0 for tensor in tensors]
    targets = [
        tensor.view(ranks, size) if fits else tensor.new_empty(ranks, size)
        for tensor, size, fits in zip(tensors, sizes, direct, strict=True)
    ]
    torch.split_with_sizes_copy(message, sizes, dim=1, out=targets)
    for tensor, target, fits in zip(tensors, targets, direct, strict=True):
        if not fits:
            tensor.copy_(target.view(-1)[: tensor.numel()].view(tensor.shape))
