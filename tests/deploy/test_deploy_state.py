"""A deployed model leaves generators, autograd and its own state as one process would."""

import contextlib
import copy
import gc
import math
import random
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointFunction, checkpoint
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode
from torch.utils.module_tracker import ModuleTracker

import torch_arfuse as arfuse
from deployed import CUTS, Around, compare, gathers, generator_states, gradients, image, pair_of
from ranks import device, on_ranks
from torch_arfuse.checksum import Checksum
from torch_arfuse.compat import modules
from twins import default_dtype

SHAPE = 2, 3, 6, 4


def net(function=torch.tanh):
    return nn.Sequential(Around(function), nn.BatchNorm2d(4), nn.Conv2d(4, 2, 3, padding=1))


def compare_each(functions, cut):
    alone, deployed = pair_of(net(), cut)
    for index, function in enumerate(functions):
        alone[0].function = deployed.module[0].function = function
        compare(alone, deployed, image(*SHAPE), f"case {index}")


# Randomness


class NoisyGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: grad + torch.randn_like(grad))


def from_its_own_generator(x):
    generator = torch.Generator(x.device).manual_seed(1)
    return x * torch.bernoulli(x.detach().sigmoid(), generator=generator)


@CUTS
@on_ranks(2, gpu=True)
def test_random_operators(cut):
    dropped = partial(functional.dropout, p=0.4)
    functions = [
        dropped,
        partial(dropped, inplace=True),
        lambda x: dropped(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2),
        lambda x: dropped(x[..., ::2]),
        lambda x: dropped(x.contiguous(memory_format=torch.channels_last)),
        lambda x: functional.dropout2d(x.transpose(0, 1), 0.5, inplace=True).transpose(0, 1),
        lambda x: functional.alpha_dropout(functional.rrelu(x, training=True), 0.3, True),
        lambda x: x + torch.empty_like(x).normal_() + x.detach().clone().uniform_(),
        lambda x: x[torch.randperm(len(x))],
        from_its_own_generator,
        NoisyGradient.apply,
        *(
            partial(checkpoint, dropped, use_reentrant=reentrant, preserve_rng_state=preserves)
            for reentrant, preserves in ((False, True), (True, True), (False, False))
        ),
    ]
    compare_each(functions, cut)


@on_ranks(2, gpu=True)
def test_a_shuffled_loader_and_a_random_loss():
    results = []
    for model in pair_of(net(nn.Dropout(0.3)), "height"):
        torch.manual_seed(7)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            for x in DataLoader(image(4, 3, 6, 4), 2, shuffle=True):
                optimizer.zero_grad()
                y = model(x)
                functional.mse_loss(y, torch.randn_like(y)).backward()
                optimizer.step()
        results.append([model.state_dict(), generator_states()])
    assert_close(*results)


class Sampler(Around):
    def forward(self, x, generator):
        return self.first(x) * torch.rand(4, 1, 1, generator=generator).to(x)


@on_ranks(2, gpu=True)
def test_a_generator_as_an_input():
    alone, deployed = pair_of(Sampler(), "height")
    x, ours, theirs = image(*SHAPE), torch.Generator(), torch.Generator()
    assert_close([deployed(x, ours), ours.get_state()], [alone(x, theirs), theirs.get_state()])
    with pytest.raises(arfuse.DeployError, match=r"Rank 0: .*generator"):
        deployed(x, ours.manual_seed(dist.get_rank()))


# Changes of autograd's state in place


def detached_later(x):
    before, view = x + 1, x[:, :1]
    return before + x.detach_() * view


def made_a_leaf(x):
    leaf = x.detach().requires_grad_()
    (slope,) = torch.autograd.grad(leaf.sin().square().sum(), leaf)
    return x * slope


def given_a_new_history(x):
    alias = (x * 2).detach()
    view = alias[:, :1]
    alias.mul_(x)
    return alias.flip(0, 2) + view.flip(0, 2)


def frozen_by_assignment(x):
    leaf = x.detach().requires_grad_()
    leaf.requires_grad = False
    assert leaf.is_leaf and not (leaf * 2).requires_grad
    return x * leaf


def viewed_before_it_has_a_history(x):
    mask = (x > 0).double()
    view = mask[:, :1]
    mask.copy_(x.flip(0, 2))
    return x * view


@CUTS
@on_ranks(2, gpu=True)
def test_changes_of_history_in_place(cut):
    functions = [
        lambda x: x * (x + 1).detach_(),
        lambda x: x * torch.detach_(x.sin()).mul_(x).flip(0, 2),
        lambda x: x * x.sin().detach_().requires_grad_().cos(),
        detached_later,
        made_a_leaf,
        given_a_new_history,
        frozen_by_assignment,
        viewed_before_it_has_a_history,
    ]
    compare_each(functions, cut)
    _, deployed = pair_of(Around(lambda x: x[:, :2].detach_()), cut)
    with pytest.raises(RuntimeError, match="detach views in-place"):
        deployed(image(*SHAPE))


@on_ranks(2, gpu=True)
def test_a_weight_that_forward_freezes_or_unfreezes():
    alone, deployed = pair_of(net(), "height")
    for step, trainable in enumerate((False, False, True, True)):
        for model in (alone, deployed.module):
            used, unused = model[0].gain, model[2].weight

            def change(x, weights=(used, unused), trainable=trainable):
                for weight in weights:
                    weight.requires_grad_(trainable)
                return x

            model[0].function = change
        compare(alone, deployed, image(*SHAPE), f"step {step}")


# Failures


def fail(*_):
    raise ValueError("on purpose")


def failing_at(place, model):
    """Return an input and its loss, whose backward raises there."""
    x = image(*SHAPE).requires_grad_()
    module = getattr(model, "module", model)
    if place == "middle":
        module[0].function = lambda y: (y.register_hook(fail), y)[1]
    loss = (y := model(x)).square().sum()
    module[0].function = torch.tanh
    if place != "middle":
        {"output": y, "input": x}[place].register_hook(fail)
    return loss


@pytest.mark.parametrize("zeroes", [False, True])
@on_ranks(2, gpu=True)
def test_a_call_after_a_backward_that_raised(zeroes):
    models, x = pair_of(net(), "height"), image(*SHAPE)
    for place in ("middle", "input", "output"):
        for model in models:
            waiting = model(x).sum()
            for calls_again in (True, False):
                with pytest.raises(ValueError, match="on purpose"):
                    failing_at(place, model).backward()
                # Autograd may take the input before or after the first weight.
                if zeroes or place == "input":
                    model.zero_grad()
                (model(x).square().sum() if calls_again else waiting).backward()
        assert_close(*map(gradients, models), msg=lambda m, place=place: f"{place}: {m}")
    for _ in range(40):
        if not models[1].fusion.settled:
            compare(*models, x)
    assert models[1].fusion.settled and models[1].fusion.active
    for model in models:
        with pytest.raises(ValueError, match="on purpose"):
            failing_at("middle", model).backward()
    compare(*models, x)


@on_ranks(2, gpu=True)
def test_bucket_views_need_new_gradients_after_a_failure():
    deployed = arfuse.deploy(
        net().to(device(), torch.float64), "height", config=arfuse.Config(bucket_views=True)
    )
    with pytest.raises(ValueError, match="on purpose"):
        failing_at("middle", deployed).backward()
    with pytest.raises(arfuse.DeployError, match="zero_grad"):
        deployed(image(*SHAPE))
    compare(copy.deepcopy(deployed), deployed, image(*SHAPE))


@on_ranks(2, gpu=True)
def test_a_call_after_a_forward_that_raised():
    alone, deployed = pair_of(nn.Sequential(nn.Dropout(0.1), *net()), "height")
    x = image(*SHAPE)
    for function, error in ((fail, ValueError), (lambda y: y + y[:, :3], RuntimeError)):
        for model in (alone, deployed.module):
            model[1].function = function
        for model in (alone, deployed):
            with pytest.raises(error):
                model(x)
        alone[1].function = deployed.module[1].function = torch.tanh
        compare(alone, deployed, x)
    # Rank 0 has counted a batch in its batch norm when it hears that rank 1 has failed.
    deployed.module[1].function = fail if dist.get_rank() else torch.tanh
    with pytest.raises((ValueError, arfuse.DeployError), match="on purpose"):
        deployed(x)
    deployed.module[1].function = torch.tanh
    compare(copy.deepcopy(deployed), deployed, x)


# Values that are not finite

RESAMPLERS = [
    *(
        partial(functional.interpolate, mode=mode, **target)
        for mode in ("nearest", "nearest-exact", "bilinear", "bicubic", "area")
        for target in (*({"scale_factor": s} for s in (1, 2, 3, 1.5, 0.6)), {"size": (23, 7)})
    ),
    *(
        partial(functional.interpolate, mode=mode, scale_factor=scale, **{option: True})
        for mode in ("bilinear", "bicubic")
        for scale in (2, 0.4)
        for option in ("align_corners", "antialias")
    ),
    nn.MaxPool2d(3, 1, 1),
    nn.MaxPool2d(3, 2, 1, ceil_mode=True),
    nn.MaxPool2d(2, 1, 1, 3),
    nn.AvgPool2d(3, 2, 1, True, False),
    nn.AvgPool2d(2, 3, 1, True),
    *(nn.AdaptiveAvgPool2d(size) for size in (1, (5, 3))),
    *(nn.AdaptiveMaxPool2d(size) for size in (1, (1, 3))),
    nn.ConstantPad2d((1, 0, 2, 3), -math.inf),
    nn.ReflectionPad2d(2),
    nn.ReplicationPad2d(3),
    nn.CircularPad2d(2),
]


def spoilt(*shape):
    """Return an image with a few values that are not finite, and a channel of minus infinity."""
    values, draws = image(*shape).cpu(), random.Random(0)
    for value in (math.inf, -math.inf, math.nan) * 2:
        values[tuple(draws.randrange(size) for size in shape)] = value
    values[0, 0] = -math.inf
    return values.to(device())


class Resampler(nn.Module):
    def forward(self, x, index):
        return RESAMPLERS[index](functional.max_pool2d(x, 1))  # which cuts it


@on_ranks(2, 3, gpu=(2,))
def test_values_that_are_not_finite_go_where_they_would():
    models = pair_of(Resampler(), "height")
    for index, function in enumerate(RESAMPLERS):
        results = []
        for model in models:
            y = model(x := spoilt(2, 3, 14, 6).requires_grad_(), index)
            grads = image(*y.shape), spoilt(*y.shape)
            results.append([y, *(torch.autograd.grad(y, x, g, retain_graph=True) for g in grads)])
        assert_close(*results, equal_nan=True, msg=lambda m, f=function: f"{f}: {m}")
        assert models[1].info.cut_share > 0.9, function


# Hooks and modes that only look


@CUTS
@on_ranks(2, gpu=True)
def test_modes_that_only_look(cut):
    module = net(NoisyGradient.apply).append(
        nn.utils.parametrizations.weight_norm(nn.Conv2d(2, 2, 1))
    )
    alone, deployed = pair_of(module, cut)
    expected = compare(alone, deployed, image(*SHAPE))
    modes = (
        partial(FlopCounterMode, display=False),
        ModuleTracker,
        partial(torch.autograd.profiler.profile, record_shapes=True),
    )
    for mode in modes:
        for looks in (True, dist.get_rank() == 0):
            with mode() if looks else contextlib.nullcontext():
                assert compare(alone, deployed, image(*SHAPE), mode) == expected


@on_ranks(2, gpu=True)
def test_flops_are_counted_for_the_right_modules():
    counts = []
    for model in pair_of(net(), "batch"):
        with FlopCounterMode(display=False) as counter:
            model(image(*SHAPE).requires_grad_()).sum().backward()
        by_module = counter.get_flop_counts()
        counts.append(
            [sum(v.values()) for k, v in by_module.items() if k.endswith(("first", ".2"))]
        )
    assert len(counts[0]) == 2 and counts[0] == [2 * count for count in counts[1]]


def with_hooks(seen, x):
    def clipped(grad):
        seen.append(grad.clone())
        return grad.clamp(-0.5, 0.5)

    early = x.sin()
    x.register_hook(clipped)
    view, kept, custom = x.transpose(0, 1), x.cos(), NoisyGradient.apply(x)
    view.register_hook(clipped)
    custom.register_hook(clipped)
    kept.retain_grad()
    seen.append(kept)
    torch.autograd.graph.register_multi_grad_hook([early, x], seen.extend)
    return early + view.flip(1, 2).transpose(0, 1) * kept + NoisyGradient.apply(custom) + custom


@CUTS
@on_ranks(2, gpu=True)
def test_hooks_see_whole_gradients(cut):
    alone, deployed = pair_of(net(), cut)
    seen = [], []
    for model, notes in zip((alone, deployed.module), seen, strict=True):
        model[0].function = partial(with_hooks, notes)
        model[0].gain.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
        if dist.get_rank() == 0:
            weight = model[2].weight
            weight.register_post_accumulate_grad_hook(lambda p, n=notes: n.append(p.grad.clone()))
    compare(alone, deployed, image(*SHAPE))
    assert len(seen[0]) >= 6
    # Autograd may run independent hooks in another order.
    assert_close(*(sorted([notes[0].grad, *notes[1:]], key=torch.norm) for notes in seen))
    alone[0].function = deployed.module[0].function = lambda x: (x.register_hook(torch.sin), x)[1]
    assert not gathers(compare(alone, deployed, image(*SHAPE)))


# The modes of the process


def varied(x):
    x = functional.interpolate(functional.dropout(x, 0.2), scale_factor=1.5, mode="bilinear")
    x = functional.avg_pool2d(functional.pad(x, (1, 1, 2, 2), "reflect"), 3, 2, 1, True, False)
    return functional.group_norm(x, 2) * ((x > 0) / 3) + functional.adaptive_avg_pool2d(x, 1)


MODES = {
    "bf16": partial(default_dtype, torch.bfloat16),
    "meta": partial(torch.device, "meta"),
    "anomaly": partial(torch.autograd.set_detect_anomaly, True),
    "save_on_cpu": torch.autograd.graph.save_on_cpu,
    "no_grad": torch.no_grad,
    "inference": torch.inference_mode,
}


@pytest.mark.parametrize("name", MODES)
@on_ranks(2, gpu=True)
def test_the_modes_of_the_process(name):
    module, x = net(varied).to(device(), torch.float64), image(*SHAPE)
    modules.deploy_fault.cache_clear()
    with MODES[name]():
        deployed = arfuse.deploy(module)
    alone, results = copy.deepcopy(deployed), []
    for model in (alone, deployed):
        outputs = []
        for mode in (contextlib.nullcontext, MODES[name], MODES[name]):
            torch.manual_seed(0)
            with mode():
                outputs.append(y := model(x))
                if y.requires_grad:
                    y.square().sum().backward()
        results.append([outputs, gradients(model)])
    assert_close(*results)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@on_ranks(2, gpu=True)
def test_autocast_changes_only_the_models_operators(dtype):
    models = pair_of(Resampler(), "height")
    for index, function in enumerate(RESAMPLERS):
        if getattr(function, "keywords", {}).get("antialias"):
            continue  # the CPU has no such kernel for 16 bits
        results = []
        for model in models:
            x = (image(2, 3, 16, 6) * 2).round().to(dtype).requires_grad_()
            with torch.autocast(device().type, torch.bfloat16):
                (y := model(x, index)).sum().backward()
            results.append(y)
        assert_close(*results, msg=lambda m, f=function: f"{f}: {m}")


@on_ranks(2, gpu=True)
def test_torch_compile_around_a_step():
    models = pair_of(net(lambda x: varied(NoisyGradient.apply(x))), "height")
    graphs = []

    def step(model, x):
        model(x).square().sum().backward()

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    for model, run in zip(models, (step, torch.compile(step, backend=backend)), strict=True):
        torch.manual_seed(0)
        for _ in range(2):
            run(model, image(*SHAPE))
    assert_close(*map(gradients, models))
    stacks = [node.stack_trace or "" for graph in graphs for node in graph.graph.nodes]
    assert not [stack for stack in stacks if "torch_arfuse/deploy" in stack]


# What deploy compares, replaces and relies on


@on_ranks(2, gpu=True)
def test_state_that_differs_anywhere_raises():
    module = net()
    module.register_parameter("table", nn.Parameter(torch.zeros(300, 71)))
    alone, deployed = pair_of(module, "height")
    for name in ("table", "2.weight", "1.running_var", "1.num_batches_tracked"):
        deployed.state_dict()[name].view(-1)[-1] += dist.get_rank()
        with pytest.raises(arfuse.DeployError, match=f"same weights.* {name} differs"):
            deployed(image(*SHAPE))
        deployed.load_state_dict(alone.state_dict())
    compare(alone, deployed, image(*SHAPE))


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32, torch.complex128])
def test_a_checksum_reads_every_value(dtype):
    zeros = torch.zeros(20_002, dtype=dtype)[1:]
    sums = {str(Checksum([zeros])), str(Checksum([zeros.clone()]))}
    places = (0, 1, 64, 1021, 10_000, 20_000)
    for place in places:
        changed = zeros.clone()
        changed[place] = 1
        sums |= {str(Checksum([changed])), str(Checksum([changed.to_sparse()]))}
    assert len(sums) == 1 + 2 * len(places)


@on_ranks(2, gpu=True)
def test_checkpoints_are_redirected_only_while_they_may_run():
    def is_stock():
        return "apply" not in vars(CheckpointFunction)

    gc.collect()
    inner = partial(checkpoint, torch.sin, use_reentrant=True)
    alone, deployed = pair_of(net(inner), "height")
    compare(alone, deployed, image(*SHAPE))
    assert is_stock()
    nested = partial(checkpoint, lambda x: inner(x).cos(), use_reentrant=False)
    alone[0].function = deployed.module[0].function = nested
    assert not gathers(compare(alone, deployed, image(*SHAPE)))
    deployed.close()
    assert is_stock()


@on_ranks(2, gpu=True)
def test_a_torch_that_behaves_differently_is_refused():
    changes = {
        "held_by_python": lambda references: [False] * len(references),
        "storage_id": id,
        "version_of": lambda tensor: 0,
        "in_checkpoint": bool,
        "is_captured": lambda node: False,
        "_multi_grad_state": lambda hook: {},
    }
    for name, change in changes.items():
        modules.deploy_fault.cache_clear()
        with (
            mock.patch.object(modules, name, change),
            pytest.raises(arfuse.DeployError, match=r"does not work with torch .* differently"),
        ):
            arfuse.deploy(net().to(device()))
    modules.deploy_fault.cache_clear()


@on_ranks(2)
def test_native_code_gets_no_address_of_a_cut_tensor():
    def address(x):
        with torch._C.DisableTorchFunctionSubclass():
            return x.data_ptr()

    with pytest.raises(RuntimeError, match="custom op"):
        pair_of(Around(address), "height")[1](image(*SHAPE))
