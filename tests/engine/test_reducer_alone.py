"""A plan of plain groups runs with no comm hook, and the trial's other side is stock DDP."""

import os
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import cuda_standin
import torch_arfuse as arfuse
from language import slow_link
from ranks import on_gpus, on_ranks
from torch_arfuse.engine import Engine
from torch_arfuse.engine.launch_points import launch_points
from torch_arfuse.lifecycle import timings, trial
from twins import (
    SETTLES_WITHIN,
    SMALL_GROUPS,
    TINY_BUCKETS,
    Branches,
    Twins,
    batch,
    buckets_of,
    loss_of,
    mlp,
)


def has_hook(model):
    """Find out by registering one, which spoils the model."""
    try:
        dist._register_comm_hook(model.reducer.present, None, lambda state, bucket: None)
    except RuntimeError:
        return True
    return False


def our_calls_in_backward(model, **kwargs):
    calls, package = [], os.path.dirname(arfuse.__file__)
    loss = loss_of(model(batch(), **kwargs))
    sys.setprofile(lambda frame, *_: calls.append(frame.f_code.co_filename))
    try:
        with torch.autograd.set_multithreading_enabled(False):
            loss.backward()
    finally:
        sys.setprofile(None)
    model.zero_grad()
    return sum(name.startswith(package) for name in calls)


def trial_in_which_the_plan_takes(plan_s):
    def clock(peers, steps):
        return [plan_s if on_plan else 1.0 for on_plan in trial.ROUND] * (len(steps) // 8)

    return mock.patch.object(timings, "pool_backward_s", clock)


@pytest.mark.parametrize("views", [False, True])
@on_ranks(3, gpu=(2,))
def test_no_python_of_ours_runs_in_a_settled_backward(views):
    twins = Twins(mlp(), SMALL_GROUPS, gradient_as_bucket_view=views, **TINY_BUCKETS)
    twins.step()
    assert our_calls_in_backward(twins.fused)
    twins.train(16)
    assert not our_calls_in_backward(twins.fused)
    assert buckets_of(twins.fused) == twins.fused.fusion.plan.layout != buckets_of(twins.stock)
    assert not has_hook(twins.fused)


@pytest.mark.parametrize("find_unused", [False, True])
@on_ranks(2)
def test_one_rank_records_by_hooking_for_its_window(find_unused):
    twins = Twins(mlp(), SMALL_GROUPS, find_unused_parameters=find_unused)
    twins.train(16)
    fusion, records = twins.fused.fusion, dist.get_rank() == 0
    if records:
        fusion.record(steps=3, skip=1)
    hooked = []
    for _ in range(6):
        twins.backward(sync=False)
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
            twins.step()
        hooked.append(all_reduce.called)
    assert hooked == [False, records, records, records, False, False]
    with mock.patch("torch_arfuse.lifecycle.recording._PATIENCE_S", 0):
        recorded = fusion.report(quiet=True).recorded
    assert {rank: len(steps) for rank, steps in recorded.items()} == ({0: 3} if records else {})
    assert not has_hook(twins.fused)


@on_ranks(2)
def test_one_rank_records_under_a_join_that_counts_the_active_ranks():
    twins = Twins(Branches(), SMALL_GROUPS, find_unused_parameters=True)
    twins.train(16)
    if dist.get_rank() == 0:
        twins.fused.fusion.record()
    twins.step()
    batches = [batch() for _ in range(4 - 2 * dist.get_rank())]
    for model in twins:
        with model.join(divide_by_initial_world_size=False):
            for x in batches:
                loss_of(model(x, use=[dist.get_rank()])).backward()
    twins.assert_same_gradients()


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(mlp(1) for _ in range(3))

    def forward(self, x):
        x = x.clone().requires_grad_()
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=True)
        return x


@pytest.mark.parametrize("kind", ["plain", "reentrant", "unused"])
@on_ranks(2, gpu=True)
def test_the_trials_other_side_is_stock_ddp_and_is_what_a_loser_gets(kind):
    module = {"plain": mlp, "reentrant": Checkpointed, "unused": Branches}[kind]()
    stock = Engine._on_bucket
    with (
        mock.patch.object(Engine, "_on_bucket", autospec=True, side_effect=stock) as hook,
        trial_in_which_the_plan_takes(1.5),
        slow_link(latency_s=1e-2),
    ):
        twins = Twins(module, find_unused_parameters=kind == "unused", **TINY_BUCKETS)
        fusion, steps = twins.fused.fusion, []
        while not fusion.settled:
            assert len(steps) < SETTLES_WITHIN
            hook.reset_mock()
            twins.backward(sync=False)
            twins.step()
            steps.append((hook.called, buckets_of(twins.fused) == buckets_of(twins.stock)))
    assert fusion.trial.steps == len(trial.ROUND) and not fusion.trial.plan_wins
    assert steps[-len(trial.ROUND) :] == [(False, not on_plan) for on_plan in trial.ROUND]
    twins.train(2)
    assert fusion.plan.planner == "ddp" and buckets_of(twins.fused) == buckets_of(twins.stock)
    assert not our_calls_in_backward(twins.fused) and not has_hook(twins.fused)


@pytest.mark.standin
@pytest.mark.parametrize("find_unused", [False, True])
@pytest.mark.parametrize("views", [False, True])
@on_gpus(2)
def test_a_settled_step_asks_no_more_of_the_device_than_ddps(views, find_unused):
    arguments = {"gradient_as_bucket_view": views, "find_unused_parameters": find_unused}
    with trial_in_which_the_plan_takes(1.0):
        twins = Twins(mlp(), **arguments, **TINY_BUCKETS)
        twins.train()
    x, costs = batch(), []
    for model in twins:
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        with cuda_standin.counting() as counted:
            for _ in range(3):
                loss_of(model(x)).backward()
                model.zero_grad()
        allocations = torch.cuda.memory_stats()["allocation.all.allocated"] - before
        costs.append({**counted, "allocations": allocations})
    theirs, ours = costs
    assert theirs["launches"] and theirs["nccl_launches"] and theirs["allocations"]
    for name in ("launches", "nccl_launches", "host_syncs", "copies", "events", "allocations"):
        assert ours[name] <= theirs[name], name


@pytest.mark.parametrize("between", [False, True])
@on_ranks(2)
def test_replanning_starts_from_the_reducer_alone(between):
    twins, x = Twins(mlp(), SMALL_GROUPS), batch()
    twins.train(16)
    if dist.get_rank() == 0:
        twins.fused.fusion.record()
    losses = [loss_of(model(x)) for model in twins] if between else []
    twins.fused.fusion.replan()
    for loss in losses:
        loss.backward()
    twins.train(16)


def test_launch_points_are_where_both_layouts_hold_the_same_gradients():
    def points(*groups):
        return launch_points([arfuse.Group(tuple(g)) for g in groups], ["ab", "cd", "e"])

    assert points("ab", "cd", "e") == {0, 1, 2}
    assert points("ba", "cde") == {0, 1}
    assert points("a", "b", "c", "de") == {1, 3}
    assert points("ac", "bd", "e") == {1, 2}
    assert points("e", "ab", "cd") == {2}
