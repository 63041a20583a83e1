"""The packed collectives on a bare process group, and what they cost a GPU's host."""

import copy
import random
from datetime import timedelta
from functools import partial
from statistics import median
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import cuda_standin
import torch_arfuse as arfuse
from machines import pairs
from operations import Operations, bytes_sent
from ranks import COLLECTIVE_TIMEOUT, device, from_every_rank, on_gpus, on_ranks
from torch_arfuse import compat
from torch_arfuse.comm import Routes, pipeline
from torch_arfuse.comm.collectives.lengths import Lengths
from torch_arfuse.comm.collectives.packed import PackedCollectives
from torch_arfuse.comm.groups import Communicator, Lease
from torch_arfuse.comm.peers import Peers
from torch_arfuse.encodings import Outcome, Packed
from torch_arfuse.planning import Parameter
from torch_arfuse.trace import describe

MIB = 2**20


def terms(*shape, bits=torch.bfloat16, seed=0):
    """Every rank's values."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(dist.get_world_size(), *shape, generator=generator)
    return values.to(bits).float().to(device())


def chunks_of_at_most(size_bytes):
    return mock.patch.dict(pipeline._CHUNK_BYTES, cpu=(size_bytes,) * 2, cuda=(size_bytes,) * 2)


def open_routes(path="flat"):
    routes = Routes(pairs(dist.get_world_size()), Lease(Peers(dist.group.WORLD, device())))
    routes.keep([path, "packed"])
    routes.connect([(path, "packed")], scatters=True)
    return routes


def summed(route, values):
    transfer = route.sum(values, 1.0)
    transfer.confirm()
    transfer.collect(values)
    return values


@on_ranks(2, 3, gpu=True)
def test_exact_lengths_need_only_a_process_group():
    def run(collective, *tensors):
        packed = PackedCollectives(Packed(), outcome := torch.zeros(5, device=device()))
        runner.submit([partial(getattr(packed, collective), group, *tensors)])()
        assert not any(Outcome(*outcome.tolist())[2:])
        return packed.sent_bytes / packed.values_bytes

    ranks, rank, runner = dist.get_world_size(), dist.get_rank(), pipeline.Pipeline(device())
    group = Communicator(dist.group.WORLD, device(), COLLECTIVE_TIMEOUT)
    for bits, most_share in ((torch.bfloat16, 0.45), (torch.float32, 0.87)):
        everyone = terms(ranks, 5001, bits=bits)
        assert run("all_reduce", values := everyone[rank].flatten().clone()) < most_share
        assert torch.equal(values, sum(everyone).flatten())
        assert run("reduce_scatter", everyone[rank], share := values.new_empty(5001)) < most_share
        assert torch.equal(share, sum(everyone)[rank])
        assert run("all_gather", rows := everyone[rank].clone()) < most_share
        assert torch.equal(rows, everyone[range(ranks), range(ranks)])
    runner.close()


@pytest.mark.parametrize("path", ["flat", "two-level", "trees"])
@on_gpus(3, 4)
def test_the_bits_do_not_depend_on_which_chunks_overflow(path):
    """One rank's values stop shrinking in some places, so that only some slices overflow."""
    routes, ranks, rank = open_routes(path), dist.get_world_size(), dist.get_rank()
    everyone, resent = terms(ranks, 40_000), []
    everyone[1, 0, 3000:9000] /= 3
    everyone[1, -1, -6000:] /= 3
    for scatters in {False, routes.open[path].scatters}:
        results = []
        for history in (0, 2):
            route = routes.new(path, "packed")
            for values in [*terms(history, ranks, 40_000)[rank], everyone[rank].clone()]:
                with chunks_of_at_most(2**17):
                    transfer = (route.scatter if scatters else route.sum)(values, 1 / ranks)
                transfer.confirm()
                transfer.wait()
            results.append(values[rank] if scatters else values)
            resent = [chunk.is_resending for chunk in transfer.packed]
        assert any(resent) and not all(resent) and torch.equal(*results)
        expected = everyone.mean(0)
        torch.testing.assert_close(results[0], expected[rank] if scatters else expected)
    routes.keep(())


def steps_sent(needs, growth=1.002):
    """Return what each step sends on a GPU, over its raw bytes, if it needs these shares."""
    lengths, sent = Lengths(0.97), []
    for need in needs:
        if rooms := lengths.next_step([round(growth * 16 * MIB)], 16 * MIB, is_exact=False):
            overflowed = need > rooms[0][0]
            lengths.learn([Outcome(need, 0.0, overflowed, 0.0, overflowed)])
        sent.append(growth * (rooms[0][0] + overflowed) if rooms else 1.0)
    return sent


def test_any_100_steps_send_at_most_2_percent_more_than_raw():
    draws = random.Random(0)
    for _ in range(300):
        levels = [draws.choice([draws.random(), draws.uniform(0.8, 1), 1.0]) for _ in range(3)]
        period, rise = draws.randint(1, 30), draws.choice([0, 0.021, 0.05])
        needs = [
            min(1.0, draws.choice(levels) if i % period == 0 else levels[0] + rise * (i % period))
            for i in range(400)
        ]
        sent = steps_sent(needs, draws.choice([1.002, 1.05, 1.4, 3.0]))
        assert max(sum(sent[i : i + 100]) for i in range(300)) <= 102


def test_the_room_follows_the_data():
    assert sum(steps_sent([0.35] * 100)[1:]) < 99 * 0.36
    assert sum(steps_sent([0.35, 0.35, 0.35, 0.35, 0.85] * 20)) < 70
    draws = random.Random(0)
    scattered = steps_sent([draws.gauss(0.03, 0.005) for _ in range(500)])[16:]
    # The largest of the last 16 would be exceeded in one step of 17.
    assert sum(sent > 1 for sent in scattered) < len(scattered) / 50 and median(scattered) < 0.06
    after_a_spike = steps_sent([0.35] * 20 + [0.85] + [0.35] * 3)[20:]
    assert after_a_spike == pytest.approx([1.36, 0.87, 0.36, 0.36], abs=0.01)


@on_gpus(2, 3)
def test_every_fifth_step_in_fp32_sends_less_than_ddp():
    routes, ranks = open_routes(), dist.get_world_size()
    route = routes.new(encoding="packed")
    with bytes_sent() as sent:
        for step in range(25):
            everyone = terms(
                60_000, bits=torch.bfloat16 if step % 5 < 4 else torch.float32, seed=step
            )
            assert torch.equal(summed(route, everyone[dist.get_rank()].clone()), sum(everyone))
    assert sum(sent) < 0.8 * 25 * everyone[0].nbytes * 2 * (ranks - 1) / ranks


@on_gpus(2, 3)
def test_one_chunk_is_coded_while_another_travels():
    """The first chunk cannot arrive, because the last rank waits until the second is encoded."""
    routes, store = open_routes(), compat.store_of(dist.group.WORLD)
    route, everyone, encode, encoded = (
        routes.new(encoding="packed"),
        terms(2**15),
        Packed.encode,
        [],
    )

    def announcing(*arguments):
        encode(*arguments)
        encoded.append(True)
        if len(encoded) == 2 and dist.get_rank() == 0:
            torch.cuda.current_stream().synchronize()
            store.set("encoded", "")

    with chunks_of_at_most(2**16):
        summed(route, everyone[dist.get_rank()].clone())
        if dist.get_rank() == dist.get_world_size() - 1:
            store.wait(["encoded"], timedelta(seconds=30))
        with mock.patch.object(Packed, "encode", announcing):
            assert torch.equal(summed(route, everyone[dist.get_rank()].clone()), sum(everyone))


@on_gpus(2, 3)
def test_buffers_stay_small_however_far_the_host_runs_ahead():
    routes, values = open_routes(), torch.zeros(8, 4 * MIB, device=device())
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.cuda._sleep(10**9)
    transfers = [routes.new(encoding="packed").sum(part, 1.0) for part in values.split([5, 1, 2])]
    for transfer in transfers:
        transfer.confirm()
    assert torch.cuda.max_memory_allocated() - before < 65 * MIB


class Weights(nn.Module):
    """Its gradients are those of autocast in 1/16 of each weight, and zero in the rest."""

    def __init__(self, count):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(4 * MIB) for _ in range(count))

    def forward(self, x):
        return sum(weight[: len(x)] @ x for weight in self.weights)


def counted_step(model):
    model.zero_grad()
    loss = model(terms(MIB // 4)[dist.get_rank()])
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    with cuda_standin.counting() as counted, Operations() as seen:
        loss.backward()
    counted["buffers"] = torch.cuda.memory_stats()["allocation.all.allocated"] - allocations
    counted["operations"] = len(seen.names)
    return counted


@pytest.mark.standin
@on_gpus(2, 4, 8)
def test_what_a_settled_step_costs_the_host():
    module, chunks = Weights(2).to(device()), 2
    parameters = {n: Parameter.of(describe(n, p)) for n, p in module.named_parameters()}
    plan = arfuse.Plan(
        tuple(arfuse.Group((name,)) for name in reversed(parameters)), parameters, ""
    )
    stock = DistributedDataParallel(copy.deepcopy(module), bucket_cap_mb=16)
    fused = arfuse.FusedDDP(module, config=arfuse.Config(plan=plan, packing=True))
    theirs, ours = ([counted_step(model) for _ in range(3)][-1] for model in (stock, fused))
    more = {name: ours[name] - theirs[name] for name in ours}

    kernels, hops = (2, 1) if dist.get_world_size() == 2 else (3, 2)
    assert more["launches"] + more["copies"] <= kernels * chunks + 2
    assert ours["nccl_launches"] == ours["nccl_calls"] == hops * chunks
    assert more["host_syncs"] == 1
    assert more["buffers"] == 0 and more["operations"] <= 2
    assert more["events"] <= 12 * chunks
    assert len(set(map(str, from_every_rank(more)))) == 1
