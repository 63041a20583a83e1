"""The packing kernels' entry point. csrc/message.h describes a job, and csrc/tile.h the code."""

import ctypes
from ctypes import c_float, c_int32, c_int64, c_uint32, c_void_p

import torch

from .library import kernels_on

DTYPES = frozenset([torch.float32, torch.bfloat16, torch.float16])
MOST_VALUES = 2**24  # in a row or a flat chunk, since a place in a message has 24 bits
TILE_VALUES, HEADER_BYTES, ENTRY_BYTES = 1024, 24, 8
ENCODE, REDUCE, DECODE = range(3)


class Job(ctypes.Structure):
    """What one launch does."""

    _fields_ = (
        *((n, c_void_p) for n in ("values", "result", "inbox", "outbox", "counters", "outcome")),
        ("row_stride", c_int64),
        *((name, c_uint32) for name in ("count", "in_bytes", "out_bytes")),
        *((name, c_int32) for name in ("kind", "type", "slices", "slice", "received", "own")),
        *((name, c_float) for name in ("before", "after")),
    )


def run(job: Job, device: torch.device) -> None:
    """Run the job on the current stream, or on the CPU at once."""
    kernels_on(device)["run_packing"](ctypes.byref(job))


def packing_version(device: torch.device) -> int:
    return int(kernels_on(device)["packing_version"]())
