"""A U-Net's training step on one large image: cut by height, beside one process.

    OMP_NUM_THREADS=1 torchrun --nproc-per-node 2 benchmarks/deploy_unet.py

The two take turns, and the other ranks idle while rank 0 runs alone. Activation memory is what
forward leaves allocated for backward.
"""

import argparse
import copy
import time
from itertools import accumulate

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

import torch_arfuse as arfuse
from harness import setting, start_job
from unet import UNet


def step_s(model: nn.Module, image: Tensor) -> float:
    start_s = time.perf_counter()
    model.zero_grad()
    model(image).square().mean().backward()
    if image.is_cuda:
        torch.cuda.synchronize()
    return time.perf_counter() - start_s


def memory_mb(model: nn.Module, image: Tensor) -> tuple[float, float]:
    """After forward, and at the step's peak."""
    if image.is_cuda:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        loss = model(image).square().mean()
        kept = torch.cuda.memory_allocated() - before
        loss.backward()
        return kept / 2**20, (torch.cuda.max_memory_allocated() - before) / 2**20
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        loss = model(image).square().mean()
        with torch.profiler.record_function("backward"):
            loss.backward()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    levels = list(accumulate(e.nbytes() if e.name() == "[memory]" else 0 for e in events))
    return levels[[e.name() for e in events].index("backward")] / 2**20, max(levels) / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--side", type=int, default=1024)
    parser.add_argument("--width", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    device = start_job()
    torch.manual_seed(0)
    alone, image = UNet(args.width).to(device), torch.randn(1, 3, args.side, args.side).to(device)
    deployed = arfuse.deploy(copy.deepcopy(alone))
    times_s = []
    for _ in range(args.rounds + 1):
        alone_s = step_s(alone, image) if dist.get_rank() == 0 else 0.0
        dist.barrier()
        times_s.append((alone_s, step_s(deployed, image)))
    cut_mb = memory_mb(deployed, image)
    if dist.get_rank() == 0:
        steps_s, whole_mb = np.array(times_s[1:]), memory_mb(alone, image)
        print(f"| cut by {deployed.info.cut} | step s | activations MiB | peak MiB |")
        print("|---|---|---|---|")
        labels = "one process", f"each of {dist.get_world_size()} ranks"
        for label, time_s, mb in zip(
            labels, np.median(steps_s, 0), (whole_mb, cut_mb), strict=True
        ):
            print(f"| {label} | {time_s:.2f} | {mb[0]:.0f} | {mb[1]:.0f} |")
        speedup, shares = np.median(steps_s[:, 0] / steps_s[:, 1]), np.divide(cut_mb, whole_mb)
        print(f"| ratio | {speedup:.2f}x as fast | {shares[0]:.2f}x | {shares[1]:.2f}x |")
        print(setting(device))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
