"""Run under torchrun: trains up to a step, from the last checkpoint. Rank 1 dies once."""

import os
import signal
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import torch_arfuse as arfuse

folder, last = Path(sys.argv[1]), int(sys.argv[2])
# torchrun keeps its store across restarts, and Gloo would find the dead ranks' addresses in it.
store, rank, size = next(dist.rendezvous("env://"))
store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
dist.init_process_group("gloo", None, timedelta(seconds=60), size, rank, store)


def new_module():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Embedding(99, 8), torch.nn.Linear(8, 3)).double()


def train(model, optimizer, step, rows):
    torch.manual_seed(step)
    optimizer.zero_grad()
    model(torch.randint(99, (6,))[rows]).square().mean().backward()
    optimizer.step()


model = arfuse.FusedDDP(new_module(), config=arfuse.Config(route="rows"))
optimizer = arfuse.ShardedOptimizer(model, torch.optim.AdamW)
state = {"model": model, "optimizer": optimizer}
first = max((int(path.parent.name) for path in folder.glob("*/.metadata")), default=0)
if first:
    dcp.load(state, checkpoint_id=folder / str(first))
for step in range(first, last):
    if (rank, step, first) == (1, 17, 0):
        os.kill(os.getpid(), signal.SIGKILL)
    train(model, optimizer, step, slice(rank, None, size))
    if step % 10 == 9:
        dcp.save(state, checkpoint_id=folder / str(step + 1))

alone = new_module()
plain = torch.optim.AdamW(alone.parameters())
for step in range(last):
    train(alone, plain, step, slice(None))
torch.testing.assert_close(model.module.state_dict(), alone.state_dict())
print(f"resumed from {first} on {size} ranks\n", end="", flush=True)
