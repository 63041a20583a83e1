"""Scale and scale-and-cast: the kernels in csrc/, or torch operations with the same results."""

import ctypes
import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

import torch_arfuse

_TYPE_CODES = {torch.float32: 0, torch.float64: 1, torch.float16: 2, torch.bfloat16: 3}
_VECTOR_LEVELS = {"AVX2": 1, "AVX512": 2}
_COMMON_ARGUMENTS = (
    *(ctypes.c_void_p, ctypes.c_int),  # destination and its type
    *(ctypes.c_void_p, ctypes.c_int),  # source and its type
    *(ctypes.c_int64, ctypes.c_double),  # count and factor
)

_Kernel = Callable[[int, int, int, int, int, float], None]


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
    kernel = _kernel_for(torch.empty(0, device=device).device)
    return Backend("torch", kernel) if isinstance(kernel, str) else Backend("extension")


def scale_(tensor: torch.Tensor, factor: float) -> torch.Tensor:
    """Multiply ``tensor`` by ``factor`` in place, on the current stream."""
    if factor != 1.0:
        address = tensor.data_ptr()
        _run(tensor, address, tensor, address, factor)
    return tensor


def scale_cast(dst: torch.Tensor, src: torch.Tensor, factor: float = 1.0) -> torch.Tensor:
    """Write ``src * factor`` to ``dst`` in one pass, on the current stream.

    The product is formed in fp32 (fp64 if either side is) and then rounded to ``dst``'s dtype.
    """
    if dst.shape != src.shape or dst.device != src.device:
        raise ValueError(
            f"scale_cast needs one shape and one device, but dst is {tuple(dst.shape)} on "
            f"{dst.device} and src is {tuple(src.shape)} on {src.device}"
        )
    dst_address, src_address = dst.data_ptr(), src.data_ptr()
    offset = dst_address - src_address
    if -dst.nbytes < offset < src.nbytes and (offset or dst.dtype != src.dtype):
        raise ValueError("scale_cast needs dst and src to be the same tensor or not to overlap")
    _run(dst, dst_address, src, src_address, factor)
    return dst


def _run(
    dst: torch.Tensor, dst_address: int, src: torch.Tensor, src_address: int, factor: float
) -> None:
    kernel = _kernel_for(dst.device)
    dst_code, src_code = _TYPE_CODES.get(dst.dtype), _TYPE_CODES.get(src.dtype)
    if (
        isinstance(kernel, str)
        or dst_code is None
        or src_code is None
        or not (dst.is_contiguous() and src.is_contiguous())
    ):
        scale_cast_with_torch(dst, src, factor)
    else:
        kernel(dst_address, dst_code, src_address, src_code, dst.numel(), factor)


@torch.no_grad()
def scale_cast_with_torch(dst: torch.Tensor, src: torch.Tensor, factor: float) -> None:
    """The torch operations that the kernels replace."""
    if factor == 1.0:
        dst.copy_(src)
    elif dst.itemsize > src.itemsize:
        dst.copy_(src).mul_(factor)
    elif dst.itemsize == src.itemsize and dst.dtype != src.dtype:
        torch.mul(src.float(), factor, out=dst)  # in 16 bits, the product would round twice
    else:
        torch.mul(src, factor, out=dst)


@functools.cache
def _kernel_for(device: torch.device) -> _Kernel | str:
    """The compiled kernel for ``device``, or the reason that there is none."""
    try:
        if device.type == "cpu":
            return _cpu_kernel(_load("cpu"))
        if device.type == "cuda":
            return _cuda_kernel(_load("cuda"), device.index)
    except OSError as error:
        return str(error)
    return f"there are no kernels for {device.type} devices"


def _load(kind: str) -> ctypes.CDLL:
    # An editable install spreads the package over two folders.
    for folder in torch_arfuse.__path__:
        path = Path(folder, f"libarfuse_{kind}.so")
        if path.exists():
            return ctypes.CDLL(str(path))
    raise OSError(f"the {kind.upper()} extension was not built")


def _cpu_kernel(library: ctypes.CDLL) -> _Kernel:
    function = library.arfuse_scale_cast
    function.argtypes = (*_COMMON_ARGUMENTS, ctypes.c_int, ctypes.c_int)
    function.restype = None
    level = _VECTOR_LEVELS.get(torch.backends.cpu.get_cpu_capability(), 0)
    return lambda *arguments: function(*arguments, torch.get_num_threads(), level)


def _cuda_kernel(library: ctypes.CDLL, index: int) -> _Kernel:
    library.arfuse_check_device.restype = ctypes.c_char_p
    with torch.cuda.device(index):
        error = library.arfuse_check_device(index)
    if error:
        raise OSError(f"the CUDA extension cannot run on cuda:{index}: {error.decode()}")
    function = library.arfuse_scale_cast
    function.argtypes = (*_COMMON_ARGUMENTS, ctypes.c_int, ctypes.c_void_p)
    function.restype = ctypes.c_char_p

    def launch(*arguments: float) -> None:
        with torch.cuda.device(index):
            error = function(*arguments, index, torch.cuda.current_stream(index).cuda_stream)
        if error:
            raise RuntimeError(f"scale_cast failed to launch on cuda:{index}: {error.decode()}")

    return launch
