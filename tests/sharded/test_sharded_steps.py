"""ShardedOptimizer follows DDP when weights differ between ranks, under hooks and after errors."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from test_checkpoints import assert_same_state
from test_other_optimizers import vouched
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

import cuda_standin
import torch_arfuse as arfuse
from language import Language, rows_plan, tokens
from ranks import device, on_gpus, on_ranks
from torch_arfuse.checksum import checksums
from trainers import PLACES, Trainers
from twins import WIDTH, ConvNet, batch, loss_of, mlp


class Renormed(nn.Module):
    """Each rank looks up, and so rescales, other rows."""

    def __init__(self):
        super().__init__()
        self.table, self.body = nn.Embedding(301, WIDTH, max_norm=1.0), mlp(2)

    def forward(self, x):
        return self.body(self.table((x.abs() * 100).long().clamp(max=300)))


class ChangedThroughData(ConvNet):
    """From its fourth call on, forward changes a weight that is not contiguous, by its input."""

    def __init__(self):
        super().__init__()
        self.to(memory_format=torch.channels_last)
        self.layers[0].bias, self.calls = None, 0

    def forward(self, x):
        self.calls += 1
        if self.calls > 3:
            self.layers[3].weight.data[1].add_(x.mean())
        return super().forward(x)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("module", [Renormed, ChangedThroughData])
@on_ranks(3, gpu=True)
def test_a_weight_that_forward_changes_in_place(module, place, overlap, tmp_path):
    for kind, defaults in ((optim.SGD, {"momentum": 0.9}), (optim.AdamW, {"eps": 1e-3})):
        trainers = Trainers(module(), kind, overlap=overlap, **PLACES[place], **defaults)
        for _, optimizer in trainers:
            optimizer.param_groups[0]["weight_decay"] = 0.1 if kind is optim.AdamW else 0.0
        for _ in range(7):
            for _, optimizer in trainers:
                optimizer.zero_grad()
            trainers.backward()
            nn.utils.clip_grad_norm_(trainers.stock.parameters(), 0.1)
            trainers.sharded.clip_grad_norm_(0.1)
            trainers.update()
        trainers.assert_same_weights()
        assert_same_state(trainers.sharded.full_state_dict(), trainers.plain.state_dict())
        whole = [
            p
            for p, s in trainers.sharded.state.items()
            if p.numel() in map(torch.numel, s.values())
        ]
        assert len(whole) == 1

        for way in (dcp.save, dcp.load):
            way({"optimizer": trainers.sharded}, checkpoint_id=tmp_path / kind.__name__)
        trainers.train(3)
        trainers.assert_same_weights()


def in_place(model):
    with torch.no_grad():
        model.module[2].weight[-1].add_(1.0)


def by_assignment(model):
    model.module[2].weight.data = model.module[2].weight.data + 1


def in_the_gradient(model):
    model.module[2].weight.grad = torch.ones(WIDTH, WIDTH, device=device())


def through_data(model):
    model.module[2].weight.data[-1].add_(1.0)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("change", [in_place, by_assignment, through_data, in_the_gradient])
@on_ranks(2, gpu=True)
def test_a_late_change_on_one_rank_is_followed(change, overlap):
    trainers = Trainers(mlp(2), optim.SGD, overlap=overlap, momentum=0.9)
    trainers.train(19)
    trainers.backward()
    for model, _ in trainers:
        if change is in_the_gradient:
            change(model)
            model.module[2].weight.grad *= dist.get_rank()
        elif dist.get_rank() == 1:
            change(model)
    trainers.update()
    trainers.train(2)
    trainers.assert_same_weights()


@on_ranks(2, gpu=True)
def test_an_allreduced_gradient_that_one_rank_changes_is_followed():
    """A table that is sent as rows gets its whole gradient."""
    module = Language(False)
    trainers = Trainers(module, optim.SGD, config=arfuse.Config(plan=rows_plan(module, False)))
    with mock.patch("trainers.batch", tokens):
        trainers.train(17)
        trainers.backward()
    trainers.update()
    for model, _ in trainers if dist.get_rank() else ():
        next(m for m in model.modules() if isinstance(m, nn.Embedding)).weight.grad.mul_(3)
    trainers.update()
    trainers.assert_same_weights()


@pytest.mark.standin
@pytest.mark.parametrize("overlap", [False, True])
@on_gpus(2)
def test_a_settled_step_waits_for_the_device_only_to_compare(overlap):
    trainers = Trainers(mlp(), overlap=overlap)
    trainers.train(32)
    assert trainers.fused.fusion.settled
    x = batch()
    with cuda_standin.counting() as counted:
        for _ in range(2):
            loss_of(trainers.fused(x)).backward()
            trainers.sharded.clip_grad_norm_(1.0)
            trainers.sharded.step()
            trainers.sharded.zero_grad()
    with cuda_standin.counting() as one_read:
        x.cpu()
    assert counted["host_syncs"] == 2 * one_read["host_syncs"] > 0, (counted, one_read)


class AssignsData(optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data = parameter.data - self.param_groups[0]["lr"] * parameter.grad


@on_ranks(2, 3, gpu=True)
def test_an_optimizer_that_assigns_to_data():
    trainers = vouched(mlp(), AssignsData, overlap=True, lr=0.1)
    trainers.train(4)
    assert trainers.in_flight() == 8
    trainers.assert_same_weights()


@on_ranks(2, gpu=True)
def test_state_that_depends_on_a_weight_that_differs_stays_each_ranks_own():
    trainers = Trainers(Renormed(), optim.SGD, momentum=0.9, weight_decay=0.5)
    trainers.train(6)
    trainers.assert_same_weights()
    assert_same_state(trainers.sharded.full_state_dict(), trainers.plain.state_dict())


@pytest.mark.parametrize("place", PLACES)
@on_ranks(2, gpu=True)
def test_a_gradient_that_ddp_did_not_reduce(place):
    trainers = Trainers(mlp(), **PLACES[place])
    trainers.train(2)
    x = batch()
    for model, optimizer in trainers:
        optimizer.zero_grad()
        loss_of(model.module[0](x)).backward()
        optimizer.step()
    trainers.assert_same_weights()
    trainers.train(2)
    trainers.assert_same_weights()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("rows", [6, 1100])
def test_the_checksum_notices_small_changes_and_those_that_keep_the_sum(rows, dtype):
    weight = torch.randn(rows, 16, generator=torch.Generator().manual_seed(0)).to(dtype)
    far = min(1021, rows - 1)
    changed = [weight.clone() for _ in range(5)]
    changed[0][-1, -1] = weight[-1, -1].nextafter(weight.new_tensor(9.0))
    changed[1][0, 0] = weight[0, 0].nextafter(weight.new_tensor(9.0))
    changed[2][1].neg_()
    changed[3][[0, far]] = weight[[far, 0]]
    changed[4][0, :2] = weight[0, :2].flip(0)
    before = checksums([[weight], [weight]])
    for other in changed:
        assert (checksums([[other], [weight]]) != before).tolist() == [True, False]


@on_ranks(2)
def test_step_hooks_fire_once_and_only_for_the_users_optimizer():
    model, seen = arfuse.FusedDDP(mlp()), []

    def hook(name):
        return lambda optimizer, *_: seen.append((name, optimizer))

    with (
        register_optimizer_step_pre_hook(hook("any, before")),
        register_optimizer_step_post_hook(hook("any, after")),
    ):
        optimizer = arfuse.ShardedOptimizer(model, optim.AdamW)
        optimizer.register_step_pre_hook(hook("before"))
        optimizer.register_step_post_hook(hook("after"))
        for _ in range(2):
            loss_of(model(batch())).backward()
            optimizer.step()
            optimizer.load_state_dict(optimizer.full_state_dict())
    assert (
        seen == [(name, optimizer) for name in ("any, before", "before", "after", "any, after")] * 2
    )


@pytest.mark.parametrize("place", PLACES)
@on_ranks(2, gpu=True)
def test_two_optimizers_in_one_bucket_clip_step_and_zero_in_turn(place):
    trainers = Trainers(mlp(2), optim.SGD, lambda m: m.module[0].parameters(), **PLACES[place])
    stock, fused = trainers.stock.module[2], trainers.fused.module[2]
    plain = optim.SGD(stock.parameters(), lr=0.5)
    sharded = arfuse.ShardedOptimizer(trainers.fused, optim.SGD, fused.parameters(), lr=0.5)
    for _ in range(3):
        trainers.backward()
        for theirs, ours in ((trainers.plain, trainers.sharded), (plain, sharded)):
            nn.utils.clip_grad_value_(theirs.param_groups[0]["params"], 0.01)
            nn.utils.clip_grad_norm_(theirs.param_groups[0]["params"], 0.05)
            ours.clip_grad_value_(0.01)
            ours.clip_grad_norm_(0.05)
            for optimizer in (theirs, ours):
                optimizer.step()
                optimizer.zero_grad(set_to_none=False)
    trainers.assert_same_weights()


def fail(*_):
    raise MemoryError


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("place", PLACES)
@on_ranks(2, gpu=True)
def test_a_step_that_raises_leaves_nothing_behind(place, overlap):
    trainers = Trainers(mlp(), overlap=overlap, **PLACES[place])

    def fail_in_backward(module, inputs, output):
        output.register_hook(fail)

    for _ in range(4):
        for model, _ in trainers:
            with model.module[2].register_forward_hook(fail), pytest.raises(MemoryError):
                model(batch())
        trainers.step()
        for model, _ in trainers:
            with (
                model.module[2].register_forward_hook(fail_in_backward),
                model.no_sync(),
                pytest.raises(MemoryError),
            ):
                loss_of(model(batch())).backward()
        trainers.step()
    trainers.assert_same_weights()


class FailsAfterUpdating(optim.SGD):
    def step(self):
        super().step()
        if self.param_groups[0].get("fails"):
            fail()


@on_ranks(2, gpu=True)
def test_an_update_that_raises_leaves_the_same_weights_on_every_rank():
    trainers = vouched(mlp(), FailsAfterUpdating, lr=0.5)
    trainers.backward()
    for _, optimizer in trainers:
        optimizer.param_groups[0]["fails"] = True
        with pytest.raises(MemoryError):
            optimizer.step()
    trainers.assert_same_weights()


@on_ranks(2)
def test_training_through_a_second_wrapper_is_refused():
    module = mlp().to(device())
    optimizer = arfuse.ShardedOptimizer(arfuse.FusedDDP(module), optim.SGD)
    other = DistributedDataParallel(module)
    loss_of(other(batch())).backward()
    for _ in range(5):
        with pytest.raises(RuntimeError, match="wrapped twice"):
            optimizer.step()
    with pytest.raises(ValueError, match="differ in overlap"):
        arfuse.ShardedOptimizer(arfuse.FusedDDP(mlp()), optim.SGD, overlap=dist.get_rank() == 0)
