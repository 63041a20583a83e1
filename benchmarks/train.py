"""Step time beside default DDP, best DDP, the floor and each planner.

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
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

import contenders
from contenders import DEFAULT_DDP, NO_COMMUNICATION, OTHER_PLANNERS, OURS, Contender
from floor import WireAlone
from harness import Timed, setting, start_job
from workloads import CPU_DEFAULTS, GPU_DEFAULTS, WORKLOADS

WIRE_ALONE, BESIDE = "wire alone", "compute beside the wire"


def field(tensors: int, args: argparse.Namespace) -> dict[str, Contender]:
    return {
        **contenders.BASIC,
        **{f"DDP {cap} MB, views": contenders.ddp_with_views(cap) for cap in args.caps},
        **{f"arfuse {name}": contenders.by_planner(name, tensors) for name in args.planners},
        **(contenders.SHARDED if args.sharded else {}),
        **(contenders.BF16 if args.bf16 else {}),
    }


def measure(name: str, device: torch.device, args: argparse.Namespace) -> dict[str, dict[str, Any]]:
    torch.manual_seed(dist.get_rank())
    model, batch = WORKLOADS[name].model().to(device), WORKLOADS[name].batch()
    wire = WireAlone.of(model, batch, device)
    timed: dict[str, Timed] = {WIRE_ALONE: wire}
    results: dict[str, dict[str, Any]] = {WIRE_ALONE: {"steps_s": []}}
    for label, contender in field(len(list(model.parameters())), args).items():
        timed[label] = trainer = contender.trainer(copy.deepcopy(model), batch, device)
        trainer.warm_up()
        results[label] = result = {"steps_s": [], "state_mb": trainer.state_bytes() / 2**20}
        if fusion := getattr(trainer.model, "fusion", None):
            result.update(predicted_s=fusion.plan.predicted_step_s, groups=len(fusion.plan.groups))
    timed[BESIDE], results[BESIDE] = replace(wire, beside=timed[NO_COMMUNICATION]), {"steps_s": []}
    gc.collect()
    shuffler = random.Random(0)
    steps = 10 if device.type == "cuda" else 1
    for _ in range(args.rounds):
        for label in shuffler.sample(list(timed), len(timed)):
            results[label]["steps_s"].append(timed[label].time_s(steps, lead_in=args.sharded))
    return results


def report(name: str, results: dict[str, dict[str, Any]]) -> float:
    """Print one workload's table, and return our speed-up over default DDP."""
    steps_s = {label: np.array(result["steps_s"]) for label, result in results.items()}

    def speedup(label: str, over: str) -> float:
        return float(np.median(steps_s[over] / steps_s[label]))

    best = min((label for label in steps_s if label.startswith("DDP")), key=partial(speedup, OURS))
    floor = max((NO_COMMUNICATION, WIRE_ALONE), key=partial(speedup, OURS))
    print(
        f"\n{name}: best DDP is {best}; the floor is {np.median(steps_s[floor]) * 1e3:.1f} ms "
        f"({floor}), {speedup(floor, best):.3f}x best DDP\n"
    )
    columns = [
        "ms",
        "quartiles",
        "exposed ms",
        "x default",
        "x best",
        "groups",
        "predicted ms",
        "state MiB",
    ]
    print(f"| contender | {' | '.join(columns)} |\n|---|{'---|' * len(columns)}")
    for label, result in results.items():
        low, middle, high = np.percentile(steps_s[label], (25, 50, 75)) * 1e3
        exposed = np.median(steps_s[label] - steps_s[NO_COMMUNICATION]) * 1e3
        predicted = ""
        if predicted_s := result.get("predicted_s"):
            predicted = f"{predicted_s * 1e3:.1f} ({predicted_s * 1e3 / middle - 1:+.1%})"
        print(
            f"| {label} | {middle:.1f} | {low:.1f}-{high:.1f} | {exposed:.1f} "
            f"| {speedup(label, DEFAULT_DDP):.3f} | {speedup(label, best):.3f} "
            f"| {result.get('groups', '')} | {predicted} | {result.get('state_mb', 0):.1f} |",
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
    parser.add_argument("--sharded", action="store_true", help="add ours, ZeRO and FSDP2")
    parser.add_argument("--bf16", action="store_true", help="add a bf16 wire, and DDP's bf16 hook")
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
