"""After backward, every gradient is stock DDP's: while planning, on trial and once settled."""

import copy
import inspect
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_arfuse as arfuse
from ranks import assert_same_on_every_rank, device, on_ranks
from twins import (
    SETTLES_WITHIN,
    SMALL_GROUPS,
    TINY_BUCKETS,
    WIDTH,
    Branches,
    ConvNet,
    MixedDtypes,
    TiedLanguageModel,
    Twins,
    assert_close,
    batch,
    buckets_of,
    gradient_storages,
    loss_of,
    mlp,
)

MODELS = {
    "mlp": mlp,
    "mixed-dtypes": MixedDtypes,
    "tied": TiedLanguageModel,
    "channels-last": lambda: ConvNet().to(memory_format=torch.channels_last),
}


@pytest.mark.parametrize("model", MODELS)
@on_ranks(2, 3, 4, gpu=True)
def test_every_step_through_the_trial(model):
    # Neighbouring buckets of two dtypes cannot be merged, so on NCCL those need the promise.
    config = arfuse.Config(same_backward=model == "mixed-dtypes" and device().type == "cuda")
    twins = Twins(MODELS[model](), config, **TINY_BUCKETS)
    fusion = twins.fused.fusion
    for step in range(SETTLES_WITHIN):
        twins.step(set_to_none=step % 3 != 0)
        assert_same_on_every_rank(fusion.settled)
    assert fusion.settled and fusion.trial is not None
    assert fusion.plan.traced, fusion.plan.notes
    assert_same_on_every_rank(fusion.plan)
    twins.backward()
    assert buckets_of(twins.fused) == fusion.plan.layout


@pytest.mark.parametrize(
    "planner", [arfuse.EqualCompute(3, 0.3), "tail_budget", "size", arfuse.ByIndex([0, 5])], ids=str
)
@on_ranks(2)
def test_a_chosen_planner_is_obeyed(planner):
    twins = Twins(MixedDtypes(), arfuse.Config(planner=planner))
    twins.train(16)
    plan = twins.fused.fusion.plan
    assert plan.planner == getattr(planner, "name", planner)
    assert buckets_of(twins.fused) == plan.layout


@pytest.mark.parametrize("views", [None, True, False])
@on_ranks(2, 3, gpu=True)
def test_accumulation_under_no_sync(views):
    kwargs = {} if views is None else {"gradient_as_bucket_view": views}
    twins = Twins(MixedDtypes((torch.float32, torch.float64) * 2), **TINY_BUCKETS, **kwargs)
    for step in range(SETTLES_WITHIN):
        for _ in range(step % 3):
            twins.backward(sync=False)
        if step % 4 == 1:
            twins.backward()  # kept, and added to by the next step
        else:
            twins.step()
    assert twins.fused.fusion.settled
    twins.backward()
    expected = len(twins.fused.fusion.plan.groups) if views else 8
    assert gradient_storages(twins.fused) == expected


@pytest.mark.parametrize("config", [None, SMALL_GROUPS], ids=["default", "small-groups"])
@on_ranks(2, 3, 4, gpu=True)
def test_branches_that_differ_by_rank_and_step(config):
    twins = Twins(Branches(), config, find_unused_parameters=True, **TINY_BUCKETS)
    choice = random.Random(dist.get_rank())
    for step in range(SETTLES_WITHIN + 6):
        branches = 2 if step < SETTLES_WITHIN else 3  # the last one starts after settling
        if step % 5 == 2:
            twins.backward(sync=False, use=choice.sample(range(branches), 1))
        twins.step(set_to_none=step % 7 != 0, use=choice.sample(range(branches), step % 3))
    assert buckets_of(twins.fused) == twins.fused.fusion.plan.layout
    assert twins.fused.module.never.weight.grad is None


@pytest.mark.parametrize("seed", range(4))
@on_ranks(3)
def test_any_valid_plan_becomes_the_buckets(seed):
    choice = random.Random(seed)
    module = MixedDtypes([choice.choice((torch.float32, torch.float64)) for _ in range(6)])
    graph = arfuse.trace.trace(module, batch())
    groups = {}
    for gradient in choice.sample(graph.gradients, len(graph.gradients)):
        groups.setdefault((gradient.dtype, choice.randrange(3)), []).append(gradient.name)
    parameters = {g.name: arfuse.planning.Parameter.of(g) for g in graph.gradients}
    plan = arfuse.Plan(tuple(arfuse.Group(tuple(g)) for g in groups.values()), parameters, "test")
    twins = Twins(module, arfuse.Config(plan=plan), find_unused_parameters=seed % 2 == 0)
    for _ in range(3):
        assert buckets_of(twins.fused) == plan.layout
        twins.step()


@on_ranks(2, 3)
def test_sparse_gradients():
    twins = Twins(TiedLanguageModel(tied=False, sparse=True), **TINY_BUCKETS)
    twins.train()
    assert ("table.weight",) in twins.fused.fusion.plan.layout


class Oddities(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp(3)
        self.scalar = nn.Parameter(torch.tensor(2.0))
        self.empty = nn.Parameter(torch.zeros(0, dtype=torch.float64))
        # Before torch 2.9, stock DDP cannot send complex numbers over Gloo.
        dtype = torch.complex64 if torch.__version__ >= "2.9" else torch.float32
        self.complex = nn.Parameter(torch.randn(WIDTH, dtype=dtype))
        self.transposed = nn.Parameter(torch.randn(WIDTH, WIDTH).t())
        self.body[0].weight.requires_grad_(False)
        nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(
            self, ["body.2.bias"]
        )

    def forward(self, x):
        x = self.body(x) @ self.transposed * self.scalar + self.empty.sum().float()
        return (x * self.complex).abs()


@on_ranks(2, gpu=True)
def test_scalar_empty_complex_frozen_and_ignored_parameters():
    twins = Twins(Oddities(), SMALL_GROUPS)
    twins.train(16)
    planned = twins.fused.fusion.plan.parameters
    assert "empty" in planned and not {"body.0.weight", "body.2.bias"} & planned.keys()


@on_ranks(2)
def test_freezing_a_parameter_in_the_middle_of_planning():
    twins = Twins(Branches(), SMALL_GROUPS, find_unused_parameters=True)
    for step in range(20):
        for model in twins:
            model.module.head.weight.requires_grad_(not 3 < step < 18)
        twins.step()
    assert twins.fused.fusion.settled


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.blocks, self.reentrant = nn.ModuleList(mlp(1) for _ in range(3)), reentrant

    def forward(self, x):
        x = x.detach().requires_grad_()
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=self.reentrant)
        return x


@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(2, gpu=True)
def test_activation_checkpointing(reentrant):
    Twins(Checkpointed(reentrant), **TINY_BUCKETS).train()


@on_ranks(2, gpu=True)
def test_autocast_and_clipping():
    twins = Twins(mlp(), SMALL_GROUPS)
    for _ in range(16):
        x = batch()
        for model in twins:
            model.zero_grad()
            with torch.autocast(device().type, torch.bfloat16):
                loss = loss_of(model(x))
            scaler = torch.amp.GradScaler(device().type)
            scaler.scale(loss).backward()
            scaler.unscale_(torch.optim.SGD(model.parameters()))
            nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
        twins.assert_same_gradients()
    assert twins.fused.fusion.plan.traced


@on_ranks(2)
def test_several_forwards_and_evaluation_on_one_rank():
    twins = Twins(mlp(), **TINY_BUCKETS)
    for step in range(SETTLES_WITHIN):
        a, b = batch(), batch(7)
        for model in twins:
            model.zero_grad()
            (loss_of(model(a)) + loss_of(model(b))).backward()
            if dist.get_rank() == 0 and step > 0:
                with torch.set_grad_enabled(step % 2 == 0):
                    model(a)
            dist.barrier()
        twins.assert_same_gradients()
    assert twins.fused.fusion.settled


@pytest.mark.parametrize("by_initial_size", [True, False])
@pytest.mark.parametrize("steps", [(0, 42, 20), (5, 42, 18), (42, 1, 9)], ids=str)
@on_ranks(3)
def test_ranks_that_join_in_the_middle_of_planning(steps, by_initial_size):
    twins = Twins(Branches(), find_unused_parameters=True, **TINY_BUCKETS)
    batches = [batch() for _ in range(steps[dist.get_rank()])]
    history = []
    for model in twins:
        history.append([])
        model.reducer._get_local_used_map().zero_()  # DDP's is garbage until its first step
        with model.join(divide_by_initial_world_size=by_initial_size):
            for x in batches:
                model.zero_grad()
                loss_of(model(x)).backward()
                grads = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
                history[-1].append(torch.cat(grads))
                del grads
    for step, (theirs, ours) in enumerate(zip(*history, strict=True)):
        assert_close(ours, theirs, f"step {step}")
    assert twins.fused.fusion.settled
    assert_same_on_every_rank(twins.fused.fusion.plan)
    twins.step()


@on_ranks(2)
def test_a_trainer_that_drives_the_reducer_itself():
    twins = Twins(mlp(), **TINY_BUCKETS)
    for _ in range(SETTLES_WITHIN):
        x = batch()
        for model in twins:
            model.zero_grad()
            with model.no_sync():
                loss = loss_of(model(x))
            model.reducer._rebuild_buckets()
            model.reducer.prepare_for_backward([])
            loss.backward()
        twins.assert_same_gradients()
    assert twins.fused.fusion.plan.traced and twins.fused.fusion.trial is not None


@pytest.mark.skipif(
    "batched_grad_copy" not in inspect.signature(nn.parallel.DistributedDataParallel).parameters,
    reason="this torch has no such argument",
)
@on_ranks(2)
def test_batched_grad_copy():
    Twins(Branches(), SMALL_GROUPS, batched_grad_copy=True, find_unused_parameters=True).train(17)


@on_ranks(3)
def test_a_subgroup():
    group = dist.new_group([1, 2])
    if dist.get_rank() > 0:
        Twins(mlp(), process_group=group, **TINY_BUCKETS).train()


@on_ranks(2)
def test_two_models_in_one_backward():
    first, second = Twins(mlp(), **TINY_BUCKETS), Twins(mlp(2), SMALL_GROUPS)
    for _ in range(SETTLES_WITHIN):
        x = batch()
        for inner, outer in zip(first, second, strict=True):
            inner.zero_grad(), outer.zero_grad()
            loss_of(outer(inner(x))).backward()
        first.assert_same_gradients(), second.assert_same_gradients()
    assert first.fused.fusion.settled and second.fused.fusion.settled


@on_ranks(1, gpu=True)
def test_world_size_one():
    Twins(ConvNet()).train()


@pytest.mark.parametrize("where", ["outside", "inside"])
@on_ranks(2)
def test_torch_compile(where):
    twins = Twins(MixedDtypes([torch.float32] * 2), fuse=False)
    module = copy.deepcopy(twins.fused.module)
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    if where == "inside":
        twins.fused = arfuse.FusedDDP(torch.compile(module, backend=backend), config=SMALL_GROUPS)
    else:
        twins.fused = torch.compile(arfuse.FusedDDP(module, config=SMALL_GROUPS), backend=backend)
    twins.train(16)
    assert len(graphs) == 1, graphs
    assert twins.fused.fusion.plan.traced, twins.fused.fusion.plan.notes


@pytest.mark.parametrize("wire_dtype", [torch.bfloat16, torch.float16], ids=str)
@on_ranks(2, 3, gpu=True)
def test_wire_dtype_rounds_only_to_that_dtype(wire_dtype):
    module = MixedDtypes((torch.float32, torch.float64) * 2)
    config = arfuse.Config(wire_dtype=wire_dtype)
    twins = Twins(module, config, tolerance=8 * torch.finfo(wire_dtype).eps, **TINY_BUCKETS)
    twins.train()
    twins.backward()
    for parameter in twins.fused.parameters():
        assert torch.equal(parameter.grad, parameter.grad.to(wire_dtype).to(parameter.dtype))


@on_ranks(2, gpu=True)
def test_scaling_comes_before_the_cast():
    config = arfuse.Config(wire_dtype=torch.float16)
    model = arfuse.FusedDDP(nn.Linear(1, 1, bias=False, device=device()), config=config)
    beyond_fp16 = 2.0**16 + 2.0**15
    x = torch.full((1, 1), beyond_fp16 * (dist.get_rank() == 0), device=device())
    model(x).sum().backward()
    assert model.module.weight.grad.item() == beyond_fp16 / 2
