"""DDP's habits, beside stock DDP: before, during and after planning, and on every route."""

import contextlib
import copy
import inspect
import io
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parallel.distributed import _MixedPrecision
from torch.optim.swa_utils import AveragedModel
from torch.utils.checkpoint import checkpoint

import torch_arfuse as arfuse
from language import slow_link
from ranks import device, on_ranks
from torch_arfuse.comm.paths.flat import Flat
from torch_arfuse.planning import Parameter
from torch_arfuse.trace import describe
from twins import (
    SMALL_GROUPS,
    TINY_BUCKETS,
    WIDTH,
    Branches,
    ConvNet,
    TiedLanguageModel,
    Twins,
    batch,
    buckets_of,
    loss_of,
    mlp,
)

DDP_TAKES = inspect.signature(DistributedDataParallel).parameters


def islands():
    return [[0], list(range(1, dist.get_world_size()))]


def on_one_device():
    return {"device_ids": None if device().type == "cpu" else [device()]}


def delayed(module):
    named = [(n, p) for n, p in module.named_parameters() if n.startswith("head")]
    return {
        "delay_all_reduce_named_params": named,
        "param_to_hook_all_reduce": module.layers[0].weight,
        **on_one_device(),
    }


ARGUMENTS = {
    "device_ids": lambda _: on_one_device(),
    "output_device": lambda _: {
        "output_device": None if device().type == "cpu" else device(),
        **on_one_device(),
    },
    "dim": lambda _: {"dim": 1},
    "broadcast_buffers": lambda _: {"broadcast_buffers": False},
    "forward_sync_buffers": lambda _: {"forward_sync_buffers": False},
    "init_sync": lambda _: {"init_sync": False},
    "process_group": lambda _: {"process_group": dist.new_group()},
    "device_mesh": lambda _: {"device_mesh": init_device_mesh(device().type, (2,))},
    "bucket_cap_mb": lambda _: {"bucket_cap_mb": 0.001},
    "bucket_cap_mb_list": lambda _: {"bucket_cap_mb_list": [1, 2]},
    "find_unused_parameters": lambda _: {"find_unused_parameters": True},
    "check_reduction": lambda _: {"check_reduction": True},
    "gradient_as_bucket_view": lambda _: {"gradient_as_bucket_view": True},
    "static_graph": lambda _: {"static_graph": True},
    "batched_grad_copy": lambda _: {"batched_grad_copy": True},
    "delay_all_reduce_named_params": delayed,
    "skip_all_reduce_unused_params": lambda _: {"skip_all_reduce_unused_params": True},
    "mixed_precision": lambda _: {
        "mixed_precision": _MixedPrecision(torch.bfloat16, torch.float32)
    },
}
RUN_AS_STOCK = ("skip_all_reduce_unused_params", "mixed_precision")


@pytest.mark.parametrize("name", [name for name in ARGUMENTS if name in DDP_TAKES])
@on_ranks(2, gpu=True)
def test_every_constructor_argument(name):
    twins = Twins(ConvNet(), fuse=False)
    compare = twins.assert_same_gradients
    twins.assert_same_gradients = lambda: (dist.barrier(), compare())  # DDP's delayed allreduce
    modules = [copy.deepcopy(model.module) for model in twins]
    theirs, ours = (ARGUMENTS[name](module) for module in modules)
    # For mixed precision DDP makes a stream, which a CUDA build cannot do without a device.
    lacks_stream = name == "mixed_precision" and device().type == "cpu"
    with mock.patch.object(torch, "Stream") if lacks_stream else contextlib.nullcontext():
        twins.stock = DistributedDataParallel(modules[0], **theirs)
        twins.fused = arfuse.FusedDDP(modules[1], config=SMALL_GROUPS, **ours)
    assert twins.fused.fusion.active == (name not in RUN_AS_STOCK)
    if name != "mixed_precision":
        twins.train(16)
    elif device().type == "cuda":
        for _ in range(3):
            torch.cuda.synchronize()  # DDP casts the weights on a stream that waits for nothing
            twins.step()
    torch.testing.assert_close(twins.fused.state_dict(), twins.stock.state_dict())


class Repeats(nn.Module):
    """Only a static graph lets a gradient come twice."""

    def __init__(self):
        super().__init__()
        self.stem, self.shared, self.unused = mlp(1), mlp(1), nn.Linear(600, 600)

    def forward(self, x):
        x = checkpoint(self.shared, self.stem(x), use_reentrant=True)
        return checkpoint(self.shared, x, use_reentrant=True)


@pytest.mark.parametrize("how", ["argument", "call", "saved plan", "call after a saved plan"])
@pytest.mark.parametrize("kind", [mlp, Branches, Repeats])
@on_ranks(2, gpu=True)
def test_static_graph(kind, how):
    module = kind()
    config = arfuse.Config(plan=random_plan(module, random.Random(0)) if "saved" in how else None)
    twins = Twins(module, config, static_graph="call" not in how, **TINY_BUCKETS)
    if "call" in how:
        for model in twins:
            model._set_static_graph()
    twins.train(42 if how == "argument" else 16 if "saved" in how else 40)
    twins.backward(sync=False)
    twins.step()
    plan = twins.fused.fusion.plan
    if kind is mlp and how != "call after a saved plan":
        assert plan.layout == buckets_of(twins.fused)
    else:
        assert not plan.groups and "static_graph" in plan.summary()
    twins.fused.fusion.close()
    twins.train(3)


class Talkative(nn.Module):
    """Like SyncBatchNorm, it has a collective in forward and one in backward."""

    class Mean(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            dist.all_reduce(x := x / dist.get_world_size())
            return x

        backward = forward

    def forward(self, x):
        return x + self.Mean.apply(x.mean(0))


@on_ranks(2, gpu=True)
def test_collectives_in_backward_with_branches_that_differ_by_rank():
    module = Branches()
    module.head = nn.Sequential(Talkative(), module.head)
    module.stem = nn.Sequential(module.stem, Talkative(), mlp(1))
    twins = Twins(module, SMALL_GROUPS, find_unused_parameters=True)
    twins.train(16)
    twins.train(3, use=(dist.get_rank(),))
    assert twins.fused.fusion.plan.planner == "size"


@on_ranks(2, gpu=True)
def test_a_tied_tables_rows_among_collectives_in_backward():
    module = TiedLanguageModel()
    module.body.append(Talkative())
    twins = Twins(module, arfuse.Config(route="rows", planner=SMALL_GROUPS.planner))
    twins.train(16)
    plan = twins.fused.fusion.plan
    assert len(plan.groups) > 1 and "rows" in plan.routes


@on_ranks(2, gpu=True)
def test_sync_batch_norm():
    module = nn.SyncBatchNorm.convert_sync_batchnorm(ConvNet())
    if device().type == "cuda":
        Twins(module, **TINY_BUCKETS).train()
    else:
        with pytest.raises(ValueError, match="only work with GPU"):
            arfuse.FusedDDP(module)


@on_ranks(2)
def test_compiled_backward_still_overlaps():
    launched, launch = [], Flat.launch_sum

    def note(_):
        launched.append(launch_sum.call_count)

    def backend(graph, _):
        def run(*inputs):
            outputs = graph(*inputs)
            first = outputs if isinstance(outputs, torch.Tensor) else outputs[0]
            if type(first) is torch.Tensor:
                first.register_hook(note)
            return outputs

        return run

    torch.compiler.reset()
    module = Branches()  # Dynamo skips torch's own modules
    module.head = nn.Sequential(nn.Linear(WIDTH, 600), *(nn.Linear(600, 600) for _ in range(4)))
    module.never.requires_grad_(False)
    wrapper = arfuse.FusedDDP(module, config=SMALL_GROUPS, bucket_cap_mb=1)
    model = torch.compile(wrapper, backend=backend)
    wrapper.fusion.record(steps=16)  # so that the launches go through Python
    for _ in range(16):
        launched.clear()
        with mock.patch.object(Flat, "launch_sum", autospec=True, side_effect=launch) as launch_sum:
            loss_of(model(batch())).backward()
    assert len(launched) >= 4 and launched == sorted(set(launched)), launched


@on_ranks(4)
def test_stages_of_a_pipeline():
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
    twins = Twins(mlp(2), process_group=mesh.get_group("dp"), **TINY_BUCKETS)
    index, schedules = mesh.get_local_rank("pp"), []
    for model in twins:
        example = torch.ones(2, WIDTH, requires_grad=index > 0)
        stage = PipelineStage(
            model,
            index,
            2,
            device(),
            input_args=example,
            output_args=torch.ones(2, WIDTH, requires_grad=True),
            group=mesh.get_group("pp"),
        )
        schedules.append(ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss))
    for _ in range(40):
        x = batch()
        for model, schedule in zip(twins, schedules, strict=True):
            model.zero_grad()
            schedule.step(target=x) if index else schedule.step(x)
        twins.assert_same_gradients()
    assert twins.fused.fusion.settled and twins.fused.fusion.plan.measured


@on_ranks(3, gpu=True)
def test_ema_and_saving_on_one_rank_while_a_route_is_open():
    twins = Twins(mlp(), arfuse.Config(route="two-level", topology=islands()))
    for step in range(16):
        twins.step()
        if dist.get_rank() == 0 and step % 5 == 0:
            AveragedModel(twins.fused.module).update_parameters(twins.fused.module)
            torch.save(twins.fused, io.BytesIO())
            torch.save(twins.fused.module, io.BytesIO())
    assert list(twins.fused.state_dict()) == list(twins.stock.state_dict())


class RandomModel(nn.Module):
    def __init__(self, generator, sparse):
        super().__init__()
        self.table = nn.Embedding(300, WIDTH, sparse=sparse)
        dtypes = generator.choices([torch.float32] * 3 + [torch.float64], k=generator.randint(2, 5))
        self.layers = nn.ModuleList(
            nn.Linear(WIDTH, WIDTH, bias=generator.random() < 0.7, dtype=d) for d in dtypes
        )
        self.layers[0].weight.requires_grad_(generator.random() < 0.7)
        self.head = nn.Linear(WIDTH, 300)
        if not sparse and generator.random() < 0.5:
            self.head.weight = self.table.weight
        self.order = generator.sample(range(len(dtypes)), len(dtypes))
        self.recomputed = generator.choice(self.order)

    def forward(self, tokens, skip=None):
        x = self.table(tokens)
        for index in (index for index in self.order if index != skip):
            layer = self.layers[index]
            y = x.to(layer.weight.dtype)
            y = checkpoint(layer, y, use_reentrant=False) if index == self.recomputed else layer(y)
            x = x + y.tanh().float()
        return self.head(x)


def random_plan(module, generator, routes=("flat",)):
    named = {n: p for n, p in module.named_parameters() if p.requires_grad}
    groups = []
    for name in generator.sample(list(named), len(named)):
        last = groups[-1].params[0] if groups else "table.weight"
        if name == "table.weight" and not module.table.sparse:
            tied = module.head.weight is module.table.weight
            groups.append(
                arfuse.Group((name,), "rows", generator.randint(0, len(groups)) if tied else None)
            )
        elif name == "table.weight":
            groups.append(arfuse.Group((name,)))
        elif (
            last != "table.weight"
            and named[last].dtype == named[name].dtype
            and generator.random() < 0.5
        ):
            groups[-1] = arfuse.Group((*groups[-1].params, name), groups[-1].route)
        else:
            groups.append(arfuse.Group((name,), generator.choice(routes)))
    parameters = {name: Parameter.of(describe(name, p)) for name, p in named.items()}
    return arfuse.Plan(tuple(groups), parameters, "index")


@pytest.mark.parametrize("seed", range(8))
@on_ranks(2, 3, 4, gpu=True)
def test_random_models_plans_and_habits(seed):
    """Half run a random plan over all routes. The others plan, with ranks leaving at any step."""
    shared = random.Random(100 * seed + dist.get_world_size())
    unused, joins = shared.random() < 0.5, shared.random() < 0.5
    sparse = device().type == "cpu" and not joins and shared.random() < 0.3
    module = RandomModel(shared, sparse)
    if seed % 2:
        plan = random_plan(module, shared, ("flat", "two-level", "trees"))
        config, steps = arfuse.Config(plan=plan, topology=islands()), 6
    else:
        route = ("rows", "two-level", "trees", "auto")[seed // 2]
        config, steps = arfuse.Config(route=route, topology=islands()), 18
    views = {"gradient_as_bucket_view": True} if shared.random() < 0.3 else {}
    with slow_link() if config.route == "rows" else contextlib.nullcontext():
        twins = Twins(module, config, tolerance=1e-5, find_unused_parameters=unused, **views)
    lengths = [steps, *(shared.randint(1, steps) for _ in range(3))]
    by_all, accumulates = shared.random() < 0.5, shared.random() < 0.5

    def gradient_of(parameter):
        return None if parameter.grad is None else parameter.grad.to_dense().clone()

    histories = []
    for model in twins:
        own = random.Random(seed * 10 + dist.get_rank())
        histories.append(history := [])

        def backward(model=model, own=own):
            x = torch.tensor(own.choices(range(300), k=own.randint(1, 9)), device=device())
            offload = torch.autograd.graph.save_on_cpu() if own.random() < 0.3 else None
            with offload or contextlib.nullcontext():
                loss = loss_of(model(x, skip=own.randrange(6) if unused else None))
            loss.backward()

        with Join([model], enable=joins, divide_by_initial_world_size=by_all):
            for step in range(lengths[dist.get_rank()] if joins else steps):
                model.zero_grad(set_to_none=step % 3 > 0)
                if accumulates and step % 2:
                    with model.no_sync():
                        backward()
                backward()
                history.append(list(map(gradient_of, model.parameters())))
    torch.testing.assert_close(*histories, rtol=1e-4, atol=1e-6)
