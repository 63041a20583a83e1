"""A training script that knows nothing of the launcher. The first argument picks what it does.

Each model is checked against one process that sees the batches of all ranks.
"""

import copy
import os
import pickle
import subprocess
import sys

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

STEPS = 40


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))

    def forward(self, x):
        for block in self.blocks:
            x = block(x).tanh()
        return x


def new_net():
    torch.manual_seed(0)
    return Net().to("cuda" if torch.cuda.is_available() else "cpu")


def train(name, model, steps=STEPS, call=None):
    """Print the model's name, and the planner in its Config or "stock"."""
    alone, rank = new_net(), model.process_group.rank()
    for _ in range(steps):
        batches = torch.randn(model.process_group.size(), 4, 8).to(model.device)
        model.zero_grad(), alone.zero_grad()
        (call or model)(batches[rank]).square().mean().backward()
        alone(batches).square().mean().backward()
        for ours, theirs in zip(model.parameters(), alone.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, theirs.grad)
    fusion = getattr(model, "fusion", None)
    state = fusion.config.planner if getattr(fusion, "active", False) else "stock"
    print(f"{name}: {state}\n", end="", flush=True)


def join(**arguments):
    torch.set_num_threads(1)
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo", **arguments)
    if torch.cuda.is_available():
        torch.cuda.set_device(dist.get_rank())


class Subclass(DDP):
    def __init__(self, module, hook=None):
        super().__init__(module)
        if hook:
            super().register_comm_hook(None, hook)

    def zero_grad(self):
        self.module.zero_grad()


class WithOwnStep(DDP):
    def train_step(self, x):
        """Goes round DDP's forward, as MMCV's wrapper does."""
        self.reducer._rebuild_buckets()
        output = self.module(x)
        self.reducer.prepare_for_backward([])
        return output


def many_models():
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    import torch_arfuse as arfuse

    join()
    model = DDP(new_net())
    assert type(model) is type(copy.deepcopy(model)) is DDP
    assert b"arfuse" not in pickle.dumps(model)
    if dist.get_rank() == 0:
        with torch.no_grad():
            model(torch.ones(8, device=model.device))
    train("plain", model)
    train("subclass", model := Subclass(new_net()))
    assert type(model) is Subclass and b"arfuse" not in pickle.dumps(model)
    model = WithOwnStep(new_net())
    train("own step", model, call=model.train_step)
    own = arfuse.Config(planner="size")
    train("FusedDDP", arfuse.FusedDDP(new_net(), config=own))
    model = DDP(new_net())
    arfuse.attach(model, own)
    train("attached", model)
    train("hooked", Subclass(new_net(), allreduce_hook), steps=2)
    train("no init_sync", DDP(new_net(), init_sync=False), steps=2)
    groups = [dist.new_group([rank]) for rank in range(2)]
    train("alone", DDP(new_net(), process_group=groups[dist.get_rank()]))
    train("short", DDP(new_net()), steps=1)
    assert arfuse.deploy(new_net(), config=own).fusion.config is own
    dist.destroy_process_group()


def rank_main(rank, store, name):
    join(init_method=f"file://{store}", rank=int(rank), world_size=2)
    model = DDP(new_net())
    train(name, model, steps=1 if name == "fork" else STEPS)
    list(torch.utils.data.DataLoader(range(2), num_workers=1, multiprocessing_context="fork"))
    dist.destroy_process_group()


def children():
    for method in ("spawn", "fork", "forkserver"):
        mp.start_processes(rank_main, (os.path.abspath(method), method), 2, start_method=method)


def one_rank_outside():
    """Starts rank 0 as another host might, without the launcher."""
    store = os.path.abspath("store")
    bare = {name: value for name, value in os.environ.items() if "ARFUSE_RUN" not in name}
    with subprocess.Popen([sys.executable, __file__, "rank_main", "0", store, "mixed"], env=bare):
        rank_main(1, store, "mixed")


def regional():
    from accelerate.utils import compile_regions

    import torch_arfuse as arfuse

    join()
    original = DDP(new_net())
    train("regional", compile_regions(original, backend="eager"))
    train("original", original, steps=2)
    model = compile_regions(DDP(new_net()), backend="eager")
    arfuse.attach(model, arfuse.Config(planner="size"))
    train("attached", model)
    dist.destroy_process_group()


def one_model():
    join()
    model = DDP(new_net())
    train("plain", model)
    dist.destroy_process_group()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
