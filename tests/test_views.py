"""Gradients live in the buckets, and code written for stock DDP cannot tell."""

import pytest
import torch

import torch_arfuse as arfuse
from ranks import device, on_ranks
from twins import (
    SMALL_GROUPS,
    Branches,
    ConvNet,
    Twins,
    assert_close,
    batch,
    gradient_storages,
    loss_of,
    mlp,
)

WAYS_TO_HOLD = {
    "itself": lambda grad: grad,
    "detached": lambda grad: grad.detach(),
    "flattened": lambda grad: grad.view(-1),
    "numpy": lambda grad: grad.numpy(),
}


@pytest.mark.parametrize("start", [0, 5, 16])
@pytest.mark.parametrize("way", WAYS_TO_HOLD)
@on_ranks(2)
def test_a_gradient_kept_past_zero_grad_is_not_overwritten(way, start):
    twins = Twins(mlp(2), SMALL_GROUPS)
    kept = {model: [] for model in twins}
    for step in range(19):
        twins.backward()
        for model in twins:
            if step >= start and torch.distributed.get_rank() == 0:
                kept[model].append(WAYS_TO_HOLD[way](model.module[0].weight.grad))
            model.zero_grad()
    for theirs, ours in zip(*kept.values(), strict=True):
        assert_close(torch.as_tensor(ours), torch.as_tensor(theirs), way)


@pytest.mark.parametrize("start", [0, 16])
@on_ranks(2, gpu=True)
def test_gradients_that_the_user_supplies_receive_the_result(start):
    twins = Twins(mlp(2), SMALL_GROUPS)
    for _ in range(start):
        twins.step()
    flat = {}
    for model in twins:
        sizes = [parameter.numel() for parameter in model.parameters()]
        flat[model] = torch.zeros(sum(sizes), device=device())
        for parameter, part in zip(model.parameters(), flat[model].split(sizes), strict=True):
            parameter.grad = part.view_as(parameter)
    for _ in range(16):
        twins.backward()
        assert_close(flat[twins.fused], flat[twins.stock], "flat buffer")
        for buffer in flat.values():
            buffer.zero_()


@pytest.mark.parametrize("when", ["before-forward", "before-backward"])
@on_ranks(2, gpu=True)
def test_assigning_to_grad_data(when):
    twins = Twins(ConvNet().to(memory_format=torch.channels_last), SMALL_GROUPS)

    def halve(model):
        for parameter in list(model.parameters())[::2]:
            if parameter.grad is not None:
                parameter.grad.data = parameter.grad.data / 2

    for _ in range(16):
        x = batch()
        for model in twins:
            if when == "before-forward":
                halve(model)
            loss = loss_of(model(x))
            if when == "before-backward":
                halve(model)
            loss.backward()
        twins.assert_same_gradients()


@on_ranks(2)
def test_zeroing_gradients_the_old_way_keeps_the_views():
    twins = Twins(mlp(), SMALL_GROUPS)
    for _ in range(16):
        twins.backward()
        for model in twins:
            for parameter in model.parameters():
                parameter.grad.detach_()
                parameter.grad.zero_()
    assert gradient_storages(twins.fused) == len(twins.fused.fusion.plan.groups)


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.AdamW], ids=["sgd", "adamw"])
@on_ranks(2, gpu=True)
def test_an_ordinary_loop_keeps_its_buffers(optimizer):
    model = arfuse.FusedDDP(mlp().to(device()), config=SMALL_GROUPS)
    optimizer = optimizer(model.parameters(), lr=0.01, foreach=True)
    scaler = torch.amp.GradScaler(device().type)
    addresses = set()
    for _ in range(20):
        loss = loss_of(model(batch()))
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        if model.fusion.settled:
            addresses.add(tuple(parameter.grad.data_ptr() for parameter in model.parameters()))
    assert len(addresses) == 1
    assert gradient_storages(model) == len(model.fusion.plan.groups)


@on_ranks(2)
def test_giving_up_views_in_the_middle_of_accumulation():
    twins = Twins(Branches(), SMALL_GROUPS, find_unused_parameters=True)
    twins.train(16, set_to_none=False)
    twins.backward(sync=False, use=[0])
    kept = twins.fused.module.stem.weight.grad
    twins.backward(use=[1])
    assert twins.fused.module.stem.weight.grad is kept


@on_ranks(2)
def test_giving_up_views_before_a_step_that_drops_a_branch():
    twins, x = Twins(Branches(), SMALL_GROUPS, find_unused_parameters=True), batch()
    twins.train(16, set_to_none=False)
    kept = twins.fused.module.stem.weight.grad
    for model in twins:
        loss = loss_of(model(x, use=[1]))
        model.zero_grad()
        loss.backward()
    twins.assert_same_gradients()
    assert not kept.any()


@on_ranks(2)
def test_views_can_be_turned_off():
    twins = Twins(mlp(), arfuse.Config(planner="size", bucket_views=False))
    twins.train(16)
    twins.backward()
    assert gradient_storages(twins.fused) == 8
