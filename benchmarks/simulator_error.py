"""Predicted against measured steps, for good and bad plans.

    python benchmarks/testbed.py --rate 1gbit benchmarks/simulator_error.py --keep errors.jsonl

Each model is probed and measured as in any job, and every plan is predicted from that. The plans
run between those measured steps, so that both see the machine at one speed. With --keep, the
summary covers earlier runs too, such as other rates.
"""

import argparse
import copy
import json
import random
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist

import contenders
import torch_arfuse as arfuse
from harness import setting, start_job
from torch_arfuse.planning import BySize, Plan
from torch_arfuse.planning.ddp import ddp_layout
from workloads import WORKLOADS


def plans_of(fusion: arfuse.Fusion) -> dict[str, Plan]:
    graph, cost = fusion.graph, fusion.cost
    assert graph and cost and fusion.plan, "the model has been planned"
    layouts = {
        "DDP's": ddp_layout(graph),
        "one group": (tuple(graph.by_name),),
        "1 MiB groups": BySize(1).layout(graph, cost),
        "reversed": BySize(8).layout(graph, cost)[::-1],
    }
    plans = {
        name: Plan.priced(layout, "index", graph, cost.like_ddp) for name, layout in layouts.items()
    }
    shared = [{"ours": fusion.plan, **plans}]
    dist.broadcast_object_list(shared)
    return shared[0]


def measure(name: str, device: torch.device) -> dict[str, tuple[float, float]]:
    torch.manual_seed(dist.get_rank())
    model, batch = WORKLOADS[name].model(), WORKLOADS[name].batch
    planned = contenders.ours().trainer(copy.deepcopy(model), batch, device)
    planned.warm_up()
    fusion: Any = planned.model.fusion
    plans = plans_of(fusion)
    trainers = {
        label: contenders.ours(plan=plan).trainer(copy.deepcopy(model), batch, device)
        for label, plan in plans.items()
    }
    for trainer in trainers.values():
        trainer.step()

    fusion.replan()
    steps_s: dict[str, list[float]] = {label: [] for label in plans}
    shuffler = random.Random(0)
    while not (problem := fusion._warmup.problem if fusion._warmup else fusion._problem):
        for label in shuffler.sample(list(plans), len(plans)):
            steps_s[label].append(trainers[label].time_s(10 if device.type == "cuda" else 1))
        fusion._observer.recorder.begin_step()  # so that the round above is in no step's time
        for _ in range(2):
            planned.optimizer.step()
            planned.optimizer.zero_grad()
            planned.backward()
    return {
        label: (problem.step_s(problem.choice_of(plan)), median(steps_s[label]))
        for label, plan in plans.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", default=["vgg", "bert-classifier", "vit-tiny"])
    parser.add_argument("--keep", type=Path)
    args = parser.parse_args()
    device = start_job()
    results = {name: measure(name, device) for name in args.workloads}
    if dist.get_rank() == 0:
        print("| workload | plan | predicted ms | measured ms | error |\n|---|---|---|---|---|")
        errors = []
        for name, plans in results.items():
            for label, (ours_s, real_s) in plans.items():
                errors.append(ours_s / real_s - 1)
                times = f"{ours_s * 1e3:.0f} | {real_s * 1e3:.0f}"
                print(f"| {name} | {label} | {times} | {errors[-1]:+.1%} |")
        print(setting(device))
        if args.keep:
            with args.keep.open("a") as file:
                print(json.dumps(errors), file=file)
            errors = [e for line in args.keep.read_text().splitlines() for e in json.loads(line)]
        sizes = list(map(abs, errors))
        print(f"{len(sizes)} plans: median error {median(sizes):.1%}, worst {max(sizes):.1%}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
