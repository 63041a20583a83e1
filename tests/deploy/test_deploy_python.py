"""A deployed model runs the user's Python on every call, and equals one process or raises."""

import copy
import dataclasses
import pickle
import random
import types
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import torch_arfuse as arfuse
from deployed import CUTS, Around, compare, gathers, image, pair_of
from ranks import device, on_ranks
from torch_arfuse import compat
from torch_arfuse.deploy import registry, rule

SHAPE = 2, 3, 6, 4
SETTINGS = {"shift": 0.0}


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.head = nn.Conv2d(3, 4, 3, padding=1), nn.Conv2d(4, 4, 3, padding=1)
        self.norm = nn.BatchNorm2d(4, momentum=None)
        self.last = nn.utils.parametrizations.spectral_norm(nn.Conv2d(4, 2, 1))
        self.cfg, self.scale = types.SimpleNamespace(temperature=1.0), np.float64(1)
        self.draws, self.hidden, self.calls = random.Random(0), None, 0
        self.register_buffer("level", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        y = self.first(x) / self.cfg.temperature * self.scale + SETTINGS["shift"]
        y = self.norm(y if self.hidden is None else y + self.hidden).tanh()
        self.hidden = y.detach()
        self.level = 0.9 * self.level + y.detach().square().mean()
        y = self.head(y * self.draws.random())
        return self.last(y if y.mean() > 0 else y.sin())


@CUTS
@on_ranks(2, gpu=True)
def test_state_that_changes_between_calls(cut):
    alone, deployed = pair_of(Stateful(), cut)
    for step in range(5):
        SETTINGS["shift"] = step
        for model in (alone, deployed):
            model.cfg.temperature, model.scale = 1 + step, np.float64(3 - step / 2)
        if step == 3:  # each rank draws its own weights, and gets rank 0's
            torch.manual_seed(dist.get_rank())
            deployed.head = nn.Conv2d(4, 4, 1).to(device(), torch.float64)
            torch.manual_seed(0)
            alone.head = nn.Conv2d(4, 4, 1).to(device(), torch.float64)
        collectives = compare(alone, deployed, image(*SHAPE) + step, f"step {step}")
        assert gathers(collectives) == ["mean", "mean_1"]  # of one number from each rank
    assert deployed.calls == deployed.module.calls == alone.calls == 5
    assert type(deployed.level) is torch.Tensor
    if dist.get_rank() == 0:  # reading what forward kept takes no other rank
        torch.testing.assert_close(deployed.hidden.cpu().numpy(), alone.hidden.cpu().numpy())
        torch.testing.assert_close(copy.deepcopy(deployed).hidden, alone.hidden)
        assert type(pickle.loads(pickle.dumps(deployed.hidden))) is torch.Tensor


@dataclasses.dataclass
class Result:
    logits: torch.Tensor
    ignored: torch.Tensor


class SideLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.side, self.ignored = (nn.Conv2d(3, 3, 3) for _ in range(3))
        self.spare = nn.Parameter(torch.ones(3))

    def forward(self, x, notes):
        y = self.first(x)
        notes["side"] = self.side(y)
        return Result(y.tanh(), self.ignored(y))


@on_ranks(2, gpu=True)
def test_a_loss_from_outside_the_output():
    alone, deployed = pair_of(SideLoss(), "height")
    for model in (alone, deployed):
        for _ in range(2):
            result = model(image(1, 3, 12, 6), notes := {})
            (result.logits.sum() + notes["side"].square().sum() + model.spare.sum()).backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (deployed, alone)))


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(3, 16, 3, padding=1),
                nn.GroupNorm(2, 16),
                nn.Dropout(0.2),
                nn.MaxPool2d(3, 1, 1),
                nn.Conv2d(16, 3, 3, padding=1),
            )
            for _ in range(3)
        )

    def forward(self, x):
        for block in self.blocks:
            x = self.call(lambda y, block=block: y + self.call(block, y), x)
        return x

    def call(self, function, x):
        if self.reentrant is None:
            return function(x)
        return checkpoint(function, x, use_reentrant=self.reentrant)


@CUTS
@on_ranks(2, gpu=True)
def test_checkpoints_stay_cut(cut):
    for reentrant in (False, True):
        collectives = compare(*pair_of(Checkpointed(reentrant), cut), image(*SHAPE))
        assert [name for kind, name in collectives if kind == "all-gather"] == ["the output"]


@on_ranks(2)
def test_checkpoints_save_memory():
    kept_bytes = {}
    for reentrant in (None, False, True):
        _, deployed = pair_of(Checkpointed(reentrant), "height")
        x = image(1, 3, 64, 64).requires_grad_()
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            output = deployed(x)
        events = profile.kineto_results.events()
        kept_bytes[reentrant] = sum(e.nbytes() for e in events if e.name() == "[memory]")
        output.sum().backward()
    assert max(kept_bytes[False], kept_bytes[True]) < kept_bytes[None] / 5


class ClipGradient(torch.autograd.Function):
    """Its backward is not linear, so it must see the true gradient."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x, y := x.flip(2).tanh())
        return y

    @staticmethod
    def backward(ctx, grad):
        x, y = ctx.saved_tensors
        return (grad.clamp(-0.1, 0.1) * (1 - y * y)).flip(2) + x / 100


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x.mul_(2))
        return x

    backward = staticmethod(lambda ctx, grad: grad.sin())


def hooked(x):
    whole = x.flip(0, 2)
    whole.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
    return whole * x


def after_a_gather(x):
    row, channel = x[:, :, 1], x[:, 1]
    x.sigmoid().sum().item()
    x.mul_(3)
    row.sub_(1)
    return x * channel[:, None] + row[:, :, None]


def into_empty_memory(x):
    joined = torch.empty(2, *x.shape, dtype=x.dtype, device=x.device)
    joined[0], joined[1] = x, x.sin()
    return joined.sum(0) * x


def as_native_code(x):
    with torch._C.DisableTorchFunctionSubclass():
        return (x.sin() * x.cumsum(2)).mul_(2)


def with_a_module_hook():
    layer = nn.Tanh()
    layer.register_full_backward_hook(lambda _, grads, __: (grads[0].clamp(-0.1, 0.1),))
    return layer


@CUTS
@on_ranks(2, gpu=True)
def test_code_that_no_rule_sees(cut):
    cases = [
        ClipGradient.apply,
        lambda x: ClipGradient.apply(x * 1).mul(2).relu_(),
        lambda x: (Doubled.apply(x), x.sin())[1],
        lambda x: checkpoint(lambda y: ClipGradient.apply(y).sin(), x, use_reentrant=False),
        lambda x: functional.dropout(x, 0.5, inplace=True) + x,
        lambda x: x[x > 0].sum() * x + torch.from_numpy(x.detach().cpu().numpy()).to(x),
        lambda x: x.unsqueeze_(0)[0] + x.mT.sum(),
        as_native_code,
        with_a_module_hook(),
        hooked,
        after_a_gather,
        into_empty_memory,
    ]
    for index, function in enumerate(cases):
        wrapped = function if isinstance(function, nn.Module) else lambda x, f=function: f(x)
        module = nn.Sequential(Around(wrapped), nn.Conv2d(4, 2, 3, padding=1))
        alone, deployed = pair_of(module, cut)
        compare(alone, deployed, image(*SHAPE), f"case {index}")
        nodes = [node for node in deployed.graph.nodes if node.target is functional.conv2d]
        assert len(nodes) == 2, f"case {index} ends the cut"
        deployed.close()


VIEWS_AND_COPIES = [
    lambda t: t[:, :2],
    lambda t: t[:, :, 1:],
    lambda t: t[-1:],
    lambda t: t.transpose(1, 3),
    lambda t: t.transpose(0, 2),
    lambda t: t.contiguous(),
    lambda t: t.flatten(2)[..., None],
    lambda t: t.reshape(t.shape[0], 1, t.shape[2], -1),
    lambda t: t.clone(),
    lambda t: t + 1,
    lambda t: t.flip(2),
    lambda t: t.mul_(1.5),
    lambda t: t.add_(t.sum() / 100),
    lambda t: t.cumsum_(0),
    lambda t: t.add_(t.detach().amax()),
]
CHANGES_OF_HISTORY = [
    lambda t: t.detach(),
    lambda t: (t + 1).detach_(),
    lambda t: t.detach().add_(t + 1),
    lambda t: t + t.detach().requires_grad_(),
]


def random_program(seed):
    changes = VIEWS_AND_COPIES + CHANGES_OF_HISTORY * 2 * (seed % 2)

    def run(x):
        draws, tensors = random.Random(seed), [x]
        for _ in range(8):
            tensors.append(draws.choice(changes)(draws.choice(tensors[-3:])))
            if not tensors[-1].numel():
                tensors.pop()
        return torch.cat([tensor.sin().flatten() for tensor in tensors])

    return run


@CUTS
@on_ranks(2)
def test_random_views_and_changes_in_place(cut):
    alone, deployed = pair_of(Around(), cut)
    for seed in range(60):
        alone.function = deployed.function = random_program(seed)
        compare(alone, deployed, image(*SHAPE), f"seed {seed}")


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.flip(3).flip(3) ** 3

    backward = staticmethod(lambda ctx, grad: 3 * grad * ctx.saved_tensors[0] ** 2)


@on_ranks(2)
def test_a_rule_for_an_autograd_function():
    alone, deployed = pair_of(Around(lambda x: Cube.apply(x)), "height")
    rule(Cube)(lambda call, x: call.locally())
    try:
        assert not gathers(compare(alone, deployed, image(*SHAPE)))
    finally:
        del registry.RULES[Cube], Cube.apply


def raises_on_rank_1(x):
    if dist.get_rank() == 1:
        raise ValueError("a bad sample")
    return x


@on_ranks(3, gpu=True)
def test_ranks_that_differ_all_raise():
    rank, kept = dist.get_rank(), []
    draws, generator = random.Random(rank), torch.Generator().manual_seed(rank)
    cases = {
        "same numbers": lambda x: x * draws.random(),
        "same operators": lambda x: x + x.mean() if rank == 2 else x,
        "values differ between": lambda x: x + torch.rand(4, generator=generator).to(x),
        "same activations": lambda x: (rank or kept.append(x), x.sin())[1],
        "a bad sample": raises_on_rank_1,
    }
    alone, deployed = pair_of(nn.Sequential(Around(torch.tanh), nn.BatchNorm2d(4)), "height")
    x = image(*SHAPE)
    for text, function in cases.items():
        deployed.module[0].function = function
        own = function is raises_on_rank_1 and rank == 1
        with pytest.raises(ValueError if own else arfuse.DeployError, match=text):
            deployed(x)
    deployed.module[0].function = torch.tanh
    for other in (x.flip(2), x + (torch.arange(4, device=x.device) == 2) * 1e-12):
        with pytest.raises(arfuse.DeployError, match="same whole input, but values differ"):
            deployed(other if rank == 1 else x)
    deployed.module[0].gain.data += rank
    with pytest.raises(arfuse.DeployError, match="same weights"):
        deployed(x)
    deployed.load_state_dict(alone.state_dict())
    compare(alone, deployed, x)


@on_ranks(2, gpu=True)
def test_nobody_sees_a_partial_gradient():
    alone, deployed = pair_of(Around(torch.tanh), "height")
    x, weight = image(*SHAPE).requires_grad_(), deployed.first.weight
    torch.testing.assert_close(*(torch.autograd.grad(m(x).sum(), x) for m in (deployed, alone)))
    with pytest.raises(arfuse.DeployError, match=r"part of the gradient of first\.weight"):
        torch.autograd.grad(deployed(x).sum(), [weight])
    for register in (weight.register_hook, weight.register_post_accumulate_grad_hook):
        loss = deployed(x).sum()
        handle = register(lambda _: None) if dist.get_rank() else None
        with pytest.raises(arfuse.DeployError, match=r"part of the gradient of first\.weight"):
            loss.backward()
        assert weight.grad is None
        if handle:
            handle.remove()
    deployed.function = lambda y: (y.sin(), y.retain_grad())[0]
    with pytest.raises(arfuse.DeployError, match="retain_grad would see only a part"):
        deployed(x)
    deployed.function = lambda y: (y.grad_fn.register_prehook(print), y)[1]
    with pytest.raises(arfuse.DeployError, match="cannot take a hook"):
        deployed(x)
    deployed.function = lambda y: (dist.get_rank() and y.register_hook(print), y)[1]
    with pytest.raises(arfuse.DeployError, match="same operators"):
        deployed(x)
    deployed.function = torch.tanh
    compare(alone, deployed, x.detach())


@pytest.mark.parametrize("inference", [False, True])
def test_what_python_keeps_is_told_from_what_only_autograd_keeps(inference):
    tensors = [torch.ones(1) for _ in range(4)]
    references = list(map(weakref.ref, tensors))
    weight = torch.ones(1, requires_grad=True)
    product = weight * tensors[0] * tensors[2]  # saves those two
    del tensors[2:]
    for _ in range(2):
        with torch.inference_mode(inference):
            assert compat.held_by_python(references) == [True, True, False, False]
    product.backward()
    assert references[2]() is None
