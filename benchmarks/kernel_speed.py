"""The kernels beside the torch operations that they replace, and beside a plain copy.

    python benchmarks/kernel_speed.py [--device cuda] [--threads 2]

Bandwidth counts bytes read plus bytes written. Sizes are those of the wider tensor.
"""

import argparse
import random
import time
from collections.abc import Callable
from functools import partial
from statistics import median

import torch

from harness import hardware
from torch_arfuse import kernels

F64, F32, F16, BF16 = torch.float64, torch.float32, torch.float16, torch.bfloat16
# Source, destination (None: in place) and factor, as the comm hook uses them.
CASES: list[tuple[torch.dtype, torch.dtype | None, float]]
CASES = [(dtype, None, -1.0) for dtype in (F32, BF16, F16, F64)]
for wide, narrow in ((F32, BF16), (F32, F16), (F64, F32), (F64, BF16), (F64, F16)):
    CASES += [(wide, narrow, 0.5), (narrow, wide, 1.0)]


def time_s(
    calls: list[Callable[[], object]], repeats: int, device: torch.device, rounds: int = 41
) -> list[float]:
    """The median time of each call, interleaved in a fresh order each round."""
    synchronize = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    rounds_s: list[list[float]] = [[] for _ in calls]
    shuffler = random.Random(0)
    for _ in range(rounds):
        for call, times_s in shuffler.sample(list(zip(calls, rounds_s, strict=True)), len(calls)):
            call()
            synchronize()
            start_s = time.perf_counter()
            for _ in range(repeats):
                call()
            synchronize()
            times_s.append((time.perf_counter() - start_s) / repeats)
    return [median(times_s) for times_s in rounds_s]


def cell(
    source: torch.dtype, target: torch.dtype | None, factor: float, size: int, device: torch.device
) -> str:
    count = size // max(source.itemsize, (target or source).itemsize)
    src = torch.randn(count, device=device).to(source)
    dst = src if target is None else torch.zeros_like(src, dtype=target)
    ours: Callable[[], object] = partial(kernels.scale_cast, dst, src, factor)
    theirs: Callable[[], object] = partial(torch.mul, src, factor, out=dst)
    if target is None:
        ours, theirs = partial(kernels.scale_, src, factor), partial(src.mul_, factor)
    elif factor == 1:
        theirs = partial(dst.copy_, src)
    moved_bytes = src.nbytes + dst.nbytes
    if device.type == "cuda":
        halves = torch.ones(2, moved_bytes // 2, dtype=torch.uint8, device=device)
        copy = partial(halves[0].copy_, halves[1])
        ours_s, torch_s, copy_s = time_s([ours, theirs, copy], 20, device)
        of_copy = f", {copy_s / ours_s:.0%} of copy"
    else:
        ours_s, torch_s = time_s([ours, theirs], max(1, 2**25 // size), device)
        of_copy = ""
    return f"{moved_bytes / ours_s / 1e9:.0f} GB/s, {torch_s / ours_s:.2f}x torch{of_copy}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--threads", type=int, default=1, help="as under torchrun")
    args = parser.parse_args()
    device = torch.device(args.device)
    torch.set_num_threads(args.threads)
    if (backend := kernels.backend(device)).name != "extension":
        parser.exit(1, f"nothing to compare: the kernels are run by {backend}\n")
    sizes_mb = (1, 64, 256, 1024) if device.type == "cuda" else (1 / 16, 1, 8, 64)
    print("| kernel | " + " | ".join(f"{size_mb:g} MiB" for size_mb in sizes_mb) + " |")
    print("|---" * (len(sizes_mb) + 1) + "|")
    for source, target, factor in CASES:
        label = f"{source} to {target}" if target else f"scale {source}"
        cells = [cell(source, target, factor, int(mb * 2**20), device) for mb in sizes_mb]
        print(f"| {label.replace('torch.', '')} | {' | '.join(cells)} |", flush=True)
    print(f"Measured on {hardware(device)}, {args.threads} thread(s)")


if __name__ == "__main__":
    main()
