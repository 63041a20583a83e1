"""An optimizer that is not torch's own needs the user's word, and its methods work or raise."""

import contextlib
import copy
import functools
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from test_checkpoints import assert_same_state, directly, through_helpers
from torch import nn, optim

import torch_arfuse as arfuse
from ranks import device, on_ranks
from trainers import Trainers
from twins import WIDTH, Branches, ConvNet, batch, loss_of, mlp


def vouched(module, kind, **kwargs):
    sharded = functools.partial(arfuse.ShardedOptimizer, elementwise=True)
    with mock.patch("torch_arfuse.ShardedOptimizer", sharded):
        return Trainers(module, kind, **kwargs)


def channels_last():
    module = ConvNet().to(memory_format=torch.channels_last)
    module.layers[0].bias = None  # its gradient is rounding noise
    return module


class Subclass(optim.AdamW):
    pass


class ScheduleFree(optim.Optimizer):
    """Trains at a point between the iterate ``z`` and its average, and evaluates at the average."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "training": True})
        self.beta, self.steps = 0.9, 0

    def weights(self):
        return [(g, p) for g in self.param_groups for p in g["params"]]

    @torch.no_grad()
    def step(self):
        self.steps += 1
        self.state["k"] = self.state.get("k", 0) + 1
        for group, p in self.weights():
            assert group["training"]
            if p.grad is not None:
                z = self.state[p].setdefault("z", p.clone())
                p.lerp_(z, 1 / self.state["k"])
                p.add_(p.grad, alpha=group["lr"] * (self.beta * (1 - 1 / self.state["k"]) - 1))
                z.sub_(p.grad, alpha=group["lr"])

    def train(self):
        return self._move(True, 1 - self.beta)

    def eval(self):
        return self._move(False, 1 - 1 / self.beta)

    def _move(self, training, weight):
        for group, p in self.weights():
            if group["training"] != training and (z := self.state.get(p, {}).get("z")) is not None:
                p.data.lerp_(z, weight)
        for group in self.param_groups:
            group["training"] = training
        return self

    def restart(self, lr):
        self.state.clear()
        self.param_groups[0]["lr"] = lr

    @property
    def lr(self):
        return self.param_groups[0]["lr"]

    @property
    def size(self):
        return sum(p.numel() for _, p in self.weights())

    def largest(self):
        return max(p.max().item() for _, p in self.weights())

    def halve_gradients(self):
        for _, p in self.weights():
            if p.grad is not None:
                p.grad /= 2

    def forget(self, parameter):
        self.state.pop(parameter, None)

    @contextlib.contextmanager
    def averaged(self):
        self.eval()
        yield
        self.train()


def sharded_mlp(kind, **kwargs):
    return arfuse.ShardedOptimizer(arfuse.FusedDDP(mlp(1)), kind, lr=0.1, **kwargs)


@on_ranks(2, gpu=True)
def test_anything_but_torchs_own_class_needs_the_users_word():
    model = arfuse.FusedDDP(mlp().to(device()))
    for kind in (Subclass, ScheduleFree, functools.partial(Subclass), lambda p, lr: optim.SGD(p)):
        with pytest.raises(ValueError, match=r"flat piece.*Prodigy.*pass elementwise=True"):
            arfuse.ShardedOptimizer(model, kind, lr=0.1)
        trainers = vouched(mlp(), kind)
        trainers.train(3)
        trainers.assert_same_weights()
    loss_of(model(batch())).backward()
    assert type(model.module[0].weight.grad) is torch.Tensor
    trainers = Trainers(mlp(), functools.partial(optim.SGD, momentum=0.9))
    trainers.train(3)
    trainers.assert_same_weights()


@on_ranks(2)
def test_what_cannot_be_sharded_is_refused_even_with_the_users_word():
    muon = [optim.Muon] if hasattr(optim, "Muon") else []  # new in torch 2.9
    for kind in (*muon, optim.Adafactor, optim.LBFGS, optim.SparseAdam):
        for form in (kind, type("Mine", (kind,), {}), functools.partial(kind)):
            for word in (False, True):
                with pytest.raises(ValueError, match="cannot be sharded, even with elementwise"):
                    sharded_mlp(form, elementwise=word)

    def hooked(groups, lr):
        optimizer = optim.SGD(groups)
        optimizer.register_step_post_hook(print)
        return optimizer

    def by_shape(groups, lr):
        return optim.SGD([{"params": [p], "lr": lr / p.dim()} for p in groups[0]["params"]])

    overriding = {
        rf"its own {name}\(\)": type("Mine", (optim.SGD,), {name: lambda self: None})
        for name in ("state_dict", "load_state_dict", "zero_grad", "clip_grad_norm_")
    }
    for cause, kind in {
        "Adafactor cannot be sharded": lambda groups, lr: optim.Adafactor(groups),
        "comes with hooks": hooked,
        "regrouped its parameters": by_shape,
        "pass its class": optim.SGD(mlp().parameters()),
        "needs a torch.optim.Optimizer": lambda groups, lr: object(),
        **overriding,
    }.items():
        with pytest.raises((TypeError, ValueError), match=cause):
            sharded_mlp(kind, elementwise=True)
    with pytest.raises(ValueError, match="on rank 1: Subclass is not one of"):
        sharded_mlp(Subclass, elementwise=dist.get_rank() == 0)


@on_ranks(2)
def test_the_users_optimizer_is_built_once_and_steps_only_when_asked():
    calls = []

    class Counted(optim.Adam):
        def __init__(self, *args, **kwargs):
            calls.append("built")
            super().__init__(*args, **kwargs)

        def step(self):
            calls.append("step")
            super().step()

    optimizer = sharded_mlp(Counted, elementwise=True)
    for _ in range(2):
        optimizer.load_state_dict(optimizer.state_dict())
        loss_of(optimizer.model(batch())).backward()
        optimizer.step()
        optimizer.load_state_dict(optimizer.full_state_dict())
    assert calls == ["built", "step", "step"]


@pytest.mark.parametrize("overlap", [False, True])
@on_ranks(2, 3, gpu=True)
def test_methods_that_write_to_the_weights(overlap):
    trainers = vouched(channels_last(), ScheduleFree, overlap=overlap, lr=0.1)
    for _ in range(2):
        trainers.train(3)
        for name in ("eval", "eval", "train"):
            for _, optimizer in trainers:
                assert callable(getattr(optimizer, name, None))
                assert getattr(optimizer, name)() is optimizer
                assert optimizer.param_groups[0]["training"] == (name == "train")
            assert not trainers.in_flight()
            trainers.assert_same_weights()
    trainers.backward(sync=False)
    for _, optimizer in trainers:
        optimizer.eval().train()
    trainers.backward()
    trainers.update()
    trainers.assert_same_weights()
    assert not trainers.sharded._updater.whole


@on_ranks(2, gpu=True)
def test_a_method_keeps_a_weight_that_one_rank_has_changed():
    trainers = vouched(mlp(), ScheduleFree, lr=0.1)
    trainers.train(3)
    for model, optimizer in trainers:
        model.module[2].weight.data.add_(dist.get_rank())
        optimizer.eval()
    trainers.assert_same_weights()
    for _, optimizer in trainers:
        optimizer.train()
    trainers.train(2)
    trainers.assert_same_weights()


@on_ranks(2, gpu=True)
def test_attributes_and_methods_that_leave_the_shares_alone_are_local():
    trainers = vouched(mlp(), ScheduleFree, overlap=True, lr=0.1)
    trainers.train(3)
    if dist.get_rank() == 0:
        trainers.sharded.train()
        assert (trainers.sharded.steps, trainers.sharded.lr) == (3, 0.1)
    assert trainers.in_flight() == 8
    for _, optimizer in trainers:
        optimizer.beta = 0.5
        optimizer.restart(lr=0.3)
        assert not optimizer.state and optimizer.lr == optimizer.param_groups[0]["lr"] == 0.3
    trainers.train(3)
    trainers.assert_same_weights()
    assert not hasattr(trainers.sharded, "missing")
    assert not hasattr(Trainers(mlp()).sharded, "eval")


@on_ranks(2, gpu=True)
def test_members_that_would_see_only_a_share_raise():
    trainers = vouched(mlp(), ScheduleFree, lr=0.1)
    trainers.train(2)
    optimizer, weight = trainers.sharded, trainers.fused.module[0].weight
    for kind, cause, use in (
        (AttributeError, "size would show only", lambda: optimizer.size),
        (RuntimeError, "the float that it returns", optimizer.largest),
        (RuntimeError, "the list that it returns", optimizer.weights),
        (RuntimeError, "ContextManager that it returns", optimizer.averaged),
        (RuntimeError, "uses gradients", optimizer.halve_gradients),
        (TypeError, "whole tensors", lambda: optimizer.forget(weight)),
        (TypeError, "cannot set its mask", lambda: setattr(optimizer, "mask", weight > 0)),
    ):
        with pytest.raises(kind, match=cause):
            use()
    trainers.train(2)
    trainers.assert_same_weights()


@on_ranks(2, gpu=True)
def test_a_writing_method_on_one_rank_raises_with_nothing_lost():
    trainers = vouched(mlp(), ScheduleFree, lr=0.1)
    trainers.train(2)
    if dist.get_rank() == 0:
        with (
            mock.patch("torch_arfuse.compat.timeout_of", return_value=timedelta(seconds=0.1)),
            pytest.raises(RuntimeError, match=r"ScheduleFree\.eval\(\).*on every rank"),
        ):
            trainers.sharded.eval()
    trainers.train(2)
    for _, optimizer in trainers:
        optimizer.eval()
    trainers.assert_same_weights()


@on_ranks(2, gpu=True)
def test_state_that_the_constructor_makes_for_weights_that_are_not_contiguous():
    trainers = Trainers(channels_last(), optim.Adagrad, initial_accumulator_value=0.1)
    trainers.train(2)
    trainers.assert_same_weights()


class Scaled(Branches):
    """Has parameters of one element, and shares of one element."""

    def __init__(self):
        super().__init__()
        self.scalar, self.pair = nn.Parameter(torch.tensor(1.5)), nn.Parameter(torch.ones(2))

    def forward(self, x):
        return super().forward(x) * self.scalar * self.pair.repeat(WIDTH // 2)


class MyNAdam(optim.NAdam):
    pass


@pytest.mark.parametrize("kind", [MyNAdam, ScheduleFree])
@on_ranks(3, gpu=True)
def test_checkpoints_of_the_users_optimizer(kind, tmp_path):
    trainers = vouched(Scaled(), kind, ddp={"find_unused_parameters": True})
    trainers.train(3)
    full, expected = trainers.sharded.full_state_dict(), trainers.plain.state_dict()
    expected = copy.deepcopy(expected)
    assert full["state"].pop("k", None) == expected["state"].pop("k", None)
    assert_same_state(full, expected)
    directly(trainers.fused, trainers.sharded, tmp_path, load=False)
    plain = copy.deepcopy((trainers.stock.state_dict(), trainers.plain.state_dict()))
    for in_shares in (True, False):
        trainers.train(1)
        for model, optimizer in trainers:
            model.load_state_dict(plain[0])
            if in_shares and optimizer is trainers.sharded:
                directly(model, optimizer, tmp_path, load=True)
            else:
                optimizer.load_state_dict(copy.deepcopy(plain[1]))
        trainers.train(2)
        trainers.assert_same_weights()


@on_ranks(2, gpu=True)
def test_loading_shares_into_a_fresh_optimizer_of_the_users(tmp_path):
    first, second = (
        vouched(Scaled(), Subclass, ddp={"find_unused_parameters": True}) for _ in "12"
    )
    first.train(3)
    directly(first.fused, first.sharded, tmp_path / "directly", load=False)
    with pytest.raises(ValueError, match="get_state_dict and set_state_dict"):
        dcp.load({"optimizer": second.sharded}, checkpoint_id=tmp_path / "directly")
    through_helpers(first.fused, first.sharded, tmp_path / "helpers", load=False)
    through_helpers(second.fused, second.sharded, tmp_path / "helpers", load=True)
    assert_same_state(second.sharded.full_state_dict(), first.plain.state_dict())


@on_ranks(2)
def test_state_that_cannot_be_put_together_is_not_saved():
    optimizer = sharded_mlp(Subclass, elementwise=True)
    for history in (torch.zeros(2, 8), [torch.zeros(8)]):
        optimizer.state[optimizer.model.module[0].bias]["history"] = history
        for save in (optimizer.state_dict, optimizer.full_state_dict):
            with pytest.raises(TypeError, match="'history' is neither a scalar"):
                save()
