"""Loading the compiled libraries."""

import ctypes
import functools
import sys
from collections.abc import Callable
from ctypes import c_char_p, c_double, c_int, c_int64, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from .. import compat

TYPE_CODES = {torch.float32: 0, torch.float64: 1, torch.float16: 2, torch.bfloat16: 3}

# Destination and its type, source and its type, count, factor.
_SCALE_CAST = (c_void_p, c_int, c_void_p, c_int, c_int64, c_double)
SIGNATURES = {
    "move_rows": (*_SCALE_CAST, c_void_p, c_int64, c_int),  # row numbers, width, kind of move
    "changed_rows": (c_void_p, c_void_p, c_void_p, c_int64, c_int64),
}
_VECTOR_LEVELS = {"AVX2": 1, "AVX512": 2}

Kernel = Callable[..., Any]


@dataclass(frozen=True)
class Backend:
    """What runs the kernels on one device."""

    name: str
    """``"extension"`` or ``"torch"``."""
    reason: str = ""
    """Why the extension is not in use."""

    def __str__(self) -> str:
        return f"{self.name} ({self.reason})" if self.reason else self.name


def backend(device: torch.device | str = "cpu") -> Backend:
    """Say whether the compiled extension or torch operations run the kernels on ``device``."""
    kernels = _kernels_for(torch.empty(0, device=device).device)
    return Backend("torch", kernels) if isinstance(kernels, str) else Backend("extension")


def kernels_on(device: torch.device) -> dict[str, Kernel]:
    """Return the compiled kernels, for work that no torch operation can stand in for."""
    if isinstance(kernels := _kernels_for(device), str):
        raise RuntimeError(kernels)
    return kernels


def kernel_for(name: str, first: torch.Tensor, second: torch.Tensor) -> Kernel | None:
    """The compiled kernel, if there is one that takes these tensors."""
    kernels = _kernels_for(first.device)
    if (
        isinstance(kernels, str)
        or not (first.dtype in TYPE_CODES and second.dtype in TYPE_CODES)
        or not (first.is_contiguous() and second.is_contiguous())
    ):
        return None
    return kernels[name]


@functools.cache
def _kernels_for(device: torch.device) -> dict[str, Kernel] | str:
    """The compiled kernels for ``device``, or the reason that there are none."""
    try:
        if device.type == "cpu":
            library = _load("cpu")
            threaded = SIGNATURES | {"scale_cast": _SCALE_CAST}
            return {
                **{name: _cpu_kernel(library, name, threaded[name]) for name in threaded},
                "run_packing": _one_core_kernel(library.arfuse_run_packing),
                "packing_version": library.arfuse_packing_version,
            }
        if device.type == "cuda":
            library = _load("cuda")
            _check_device(library, device.index)
            names = SIGNATURES | {"run_packing": (c_void_p,)}
            kernels = {n: _cuda_kernel(library, n, names[n], device.index) for n in names}
            return kernels | {"packing_version": library.arfuse_packing_version}
    except (OSError, AttributeError) as error:  # the latter from a library of an older build
        return str(error)
    return f"there are no kernels for {device.type} devices"


def _load(kind: str) -> ctypes.CDLL:
    # An editable install spreads the package over two folders.
    for folder in sys.modules["torch_arfuse"].__path__:
        path = Path(folder, f"libarfuse_{kind}.so")
        if path.exists():
            return ctypes.CDLL(str(path))
        if (log := path.with_suffix(".log")).exists():
            raise OSError(f"nvcc could not compile the CUDA extension; its output is in {log}")
    raise OSError(f"the {kind.upper()} extension was not built")


def _cpu_kernel(library: ctypes.CDLL, name: str, signature: tuple[Any, ...]) -> Kernel:
    function = getattr(library, f"arfuse_{name}")
    function.argtypes, function.restype = (*signature, c_int, c_int), None
    level = _vector_level()
    return lambda *arguments: function(*arguments, torch.get_num_threads(), level)


def _one_core_kernel(function: Any) -> Kernel:
    function.argtypes, function.restype = (c_void_p, c_int), None
    level = _vector_level()
    return lambda job: function(job, level)


def _vector_level() -> int:
    return _VECTOR_LEVELS.get(torch.backends.cpu.get_cpu_capability(), 0)


def _check_device(library: ctypes.CDLL, index: int) -> None:
    library.arfuse_check_device.restype = c_char_p
    with torch.cuda.device(index):
        error = library.arfuse_check_device(index)
    if error:
        raise OSError(f"the CUDA extension cannot run on cuda:{index}: {error.decode()}")


def _cuda_kernel(library: ctypes.CDLL, name: str, signature: tuple[Any, ...], index: int) -> Kernel:
    function = getattr(library, f"arfuse_{name}")
    function.argtypes, function.restype = (*signature, c_int, c_void_p), c_char_p

    def launch(*arguments: float) -> None:
        with torch.cuda.device(index):
            error = function(*arguments, index, compat.raw_stream(index))
        if error:
            raise RuntimeError(f"{name} failed to launch on cuda:{index}: {error.decode()}")

    return launch
