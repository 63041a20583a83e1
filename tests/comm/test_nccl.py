"""Our NCCL communicators: their order, options, number and end, and what DDP's buckets live in."""

import os
import signal
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import cuda_standin
import torch_arfuse as arfuse
from language import Language, rows_plan, run, tokens
from ranks import CONTEXT, device, on_gpus
from torch_arfuse import compat
from trainers import Trainers
from twins import SMALL_GROUPS, ConvNet, Twins, batch, loss_of, mlp

pytestmark = pytest.mark.gpu
PAIRS = [[0, 1], [2, 3]]


def two_level(islands=PAIRS):
    return arfuse.Config(route="two-level", topology=islands, planner=SMALL_GROUPS.planner)


def communicators():
    return cuda_standin.counters()["nccl_communicators"]


@pytest.mark.parametrize("route", ["two-level", "trees"])
@on_gpus(4, 8)
def test_routes_beside_sync_batch_norm_and_a_sharded_optimizer(route):
    """Under the stand-in, every test fails if two communicators could run at the same time."""
    ranks = list(range(dist.get_world_size()))
    config = arfuse.Config(
        route=route, topology=[ranks[0::2], ranks[1::2]], planner=SMALL_GROUPS.planner
    )
    module = nn.SyncBatchNorm.convert_sync_batchnorm(ConvNet())
    for convolution in module.layers[::3]:
        convolution.bias = None  # before a batch norm, its gradient is only rounding error
    trainers = Trainers(module, torch.optim.SGD, lambda m: m.module.head.parameters(), config)
    for _ in range(16):
        for model, _ in trainers:
            model.zero_grad()
        trainers.step()
    assert route in trainers.fused.fusion.plan.routes
    trainers.assert_same_weights()
    for ours, theirs in zip(*(m.module.layers.parameters() for m, _ in trainers), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)


@pytest.mark.standin
@pytest.mark.parametrize(
    ("islands", "counts"), [(PAIRS, (2, 2, 2, 2)), ([[0], [1, 2, 3]], (1, 2, 1, 1))], ids=str
)
@on_gpus(4)
def test_only_two_level_makes_communicators(islands, counts):
    dist.barrier()
    before = communicators()
    Trainers(mlp(), config=arfuse.Config(route="trees")).train(2)
    arfuse.deploy(mlp().to(device()), "batch")(torch.ones(4, 16, device=device()))
    assert communicators() == before
    twins = Twins(mlp(), two_level(islands))
    assert communicators() == before + counts[dist.get_rank()]
    twins.fused.fusion.close()
    assert communicators() == before


@on_gpus(4)
def test_groups_have_the_parents_backend_and_options():
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options.config.max_ctas, options._timeout = 7, timedelta(seconds=77)
    dist.barrier()
    parent = dist.new_group(timeout=options._timeout, pg_options=options, device_id=device())
    twins = Twins(mlp(), two_level(), process_group=parent)
    groups = twins.fused.fusion.groups
    own = [spec for spec in groups.record if dist.get_rank() in spec.ranks and len(spec.ranks) < 4]
    assert len(own) == 2
    for spec in own:
        backend = groups[spec.name].group._get_backend(device())
        assert type(backend) is type(parent._get_backend(device()))
        assert backend.options.is_high_priority_stream and backend.options.config.max_ctas == 7
        assert backend.options._timeout == timedelta(seconds=77)
        assert backend.options.global_ranks_in_group == list(spec.ranks)
    twins.train(15)
    torch.cuda.synchronize()


@pytest.mark.standin
@pytest.mark.parametrize("end", ["destroy_process_group", "_abort_process_group"])
@on_gpus(4)
def test_groups_end_with_their_parent(end):
    dist.barrier()
    before = communicators()
    twins = Twins(mlp(), two_level(), process_group=(parent := dist.new_group()))
    twins.train(15)
    torch.cuda.synchronize()
    assert communicators() == before + 3
    getattr(dist.distributed_c10d, end)(parent)
    assert communicators() == before and not twins.fused.fusion.groups.record


def start(rank, store):
    torch.set_num_threads(1)
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", store, timedelta(seconds=300), 4, rank)


def short_of_memory(rank, store, room, late_rank):
    start(rank, store)
    private_group = compat.private_group

    def ready_after_the_others_gave_up(parent, name, *arguments):
        group = private_group(parent, name, *arguments)
        if "island" in name:
            time.sleep(1)
        return group

    if rank == late_rank:
        compat.private_group = ready_after_the_others_gave_up
    if rank == 1:
        os.environ["CUDA_STANDIN_COMMUNICATORS"] = str(1 + room)
    twins = Twins(mlp(), two_level())
    twins.train(15)
    plan = twins.fused.fusion.plan
    assert set(plan.routes) == {"flat"} and "on rank 1" in plan.summary()
    time.sleep(0 if late_rank is None else 2)
    torch.cuda.synchronize()
    assert communicators() == 1
    dist.destroy_process_group()


@pytest.fixture
def spawn(tmp_path):
    processes = []

    def spawn(job, *arguments):
        for rank in range(4):
            given = rank, f"file://{tmp_path}/store", *arguments
            processes.append(CONTEXT.Process(target=job, args=given, daemon=True))
            processes[-1].start()
        return processes

    yield spawn
    for process in processes:
        process.kill()
        process.join()


@pytest.mark.standin
@pytest.mark.parametrize(("room", "late_rank"), [(0, None), (1, None), (0, 2)])
def test_if_one_rank_cannot_make_a_communicator_all_go_flat(room, late_rank, spawn):
    for process in spawn(short_of_memory, room, late_rank):
        process.join(60)
        assert process.exitcode == 0


def stalling(rank, store):
    os.environ["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = "100"
    start(rank, store)
    group = dist.new_group(timeout=timedelta(seconds=5))
    dist.barrier()
    model = arfuse.FusedDDP(mlp().to(device()), process_group=group, config=two_level())
    for step in range(20):
        if (rank, step) == (1, 18):
            time.sleep(300)
        loss_of(model(batch())).backward()
    torch.cuda.synchronize()


@pytest.mark.slow
@pytest.mark.standin
def test_the_watchdog_ends_the_others_when_a_rank_stalls(spawn):
    first, _, *others = spawn(stalling)
    for process in (first, *others):
        process.join(120)
        assert process.exitcode == -signal.SIGABRT


@on_gpus(2)
def test_a_tied_table_under_a_ddp_that_was_built_on_a_side_stream():
    module = Language(tied=True)
    # The last place, so that the comm hook sends the base, on the stream that DDP was built on.
    plan = rows_plan(module, tied=True, dense_part_before=3)
    module.to(device())
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        twins = Twins(module, arfuse.Config(plan=plan))
    torch.cuda.synchronize()
    for _ in range(4):
        assert run(twins, lambda model: loss_of(model(tokens())).backward())


@on_gpus(2)
def test_new_buckets_come_from_ddps_memory_pool():
    def pools(model):
        addresses = [p.grad.data_ptr() for p in model.parameters()]
        return {
            segment["segment_pool_id"]
            for segment in torch.cuda.memory_snapshot()
            if any(0 <= at - segment["address"] < segment["total_size"] for at in addresses)
        }

    with mock.patch.dict(os.environ, DDP_DISABLE_COMM_MEM="0"):
        twins = Twins(mlp(), SMALL_GROUPS, gradient_as_bucket_view=True)
        twins.train(16)
        twins.backward()
    assert pools(twins.fused) == pools(twins.stock)
    assert pools(twins.stock) != {(0, 0)} or not cuda_standin.is_active()
