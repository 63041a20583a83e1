"""Step time beside default DDP, best DDP, no communication and each planner.

    torchrun --nproc-per-node 8 benchmarks/train.py
    python benchmarks/testbed.py --rate 1gbit benchmarks/train.py

Every round times each contender once, in a fresh order. A ratio is the median over the rounds of
that round's ratio, so that drift in the machine's speed cancels.
"""

import argparse
import copy
import gc
import json
import random
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import torch_arfuse as arfuse
from harness import Trainer, setting, start_job
from workloads import CPU_DEFAULTS, GPU_DEFAULTS, WORKLOADS

DEFAULT_DDP, OURS, NO_COMMUNICATION = "DDP default", "arfuse", "no communication"
OTHER_PLANNERS = ["equal_compute", "tail_budget", "size", "index"]


def contenders(
    model: nn.Module, caps_mb: list[int], planners: list[str]
) -> dict[str, Callable[[nn.Module], nn.Module]]:
    wrappers: dict[str, Callable[[nn.Module], nn.Module]] = {
        NO_COMMUNICATION: lambda module: module,
        DEFAULT_DDP: DistributedDataParallel,
    }
    for cap_mb in caps_mb:
        wrappers[f"DDP {cap_mb} MB, views"] = partial(
            DistributedDataParallel, bucket_cap_mb=cap_mb, gradient_as_bucket_view=True
        )
    wrappers[OURS] = arfuse.FusedDDP
    count = len(list(model.parameters()))
    quarters = arfuse.ByIndex([count * quarter // 4 for quarter in (1, 2, 3)])
    for name in planners:
        config = arfuse.Config(planner=quarters if name == "index" else name)
        wrappers[f"arfuse {name}"] = partial(arfuse.FusedDDP, config=config)
    return wrappers


def measure(name: str, device: torch.device, args: argparse.Namespace) -> dict[str, dict[str, Any]]:
    torch.manual_seed(dist.get_rank())
    model, batch = WORKLOADS[name].model().to(device), WORKLOADS[name].batch()
    trainers, results = {}, {}
    for label, wrap in contenders(model, args.caps, args.planners).items():
        trainers[label] = trainer = Trainer(wrap(copy.deepcopy(model)), batch, device)
        trainer.warm_up()
        results[label] = result = dict[str, Any](steps_s=[])
        if isinstance(trainer.model, arfuse.FusedDDP) and (plan := trainer.model.fusion.plan):
            result.update(predicted_s=plan.predicted_step_s, groups=len(plan.groups))
    gc.collect()
    shuffler = random.Random(0)
    for _ in range(args.rounds):
        for label in shuffler.sample(list(trainers), len(trainers)):
            steps = 10 if device.type == "cuda" else 1
            results[label]["steps_s"].append(trainers[label].time_s(steps))
    return results


def report(name: str, results: dict[str, dict[str, Any]]) -> float:
    """Print one workload's table, and return our speed-up over default DDP."""
    steps_s = {label: np.array(result["steps_s"]) for label, result in results.items()}

    def speedup(label: str, over: str) -> float:
        return float(np.median(steps_s[over] / steps_s[label]))

    best = min((label for label in steps_s if label.startswith("DDP")), key=partial(speedup, OURS))
    print(f"\n{name} (best DDP: {best})\n")
    print(
        "| contender | ms | quartiles | exposed ms | x default | x best | groups | predicted ms |"
    )
    print("|---|---|---|---|---|---|---|---|")
    for label, result in results.items():
        low, middle, high = np.percentile(steps_s[label], (25, 50, 75)) * 1e3
        exposed = np.median(steps_s[label] - steps_s[NO_COMMUNICATION]) * 1e3
        predicted = ""
        if predicted_s := result.get("predicted_s"):
            predicted = f"{predicted_s * 1e3:.1f} ({predicted_s * 1e3 / middle - 1:+.1%})"
        print(
            f"| {label} | {middle:.1f} | {low:.1f}-{high:.1f} | {exposed:.1f} "
            f"| {speedup(label, DEFAULT_DDP):.3f} | {speedup(label, best):.3f} "
            f"| {result.get('groups', '')} | {predicted} |",
            flush=True,
        )
    return speedup(OURS, DEFAULT_DDP)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--caps", type=int, nargs="*", default=[1, 4, 10, 25, 100], metavar="MB")
    parser.add_argument("--planners", nargs="*", default=OTHER_PLANNERS, choices=OTHER_PLANNERS)
    parser.add_argument("--json", type=Path, help="write every step's time here")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"unknown workload {unknown.pop()!r}; choose from {', '.join(WORKLOADS)}")

    device = start_job()
    results = {}
    speedups = []
    for name in args.workloads or (GPU_DEFAULTS if device.type == "cuda" else CPU_DEFAULTS):
        results[name] = measure(name, device, args)
        if dist.get_rank() == 0:
            speedups.append(report(name, results[name]))
    if dist.get_rank() == 0:
        print(f"\ngeometric mean over default DDP: {geometric_mean(speedups):.3f}x")
        print(setting(device))
        if args.json:
            args.json.write_text(json.dumps({"setting": setting(device), "workloads": results}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
