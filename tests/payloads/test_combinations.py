"""Every payload goes with every path and every encoding, and a new encoding needs no edit."""

import itertools
import random
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from zipped import Zipped

import torch_arfuse as arfuse
from language import Language, rows_plan, run, tokens
from ranks import assert_same_on_every_rank, device, on_ranks
from torch_arfuse.comm import PATHS, pipeline
from torch_arfuse.comm.paths import Flat
from torch_arfuse.encodings import ENCODINGS
from torch_arfuse.lifecycle.trial import Trial
from torch_arfuse.planning import CostModel, Link
from twins import WIDTH, Twins, batch, loss_of


def with_toy():
    return mock.patch.dict(ENCODINGS, zipped=Zipped())


def islands():
    ranks = list(range(dist.get_world_size()))
    return [ranks[0::2], ranks[1::2]]


@pytest.mark.parametrize("payload", ["dense", "rows", "tied rows", "share"])
@on_ranks(2, 3, 4, gpu=(4,))
def test_every_payload_on_every_path_in_every_encoding(payload):
    draws = random.Random(dist.get_world_size())
    small = mock.patch.dict(pipeline._CHUNK_BYTES, cpu=(2**14, 2**14), cuda=(2**14, 2**14))
    with with_toy(), small:
        for way, encoding, narrow in itertools.product(PATHS, ENCODINGS, (None, torch.bfloat16)):
            if way == "two-level" and dist.get_world_size() < 3:
                continue
            module = Language(tied=payload != "rows")
            plan = rows_plan(module, payload == "tied rows", draws.randrange(4))
            groups = (
                replace(group, via=way, encoding=encoding)
                if group.payload and "rows" in payload
                else arfuse.Group(group.params, way, encoding=encoding)
                for group in plan.groups
            )
            plan, before = replace(plan, groups=tuple(groups)), Zipped.encoded
            config = arfuse.Config(plan=plan, topology=islands(), wire_dtype=narrow)
            with mock.patch.object(
                Flat, "launch_sum", autospec=True, side_effect=Flat.launch_sum
            ) as flat:
                fusion = compare(payload, module, config, draws.choice([2, 12, 200]))
            assert fusion.plan.groups == plan.groups, (way, encoding)
            assert not flat.called or way == "flat", (way, encoding)
            idle = way == "two-level" and dist.get_world_size() == 3 and dist.get_rank() == 2
            assert idle or (Zipped.encoded > before) == (encoding == "zipped"), (way, encoding)
            fusion.close()


def compare(payload, module, config, count):
    twins = Twins(module, config, tolerance=config.wire_dtype and 0.05)
    optimizer = payload == "share" and arfuse.ShardedOptimizer(twins.fused, torch.optim.SGD, lr=1)
    for _ in range(3):
        for model in twins:
            model.zero_grad()
        if not optimizer:
            run(twins, lambda model: loss_of(model(tokens(count))).backward())
            continue
        x, before = tokens(count), [p.detach().clone() for p in twins.fused.parameters()]
        for model in twins:
            loss_of(model(x)).backward()
        optimizer.step()
        with torch.no_grad():
            for old, ours, theirs in zip(
                before, *(m.parameters() for m in reversed(list(twins))), strict=True
            ):
                atol = 1e-6 + (0.05 * theirs.grad.abs().max().item() if config.wire_dtype else 0)
                torch.testing.assert_close(old - ours, theirs.grad, rtol=0, atol=atol)
                theirs.copy_(ours)
    return twins.fused.fusion


@on_ranks(2, gpu=True)
def test_a_toy_encoding_is_probed_planned_run_and_reported(tmp_path):
    slow = CostModel({"flat": Link.assumed(1e-5, 1e6)})
    module = nn.Sequential(nn.Linear(WIDTH, 300), nn.Linear(300, 300))
    with (
        mock.patch.dict(ENCODINGS, {"raw": ENCODINGS["raw"], "zipped": Zipped()}, clear=True),
        mock.patch("torch_arfuse.lifecycle.preparation.probe", return_value=slow),
        mock.patch.object(Trial, "of", return_value=Trial(8, 1.0, 0.0, 2.0)),
    ):
        twins = Twins(module)
        fusion = twins.fused.fusion
        while not fusion.settled:
            with torch.autocast(device().type, torch.bfloat16):
                x = batch()
                losses = [loss_of(model(x)) for model in twins]
            for model, loss in zip(twins, losses, strict=True):
                model.zero_grad()
                loss.backward()
            twins.assert_same_gradients()
        price = fusion.cost.encodings["zipped"]
        assert price.paths["flat"].link.latency_s > 0 and 0.2 < price.shares["1.weight"] < 0.7
        assert "zipped" in fusion.plan.choices and "zipped" in str(fusion.report(quiet=True))
        before = Zipped.encoded
        twins.step()
        assert Zipped.encoded > before
    assert_same_on_every_rank(fusion.plan)
    fusion.plan.save(tmp_path / "plan.json")
    with pytest.raises(arfuse.PlanError, match="takes the encoding 'zipped'"):
        arfuse.FusedDDP(twins.stock.module, config=arfuse.Config(plan=tmp_path / "plan.json"))
