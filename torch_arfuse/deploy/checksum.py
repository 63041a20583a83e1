"""A checksum of every bit of some tensors, for comparing them between the ranks."""

import hashlib
from collections.abc import Iterable

import torch
from torch import Tensor

_COLUMNS = 1021  # a prime, so that it lines up with no layer's width


class Checksum:
    """Reads each tensor when it is added, on its own device. Only ``str`` waits for the device."""

    def __init__(self, tensors: Iterable[Tensor] = ()) -> None:
        self._words: dict[torch.device, list[Tensor]] = {}
        for tensor in tensors:
            self.add(tensor)

    def add(self, tensor: Tensor) -> None:
        for values in _dense_parts(tensor.detach()):
            self._words.setdefault(values.device, []).append(_folded(_words(values)))

    def __str__(self) -> str:
        digest = hashlib.sha256()
        for words in self._words.values():
            digest.update(_folded(torch.cat(words)).cpu().numpy().tobytes())
        return f"checksum {digest.hexdigest()[:16]}"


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


def _words(tensor: Tensor) -> Tensor:
    flat = tensor.resolve_conj().resolve_neg().reshape(-1)
    if flat.stride(0) != 1 or flat.nbytes % 4 or flat.storage_offset() * flat.itemsize % 4:
        padded = flat.new_zeros(len(flat) + -len(flat) % 4)
        padded[: len(flat)] = flat
        flat = padded
    return flat.view(torch.int32)


def _folded(words: Tensor) -> Tensor:
    """Lay the words out as a matrix, and return its row sums, its column sums and the remainder.

    Integer sums wrap round, so no order of summation changes them.
    """
    rows = len(words) // _COLUMNS
    if rows < 4:
        return words.clone()
    matrix = words[: rows * _COLUMNS].view(rows, _COLUMNS)
    sums = [matrix.sum(dim, dtype=words.dtype) for dim in (0, 1)]
    return torch.cat([*sums, words[rows * _COLUMNS :]])
