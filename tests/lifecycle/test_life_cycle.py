"""Attaching, planning, settling, saving, copying and closing."""

import copy
import gc
import io
import logging
import time
import weakref
from contextlib import redirect_stderr, redirect_stdout
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

import torch_arfuse as arfuse
from ranks import assert_same_on_every_rank, device, on_ranks
from torch_arfuse import compat
from torch_arfuse.lifecycle import timings, trial
from twins import (
    SMALL_GROUPS,
    TINY_BUCKETS,
    Branches,
    ConvNet,
    Twins,
    batch,
    buckets_of,
    loss_of,
    mlp,
    settle,
)


class UsersDDP(DistributedDataParallel):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize("steps_before", [0, 1, 3])
@on_ranks(2, gpu=True)
def test_attach_in_place(steps_before):
    twins = Twins(ConvNet(), fuse=False)
    for _ in range(steps_before):
        twins.step()
    if steps_before:
        twins.backward(sync=False)
    fusion = arfuse.attach(twins.fused, SMALL_GROUPS)
    twins.train(16)
    assert fusion is twins.fused.fusion and buckets_of(twins.fused) == fusion.plan.layout
    assert twins.fused.state_dict().keys() == twins.stock.state_dict().keys()


@on_ranks(2)
def test_attach_keeps_a_subclass():
    twins = Twins(mlp(), fuse=False)
    twins.stock.__class__ = twins.fused.__class__ = UsersDDP
    arfuse.attach(twins.fused, SMALL_GROUPS)
    twins.train(16)
    assert isinstance(twins.fused, UsersDDP) and type(copy.deepcopy(twins.fused)) is UsersDDP


@on_ranks(2)
def test_a_saved_plan_attached_between_forward_and_backward():
    planned = arfuse.FusedDDP(mlp(), config=SMALL_GROUPS)
    settle(planned)
    twins, x = Twins(mlp(), fuse=False), batch()
    losses = [loss_of(model(x)) for model in twins]
    arfuse.attach(twins.fused, arfuse.Config(plan=planned.fusion.plan))
    for loss in losses:
        loss.backward()
    twins.assert_same_gradients()
    twins.train(2)
    assert buckets_of(twins.fused) == planned.fusion.plan.layout


@pytest.mark.parametrize("find_unused", [False, True])
@pytest.mark.parametrize("plan_s", [0.5, 1.0, 2.0])
@on_ranks(2)
def test_the_trial_keeps_only_a_faster_plan(plan_s, find_unused):
    def clock(peers, steps):
        return [plan_s if on_plan else 1.0 for on_plan in trial.ROUND] * (len(steps) // 8)

    twins = Twins(mlp(), find_unused_parameters=find_unused, **TINY_BUCKETS)
    with mock.patch.object(timings, "pool_backward_s", clock):
        twins.train()
    plan = twins.fused.fusion.plan
    assert plan.planner == ("ddp" if plan_s >= 1 else "optimal")
    assert (buckets_of(twins.fused) == buckets_of(twins.stock)) == (plan_s >= 1)
    assert plan.layout == buckets_of(twins.fused)


def test_one_stalled_step_does_not_decide_a_trial():
    backward_s = [0.9 if on_plan else 1.0 for on_plan in trial.ROUND] * 3
    backward_s[1] = 50.0
    result = trial.Trial.of(backward_s, 0.5)
    assert result.saved_s == pytest.approx(0.1) and result.plan_wins and result.ddp_step_s == 1.5


def train_from_seed(config, steps=6):
    torch.manual_seed(dist.get_rank())
    module = nn.Sequential(nn.Linear(16, 600), nn.Dropout(), nn.Linear(600, 600), nn.Linear(600, 9))
    model = arfuse.FusedDDP(module.to(device()), config=config)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(model(batch())).backward()
        optimizer.step()
    assert model.fusion.settled
    return model.fusion.plan, nn.utils.parameters_to_vector(model.parameters())


@on_ranks(3, gpu=True)
def test_two_runs_on_a_saved_plan_are_bitwise_equal(tmp_path):
    plan, _ = train_from_seed(SMALL_GROUPS, steps=16)
    plan.save(tmp_path / "plan.json")  # from every rank at once
    runs = [train_from_seed(arfuse.Config(plan=tmp_path / "plan.json")) for _ in range(2)]
    assert runs[0][0] == runs[1][0] == plan
    assert torch.equal(runs[0][1], runs[1][1])


@on_ranks(3, gpu=True)
def test_two_deterministic_runs_are_bitwise_equal():
    torch.use_deterministic_algorithms(True)
    with mock.patch("torch_arfuse.trace.Clock.between_s", side_effect=AssertionError("clock read")):
        runs = [train_from_seed(None) for _ in range(2)]
    plan = runs[0][0]
    assert plan == runs[1][0] and plan.traced and not plan.measured and plan.predicted_step_s > 0
    assert torch.equal(runs[0][1], runs[1][1])


@on_ranks(2)
def test_determinism_turned_on_after_wrapping_on_one_rank():
    model = arfuse.FusedDDP(mlp())
    torch.use_deterministic_algorithms(dist.get_rank() == 1)
    assert settle(model) == 1 and not model.fusion.plan.measured


class DataDependent(Branches):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x) + self.never(x)


@pytest.mark.parametrize("deterministic", [False, True])
@on_ranks(2)
def test_a_model_that_branches_on_data_is_traced(deterministic):
    torch.use_deterministic_algorithms(deterministic)
    twins = Twins(DataDependent(), SMALL_GROUPS)
    twins.train(16)
    plan = twins.fused.fusion.plan
    assert plan.traced
    order = [name for names in plan.layout for name in names if name.endswith("weight")]
    modules = ["never", "head", "branches.2", "branches.1", "branches.0", "stem"]
    assert order == [f"{module}.weight" for module in modules]


@on_ranks(2)
def test_measured_ready_times_calibrate_the_graph():
    module = mlp(3)
    module[2].register_full_backward_hook(lambda *_: time.sleep(0.02))
    model = arfuse.FusedDDP(module, config=SMALL_GROUPS)
    settle(model)
    graph = model.fusion.graph.by_name
    assert graph["0.weight"].ready_s >= 0.02 and graph["0.weight"].flops > 0
    assert model.fusion.plan.predicted_step_s >= 0.02


@on_ranks(2)
def test_one_line_on_rank_zero_gives_the_verdict():
    with mock.patch.object(logging.root, "handlers", []), redirect_stderr(io.StringIO()) as log:
        model = arfuse.FusedDDP(mlp())
        settle(model)
    lines = [line for line in log.getvalue().splitlines() if "torch_arfuse:" in line]
    assert len(lines) == (dist.get_rank() == 0)
    verdict = model.fusion.report(quiet=True).verdict
    assert "stock DDP" in verdict and "ms" in verdict and "predicted" not in verdict.lower()
    assert all(line == f"torch_arfuse: {verdict}" for line in lines)
    with redirect_stdout(io.StringIO()) as report:
        model.fusion.report()
    assert "kernels: extension; gradients: copies" in report.getvalue()


@pytest.mark.parametrize("steps", [0, 3, 16])
@on_ranks(2)
def test_close_gives_back_stock_ddp(steps):
    twins = Twins(Branches(), SMALL_GROUPS, find_unused_parameters=True)
    for _ in range(steps):
        twins.step()
    twins.backward(sync=False, use=[0])
    twins.fused.fusion.close()
    twins.fused.fusion.close()
    twins.train(3, use=[1])
    assert buckets_of(twins.fused) == buckets_of(twins.stock)
    arfuse.attach(twins.fused, SMALL_GROUPS)
    twins.train(16)
    twins.fused.fusion.close()
    twins.fused.register_comm_hook(None, allreduce_hook)
    twins.train(2)


@on_ranks(2)
def test_close_between_forward_and_backward():
    twins, x = Twins(mlp(), SMALL_GROUPS), batch()
    twins.train(16)
    losses = [loss_of(model(x)) for model in twins]
    twins.fused.fusion.close()
    for loss in losses:
        loss.backward()
    twins.assert_same_gradients()


@pytest.mark.parametrize("steps", [3, 16])
@on_ranks(2)
def test_copies_train_as_stock_ddp(steps):
    twins = Twins(mlp(), SMALL_GROUPS)
    for _ in range(steps):
        twins.step()
    torch.save(twins.fused.module, io.BytesIO())
    torch.save(copy.deepcopy(twins.fused), file := io.BytesIO())
    twins.step()
    twins.fused = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    twins.fused.load_state_dict(twins.stock.state_dict())
    for _ in range(3):
        twins.step()


@pytest.mark.parametrize("steps", [3, 16])
@on_ranks(2)
def test_a_dropped_model_is_freed(steps):
    twins = Twins(module := mlp(), SMALL_GROUPS)
    for _ in range(steps):
        twins.step()
    references = [weakref.ref(twins.fused), weakref.ref(twins.fused.fusion)]
    parameter = weakref.ref(module[0].weight)
    del twins
    gc.collect()
    assert [reference() for reference in references] == [None, None]
    assert not module[0].weight._post_accumulate_grad_hooks
    del module
    gc.collect()
    assert parameter() is None


@pytest.mark.parametrize("why", ["unknown torch", "frozen"])
@on_ranks(2)
def test_where_buckets_cannot_be_set_the_model_stays_stock_and_says_so(why):
    twins = Twins(mlp(), fuse=False, find_unused_parameters=why == "frozen")
    if why == "frozen":
        for model in twins:
            model.module[0].bias.requires_grad_(False)
    if why == "unknown torch" and dist.get_rank() == 1:
        compat.rehearsal.reducer_fault.cache_clear()
        with mock.patch.object(dist, "Reducer", side_effect=TypeError("new arguments")):
            fusion = arfuse.attach(twins.fused)
        compat.rehearsal.reducer_fault.cache_clear()
    else:
        fusion = arfuse.attach(twins.fused)
    twins.train(4)
    expected = {"unknown torch": "new arguments", "frozen": "changed"}[why]
    assert not fusion.active and expected in fusion.plan.summary()
    assert_same_on_every_rank(fusion.plan)
