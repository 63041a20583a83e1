"""The DDP stays what it was: its methods, its attributes, its reducer and the hooks around that."""

import contextlib
import copy
import pickle
from functools import partial

import pytest
import torch.distributed as dist
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

import torch_arfuse as arfuse
from language import slow_link
from ranks import device, on_ranks
from twins import SMALL_GROUPS, TINY_BUCKETS, Branches, Twins, batch, buckets_of, loss_of, mlp


class Subclass(DistributedDataParallel):
    def zero_grad(self):
        self.module.zero_grad()
        return "its own"

    def _pre_forward(self, x):
        return super()._pre_forward(2 * x)


@on_ranks(2)
def test_a_subclass_keeps_its_methods_and_every_pickle_is_plain():
    twins = Twins(mlp(), fuse=False)
    twins.stock, twins.fused = (Subclass(mlp()) for _ in range(2))
    twins.fused.load_state_dict(twins.stock.state_dict())
    fusion = arfuse.attach(twins.fused, SMALL_GROUPS)
    for _ in range(12):
        twins.backward()
        assert [model.zero_grad() for model in twins] == ["its own"] * 2
    assert fusion.plan.planner == "size" and type(copy.deepcopy(twins.fused)) is Subclass
    for model in (twins.fused, arfuse.FusedDDP(mlp())):
        assert b"arfuse" not in pickle.dumps(model)


class OwnBackward(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = Branches()

    def forward(self, x, prepare, finds_unused):
        loss = loss_of(self.body(x, [dist.get_rank()] if finds_unused else range(3)))
        loss = loss if finds_unused else loss + loss_of(self.body.never(x))
        prepare([loss] if finds_unused else [])
        loss.backward()
        return loss.detach()


@pytest.mark.parametrize("kept", [False, True])
@pytest.mark.parametrize("finds_unused", [False, True])
@pytest.mark.parametrize("planner", ["optimal", SMALL_GROUPS.planner], ids=["trial", "forced"])
@on_ranks(2, gpu=True)
def test_the_reducer_can_be_kept_or_passed_to_forward(planner, finds_unused, kept):
    with slow_link(latency_s=1e-2):
        config = arfuse.Config(planner=planner)
        twins = Twins(OwnBackward(), config, find_unused_parameters=finds_unused, **TINY_BUCKETS)
    from_the_start = {model: model.reducer.prepare_for_backward for model in twins}
    for step in range(42):
        x = batch()
        if step == 40:
            assert twins.fused.fusion.settled and twins.fused.fusion.plan.measured
            twins.fused.fusion.close()
        for model in twins:
            model.zero_grad()
            prepare = from_the_start[model] if kept else model.reducer.prepare_for_backward
            # Otherwise DDP prepares a second backward, and then cannot rebuild its buckets.
            with contextlib.nullcontext() if finds_unused else model.no_sync():
                model(x, prepare, finds_unused)
        twins.assert_same_gradients()


@on_ranks(2)
def test_a_reducer_that_was_kept_before_attach_goes_on_as_stock_ddp():
    twins = Twins(mlp(), fuse=False)
    reducer = twins.fused.reducer
    fusion = arfuse.attach(twins.fused, SMALL_GROUPS)
    twins.train(2)
    assert twins.fused.reducer is reducer and "kept its reducer" in fusion.plan.summary()


@pytest.mark.parametrize("steps", [0, 3, 12])
@on_ranks(2)
def test_a_reducer_that_the_user_builds_is_left_alone(steps):
    twins = Twins(mlp(), SMALL_GROUPS)
    for _ in range(steps):
        twins.step()
    for model in twins:
        model.module[0].requires_grad_(False)
        model._ddp_init_helper(*model._build_params_for_reducer(), {}, False)
    twins.train(3)
    assert "it was given a new reducer" in twins.fused.fusion.plan.summary()


@on_ranks(2)
def test_a_comm_hook_that_is_registered_on_the_reducer_wins():
    twins = Twins(mlp(), SMALL_GROUPS)
    twins.train(12)
    for model in twins:
        dist._register_comm_hook(model.reducer, None, lambda _, b: allreduce_hook(None, b))
    twins.train(2)
    assert not twins.fused.fusion.active


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("find_unused_parameters", True),
        ("gradient_as_bucket_view", True),
        ("broadcast_buffers", False),
        ("skip_all_reduce_unused_params", True),
        ("output_device", 0),
    ],
)
@pytest.mark.parametrize("before_attach", [False, True])
@on_ranks(2)
def test_ddps_attributes_can_be_set(name, value, before_attach):
    twins = Twins(mlp(), SMALL_GROUPS, fuse=not before_attach)
    for model in twins:
        setattr(model, name, value)
    fusion = arfuse.attach(twins.fused, SMALL_GROUPS) if before_attach else twins.fused.fusion
    twins.train(12)
    assert fusion.active or (before_attach and name == "skip_all_reduce_unused_params")
    for _ in range(2):
        twins.backward()
        assert not any(p.grad._is_view() for p in twins.fused.parameters())
        assert len({p.grad.untyped_storage().data_ptr() for p in twins.fused.parameters()}) == 8
        fusion.close()
    assert getattr(twins.fused, name) == value


def edit_gradients(parameters):
    """Return the nodes, which a parameter does not keep alive."""
    nodes = [get_gradient_edge(parameter).node for parameter in parameters]
    for node in nodes:
        node.register_hook(partial(add_rank, node.variable))
    return nodes


def add_rank(parameter, *_):
    parameter.grad.add_(1 + dist.get_rank())


@pytest.mark.parametrize("first_step", [0, 5, 14])
@on_ranks(2, gpu=True)
def test_hooks_on_accumulators_keep_their_place_before_or_after_ddps(first_step):
    module = mlp().to(device())
    modules = copy.deepcopy(module), module
    nodes = [edit_gradients(each[0].parameters()) for each in modules]
    twins = Twins(mlp(), fuse=False)
    twins.stock = DistributedDataParallel(modules[0])
    twins.fused = arfuse.FusedDDP(modules[1], config=SMALL_GROUPS)
    for step in range(18):
        if step == first_step:
            nodes += [edit_gradients([each[0].bias, each[2].bias]) for each in modules]
        if step == 16:
            assert buckets_of(twins.fused) != buckets_of(twins.stock)
            twins.fused.fusion.close()
        twins.step()


@on_ranks(2)
def test_attach_stands_aside_for_a_hook_whose_place_it_cannot_know():
    twins = Twins(mlp(), fuse=False)
    for model in twins:
        edit_gradients(model.module[0].parameters())
    fusion = arfuse.attach(twins.fused, SMALL_GROUPS)
    twins.train(2)
    assert "AccumulateGrad" in fusion.plan.summary()


@pytest.mark.parametrize("change", ["close", "hook", "replan"])
@on_ranks(2)
def test_a_change_between_forward_and_backward_with_unused_parameters(change):
    twins, x = Twins(Branches(), SMALL_GROUPS, find_unused_parameters=True), batch()
    twins.train(12)
    losses = [loss_of(model(x, [dist.get_rank()])) for model in twins]
    if change == "hook":
        twins.fused.register_comm_hook(None, allreduce_hook)
    else:
        getattr(twins.fused.fusion, change)()
    for loss in losses:
        loss.backward()
    twins.assert_same_gradients()
    twins.train(12)
