"""Scale, and scale-and-cast."""

import torch

from .library import TYPE_CODES, kernel_for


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
    if kernel := kernel_for("scale_cast", dst, src):
        dst_code, src_code = TYPE_CODES[dst.dtype], TYPE_CODES[src.dtype]
        kernel(dst_address, dst_code, src_address, src_code, dst.numel(), factor)
    else:
        scale_cast_with_torch(dst, src, factor)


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
