"""Neither the process's modes nor a change in torch's private names give other weights."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
from test_checkpoints import assert_same_state
from torch import nn, optim

import torch_arfuse as arfuse
from ranks import device, on_ranks
from torch_arfuse.compat import optim as compat_optim
from torch_arfuse.compat import weight_guard
from trainers import Trainers
from twins import batch, default_dtype, loss_of, mlp

MODES = {
    "bf16": lambda: default_dtype(torch.bfloat16),
    "meta": lambda: torch.device("meta"),
    "the model's device": device,
    "autocast": lambda: torch.autocast(device().type, torch.bfloat16),
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
}


@pytest.mark.parametrize("mode", MODES)
@on_ranks(2, gpu=True)
def test_every_call_inside_a_mode(mode):
    module = nn.Sequential(mlp(2), nn.Linear(16, 5))
    trainers = Trainers(module, overlap=True, config=arfuse.Config(packing=True), eps=1e-3)
    with MODES[mode]():
        trainers.sharded = sharded = arfuse.ShardedOptimizer(
            trainers.fused, optim.AdamW, overlap=True, lr=0.01, eps=1e-3
        )
    if mode == "meta":  # in older torch, Adam itself would put its step count there
        trainers.step()
        for model, _ in trainers:
            model.zero_grad()
    for step in range(8):
        trainers.backward()
        nn.utils.clip_grad_value_(trainers.stock.parameters(), 0.02)
        nn.utils.clip_grad_norm_(trainers.stock.parameters(), 0.05)
        trainers.plain.step()
        trainers.plain.zero_grad()
        with MODES[mode]() if step % 4 != 3 else contextlib.nullcontext():
            sharded.load_state_dict(copy.deepcopy(sharded.state_dict()))
            sharded.clip_grad_value_(0.02)
            sharded.clip_grad_norm_(0.05)
            sharded.step()
            sharded.zero_grad(set_to_none=step % 2 == 0)
            sharded.load_state_dict(full := sharded.full_state_dict())
        assert_same_state(full, trainers.plain.state_dict())
    trainers.assert_same_weights()


@on_ranks(2, gpu=True)
def test_a_compiled_function_that_holds_the_whole_step():
    trainers = Trainers(mlp(2), overlap=True)

    @torch.compile(backend="eager")
    def train(x):
        trainers.sharded.zero_grad()
        loss_of(trainers.fused(x)).backward()
        trainers.sharded.clip_grad_norm_(0.05)
        trainers.sharded.step()

    for _ in range(4):
        train(x := batch())
        trainers.plain.zero_grad()
        loss_of(trainers.stock(x)).backward()
        nn.utils.clip_grad_norm_(trainers.stock.parameters(), 0.05)
        trainers.plain.step()
    trainers.assert_same_weights()
    torch.compiler.reset()


@contextlib.contextmanager
def another_torch(toy, name, value):
    toy.cache_clear()
    try:
        with mock.patch(name, value):
            yield
    finally:
        toy.cache_clear()


@on_ranks(2)
def test_nothing_overlaps_if_torch_does_not_count_aliases():
    with another_torch(weight_guard.users_of_a_lone_tensor, "torch._C._storage_Use_Count", bool):
        trainers = Trainers(mlp(), overlap=True)
        trainers.train(3)
        assert not trainers.in_flight()
    trainers.train(1)
    assert trainers.in_flight() == 8
    trainers.assert_same_weights()


@on_ranks(2)
def test_sharding_is_refused_if_torch_does_not_count_changes():
    toy, name = compat_optim.versions_are_counted, "torch_arfuse.compat.optim.version"
    with another_torch(toy, name, lambda _: 0), pytest.raises(RuntimeError, match="count changes"):
        Trainers(mlp())


@on_ranks(2)
def test_zeroing_through_a_module_waits_for_no_weight():
    trainers = Trainers(mlp(), overlap=True)
    trainers.train(3)
    for module in (trainers.fused, trainers.fused.module):
        module.zero_grad()
        assert trainers.in_flight() == 8
