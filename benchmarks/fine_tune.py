"""Fine-tune a pretrained language model with and without torch_arfuse, and compare the losses.

    torchrun --nproc-per-node 2 benchmarks/fine_tune.py

The text is the language reference that ships with Python. Every run sees the same batches and the
same dropout masks, runs under bf16 autocast, and clips its gradients. With --packed, every
step after the first is packed whatever the link, and the algorithms are deterministic.
"""

import argparse
import time
from pydoc_data.topics import topics
from statistics import median

import numpy as np
import torch
import torch.distributed as dist
import transformers as hf
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import AdamW

import torch_arfuse as arfuse
from harness import setting, start_job

BATCH, LENGTH = 2, 64


def train(run: str, name: str, batches: Tensor, config: arfuse.Config) -> tuple[list[float], float]:
    """Return each step's loss, and the median time of the later steps."""
    # On CUDA, transformers would otherwise download kernels from its hub and run them.
    module = hf.AutoModelForCausalLM.from_pretrained(name, use_kernels=False)
    module.to(batches.device).train()
    model = (
        DistributedDataParallel(module) if run == "DDP" else arfuse.FusedDDP(module, config=config)
    )
    optimizer: torch.optim.Optimizer
    if run.endswith("sharded"):
        optimizer = arfuse.ShardedOptimizer(model, AdamW, overlap=True, lr=5e-5, fused=True)
    else:
        optimizer = AdamW(model.parameters(), lr=5e-5, fused=True)

    torch.manual_seed(dist.get_rank())
    history = torch.zeros(len(batches), device=batches.device)
    times_s = []
    for step, tokens in enumerate(batches):
        start_s = time.perf_counter()
        with torch.autocast(batches.device.type, torch.bfloat16):
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        if isinstance(optimizer, arfuse.ShardedOptimizer):
            optimizer.clip_grad_norm_(1.0)
        else:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        history[step] = loss.item() / dist.get_world_size()
        times_s.append(time.perf_counter() - start_s)
    dist.all_reduce(history)
    if isinstance(model, arfuse.FusedDDP) and model.fusion.plan and dist.get_rank() == 0:
        print(model.fusion.plan.summary())
    return history.tolist(), median(times_s[len(times_s) // 2 :])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--sharded", action="store_true", help="add a run with ShardedOptimizer")
    parser.add_argument("--packed", action="store_true", help="pack without a trial")
    args = parser.parse_args()
    torch.use_deterministic_algorithms(args.packed)
    config = arfuse.Config(packing=args.packed or None)
    device = start_job(share_gpus=args.packed)

    text = " ".join(" ".join(topics.values()).split())
    tokens = torch.tensor(
        hf.AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids
    )
    torch.manual_seed(dist.get_rank())
    starts = torch.randint(len(tokens) - LENGTH, (args.steps, BATCH, 1))
    batches = tokens[starts + torch.arange(LENGTH)].to(device)
    runs = ["DDP", "arfuse", *["arfuse, sharded"] * args.sharded]
    losses, steps_s = zip(*(train(run, args.model, batches, config) for run in runs), strict=True)
    table = np.array(losses)

    if dist.get_rank() == 0:
        shown = [0, args.steps // 2 - 1, args.steps - 1]
        print(f"| loss | {' | '.join(f'step {s + 1}' for s in shown)} | largest gap | ms a step |")
        print("|---|---|---|---|---|---|")
        for run, row, step_s in zip(runs, table, steps_s, strict=True):
            cells = " | ".join(f"{loss:.6f}" for loss in row[shown])
            print(f"| {run} | {cells} | {np.abs(row - table[0]).max():.1e} | {step_s * 1e3:.0f} |")
        print(setting(device))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
