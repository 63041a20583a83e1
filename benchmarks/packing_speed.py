"""The packing kernels beside a plain copy of the same values.

    python benchmarks/packing_speed.py [--device cuda] [--sizes 2 16]
    ATEN_CPU_CAPABILITY=default python benchmarks/packing_speed.py

A rate counts the bytes of a chunk's values once. The CPU uses one core. A GPU takes a new chunk for
each launch, from more than its cache holds, and the host launches them all in advance.
"""

import argparse
import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from statistics import median

import torch
from torch import Tensor

from harness import hardware
from torch_arfuse.encodings import Chunk, Outcome, Packed
from torch_arfuse.trace import Clock

CODE, RANKS, ROUNDS = Packed(), 4, 9
Launch = Callable[[], object]


def summed(like: Tensor, terms: int) -> Tensor:
    """Draw values as autocast leaves them, and add those of several ranks or micro-batches."""
    return torch.stack([torch.randn_like(like).bfloat16() for _ in range(terms)]).float().sum(0)


KINDS: dict[str, Callable[[Tensor], Tensor]] = {
    "one rank's": partial(summed, terms=1),
    "sums of four": partial(summed, terms=4),
    "sums of 16": partial(summed, terms=16),
    "half zeros": lambda like: summed(like, 1).relu(),
    "plain fp32": torch.randn_like,
}


def launches(values: Tensor) -> tuple[float, list[Launch]]:
    """Return the bits for each value, and the kernels of two ranks, of four, and a copy."""
    counters = values.new_zeros(2 + RANKS, dtype=torch.int32)
    whole = Chunk(values, 1, 0.25, 1.0, counters, values.new_zeros(len(Outcome._fields)))
    cut, total = whole._replace(slices=RANKS), values.clone()
    message = values.new_empty(1, CODE.most_bytes(values, 1), dtype=torch.uint8)
    terms, sums = message.new_empty(2, RANKS, CODE.most_bytes(values, RANKS))
    CODE.encode(whole, message)
    CODE.encode(cut, terms)
    for rank in range(RANKS):
        CODE.reduce(cut, rank, terms, rank, sums[rank])
    copy: Launch = partial(total.copy_, values)
    if values.is_cpu:
        copy = partial(ctypes.memmove, total.data_ptr(), values.data_ptr(), values.nbytes)
    return 8 * CODE.sizes(message.unbind())[0] / len(values), [
        partial(CODE.encode, whole, message),
        partial(CODE.reduce, whole._replace(values=total), 0, message, 1, total),
        partial(CODE.reduce, cut, 0, terms, 0, sums[0]),
        partial(CODE.decode, cut._replace(values=total), sums),
        copy,
    ]


def time_s(calls: Sequence[Launch], device: torch.device) -> float:
    clock = Clock(device)
    if device.type == "cuda":
        torch.cuda._sleep(200_000 * len(calls))
    start = clock.mark()
    for call in calls:
        call()
    return clock.between_s(start, clock.mark()) / len(calls)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--sizes", type=float, nargs="+", default=[2, 16], metavar="MIB")
    args = parser.parse_args()
    device = torch.empty(0, device=args.device).device
    print("| values | MiB | bits | encode | decode and add | reduce four | decode sums | copy |")
    print(f"|{'---|' * 8}")
    for label, draw in KINDS.items():
        for size_mb in args.sizes:
            like = torch.empty(int(size_mb * 2**18), device=device)
            chunks = int(min(128, 256 // size_mb)) if like.is_cuda else 1
            bits, rows = zip(*(launches(draw(like)) for _ in range(chunks)), strict=True)
            columns = list(zip(*rows, strict=True))
            rounds_s = [[time_s(calls, device) for calls in columns] for _ in range(ROUNDS)]
            rates = (like.nbytes / median(each) / 1e9 for each in zip(*rounds_s, strict=True))
            cells = " | ".join(f"{rate:.{int(rate < 100)}f}" for rate in rates)
            print(f"| {label} | {size_mb:g} | {bits[0]:.1f} | {cells} |", flush=True)
    unit = torch.backends.cpu.get_cpu_capability() if device.type == "cpu" else "CUDA"
    print(f"GB/s, measured on {hardware(device)}, with {unit}")


if __name__ == "__main__":
    main()
