"""ShardedOptimizer follows DDP and the plain optimizer, or says why it cannot."""

import copy
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel

import torch_arfuse as arfuse
from language import Language, message_sizes, rows_plan, tokens
from ranks import assert_same_on_every_rank, device, on_ranks
from torch_arfuse.comm.groups import Communicator
from trainers import Trainers
from twins import (
    SETTLES_WITHIN,
    SMALL_GROUPS,
    TINY_BUCKETS,
    Branches,
    ConvNet,
    MixedDtypes,
    TiedLanguageModel,
    assert_close,
    batch,
    loss_of,
    mlp,
)


class Oddities(nn.Module):
    """Parameters that some ranks get no share of."""

    def __init__(self):
        super().__init__()
        self.scalar = nn.Parameter(torch.tensor(1.5))
        self.empty = nn.Parameter(torch.zeros(0))
        self.frozen = nn.Parameter(torch.ones(16), requires_grad=False)
        self.five = nn.Linear(16, 5)

    def forward(self, x):
        return self.five(x * self.frozen) * self.scalar + self.empty.sum()


MODELS = {
    "tied": TiedLanguageModel,
    "channels_last": lambda: ConvNet().to(memory_format=torch.channels_last),
    "mixed": lambda: MixedDtypes((torch.float32, torch.float64) * 2),
    "oddities": Oddities,
}


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("name", MODELS)
@on_ranks(2, 3, 1, gpu=True)
def test_the_weights_follow_ddp_through_planning(name, overlap):
    trainers = Trainers(MODELS[name](), ddp=TINY_BUCKETS, overlap=overlap, eps=1e-3)
    for _ in range(SETTLES_WITHIN // 4):
        trainers.train(4)
        trainers.assert_same_weights()
    assert trainers.fused.fusion.settled
    assert_same_on_every_rank([p.tolist() for p in trainers.fused.parameters()])


OPTIMIZERS = [
    (optim.SGD, {}),
    (optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1, "foreach": True}),
    (optim.Adam, {"amsgrad": True}),
    (optim.AdamW, {"fused": True}),
    (optim.AdamW, {"lr": torch.tensor(0.01)}),
    (optim.Adagrad, {"initial_accumulator_value": 0.1}),
    (optim.RMSprop, {"centered": True, "momentum": 0.5}),
    *((kind, {}) for kind in (optim.NAdam, optim.RAdam, optim.Adamax, optim.Adadelta, optim.ASGD)),
    (optim.Rprop, {}),
]


@on_ranks(4, gpu=True)
def test_every_element_wise_optimizer():
    for kind, defaults in OPTIMIZERS:
        trainers = Trainers(Oddities(), kind, config=SMALL_GROUPS, **defaults)
        trainers.train(4)
        trainers.assert_same_weights()


@on_ranks(2, 3, gpu=True)
def test_each_rank_holds_its_share_of_the_state():
    trainers = Trainers(mlp())
    trainers.step()
    assert isinstance(trainers.sharded, optim.Optimizer)
    ours, theirs = (
        sum(state["exp_avg"].untyped_storage().nbytes() for state in optimizer.state.values())
        for optimizer in (trainers.sharded, trainers.plain)
    )
    assert ours == pytest.approx(theirs / dist.get_world_size(), rel=0.1)


@on_ranks(2, 4)
def test_gloo_sends_each_rank_only_its_share():
    trainers = Trainers(mlp(), config=SMALL_GROUPS)
    trainers.train(15)
    exchange = mock.patch.object(
        Communicator, "exchange", autospec=True, side_effect=Communicator.exchange
    )
    with message_sizes() as others, exchange as calls:
        loss_of(trainers.fused(batch())).backward()
    sent = sum(row.nbytes for call in calls.call_args_list for _, row in call.args[1])
    total = sum(p.nbytes for p in trainers.fused.parameters())
    assert not others and sent == total - total // dist.get_world_size()


@on_ranks(2, gpu=True)
def test_groups_and_schedulers():
    def groups(model):
        first, second = model.module[0], model.module[2]
        return [
            {"params": first.named_parameters(), "lr": 0.1},
            {"params": second.named_parameters(), "weight_decay": 0.5},
        ]

    trainers = Trainers(mlp(3), groups=groups, overlap=True)
    trainers.train(3)
    for model, optimizer in trainers:
        model.zero_grad()
        optimizer.add_param_group({"params": model.module[4].named_parameters(), "eps": 0.1})
    schedulers = [optim.lr_scheduler.OneCycleLR(o, [0.1, 0.01, 0.05], 20) for _, o in trainers]
    for _ in range(18):
        trainers.step()
        for scheduler in schedulers:
            scheduler.step()
    assert trainers.in_flight()
    trainers.assert_same_weights()


@on_ranks(2, gpu=True)
def test_beside_other_optimizers():
    trainers = Trainers(mlp(3), groups=lambda m: m.module[0].parameters(), ddp=TINY_BUCKETS)
    stock, fused = trainers.stock.module, trainers.fused.module
    others = [optim.SGD(module[2].parameters(), 0.1) for module in (stock, fused)]
    others.append(optim.SGD(stock[4].parameters(), 0.1))
    others.append(arfuse.ShardedOptimizer(trainers.fused, optim.SGD, fused[4].parameters(), lr=0.1))
    for _ in range(SETTLES_WITHIN):
        trainers.backward()
        theirs = nn.utils.clip_grad_norm_(stock.parameters(), 0.01)
        ours = trainers.sharded.clip_grad_norm_(0.01, parameters=fused.parameters())
        assert_close(ours, theirs, "norm", 1e-4)
        trainers.update()
        for optimizer in others:
            optimizer.step()
        for model, _ in trainers:
            model.zero_grad()
    trainers.assert_same_weights()


@pytest.mark.parametrize("views", [False, True])
@on_ranks(2, 3, gpu=True)
def test_random_accumulation_zeroing_clipping_and_branches(views):
    shared, own = random.Random(1), random.Random(dist.get_rank())
    ddp = {"find_unused_parameters": True, **TINY_BUCKETS}
    ddp["gradient_as_bucket_view"] = views
    trainers = Trainers(Branches(), optim.SGD, ddp=ddp, momentum=0.5, weight_decay=0.01)
    for _ in range(SETTLES_WITHIN):
        for sync in shared.choice([[True], [False, True], [True, True], [True, False, True]]):
            trainers.backward(sync, use=own.sample(range(3), own.randint(0, 2)))
        if norm_type := shared.choice([0, 1, 2, torch.inf]):
            theirs = nn.utils.clip_grad_norm_(trainers.stock.parameters(), 0.5, norm_type)
            assert_close(trainers.sharded.clip_grad_norm_(0.5, norm_type), theirs, "norm", 1e-4)
        if shared.random() < 0.3:
            nn.utils.clip_grad_value_(trainers.stock.parameters(), 0.01)
            trainers.sharded.clip_grad_value_(0.01)
        trainers.update()
        who, set_to_none = shared.choice([0, 1, None]), shared.random() < 0.5
        for pair in trainers if who is not None else ():
            pair[who].zero_grad(set_to_none)
    trainers.assert_same_weights()


@on_ranks(2, gpu=True)
def test_zeroing_between_forward_and_backward_and_closures():
    trainers = Trainers(mlp(), config=SMALL_GROUPS)
    for _ in range(17):
        x = batch()
        for model, optimizer in trainers:

            def closure(model=model, x=x):
                loss = loss_of(model(x))
                model.zero_grad()
                loss.backward()
                return loss

            assert optimizer.step(closure) > 0
    trainers.assert_same_weights()


@pytest.mark.parametrize("unscale_first", [False, True])
@on_ranks(2, 3, gpu=True)
def test_grad_scaler_with_an_overflow_on_one_rank(unscale_first):
    trainers = Trainers(mlp(), config=SMALL_GROUPS)
    scalers = [torch.amp.GradScaler(device().type, growth_interval=3) for _ in trainers]
    poison = torch.zeros(16, device=device())
    for model, _ in trainers:
        model.module[0].bias.register_hook(lambda grad: grad + poison)
    for step in range(18):
        x = batch()
        poison[0] = torch.inf if step % 5 == 1 and dist.get_rank() == 1 else 0
        for (model, optimizer), scaler in zip(trainers, scalers, strict=True):
            optimizer.zero_grad()
            scaler.scale(loss_of(model(x))).backward()
            if unscale_first:
                scaler.unscale_(optimizer)
                if optimizer is trainers.sharded:
                    optimizer.clip_grad_norm_(0.01)
                else:
                    nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            scaler.step(optimizer)
            scaler.update()
        assert scalers[0].get_scale() == scalers[1].get_scale()
    trainers.assert_same_weights()


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("wire_dtype", [None, torch.bfloat16], ids=str)
@on_ranks(2, gpu=True)
def test_with_rows_and_a_narrow_wire(tied, wire_dtype):
    module = Language(tied)
    config = arfuse.Config(plan=rows_plan(module, tied), wire_dtype=wire_dtype)
    trainers = Trainers(module, optim.SGD, config=config, lr=0.1, momentum=0.9)
    trainers.tolerance *= 30 if wire_dtype else 1
    with mock.patch("trainers.batch", tokens):
        trainers.train(5)
    trainers.assert_same_weights()


@pytest.mark.parametrize("why", ["skip_all_reduce_unused_params", "closed"])
@on_ranks(2, gpu=True)
def test_on_a_model_that_runs_as_stock_ddp(why):
    trainers = Trainers(mlp(), ddp={} if why == "closed" else {why: True}, overlap=True)
    trainers.train(4)
    trainers.backward()
    trainers.fused.fusion.close()
    trainers.twins.tolerance = 1e-4
    trainers.twins.assert_same_gradients()
    trainers.update()
    trainers.train(3)
    assert not trainers.in_flight()
    trainers.assert_same_weights()


@on_ranks(3)
def test_on_a_subgroup():
    group = dist.new_group([0, 2])
    if dist.get_rank() != 1:
        trainers = Trainers(mlp(), ddp={"process_group": group})
        trainers.train(4)
        trainers.sharded.load_state_dict(trainers.sharded.state_dict())
        trainers.train(2)
        trainers.assert_same_weights()


@on_ranks(2, gpu=True)
def test_nobody_can_use_a_partly_reduced_gradient():
    trainers = Trainers(mlp())
    trainers.backward()
    parameters = list(trainers.fused.parameters())
    for use in (
        lambda: nn.utils.clip_grad_norm_(parameters, 1.0),
        lambda: nn.utils.clip_grad_value_(parameters, 1.0),
        lambda: parameters[0].grad.norm(),
        lambda: parameters[0].grad.data.mul_(2),
        lambda: parameters[0].grad.tolist(),
        lambda: optim.SGD(parameters, 0.1).step(),
    ):
        with pytest.raises(RuntimeError, match=r"optimizer\.clip_grad_norm_"):
            use()
    assert "ShardedOptimizer" in repr(parameters[0].grad)
    copy.deepcopy(trainers.fused.module)
    trainers.update()
    trainers.assert_same_weights()

    trainers.backward()
    parameters[0].square().sum().backward()
    with pytest.raises(RuntimeError, match="changed after DDP reduced it"):
        trainers.sharded.step()
    trainers.sharded.zero_grad()
    trainers.backward(sync=False)
    with pytest.raises(RuntimeError, match="no_sync"):
        trainers.sharded.step()


@on_ranks(2)
def test_what_is_refused_leaves_the_model_as_it_was():
    model = arfuse.FusedDDP(TiedLanguageModel(tied=False, sparse=True))
    matrices = [model.module.head.weight]
    for params in (None, [nn.Parameter(torch.ones(3))]):
        with pytest.raises(ValueError, match="second, plain optimizer"):
            arfuse.ShardedOptimizer(model, optim.SGD, params)
    with pytest.raises(ValueError, match="learning rate"):
        arfuse.ShardedOptimizer(model, optim.SGD, matrices, lr=-dist.get_rank())
    with pytest.raises(ValueError, match="ranks 0 and 1 differ"):
        arfuse.ShardedOptimizer(
            model, optim.SGD, model.module.body[2 * dist.get_rank()].parameters()
        )
    with pytest.raises(TypeError, match="FusedDDP"):
        arfuse.ShardedOptimizer(DistributedDataParallel(mlp()), optim.SGD)
    loss_of(model(batch())).backward()
    assert_same_on_every_rank(model.module.head.weight.grad.tolist())


@on_ranks(2)
def test_join_is_refused_on_every_rank():
    trainers = Trainers(mlp())
    with pytest.raises(RuntimeError, match="cannot run under join"), trainers.fused.join():
        for _ in range(dist.get_rank()):
            trainers.fused(batch())
