"""A rank dies or stalls; the tracer or planner fails; and nothing grows over a long run."""

import gc
import logging
import os
import signal
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import torch_arfuse as arfuse
from language import Language, tokens
from ranks import CONTEXT, on_ranks, threads_and_files
from torch_arfuse.probing import links as probe
from trainers import Trainers
from twins import TINY_BUCKETS, Twins, buckets_of, loss_of, mlp

TIMEOUT_S = 4
RANKS = 3


def job(rank, store, route, phase, how, results):
    """Rank 1 stops in the middle of a transfer. The others report how long they took to raise."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store, timedelta(seconds=60), RANKS, rank)
    group = dist.new_group(timeout=timedelta(seconds=TIMEOUT_S))
    latest_s = time.monotonic()

    def fail(*_):
        if rank == 1:
            os.kill(os.getpid(), how)

    time_burst, launches = probe._time_burst, set()

    def burst(peers, probed, messages):
        launches.add(probed)  # the flat path is probed first
        if phase == "probe" and (route in ("flat", "rows", "sharded") or len(launches) > 1):
            fail()
        return time_burst(peers, probed, messages)

    finished = False
    try:
        module = Language(tied=True)
        config = arfuse.Config(route=route.replace("sharded", "flat"), topology=[[0, 1], [2]])
        with mock.patch.object(probe, "_time_burst", burst):
            model = arfuse.FusedDDP(module, process_group=group, config=config, **TINY_BUCKETS)
        optimizer = torch.optim.SGD(model.parameters())
        if route == "sharded":
            optimizer = arfuse.ShardedOptimizer(model, torch.optim.SGD)
        for step in range(50):
            latest_s = time.monotonic()
            # A forced route has no trial, and takes over at the step where that would begin.
            doomed = step == 14 if phase == "trial" else step > 15 and model.fusion.settled
            if doomed:
                module.body[0].weight.register_hook(fail)
            optimizer.zero_grad()
            loss_of(model(tokens())).backward()
            finished = doomed
            optimizer.step()
    except RuntimeError:
        results.put((finished, time.monotonic() - latest_s))
        time.sleep(60)  # a process that lingers after its error must not hold up the other


@pytest.mark.slow
@pytest.mark.parametrize("route", ["flat", "two-level", "trees", "rows", "sharded"])
def test_the_others_raise_when_a_rank_dies_or_stalls(route, tmp_path):
    processes, queues = [], {}
    try:
        for phase in ("probe", "trial", "settled"):
            for how in (signal.SIGKILL, signal.SIGSTOP):
                queues[phase, how] = results = CONTEXT.Queue()
                store = f"file://{tmp_path}/{phase}{how}"
                for rank in range(RANKS):
                    arguments = rank, store, route, phase, how, results
                    processes.append(CONTEXT.Process(target=job, args=arguments, daemon=True))
                    processes[-1].start()
        for case, results in queues.items():
            for _ in range(RANKS - 1):
                stepped, waited_s = results.get(timeout=50)
                assert not stepped and waited_s < 3 * TIMEOUT_S, case
    finally:
        for process in processes:
            process.kill()
            process.join()


@on_ranks(2)
def test_a_failing_planner_leaves_ddps_layout_with_one_warning():
    twins, records = Twins(mlp(), **TINY_BUCKETS), []
    handler = logging.Handler(logging.WARNING)
    handler.emit = records.append
    broken = mock.Mock(side_effect=ZeroDivisionError("oops"))
    with (
        mock.patch.object(arfuse.Optimal, "layout", broken),
        mock.patch.object(logging.getLogger("torch_arfuse"), "handlers", [handler]),
    ):
        twins.train(16)
    assert len(records) == (dist.get_rank() == 0) and "oops" in twins.fused.fusion.plan.summary()
    assert buckets_of(twins.fused) == buckets_of(twins.stock)


@on_ranks(2)
def test_a_failure_to_plan_the_gathers():
    trainers = Trainers(mlp(), overlap=True)
    with mock.patch("torch_arfuse.sharded.gather.gather_plan", side_effect=KeyError) as planner:
        trainers.train(4)
    trainers.assert_same_weights()
    assert planner.called == (dist.get_rank() == 0)
    assert trainers.sharded.gather_plan.planner == "size"


@pytest.mark.slow
@on_ranks(2)
def test_five_thousand_steps_leave_memory_threads_and_files_flat():
    module = Language(tied=True)
    module.body = torch.nn.Identity()
    parameters = {"table.weight": ((1001, 16), 64064), "head.bias": ((1001,), 4004)}
    plan = arfuse.Plan(
        (arfuse.Group(("head.bias",)), arfuse.Group(("table.weight",), "rows", 0)),
        {n: arfuse.planning.Parameter(shape, "float32", b) for n, (shape, b) in parameters.items()},
        "index",
    )
    model = arfuse.FusedDDP(module, config=arfuse.Config(plan=plan))
    optimizer = arfuse.ShardedOptimizer(model, torch.optim.SGD, [module.head.bias])

    def after(steps):
        for _ in range(steps):
            model.zero_grad()
            loss_of(model(tokens())).backward()
            optimizer.step()
        counts = threads_and_files()
        with open("/proc/self/statm") as file:
            return counts, len(gc.get_objects()), int(file.read().split()[1]) * 4096

    early, late = after(200), after(4800)
    assert late[0] <= early[0] and late[1] < early[1] + 500 and late[2] < early[2] + 8 * 2**20
