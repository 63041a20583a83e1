"""Every plan passes the same rules, and a step's state dies with the step."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import torch_arfuse as arfuse
from ranks import device, on_ranks
from twins import (
    SMALL_GROUPS,
    WIDTH,
    Branches,
    MeanInBackward,
    MixedDtypes,
    TiedLanguageModel,
    Twins,
    batch,
    buckets_of,
    loss_of,
    mlp,
    settle,
)

ROWS = arfuse.Config(planner=SMALL_GROUPS.planner, route="rows")


class Talkative(nn.Module):
    """The branch that a rank may skip comes just after the collective in backward."""

    def __init__(self):
        super().__init__()
        self.stem, self.branch, self.head = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x, talk=False, skip=False):
        x = self.stem(x)
        x = x if skip else self.branch(x)
        return self.head(MeanInBackward.apply(x) if talk else x)


def saved_plan(module, config, **kwargs):
    planned = arfuse.FusedDDP(copy.deepcopy(module).to(device()), config=config, **kwargs)
    settle(planned)
    return planned.fusion.plan


@pytest.mark.parametrize("quiet_steps", [0, 16])
@pytest.mark.parametrize("packing", [False, True])
@pytest.mark.parametrize("saved", [False, True])
@on_ranks(2, gpu=True)
def test_a_collective_in_backward_with_branches_that_differ(saved, packing, quiet_steps):
    module, config = Talkative(), arfuse.Config(planner=SMALL_GROUPS.planner, packing=packing)
    if saved:
        config = arfuse.Config(plan=saved_plan(module, config))
    twins = Twins(module, config, find_unused_parameters=True)
    assert twins.fused.fusion.settled == saved
    for _ in range(quiet_steps):
        twins.step()
    twins.train(16, talk=True, skip=dist.get_rank() == 1)
    assert buckets_of(twins.fused) == twins.fused.fusion.plan.layout != buckets_of(twins.stock)


@pytest.mark.parametrize("quiet_steps", [0, 3])
@on_ranks(2, gpu=True)
def test_a_tied_table_goes_by_rows_among_other_collectives(quiet_steps):
    module = TiedLanguageModel()
    twins = Twins(module, arfuse.Config(plan=saved_plan(module, ROWS)), bucket_cap_mb=1e-3)
    twins.train(quiet_steps)
    for model in twins:
        model.module.body.register_forward_hook(lambda _, __, out: MeanInBackward.apply(out))
    twins.train(3)
    assert "rows" in twins.fused.fusion.plan.routes


@on_ranks(2, gpu=True)
def test_an_allreduce_of_the_loss_costs_no_plan():
    model = arfuse.FusedDDP(
        Branches().to(device()), config=SMALL_GROUPS, find_unused_parameters=True
    )
    while not model.fusion.settled:
        loss = loss_of(model(batch()))
        dist.all_reduce(loss.detach().clone())
        loss.backward()
    assert model.fusion.plan.planner == "size"


def fail(grad):
    raise torch.OutOfMemoryError("injected")


def failing_step(model, where):
    def watch(_, __, output):
        if where == "forward":
            fail(None)
        output.register_hook(fail)

    layers = {"start": model.module.head, "end": model.module.table}
    handle = layers.get(where, model.module.body[1]).register_forward_hook(watch)
    with pytest.raises(torch.OutOfMemoryError):
        loss_of(model(batch(8))).backward()
    handle.remove()
    model.zero_grad()


@pytest.mark.parametrize("recover", ["group", "reset"])
@pytest.mark.parametrize("steps_before", [0, 2, 3, 16])
@on_ranks(2, gpu=True)
def test_recovering_from_an_error_as_with_ddp(steps_before, recover):
    twins = Twins(TiedLanguageModel(), ROWS)
    for _ in range(steps_before):
        twins.step()
    for where in ("forward", "start"):  # DDP just goes on after these
        for model in twins:
            failing_step(model, where)
        twins.step()
    for where in ("middle", "end"):
        for model in twins:
            failing_step(model, where)
            with pytest.raises(RuntimeError, match="Expected to have finished reduction"):
                model(batch())
            if recover == "group":
                model._update_process_group(dist.group.WORLD)
            else:
                model.reducer._reset_state()
        for _ in range(3):
            twins.step()
    twins.train(16)
    fusion = twins.fused.fusion
    assert fusion.plan is not None and fusion.active == (recover == "reset")
    assert recover == "group" or buckets_of(twins.fused) == fusion.plan.layout


@on_ranks(2)
def test_unused_parameters_after_a_rank_has_joined():
    twins = Twins(Branches(), SMALL_GROUPS, find_unused_parameters=True)
    seen = {model: [] for model in twins}
    for model in twins:
        with model.join():
            for step in range(2 if dist.get_rank() else 17):
                loss_of(model(batch(), use=[0, 1] if step < 2 else [0])).backward()
                seen[model].append([p.grad is None for p in model.parameters()])
                model.zero_grad()
    assert twins.fused.fusion.settled and seen[twins.fused] == seen[twins.stock]


@on_ranks(2)
def test_logging_data_outlives_a_change_of_buckets():
    twins = Twins(mlp(), SMALL_GROUPS, bucket_cap_mb=3)
    twins.train(16)
    theirs, ours = (model._get_ddp_logging_data() for model in twins)
    for key in ("bucket_cap_bytes", "bucket_sizes", "module_name", "num_parameter_tensors"):
        assert ours[key] == theirs[key], key


@pytest.mark.slow
@on_ranks(2)
def test_attach_after_accelerates_regional_compilation():
    from accelerate.utils import compile_regions

    twins = Twins(MixedDtypes([torch.float32] * 4), fuse=False)
    original, twins.fused = twins.fused, compile_regions(twins.fused, backend="eager")
    with pytest.raises(TypeError, match="Attach to the object that the training loop calls"):
        arfuse.attach(original)
    fusion = arfuse.attach(twins.fused, SMALL_GROUPS)
    twins.train(16)
    assert isinstance(twins.fused, DistributedDataParallel) and fusion.plan.planner == "size"
