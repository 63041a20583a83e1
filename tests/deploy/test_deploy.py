"""A deployed model against one process, in float64."""

import copy
import io
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import torch_arfuse as arfuse
from deployed import CUTS, Around, compare, gathers, image, pair_of
from ranks import assert_same_on_every_rank, device, on_ranks
from torch_arfuse.deploy import choose, registry, rule
from unet import UNet


@CUTS
@on_ranks(2, 3, 4, gpu=True)
def test_a_unet_on_changing_shapes(cut):
    alone, deployed = pair_of(UNet(2, 3), cut)
    assert list(map(id, deployed.parameters())) == list(map(id, deployed.module.parameters()))
    for shape in ((5, 3, 19, 9), (4, 3, 16, 8), (5, 3, 19, 9)):
        assert not gathers(compare(alone, deployed, image(*shape)))
        assert deployed.info.cut == cut and deployed.info.cut_share > 0.99
    compare(alone, deployed, image(2, 3, 5, 8))  # the rows, or the samples, run out
    alone.load_state_dict(deployed.state_dict())
    with torch.inference_mode():
        x = image(4, 3, 17, 8)
        torch.testing.assert_close(deployed.eval()(x), alone.eval()(x))
    assert deployed.fusion.active and not deployed.info.training


@pytest.mark.slow
@CUTS
@on_ranks(3, gpu=True)
def test_hugging_faces_resnet(cut):
    import transformers as hf

    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[8] * 4, depths=[1] * 4, num_labels=3)
    collectives = compare(
        *pair_of(hf.ResNetForImageClassification(config), cut), image(4, 3, 61, 40)
    )
    assert len(gathers(collectives)) <= (0 if cut == "batch" else 2)


def random_window(generator):
    def two(low, high):
        return generator.randint(low, high), generator.randint(low, high)

    kernel, stride, dilation, groups = two(1, 5), two(1, 3), two(1, 3), generator.choice([1, 2, 4])
    half, flag = tuple(generator.randint(0, k // 2) for k in kernel), generator.random() < 0.5
    mode = generator.choice(["zeros", "zeros", "reflect", "replicate", "circular"])
    odd = tuple(k | 1 for k in kernel)
    return generator.choice(
        [
            lambda: nn.Conv2d(4, 4, kernel, stride, two(0, 5), dilation, groups, flag, mode),
            lambda: nn.Conv2d(4, 4, generator.choice([kernel, odd]), 1, "same", dilation, groups),
            lambda: nn.ConvTranspose2d(
                4,
                4,
                kernel,
                stride,
                two(0, 3),
                tuple(s // 2 for s in stride),
                groups,
                flag,
                dilation,
            ),
            lambda: nn.MaxPool2d(kernel, stride, half, dilation, ceil_mode=flag),
            lambda: nn.AvgPool2d(kernel, stride, half, flag, generator.random() < 0.5),
            lambda: nn.Upsample(scale_factor=generator.choice([2, 3, 4, 1.5, 0.6])),
            lambda: nn.Upsample(
                *generator.choice([(two(8, 50), None), (None, 2), (None, (1.7, 2.0))]),
                generator.choice(["bilinear", "bicubic"]),
                flag,
            ),
            lambda: nn.ConstantPad2d((*two(-2, 3), *two(-3, 9)), 0.5),
            lambda: nn.AdaptiveAvgPool2d(two(1, 9)),
        ]
    )()


@on_ranks(2, 3, 4, gpu=True)
def test_random_windows():
    generator, size = random.Random(dist.get_world_size()), dist.get_world_size()
    for _ in range(90 // size):
        window, x = random_window(generator), image(2, 3, generator.randint(14, 23), 14)
        first = generator.random() < 0.2  # then its input is whole
        module = nn.Sequential(nn.PReLU(), window) if first else Around(window)
        alone, deployed = pair_of(module, "height")
        x = image(2, 4, *x.shape[2:]) if first else x
        collectives = compare(alone, deployed, x, f"{window} on {x.shape}")
        assert not gathers(collectives) or alone(x).shape[2] < size, window
        deployed.close()


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, grad: -2 * grad)


reverse = Reverse.apply


def through_a_view(x):
    view = x[:, 1:3]
    x.mul_(2)
    view.add_(1)
    return x * view.sum(1, keepdim=True)


def on_a_copy(x):
    return x[:, :2].contiguous().mul_(2).sum(1, keepdim=True) + x


def assigned(x):
    x[:, :, 2] = 0
    return x.relu_()


def without_gradient(x):
    with torch.no_grad():
        scale = x.std()
    return x.roll(1, 2).roll(1, 0) * scale


def onto_a_whole_tensor(x):
    total = torch.ones(x.shape, dtype=x.dtype, device=x.device)
    total += x
    return total.cumsum_(2).cumsum(0)


STAY_CUT = [
    nn.GroupNorm(2, 4),
    nn.InstanceNorm2d(4, affine=True),
    nn.BatchNorm2d(4, affine=False, track_running_stats=False),
    nn.Sequential(nn.Dropout(0.3), nn.Dropout2d(0.5), nn.PReLU(4)),
    nn.Sequential(nn.GroupNorm(1, 4), nn.SiLU(inplace=True)),
    lambda x: 1 - x / 2 + x**2 * torch.linspace(0, 1, x.shape[2], device=x.device)[:, None],
    lambda x: torch.cat([*x.chunk(2, 1)[::-1], torch.ones(x.shape, device=x.device)], 1).softmax(1),
    lambda x: functional.layer_norm(x.permute(0, 2, 3, 1), [4]).transpose(1, 3)[:, 1:].mean(1),
    lambda x: checkpoint(
        torch.tanh, checkpoint(torch.sin, x, use_reentrant=True), use_reentrant=False
    ),
]
NEVER_WRONG = [
    nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3), nn.BatchNorm1d(3)),
    nn.AdaptiveMaxPool2d(1),
    lambda x: x * x.mean((2, 3), keepdim=True).sigmoid() - x.mean() + x.sum(0),
    lambda x: x + torch.randn_like(x) * torch.rand(4, 1, 1, device=x.device),
    lambda x: x.permute(0, 2, 3, 1).sin().permute(0, 3, 1, 2).flip(0, 2).view(len(x), -1),
    lambda x: functional.scaled_dot_product_attention(x, x, x) @ x.transpose(2, 3),
    lambda x: x.max(2).values + x.data.sum(),
    lambda x: reverse(x) * 3,
    through_a_view,
    on_a_copy,
    assigned,
    without_gradient,
    onto_a_whole_tensor,
]


@CUTS
@on_ranks(3, gpu=True)
def test_operators(cut):
    for index, function in enumerate((*STAY_CUT, *NEVER_WRONG)):
        alone, deployed = pair_of(Around(copy.deepcopy(function)), cut)
        collectives = compare(alone, deployed, image(4, 3, 7, 5), f"case {index}")
        assert index >= len(STAY_CUT) or not gathers(collectives), (index, collectives)
        deployed.close()


@on_ranks(2, gpu=True)
def test_the_habits_of_one_process():
    module = Around(nn.Dropout(0.0))
    module.unused = nn.Linear(2, 2)
    alone, deployed = pair_of(module, "height")
    x = image(1, 3, 8, 4)
    for model in (alone, deployed):
        with model.no_sync() if model is deployed else torch.enable_grad():
            model(x).sum().backward()
        first, second = model(x).square().sum(), model(x=2 * x).sum() + model.gain.square().sum()
        first.backward(retain_graph=True), second.backward(), first.backward()
        model.function.p = 1.0
        assert not model(x).any()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (deployed, alone)))
    torch.save(deployed, file := io.BytesIO())
    assert type(torch.load(io.BytesIO(file.getvalue()), weights_only=False)) is Around


@on_ranks(2, gpu=True)
def test_training_through_planning_under_autocast():
    deployed = arfuse.deploy(UNet(2, 2).to(device()), "height")
    alone, x = copy.deepcopy(deployed), image(2, 3, 8, 8).float()
    while not deployed.fusion.settled:
        deployed(x).sum().backward()
    assert deployed.fusion.plan.traced and deployed.fusion.plan.measured
    with torch.autocast(device().type, torch.bfloat16):
        ours, theirs = deployed(x), alone(x)
    ours.sum().backward()
    torch.testing.assert_close(ours, theirs, rtol=0.1, atol=0.1)
    assert_same_on_every_rank([b.tolist() for b in deployed.buffers()])


@on_ranks(2, gpu=True)
def test_auto_chooses_for_each_shape():
    deployed = arfuse.deploy(UNet(8, 2).to(device()).requires_grad_(False).eval())
    assert "not called yet" in str(deployed.info)
    for shape, cut in (
        ((4, 3, 16, 16), "batch"),
        ((1, 3, 16, 16), "height"),
        ((3, 3, 1024, 256), None),
    ):
        deployed(image(*shape).float())
        assert_same_on_every_rank(deployed.info)
        assert cut in (None, deployed.info.cut)
        if cut == "height":
            assert "rank 1: " in str(deployed.info) and "rows 8:16" in str(deployed.info)
            assert "halo exchange for conv2d" in str(deployed.info)


def test_training_and_inference_are_priced_apart():
    link = arfuse.planning.Link.assumed(1.0, 1e9)
    halo = (choose.Collective("halo exchange", "conv2d", 8),)
    uneven, talkative = choose.Candidate("batch", (), 5, 0), choose.Candidate("height", halo, 5, 0)
    for gradient_bytes, best in ((None, 0), (100, 1)):
        costs_s = [
            uneven.costs_s(link, 2 / 3, gradient_bytes),
            talkative.costs_s(link, 0.5, gradient_bytes),
        ]
        assert choose.cheapest(costs_s) == best


@on_ranks(2)
def test_a_users_rule():
    alone, deployed = pair_of(Around(lambda x: torch.flip(x, [3])), "height")
    assert gathers(compare(alone, deployed, image(1, 3, 6, 4))) == ["flip"]

    @rule(torch.flip)
    def flip(call, input, dims):
        return NotImplemented if input.is_cut_along(dims) else call.locally()

    try:
        assert not gathers(compare(alone, deployed, image(1, 3, 6, 4)))
    finally:
        del registry.RULES[torch.flip]


@on_ranks(3)
def test_errors_on_every_rank_and_a_subgroup():
    alone, deployed = pair_of(Around(nn.Tanh()), "height")
    for again in (deployed, deployed.module, nn.Sequential(deployed)):
        with pytest.raises(arfuse.DeployError, match="already deployed"):
            arfuse.deploy(again)
    with pytest.raises(arfuse.DeployError, match="cut must be"):
        arfuse.deploy(Around(), "width")
    with pytest.raises(arfuse.DeployError, match="different cuts"):
        arfuse.deploy(Around(), "batch" if dist.get_rank() else "height")
    with pytest.raises(arfuse.DeployError, match=r"Rank 0: .*6, 4\].*Rank 2: .*7, 4\]"):
        deployed(image(1, 3, 6 + dist.get_rank() // 2, 4))
    compare(alone, deployed, image(1, 3, 6, 4))
    pair = dist.new_group([1, 2])
    if dist.get_rank():
        deployed = arfuse.deploy(Around(nn.BatchNorm2d(4)).double(), "height", pair)
        compare(copy.deepcopy(deployed), deployed, image(1, 3, 5, 4), first_rank=1)
