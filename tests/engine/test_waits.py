"""We launch only where that is as safe as DDP's launches, and wait only where DDP waits."""

import random
import time
from datetime import timedelta
from itertools import pairwise
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import torch_arfuse as arfuse
from language import Language, plans_win, rows_plan, slow_link, tokens
from ranks import device, on_gpus, on_ranks, second_group
from torch_arfuse.engine.launch_points import launch_points
from torch_arfuse.planning import Parameter
from twins import (
    SMALL_GROUPS,
    TINY_BUCKETS,
    WIDTH,
    MeanInBackward,
    MixedDtypes,
    Twins,
    batch,
    buckets_of,
    loss_of,
    mlp,
)


@pytest.mark.parametrize("case", ["dtypes", "turned on late", "turned on late, unused"])
@on_ranks(2, gpu=True)
def test_a_static_first_step_of_several_buckets(case):
    if case == "dtypes":
        twins = Twins(MixedDtypes([torch.float32, torch.bfloat16]), SMALL_GROUPS, static_graph=True)
    else:
        module = nn.Sequential(nn.Linear(WIDTH, 600), nn.Linear(600, 600), nn.Linear(600, 600))
        if "unused" in case:
            module[0].spare = nn.Linear(WIDTH, WIDTH)
        twins = Twins(module, SMALL_GROUPS, find_unused_parameters=True)
        for model in twins:
            with pytest.warns(UserWarning, match="find_unused_parameters"):
                model._set_static_graph()
    twins.train(12)
    assert twins.fused.fusion.active and bool(twins.fused.fusion.plan.groups) != ("unused" in case)


class Skipping(nn.Module):
    """In backward, a collective comes between the head and the layer that a rank may skip."""

    def __init__(self, has_stem):
        super().__init__()
        self.stem = nn.Linear(WIDTH, WIDTH) if has_stem else nn.Identity()
        self.layer, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, talk=True, group=None, skip=False, touch=False):
        x = self.stem(x.clone().requires_grad_())
        x = x if skip else self.layer(x)
        x = self.head(MeanInBackward.apply(x, group) if talk else x)
        return x + 0 * sum(p.sum() for p in self.layer.parameters()) if touch else x


@pytest.mark.parametrize("talks_from_the_start", [False, True])
@on_ranks(2, gpu=True)
def test_a_rank_that_skips_a_layer_and_adds_its_weights_to_the_loss(talks_from_the_start):
    twins = Twins(Skipping(has_stem=True), arfuse.Config(planner=arfuse.BySize(1e-5)))
    twins.train(12, talk=talks_from_the_start)
    twins.train(3, skip=dist.get_rank() == 1, touch=dist.get_rank() == 1)
    assert len(buckets_of(twins.fused)) > len(buckets_of(twins.stock)) == 1


@pytest.mark.parametrize("packing", [None, True])
@on_ranks(2, gpu=True)
def test_the_last_bucket_comes_before_a_collective_on_one_rank_only(packing):
    group = dist.new_group(backend="gloo")  # two NCCL groups need one order with stock DDP too
    with slow_link(), plans_win():
        config = arfuse.Config(packing=packing, planner="optimal" if packing is None else "size")
        twins = Twins(Skipping(has_stem=False), config, find_unused_parameters=True, **TINY_BUCKETS)
        twins.train(24, group=group, skip=dist.get_rank() == 1)
    assert twins.fused.fusion.active


@pytest.mark.parametrize("tied", [False, True])
@on_ranks(2, gpu=True)
def test_no_rank_waits_for_another_before_backward_ends(tied):
    """Rank 1 enters backward only when rank 0 has come past its last gradient."""
    module, side = Language(tied), dist.new_group(backend="gloo", timeout=timedelta(seconds=20))
    config = arfuse.Config(plan=rows_plan(module, tied), packing=True)
    twins = Twins(module, config, find_unused_parameters=True)

    def meet(_):
        dist.barrier(side)

    for _ in range(4):
        x = tokens()
        for model in twins:
            last = torch.ones((), device=device(), requires_grad=True).clone()
            loss = loss_of(model(x)) * last  # its node is the oldest, and so runs last
            (loss if dist.get_rank() else last).register_hook(meet)
            loss.backward()
        twins.assert_same_gradients()
    assert {"rows", "packed"} <= twins.fused.fusion.plan.choices


@pytest.mark.parametrize("by_world_size", [False, True])
@on_ranks(2, gpu=True)
def test_a_joined_rank_matches_what_is_sent_at_the_end_of_backward(by_world_size):
    module = Language(tied=True)
    config = arfuse.Config(plan=rows_plan(module, True), packing=True)
    twins = Twins(module, config, find_unused_parameters=True)
    batches = [tokens() for _ in range(5 - 3 * dist.get_rank())]
    for model in twins:
        with model.join(divide_by_initial_world_size=by_world_size):
            for x in batches:
                model.zero_grad()
                loss_of(model(x)).backward()
    twins.assert_same_gradients()


@on_ranks(2)
def test_two_wrappers_that_end_in_another_order_on_each_rank():
    with slow_link(latency_s=1e-2), plans_win():
        pairs = [Twins(mlp(), process_group=g, **TINY_BUCKETS) for g in (None, second_group())]
        for step in range(24):
            x, order = batch(), pairs[::-1] if dist.get_rank() and step > 1 else pairs
            for side in ("stock", "fused"):
                sum(loss_of(getattr(twins, side)(x)) for twins in order).backward()
            for twins in pairs:
                twins.assert_same_gradients()
    assert all(twins.fused.fusion.trial.plan_wins for twins in pairs)


@pytest.mark.parametrize("packing", [False, True])
@on_ranks(2)
def test_a_private_group_has_its_parents_time_out(packing):
    config = arfuse.Config(planner=SMALL_GROUPS.planner, packing=packing)
    with mock.patch("torch_arfuse.comm.groups.connect._GLOO_TIMEOUT", timedelta(seconds=3)):
        twins = Twins(mlp(), config, find_unused_parameters=True)
    twins.train(12)
    assert twins.fused.fusion.groups.record
    x = batch()
    for model in twins:
        time.sleep(3.5 * (model is twins.fused and dist.get_rank() == 0))
        loss_of(model(x)).backward()
    twins.assert_same_gradients()


@pytest.mark.skipif(not hasattr(dist.ProcessGroup, "set_timeout"), reason="Gloo's is fixed")
@on_ranks(2)
def test_a_private_group_follows_a_new_time_out():
    group = second_group(timeout=timedelta(hours=1))  # longer than the barrier below waits
    twins = Twins(mlp(), SMALL_GROUPS, process_group=group)
    twins.train(12)
    group.set_timeout(timedelta(seconds=1))
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match=r"Timed out waiting 1000ms|timeout caused"):
            loss_of(twins.fused(batch())).backward()
    dist.barrier()


@pytest.mark.parametrize("same_backward", [False, True])
@on_gpus(2)
def test_on_nccl_only_a_promise_lets_a_group_go_before_ddps_bucket(same_backward):
    config = arfuse.Config(planner=SMALL_GROUPS.planner, same_backward=same_backward, packing=False)
    twins = Twins(mlp(), config, bucket_cap_mb=2000 / 2**20)
    twins.train(12)
    twins.fused.fusion.record()
    twins.step()
    launched = []
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        for parameter in twins.fused.parameters():
            parameter.register_hook(lambda _: launched.append(all_reduce.call_count))
        twins.step()
    plan, theirs = twins.fused.fusion.plan, buckets_of(twins.stock)
    launches_after = {i for i in range(1, len(launched)) if launched[i] > launched[i - 1]}
    assert len(theirs) == 2 and (launches_after == {len(theirs[0])}) != same_backward
    assert (plan.cut_like(theirs) == plan) != same_backward


def test_any_plan_can_be_cut_so_that_it_launches_with_every_bucket_that_it_does_not_merge():
    for seed in range(200):
        draws, names = random.Random(seed), list("abcdefghij")

        def layout(draws=draws, names=names):
            order = draws.sample(names, len(names)) if draws.random() < 0.5 else names
            cuts = [0, *sorted(draws.sample(range(1, 10), draws.randrange(6))), 10]
            return tuple(tuple(order[a:b]) for a, b in pairwise(cuts))

        theirs, groups = layout(), [arfuse.Group(params) for params in layout()]
        for index, group in enumerate(groups):
            if len(group.params) == 1:
                groups[index] = arfuse.Group(group.params, "rows", draws.randrange(index + 1))
        parameters = dict.fromkeys(names, Parameter((1,), "float32", 4))
        plan = arfuse.Plan(tuple(groups), parameters, "index").cut_like(theirs)
        merged = sum(
            sum(set(bucket) <= set(params) for bucket in theirs) - 1
            for params in plan.layout
            if any(set(bucket) <= set(params) for bucket in theirs)
        )
        assert len(launch_points(plan.groups, theirs)) == len(theirs) - merged, seed
        assert plan.cut_like(theirs) is plan
