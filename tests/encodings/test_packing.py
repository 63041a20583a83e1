"""Packed gradients are DDP's, in fewer bytes, and the planner packs only where that is faster."""

import contextlib
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import cuda_standin
import torch_arfuse as arfuse
from language import slow_link
from operations import bytes_sent
from ranks import assert_same_on_every_rank, device, on_gpus, on_ranks
from torch_arfuse.comm.collectives import lengths
from torch_arfuse.encodings.packed import Packed
from torch_arfuse.kernels import library
from torch_arfuse.lifecycle.trial import Trial
from torch_arfuse.planning import CostModel, Link
from twins import WIDTH, MixedDtypes, Twins, batch, loss_of, mlp

FORCED = arfuse.Config(packing=True)


def wide(width=200):
    return nn.Sequential(nn.Linear(WIDTH, width), nn.Tanh(), nn.Linear(width, width))


def packed_twins(module, **kwargs):
    """Settled after one step, because the plan uses no clock."""
    torch.use_deterministic_algorithms(True)
    twins = Twins(module, replace(FORCED, **kwargs.pop("settings", {})), **kwargs)
    step(twins)
    torch.use_deterministic_algorithms(False)
    assert any(group.packed for group in twins.fused.fusion.plan.groups)
    return twins


def step(twins, autocast=True, change=lambda loss: loss):
    x = batch()
    for model in twins:
        model.zero_grad()
        with torch.autocast(device().type, torch.bfloat16, enabled=autocast):
            loss = loss_of(model(x).float())
        change(loss).backward()


def assert_equal_bits(twins):
    for theirs, ours in zip(*(model.parameters() for model in twins), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("make", [wide, MixedDtypes])
@on_ranks(2, gpu=True)
def test_two_ranks_get_ddps_bits(make):
    twins = packed_twins(make())
    for index in range(6):
        step(twins, autocast=index < 3 and make is wide)
        assert_equal_bits(twins)
    step(twins, False, lambda loss: loss * (float("inf") if dist.get_rank() else 1))
    assert_equal_bits(twins)


@on_ranks(2, 3, 4, gpu=(2, 3))
def test_under_autocast_less_than_half_is_sent():
    twins, ranks = packed_twins(wide()), dist.get_world_size()
    step(twins)
    with bytes_sent() as sent:
        step(twins)
    twins.assert_same_gradients()
    assert_same_on_every_rank([p.grad.tolist() for p in twins.fused.parameters()])
    ring_bytes = 2 * (ranks - 1) / ranks * sum(p.nbytes for p in twins.fused.parameters())
    assert 0.25 < sum(sent) / ring_bytes < (0.41 if ranks == 2 else 0.5)


@on_ranks(2, 3, gpu=True)
def test_gradients_that_stop_shrinking_on_one_rank():
    twins = packed_twins(wide())
    for autocast in (True, True, dist.get_rank() > 0, True, False, False, True):
        step(twins, autocast)
        twins.assert_same_gradients()


@on_ranks(2, gpu=True)
def test_noise_goes_raw_and_is_tried_again():
    twins = packed_twins(wide())
    noise = [torch.randint(2**30, p.shape, device=device()).int() for p in twins.fused.parameters()]
    hooks = [
        p.register_hook(lambda _, bits=bits: bits.view(torch.float32))
        for model in twins
        for p, bits in zip(model.parameters(), noise, strict=True)
    ]
    was_packed = []
    with mock.patch.object(lengths, "_REST_STEPS", 5):
        for index in range(9):
            for hook in hooks if index == 3 else ():
                hook.remove()
            with bytes_sent() as sent:
                step(twins)
            twins.assert_same_gradients()
            was_packed.append(bool(sent))
    assert was_packed == [True] + [False] * 5 + [True] * 3


@on_ranks(3, gpu=True)
def test_accumulation_join_and_a_narrow_wire():
    twins = packed_twins(wide(), settings={"wire_dtype": torch.bfloat16}, tolerance=0.05)
    twins.backward(sync=False)
    twins.backward()
    twins, xs = packed_twins(wide()), [batch() for _ in range(3)]
    for model in twins:
        with model.join():
            for index, x in enumerate(xs[: 3 - dist.get_rank()]):
                model.zero_grad()
                with torch.autocast(device().type, torch.bfloat16, enabled=index != 1):
                    loss = loss_of(model(x).float())
                loss.backward()
    twins.assert_same_gradients()


@pytest.mark.parametrize(
    ("bytes_per_s", "packing", "packs"),
    [(1e6, None, True), (1e6, False, False), (1e12, None, False)],
)
@on_ranks(2, gpu=True)
def test_the_planner_packs_where_the_link_is_slow(bytes_per_s, packing, packs, tmp_path):
    cost = CostModel({"flat": Link.assumed(1e-5, bytes_per_s)})
    with (
        mock.patch("torch_arfuse.lifecycle.preparation.probe", return_value=cost),
        mock.patch("torch_arfuse.lifecycle.timings.pool_exposed_share", return_value=0.0),
        mock.patch.object(Trial, "of", return_value=Trial(8, 1.0, 0.0, 2.0)),
    ):
        twins = Twins(wide(), arfuse.Config(packing=packing))
        fusion = twins.fused.fusion
        while not fusion.settled:
            step(twins)
            assert_equal_bits(twins)
    assert any(group.packed for group in fusion.plan.groups) == packs
    assert not packs or 0.33 < fusion.cost.encodings["packed"].shares["2.weight"] < 0.42
    assert packs or not fusion.groups.record
    fusion.plan.save(tmp_path / "plan.json")
    for forced in (None, True, False):
        config = arfuse.Config(plan=tmp_path / "plan.json", packing=forced)
        groups = arfuse.FusedDDP(wide().to(device()), config=config).fusion.plan.groups
        assert any(group.packed for group in groups) == (packs if forced is None else forced)


@pytest.mark.parametrize("fault", ["version", "extension"])
@on_ranks(2)
def test_ranks_whose_builds_differ_find_out_while_wrapping(fault):
    plan = packed_twins(wide()).fused.fusion.plan
    patch = {
        "version": mock.patch.object(Packed, "version", return_value=99),
        "extension": mock.patch.object(library, "_kernels_for", return_value="it was not built"),
    }[fault]
    text = "builds differ" if fault == "version" else "on rank 1, it needs the compiled extension"
    with patch if dist.get_rank() else contextlib.nullcontext(), slow_link():
        with pytest.raises(arfuse.ConfigError, match=text):
            arfuse.FusedDDP(mlp(), config=FORCED)
        for config in (arfuse.Config(plan=plan), None):
            twins = Twins(wide(), config)
            twins.train(2 if config else 40)
            fusion = twins.fused.fusion
            assert not fusion.plan.choices and text in " ".join(str(fusion.report(True)).split())


@pytest.mark.standin
@on_gpus(2, 3)
def test_a_step_waits_once_on_the_host():
    twins = packed_twins(wide(), settings={"planner": arfuse.BySize(0.01)})
    assert len(twins.fused.fusion.plan.groups) > 2
    for _ in range(2):
        step(twins)
    with torch.autocast("cuda", torch.bfloat16):
        loss = loss_of(twins.fused(batch()).float())
    with cuda_standin.counting() as counted:
        loss.backward()
    assert counted["host_syncs"] == 1


@on_gpus(2)
def test_a_cuda_graph_gets_raw_groups():
    twins = packed_twins(wide())
    with mock.patch.object(torch.cuda, "is_current_stream_capturing", return_value=True):
        loss = loss_of(twins.fused(batch()))
    loss.backward()
    assert not twins.fused.fusion.plan.choices
