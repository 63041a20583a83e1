"""Edits to ``param_groups`` have the effect that they have on the plain optimizer, or raise."""

import pytest
import torch
import torch.distributed as dist
from test_checkpoints import assert_same_state
from test_other_optimizers import vouched
from torch import nn, optim

import torch_arfuse as arfuse
from ranks import device, on_ranks
from trainers import Trainers
from twins import assert_close, mlp


def two_groups(model):
    first, second = (list(model.module[index].parameters()) for index in (0, 2))
    return [{"params": first, "lr": 0.1}, {"params": second, "weight_decay": 0.5}]


def layer(model, index):
    return list(model.module[index].parameters())


EDITS = {
    "move": lambda m, o: o.param_groups[1]["params"].append(o.param_groups[0]["params"].pop()),
    "remove": lambda m, o: o.state.pop(o.param_groups[0]["params"].pop(0)),
    "add": lambda m, o: o.param_groups[0]["params"].extend(layer(m, 4)),
    "reorder": lambda m, o: (o.param_groups.reverse(), o.param_groups[0]["params"].reverse()),
    "append": lambda m, o: o.param_groups.append({**o.defaults, "params": layer(m, 6)}),
    "pop": lambda m, o: [o.state.pop(p) for p in o.param_groups.pop(0)["params"]],
    "add_param_group": lambda m, o: o.add_param_group({"params": layer(m, 2), "lr": 0.2}),
    "new group": lambda m, o: o.param_groups.__setitem__(0, {**o.param_groups[0], "lr": 0.05}),
    "new list": lambda m, o: setattr(
        o, "param_groups", [{**o.defaults, "params": list(m.parameters())}]
    ),
    "none": lambda m, o: (o.param_groups[0]["params"].clear(), o.state.clear()),
    "all again": lambda m, o: o.param_groups[0].update(params=list(m.parameters())),
}


@pytest.mark.parametrize("overlap", [False, True])
@on_ranks(2, 3, gpu=True)
def test_one_edit_after_another(overlap):
    trainers = Trainers(mlp(), groups=two_groups, overlap=overlap, eps=1e-3)
    trainers.train(2)
    for name, edit in EDITS.items():
        for step in range(3):
            for model, _ in trainers:
                model.zero_grad()
            trainers.backward()
            for model, optimizer in trainers if step == 0 else ():
                edit(model, optimizer)
            chosen = [p for group in trainers.plain.param_groups for p in group["params"]]
            theirs = nn.utils.clip_grad_norm_(chosen, 0.05).to(device())
            assert_close(trainers.sharded.clip_grad_norm_(0.05), theirs, name, 1e-4)
            trainers.update()
        trainers.assert_same_weights()
        assert_same_state(trainers.sharded.full_state_dict(), trainers.plain.state_dict())
    trainers.step()
    assert trainers.in_flight() == 8 * overlap


@on_ranks(2, gpu=True)
def test_a_parameter_that_comes_back_has_its_state():
    trainers = Trainers(mlp(2), optim.SGD, momentum=0.9)
    trainers.train(2)
    for model, _ in trainers:
        model.module[2].bias.data += dist.get_rank()  # so that its state is whole
    trainers.train(1)
    removed = [[o.param_groups[0]["params"].pop() for _ in range(2)] for _, o in trainers]
    trainers.train(2)
    for (_, optimizer), parameters in zip(trainers, removed, strict=True):
        optimizer.param_groups[0]["params"] += parameters
    trainers.train(2)
    trainers.assert_same_weights()


@on_ranks(2, gpu=True)
def test_another_optimizer_takes_over_a_removed_parameter():
    trainers = Trainers(mlp(2), overlap=True)
    trainers.train(3)
    theirs, ours = ([o.param_groups[0]["params"].pop()] for _, o in trainers)
    others = (
        optim.SGD(theirs, 0.1),
        arfuse.ShardedOptimizer(trainers.fused, optim.SGD, ours, lr=0.1),
    )
    for _ in range(4):
        for model, _ in trainers:
            model.zero_grad()
        trainers.backward()
        for optimizer in others:
            optimizer.step()
        trainers.update()
    trainers.assert_same_weights()


class Boosted(optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.first = self.param_groups[0]

    @torch.no_grad()
    def step(self):
        group = self.first
        lr = group["lr"] * group.get("boost", 1) * group.pop("once", 1)
        for name, parameter in zip(group["param_names"], group["params"], strict=True):
            parameter.sub_(parameter.grad, alpha=lr * (2 if "bias" in name else 1))


@on_ranks(2, gpu=True)
def test_settings_that_either_side_adds_or_deletes():
    trainers = vouched(mlp(), Boosted, groups=lambda model: model.named_parameters(), lr=0.1)
    for edit in (lambda g: g.update(boost=3, once=5), lambda g: g.pop("boost")):
        for _, optimizer in trainers:
            edit(optimizer.param_groups[0])
        trainers.train(2)
        trainers.assert_same_weights()
        assert trainers.sharded.param_groups[0].keys() == trainers.plain.param_groups[0].keys()


@on_ranks(2, gpu=True)
def test_an_edit_on_one_rank_raises_on_all_with_nothing_lost():
    trainers = Trainers(mlp(), groups=two_groups)
    trainers.train(2)
    trainers.backward()
    optimizer = trainers.sharded
    groups = optimizer.param_groups
    for edit in ("move", "add", "reorder", "append", "new group", "new list"):
        optimizer.param_groups = [{**group, "params": [*group["params"]]} for group in groups]
        if dist.get_rank():
            EDITS[edit](trainers.fused, optimizer)
        with pytest.raises(ValueError, match=r"ranks 0 and 1 differ in .*param_groups\[\d\]"):
            optimizer.step()
    with pytest.raises(ValueError, match="ranks 0 and 1 differ"):
        optimizer.full_state_dict()
    lr = torch.tensor(0.5 + dist.get_rank(), device=device())
    optimizer.param_groups = [{**group, "lr": lr} for group in groups]
    with pytest.raises(ValueError, match=r"\['lr'\]: 0.5 and 1.5"):
        optimizer.step()
    optimizer.param_groups = groups
    trainers.update()
    trainers.assert_same_weights()


@on_ranks(2, gpu=True)
def test_a_parameter_from_outside_the_model_is_refused_with_nothing_lost():
    trainers = Trainers(mlp())
    trainers.backward()
    stranger = nn.Parameter(torch.ones(3, device=device()))
    stranger.grad = torch.ones_like(stranger)
    with pytest.raises(ValueError, match="second, plain optimizer"):
        trainers.sharded.add_param_group({"params": [stranger]})
    trainers.sharded.param_groups[0]["params"].append(stranger)
    with pytest.raises(RuntimeError, match="second, plain optimizer"):
        trainers.sharded.step()
    trainers.sharded.param_groups[0]["params"].pop()
    trainers.update()
    trainers.assert_same_weights()
