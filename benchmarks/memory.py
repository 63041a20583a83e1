"""Peak memory of one wrapper, from wrapping through planning to settled steps.

    torchrun --nproc-per-node 2 benchmarks/memory.py resnet50 arfuse

A process has one peak, so launch once for each wrapper. On a GPU this is the allocator's peak; on
the CPU, the resident size of the process.
"""

import argparse
import resource
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import torch_arfuse as arfuse
from harness import Trainer, setting, start_job
from workloads import WORKLOADS

WRAPPERS: dict[str, Callable[[nn.Module], nn.Module]] = {
    "ddp": DistributedDataParallel,
    "ddp-views": partial(DistributedDataParallel, gradient_as_bucket_view=True),
    "arfuse": arfuse.FusedDDP,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("wrapper", choices=WRAPPERS)
    args = parser.parse_args()
    device = start_job()
    workload = WORKLOADS[args.workload]
    trainer = Trainer(WRAPPERS[args.wrapper](workload.model().to(device)), workload.batch(), device)
    for _ in range(42):
        trainer.step()
    if device.type == "cuda":
        peak_mb = torch.cuda.max_memory_allocated() / 2**20
    else:
        peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
    if dist.get_rank() == 0:
        print(f"{args.workload}, {args.wrapper}: peak {peak_mb:.0f} MiB. {setting(device)}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
