"""Small models, and a fused model trained side by side with stock DDP."""

import contextlib
import copy
import random
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import torch_arfuse as arfuse
from ranks import device

WIDTH = 16
SETTLES_WITHIN = 40
SMALL_GROUPS = arfuse.Config(planner=arfuse.BySize(1500 / 2**20))
# With this, DDP's own layout is a bucket per tensor, which no plan matches: there is a trial.
TINY_BUCKETS = {"bucket_cap_mb": 1e-5}


def mlp(layers=4):
    return nn.Sequential(*(m for _ in range(layers) for m in (nn.Linear(WIDTH, WIDTH), nn.Tanh())))


class MixedDtypes(nn.Module):
    def __init__(self, dtypes=(torch.float32, torch.float64, torch.bfloat16, torch.float16) * 2):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH, dtype=dtype) for dtype in dtypes)

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x.to(layer.weight.dtype)).tanh().float()
        return x


class Branches(nn.Module):
    """Defined in another order than it runs. ``use`` says which branches run."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(WIDTH, WIDTH)
        self.branches = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.never = nn.Linear(WIDTH, WIDTH)
        self.stem = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, use=(0, 1, 2)):
        x = self.stem(x)
        for index in use:
            x = x + self.branches[index](x).tanh()
        return self.head(x)


class TiedLanguageModel(nn.Module):
    def __init__(self, tied=True, sparse=False):
        super().__init__()
        self.table = nn.Embedding(50, WIDTH, sparse=sparse)
        self.body = mlp(2)
        self.head = nn.Linear(WIDTH, 50, bias=False)
        if tied:
            self.head.weight = self.table.weight

    def forward(self, x):
        return self.head(self.body(self.table((x.abs() * 10).long().clamp(max=49))))


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(4, 8, 3, padding=1),
            nn.BatchNorm2d(8),
            nn.ReLU(),
            nn.Conv2d(8, 4, 3, padding=1),
        )
        self.head = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.head(self.layers(x.view(-1, 4, 2, 2)).flatten(1))


class MeanInBackward(torch.autograd.Function):
    """A collective with no parameters, as in ``SyncBatchNorm(affine=False)``."""

    @staticmethod
    def forward(ctx, x, group=None):
        ctx.group = group
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        dist.all_reduce(grad := grad.clone(), group=ctx.group)
        return grad / dist.get_world_size(), None


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def stall():
    """Hold up the current CUDA stream, or this thread, for up to a few milliseconds."""
    if device().type == "cuda":
        torch.cuda._sleep(random.randrange(5_000_000))
    else:
        time.sleep(random.random() * 1e-3)


def batch(rows=4):
    return torch.randn(rows, WIDTH, device=device())


def loss_of(output):
    return output.abs().square().mean()


def settle(model):
    """Train until settled, and return the number of steps that it took."""
    steps = 0
    while not model.fusion.settled:
        assert steps < SETTLES_WITHIN
        model.zero_grad()
        loss_of(model(batch())).backward()
        steps += 1
    return steps


def buckets_of(model):
    """The layout, as DDP's own reducer reports it."""
    names = {id(parameter): name for name, parameter in model.module.named_parameters()}
    buckets = model.reducer._get_zeros_like_grad_buckets()
    return tuple(tuple(names[id(p)] for p in bucket.parameters()) for bucket in buckets)


def gradient_storages(model):
    return len({p.grad.untyped_storage().data_ptr() for p in model.parameters()})


class Twins:
    def __init__(self, module, config=None, *, fuse=True, tolerance=None, **ddp_kwargs):
        module = module.to(device())
        self.stock = DistributedDataParallel(copy.deepcopy(module), **ddp_kwargs)
        if fuse:
            self.fused = arfuse.FusedDDP(module, config=config, **ddp_kwargs)
        else:
            self.fused = DistributedDataParallel(module, **ddp_kwargs)
        self.tolerance = tolerance

    def __iter__(self):
        return iter((self.stock, self.fused))

    def backward(self, *, sync=True, **kwargs):
        x = batch()
        for model in self:
            with contextlib.nullcontext() if sync else model.no_sync():
                loss_of(model(x, **kwargs)).backward()
        self.assert_same_gradients()

    def step(self, set_to_none=True, **kwargs):
        self.backward(**kwargs)
        with torch.no_grad():
            for theirs, ours in zip(self.stock.parameters(), self.fused.parameters(), strict=True):
                if theirs.grad is not None:
                    ours.copy_(theirs.sub_(theirs.grad, alpha=0.01))
        for model in self:
            model.zero_grad(set_to_none)

    def train(self, steps=SETTLES_WITHIN + 2, **kwargs):
        for _ in range(steps):
            self.step(**kwargs)
        assert self.fused.fusion.settled

    def assert_same_gradients(self):
        for (name, ours), theirs in zip(
            self.fused.named_parameters(), self.stock.parameters(), strict=True
        ):
            assert (ours.grad is None) == (theirs.grad is None), name
            if theirs.grad is not None:
                assert ours.grad.layout == theirs.grad.layout, name
                assert_close(ours.grad.to_dense(), theirs.grad.to_dense(), name, self.tolerance)


def assert_close(ours, theirs, name, tolerance=None):
    """Up to summation order: a few roundings at the size of the largest element."""
    tolerance = tolerance or 32 * torch.finfo(theirs.dtype).eps ** (
        1 if theirs.itemsize > 2 else 1.4
    )
    largest = theirs.abs().max().item() if theirs.numel() else 0
    torch.testing.assert_close(
        ours, theirs, rtol=0, atol=tolerance * largest, msg=lambda text: f"{name}: {text}"
    )
