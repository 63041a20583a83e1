"""A sharded optimizer's state is saved in shares or whole, and loads at any world size."""

import copy
import io
import pickle
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import torch_arfuse as arfuse
from ranks import from_every_rank, on_ranks
from trainers import PLACES, Trainers
from twins import SMALL_GROUPS, Branches, ConvNet, assert_close, mlp

VERSION_1 = Path(__file__).parents[1] / "data" / "optimizer_v1"
UNUSED = {"find_unused_parameters": True}


def through_helpers(model, optimizer, folder, load, group=None):
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    (dcp.load if load else dcp.save)(state, checkpoint_id=folder, process_group=group)
    if load:
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )


def directly(model, optimizer, folder, load, group=None):
    state = {"model": model, "optimizer": optimizer}
    (dcp.load if load else dcp.save)(state, checkpoint_id=folder, process_group=group)


@pytest.mark.parametrize("way", [through_helpers, directly])
@pytest.mark.parametrize("kind", [optim.AdamW, optim.NAdam, optim.SGD])
@on_ranks(3, gpu=True)
def test_another_world_size_and_plan(way, kind, tmp_path):
    pair, reference = dist.new_group([0, 1]), None
    if dist.get_rank() < 2:
        first = Trainers(Branches(), kind, ddp={**UNUSED, "process_group": pair}, lr=0.02)
        first.train(5, use=(0, 2))
        way(first.fused, first.sharded, tmp_path, load=False, group=pair)
        reference = first.stock.state_dict(), first.plain.state_dict()
    reference = from_every_rank(reference)[0]

    second = Trainers(Branches(), kind, config=SMALL_GROUPS, ddp=UNUSED)
    second.stock.load_state_dict(reference[0])
    second.plain.load_state_dict(reference[1])
    way(second.fused, second.sharded, tmp_path, load=True)
    assert len(second.sharded.state) == len(second.plain.state)
    assert second.sharded.param_groups[0].keys() == second.plain.param_groups[0].keys()
    second.train(4)
    second.assert_same_weights()


@on_ranks(2, gpu=True)
def test_a_plain_optimizers_state_and_a_full_state_dict():
    trainers = Trainers(mlp())
    trainers.train(3)
    trainers.sharded.state.clear()
    trainers.sharded.load_state_dict(copy.deepcopy(trainers.plain.state_dict()))
    trainers.train(2)
    options = StateDictOptions(full_state_dict=True)
    weights, state = get_state_dict(trainers.fused, trainers.sharded, options=options)
    trainers.sharded.state.clear()
    trainers.sharded.zero_grad()
    set_state_dict(
        trainers.fused,
        trainers.sharded,
        model_state_dict=weights,
        optim_state_dict=state,
        options=options,
    )
    trainers.train(2)
    trainers.assert_same_weights()


@on_ranks(2)
def test_state_that_does_not_fit_is_refused_with_nothing_lost():
    trainers = Trainers(mlp())
    trainers.train(3)
    # An earlier release let each rank save its own share to a file.
    with mock.patch("torch_arfuse.sharded.checkpoint._OnlyAShare", None):
        torch.save(trainers.sharded.state_dict(), file := io.BytesIO())
    files = from_every_rank(file.getvalue())
    own, other = (
        torch.load(io.BytesIO(files[rank]), weights_only=False)
        for rank in (dist.get_rank(), 1 - dist.get_rank())
    )
    with pytest.raises(ValueError, match=r"not the share of rank.*torch\.distributed\.checkpoint"):
        trainers.sharded.load_state_dict(other)
    wrong = copy.deepcopy(trainers.plain.state_dict())
    wrong["state"][7]["exp_avg"] = torch.zeros(3)
    with pytest.raises(ValueError, match=r"another model: 'exp_avg' of 6\.bias"):
        trainers.sharded.load_state_dict(wrong)
    wrong["param_groups"][0]["arfuse_version"] = 2
    with pytest.raises(ValueError, match=r"version 2.*upgrade"):
        trainers.sharded.load_state_dict(wrong)
    with pytest.raises(TypeError, match="state_dict"):
        copy.deepcopy(trainers.sharded)
    trainers.sharded.load_state_dict(own)
    trainers.train(2)
    trainers.assert_same_weights()


def assert_same_state(ours, theirs):
    assert ours["param_groups"] == theirs["param_groups"]
    assert ours["state"].keys() == theirs["state"].keys()
    for number, state in theirs["state"].items():
        assert list(ours["state"][number]) == list(state)
        for key, value in state.items():
            own = ours["state"][number][key]
            assert type(own) is torch.Tensor and own.is_cpu and own.stride() == value.stride()
            assert_close(own, value.cpu(), key, 2e-4)


@pytest.mark.parametrize("place", PLACES)
@on_ranks(3, 1, gpu=True)
def test_the_full_state_dict_is_the_plain_optimizers(place):
    for kind, defaults in ((optim.AdamW, {}), (optim.NAdam, {}), (optim.SGD, {"momentum": 0.9})):
        module = ConvNet().to(memory_format=torch.channels_last)
        module.layers[0].bias = None  # its gradient is rounding noise
        module.head.bias.requires_grad_(False)
        trainers = Trainers(
            module, kind, lambda m: m.named_parameters(), **PLACES[place], **defaults
        )
        assert_same_state(trainers.sharded.full_state_dict(), trainers.plain.state_dict())
        trainers.train(3)
        full, expected = (
            trainers.sharded.full_state_dict(),
            copy.deepcopy(trainers.plain.state_dict()),
        )
        weights = copy.deepcopy(trainers.stock.state_dict())
        trainers.train(1)
        assert_same_state(full, expected)  # it is a copy

        torch.save(full, file := io.BytesIO())
        for model, optimizer in trainers:
            model.load_state_dict(weights)
            optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        trainers.train(2)
        trainers.assert_same_weights()


@on_ranks(2, gpu=True)
def test_saving_a_share_as_the_whole_is_refused():
    trainers = Trainers(mlp())
    trainers.train(2)
    state = trainers.sharded.state_dict()
    moved = get_state_dict(trainers.fused, trainers.sharded)[1]
    shares = [state, {"nested": state["state"]}, copy.deepcopy(state), moved]
    shares.append(state["state"][0]["exp_avg"].detach().cpu().clone())
    for share in shares if dist.get_rank() == 0 else ():
        for save in (torch.save, pickle.dump):
            with pytest.raises(RuntimeError, match=r"full_state_dict.*distributed\.checkpoint"):
                save(share, io.BytesIO())


@pytest.mark.parametrize("writer", ["thread", "process"])
@on_ranks(2)
def test_an_asynchronous_save(writer, tmp_path):
    trainers = Trainers(mlp())
    trainers.train(2)
    state = {"optimizer": trainers.sharded}
    if writer == "thread":
        dcp.async_save(state, checkpoint_id=tmp_path).result()
    else:  # a worker cannot have children, so this is only the hand-over to one
        ForkingPickler.dumps(
            copy.deepcopy(trainers.sharded.state_dict())["state"][0]["exp_avg"].device_mesh
        )
        dcp.save(state, checkpoint_id=tmp_path)
    trainers.sharded.state.clear()
    dcp.load(state, checkpoint_id=tmp_path)
    assert_same_state(trainers.sharded.full_state_dict(), trainers.plain.state_dict())


def version_1_optimizers():
    """The stored checkpoint is from two ranks, after one step on gradients of 0, 1, 2 and so on."""
    model = arfuse.FusedDDP(nn.Linear(4, 3))
    return model, arfuse.ShardedOptimizer(model, optim.Adam, lr=0.5)


@on_ranks(3)
def test_format_version_1_opens_whole():
    model, optimizer = version_1_optimizers()
    optimizer.param_groups[0]["lr"] = 0
    dcp.load({"optimizer": optimizer}, checkpoint_id=VERSION_1)
    state, own = optimizer.state[model.module.weight], torch.arange(12.0).chunk(3)[dist.get_rank()]
    torch.testing.assert_close(state["exp_avg"], 0.1 * own)
    torch.testing.assert_close(state["exp_avg_sq"], 0.001 * own**2)
    assert state["step"] == 1 and optimizer.param_groups[0]["lr"] == 0.5
    assert model.module.bias not in optimizer.state
