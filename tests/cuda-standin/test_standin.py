"""The stand-in's own tests. They are skipped unless ``scripts/cuda-standin`` started pytest."""

import copy
import os
import signal
import subprocess
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn

import cuda_standin

pytestmark = [pytest.mark.gpu, pytest.mark.standin]


def small_model():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.GroupNorm(2, 4), nn.GELU(), nn.Flatten(), nn.Linear(16, 5)
    )


def loss_of(model, seed, device):
    x = torch.randn(2, 3, 4, 4, generator=torch.Generator().manual_seed(seed))
    return model(x.to(device)).square().mean()


def test_training_gives_the_values_of_the_cpu():
    models = {"cpu": small_model(), "cuda": small_model().cuda()}
    for device, model in models.items():
        optimizer = torch.optim.AdamW(model.parameters())
        for step in range(3):
            optimizer.zero_grad()
            loss_of(model, step, device).backward()
            optimizer.step()
    torch.testing.assert_close(*(m.state_dict() for m in models.values()), check_device=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["efficient", "flash"])
def test_attention_and_rms_norm_give_the_values_of_the_cpu(dtype):
    def results(inputs):
        q, k, v, weight = inputs = [x.requires_grad_() for x in inputs]
        out = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        out = nn.functional.rms_norm(out, weight.shape, weight)
        return [x.float().cpu() for x in (out, *torch.autograd.grad(out.sin().sum(), inputs))]

    torch.manual_seed(0)
    inputs = [*torch.randn(3, 2, 2, 5, 8, dtype=dtype), torch.randn(8, dtype=dtype)]
    on_cuda, on_cpu = results([x.cuda() for x in inputs]), results([x.double() for x in inputs])
    torch.testing.assert_close(on_cuda, on_cpu, rtol=0, atol=100 * torch.finfo(dtype).eps)


def test_devices_do_not_mix():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda") + torch.ones(2)
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda:0") + torch.ones(2, device="cuda:1")


def test_visible_devices_pick_and_order():
    code = "from torch.cuda import *; print(device_count(), get_device_properties(0).uuid)"
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": "2,0"}
    assert subprocess.check_output([sys.executable, "-c", code], env=env).startswith(b"2 a2a2")


def test_the_generators_are_separate():
    torch.manual_seed(0)
    on_cpu = torch.get_rng_state()
    with torch.random.fork_rng([0]):
        first = nn.functional.dropout(torch.ones(64, device="cuda"))
    again, later = (nn.functional.dropout(torch.ones(64, device="cuda")) for _ in range(2))
    assert first.equal(again) and not first.equal(later) and on_cpu.equal(torch.get_rng_state())


def test_a_kernel_that_cannot_run_raises():
    sparse = torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], device="cuda", check_invariants=False)
    with pytest.raises(RuntimeError):
        sparse.coalesce()


def test_sleep_delays_the_stream_and_not_the_host():
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    x = torch.ones(1, device="cuda")
    with cuda_standin.counting() as counted:
        start.record()
        torch.cuda._sleep(500_000_000)
        x += 1
        end.record()
        assert not end.query()
        assert x.item() == 2
    assert start.elapsed_time(end) >= 500
    assert (counted["host_syncs"], counted["launches"]) == (1, 1)


@pytest.mark.parametrize("waits", [False, True])
def test_a_reader_on_another_stream_must_wait(waits):
    side, x = torch.cuda.Stream(), torch.ones(8, device="cuda")
    if waits:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        if waits:
            x.sum()
        else:
            with pytest.raises(RuntimeError, match=r"race: a read by aten::sum.* write by .*fill"):
                x.sum()
    torch.cuda.synchronize()


@pytest.mark.parametrize("recorded", [False, True])
def test_memory_in_use_on_another_stream_must_be_recorded(recorded):
    side, x = torch.cuda.Stream(), torch.ones(3_000_000, device="cuda")
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.sum()
    if recorded:
        x.record_stream(side)
    del x
    if recorded:
        torch.ones(3_000_000, device="cuda")
    else:
        with pytest.raises(RuntimeError, match="race"):
            torch.ones(3_000_000, device="cuda")
    torch.cuda.synchronize()


def test_an_operator_does_not_race_with_those_inside_it():
    torch.use_deterministic_algorithms(True)  # resizing an output now fills it
    try:
        assert torch.tensor([-1.0], device="cuda").abs().item() == 1
    finally:
        torch.use_deterministic_algorithms(False)


def test_interleaved_columns_do_not_race():
    x = torch.zeros(16, 2, device="cuda")
    torch.cuda.synchronize()
    x[:, 0] += 1
    with torch.cuda.stream(torch.cuda.Stream()):
        x[:, 1] += 1
    torch.cuda.synchronize()


def test_pinned_memory_is_in_flight_until_the_host_waits():
    copied = torch.ones(4, device="cuda").to("cpu", non_blocking=True)
    assert copied.isnan().all()
    torch.cuda.synchronize()
    assert copied.tolist() == [1] * 4
    copied.cuda(non_blocking=True)
    copied += 1
    with cuda_standin.counting() as counted, pytest.raises(RuntimeError):
        torch.cuda.synchronize()
    assert counted["races"] == 1


def spawn(body, ranks, folder):
    mp.spawn(_rank, (body, ranks, f"file://{folder}/store"), ranks)


def _rank(rank, body, ranks, store):
    torch.cuda.set_device(rank)
    bound = torch.device("cuda", rank) if ranks > 2 else None  # so both ways to connect are used
    dist.init_process_group("nccl", store, timedelta(seconds=60), ranks, rank, device_id=bound)
    body(rank, ranks)
    dist.destroy_process_group()


def ddp_and_collectives(rank, ranks):
    reference = small_model()
    ddp = nn.parallel.DistributedDataParallel(copy.deepcopy(reference).cuda(), bucket_cap_mb=1e-4)
    for step in range(4):
        loss_of(ddp, step * ranks + rank, "cuda").backward()
        sum(loss_of(reference, step * ranks + r, "cpu") / ranks for r in range(ranks)).backward()
    for ours, theirs in zip(ddp.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.cpu(), theirs.grad)

    whole = torch.randn(ranks, 3, 4, 2, requires_grad=True)  # the same on every rank
    part = whole.detach()[rank].cuda().requires_grad_()
    nn.BatchNorm1d(4)(whole.flatten(0, 1)).sin().sum().backward()
    nn.SyncBatchNorm(4).cuda()(part).sin().sum().backward()
    torch.testing.assert_close(part.grad.cpu(), whole.grad[rank])

    everyone = torch.arange(ranks * ranks, dtype=torch.float32, device="cuda").view(ranks, ranks)
    own, row, total = everyone[rank], torch.empty(ranks, device="cuda"), everyone.sum(0)
    for op, expected in [
        (dist.ReduceOp.AVG, total / ranks),
        (dist.ReduceOp.MAX, everyone[-1]),
        (dist._make_nccl_premul_sum(0.5), total / 2),
    ]:
        dist.all_reduce(row.copy_(own), op)
        assert row.equal(expected)
    dist.reduce(row.copy_(own), 1)
    assert row.equal(total if rank == 1 else own)
    dist.reduce_scatter(row[:1], list(own.split(1)))
    assert row[0] == total[rank]
    dist.all_to_all_single(row, own)
    assert row.equal(everyone[:, rank])
    dist.all_gather(list(gathered := torch.empty_like(everyone)), own)
    assert gathered.equal(everyone)
    ring = [
        dist.P2POp(dist.isend, own, (rank + 1) % ranks),
        dist.P2POp(dist.irecv, row, (rank - 1) % ranks),
    ]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    assert row.equal(everyone[rank - 1])
    pair, _ = dist.new_subgroups(2)
    dist.broadcast(row.copy_(own), group_src=1, group=pair)
    assert row.equal(everyone[rank | 1])

    time.sleep(rank / 2)
    began_s, work = time.monotonic(), dist.all_reduce(row, async_op=True)
    assert time.monotonic() - began_s < 0.4, "a launch does not wait for the peers"
    work.wait()
    counted = cuda_standin.counters()
    assert (counted["faults"], counted["contexts"]) == (0, 1), counted

    work = dist.all_reduce(row, async_op=True)
    with pytest.raises(RuntimeError, match=r"race: .* after a write by ncclAllReduce"):
        row.sum()
    work.wait()


@pytest.mark.parametrize("ranks", [2, 4])
def test_ddp_and_collectives(ranks, tmp_path):
    spawn(ddp_and_collectives, ranks, tmp_path)


def unequal_sizes(rank, ranks):
    dist.all_reduce(torch.ones(1 + rank, device="cuda"))
    torch.cuda.synchronize()


def test_ranks_must_agree(tmp_path, capfd):
    with pytest.raises(mp.ProcessExitedException, match=signal.SIGABRT.name):
        spawn(unequal_sizes, 2, tmp_path)
    assert "called ncclAllReduce of 2 float32" in capfd.readouterr().err
