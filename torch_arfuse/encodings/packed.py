"""The packed encoding: every bit of every value, in fewer bytes. See docs/packing.md."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import kernels
from ..kernels import packing
from ..kernels.library import TYPE_CODES
from .encoding import Chunk, Code


class Packed(Code):
    dtypes = packing.DTYPES
    header_bytes = packing.HEADER_BYTES

    def obstacle(self, device: torch.device) -> str:
        reason = kernels.backend(device).reason
        return reason and f"it needs the compiled extension, and {reason}"

    def version(self, device: torch.device) -> int:
        return packing.packing_version(device)

    def most_bytes(self, values: Tensor, slices: int) -> int:
        # As ``Cutting`` in csrc/message.h does.
        width = values.shape[1] if values.ndim == 2 else -(-len(values) // (8 * slices)) * 8
        table_bytes = max(1, -(-width // packing.TILE_VALUES)) * packing.ENTRY_BYTES
        return -(-(self.header_bytes + table_bytes + width * values.itemsize) // 16) * 16

    def sizes(self, messages: Sequence[Tensor]) -> list[int]:
        if messages[0].is_cpu:  # with no torch operation, each of which would give up the GIL
            return [ctypes.c_int32.from_address(m.data_ptr() + 8).value for m in messages]
        return torch.cat([message[8:12] for message in messages]).view(torch.int32).tolist()

    def encode(self, chunk: Chunk, outbox: Tensor, skip: int = -1) -> None:
        _run(packing.Job(kind=packing.ENCODE, slice=skip), chunk, None, outbox)

    def reduce(self, chunk: Chunk, index: int, inbox: Tensor, place: int, into: Tensor) -> None:
        job = packing.Job(kind=packing.REDUCE, slice=index, own=place, result=into.data_ptr())
        _run(job, chunk, inbox, into if into.dtype == torch.uint8 else None)

    def decode(self, chunk: Chunk, inbox: Tensor, skip: int = -1) -> None:
        _run(packing.Job(kind=packing.DECODE, slice=skip), chunk, inbox, None)


def _run(job: packing.Job, chunk: Chunk, inbox: Tensor | None, outbox: Tensor | None) -> None:
    values, job.slices, job.before, job.after, counters, outcome = chunk
    job.count = count = values.shape[-1]
    is_strided = count > 1 and values.stride(-1) != 1
    if values.dtype not in packing.DTYPES or is_strided or count > packing.MOST_VALUES:
        raise ValueError(
            f"packing takes up to {packing.MOST_VALUES} contiguous values of float32, "
            f"bfloat16 or float16, not {list(values.shape)} of {values.dtype}"
        )
    job.values, job.type = values.data_ptr(), TYPE_CODES[values.dtype]
    job.row_stride = max(1, values.stride(0)) if values.ndim == 2 else 0
    job.counters, job.outcome = counters.data_ptr(), outcome.data_ptr()
    if inbox is not None:
        job.inbox, (job.received, job.in_bytes) = inbox.data_ptr(), inbox.shape
    if outbox is not None:
        job.outbox, job.out_bytes = outbox.data_ptr(), outbox.shape[-1]
    packing.run(job, values.device)
