"""Run under torchrun on four GPUs: rank 1 raises while the others wait in a two-level route."""

import os

import torch
import torch.distributed as dist

import torch_arfuse as arfuse

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
config = arfuse.Config(route="two-level", topology=[[0, 1], [2, 3]])
model = arfuse.FusedDDP(torch.nn.Linear(64, 64).cuda(), config=config)
for step in range(30):
    if (dist.get_rank(), step) == (1, 20):
        raise ZeroDivisionError("the user's own error")
    model(torch.ones(2, 64, device="cuda")).sum().backward()
