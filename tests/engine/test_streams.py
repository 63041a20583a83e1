"""Ordering between compute, our kernels and the collectives, with delays injected on each side."""

import contextlib
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partialmethod
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torch_arfuse as arfuse
from language import Language, rows_plan, tokens
from ranks import device, on_ranks
from torch_arfuse.comm.paths.flat import Flat
from torch_arfuse.engine.step import Step
from trainers import Trainers
from twins import SMALL_GROUPS, TINY_BUCKETS, Twins, batch, loss_of, mlp, settle, stall


def late_sums():
    """Start each collective late, so that a reader who does not wait sees a local gradient."""

    def launch_late(path, launch, tensor):
        if not tensor.is_cuda:
            return pool.submit(lambda: (stall(), launch(path, tensor)())).result
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            stall()
            return launch(path, tensor)

    pool = ThreadPoolExecutor(1)  # one thread, which keeps the collectives in their order
    names = ("launch_sum", "launch_gather")
    late = {name: partialmethod(launch_late, getattr(Flat, name)) for name in names}
    return mock.patch.multiple(Flat, **late)


@pytest.mark.parametrize("side_stream", [False, True])
@pytest.mark.parametrize("wire_dtype", [None, torch.bfloat16], ids=str)
@on_ranks(2, gpu=True)
def test_delays_change_nothing(wire_dtype, side_stream):
    random.seed(dist.get_rank())
    on_side = side_stream and device().type == "cuda"
    with (
        torch.cuda.stream(torch.cuda.Stream()) if on_side else contextlib.nullcontext(),
        late_sums(),
    ):
        config = arfuse.Config(wire_dtype=wire_dtype)
        twins = Twins(mlp(), config, tolerance=wire_dtype and 0.05, **TINY_BUCKETS)
        for parameter in twins.fused.parameters():
            parameter.register_hook(lambda grad: (stall(), grad.clone())[1])
        twins.train()
        # Several steps in flight with no host synchronisation between them.
        batches = [batch() for _ in range(4)]
        for model in twins:
            for x in batches:
                loss_of(model(x)).backward()
        twins.assert_same_gradients()


@pytest.mark.parametrize("tied", [False, True])
@on_ranks(2, gpu=True)
def test_delays_change_nothing_for_rows_and_a_sharded_optimizer(tied):
    random.seed(dist.get_rank())
    module = Language(tied)
    trainers = Trainers(module, config=arfuse.Config(plan=rows_plan(module, tied, 1)))
    for parameter in module.body.parameters():
        parameter.register_hook(lambda grad: (stall(), grad.clone())[1])
    for x in [tokens() for _ in range(8)]:
        for model, optimizer in trainers:
            optimizer.zero_grad()
            with late_sums():
                loss_of(model(x)).backward()
        stall()
        trainers.update()
    trainers.assert_same_weights()


def storages(values):
    tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}


class Allocations(TorchDispatchMode):
    """Notes each operator whose result lies in memory that it was not given."""

    def __init__(self):
        super().__init__()
        self.operators, self.calls = [], 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if storages(result) - storages((args, kwargs)):
            self.operators.append(operator)
        return result

    def inside(self, method):
        def watched(*args, **kwargs):
            self.calls += 1
            with self:
                return method(*args, **kwargs)

        return mock.patch.object(Step, method.__name__, watched)


@pytest.mark.parametrize("wire_dtype", [torch.float32, torch.bfloat16], ids=str)
@on_ranks(2, gpu=True)
def test_a_hooked_step_neither_waits_for_the_device_nor_allocates(wire_dtype):
    config = arfuse.Config(planner=SMALL_GROUPS.planner, wire_dtype=wire_dtype)
    model = arfuse.FusedDDP(mlp().to(device()), config=config)
    settle(model)
    assert model.fusion.kernels.name == "extension", model.fusion.kernels
    x = batch()
    with Allocations():  # the first use of a dispatch mode is slow
        loss_of(model(x)).backward()
    if device().type == "cuda":
        torch.cuda.synchronize()
        torch.cuda._sleep(4_000_000_000)
        (still_sleeping := torch.cuda.Event()).record()
    allocations = Allocations()
    with allocations.inside(Step.take), allocations.inside(Step.end):
        for _ in range(3):
            loss_of(model(x)).backward()
    assert allocations.calls == 3 * (len(model.fusion.plan.groups) + 1)
    assert allocations.operators == []
    if device().type == "cuda":
        assert not still_sleeping.query()
