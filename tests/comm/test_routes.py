"""Every route gives the flat result, with the same bits on every rank."""

import os
import random
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import torch_arfuse as arfuse
from language import Language, message_sizes, rows_plan, run, tokens
from machines import CUBE_MESH, MACHINES, pairs, switched
from ranks import assert_same_on_every_rank, device, on_ranks
from torch_arfuse.comm import Routes, pipeline
from torch_arfuse.comm.groups import Communicator, Lease
from torch_arfuse.comm.groups.lease import EVERYONE
from torch_arfuse.comm.paths import trees
from torch_arfuse.comm.peers import Peers
from torch_arfuse.planning import BackwardGraph, CostModel, Gradient, Link, Optimal, Plan
from torch_arfuse.topology import Topology
from trainers import Trainers
from twins import SMALL_GROUPS, MixedDtypes, TiedLanguageModel, Twins, loss_of, mlp, settle, stall

ROUTES = pytest.mark.parametrize("name", ["two-level", "trees"])
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.complex64]


def islands():
    """Unequal for an odd number of ranks, and never consecutive."""
    ranks = list(range(dist.get_world_size()))
    return [ranks[0::2], ranks[1::2]]


def small_chunks():
    return mock.patch.dict(pipeline._CHUNK_BYTES, cpu=(512, 512), cuda=(512, 512))


def delayed(method):
    def call(*args, **kwargs):
        if random.random() < 0.2:
            stall()
        return method(*args, **kwargs)

    return mock.patch.object(Communicator, method.__name__, call)


def assert_sums(topology, name):
    random.seed(dist.get_rank())
    routes = Routes(topology, Lease(Peers(dist.group.WORLD, device())))
    routes.keep([name])
    # Small whole numbers, whose sum is exact in any order and dtype.
    messages = [
        torch.randint(-8, 8, (size,), device=device()).to(dtype)
        for dtype in DTYPES
        for size in (0, 1, 3, 1301)
    ]
    expected = [message.clone() for message in messages]
    for message in expected:
        dist.all_reduce(message)
    inexact = torch.randn(1001, device=device())
    with (
        small_chunks(),
        mock.patch.object(trees, "_SLICED_FROM_BYTES", 8),
        delayed(Communicator.exchange),
        delayed(Communicator.all_reduce),
    ):
        for transfer in [routes.new(name).sum(m, 1.0) for m in (*messages, inexact)]:
            transfer.wait()
    assert all(map(torch.equal, messages, expected))
    assert_same_on_every_rank(inexact.tolist())
    routes.keep(())


@on_ranks(2, 3, 4, 5, 8, gpu=(2, 3, 4, 5, 8))
def test_sums():
    size = dist.get_world_size()
    assert_sums(CUBE_MESH.subset(range(8 - size, 8)), "trees")
    if size > 2:
        assert_sums(pairs(size), "two-level")
    if size in (5, 8):
        assert_sums(Topology.of_hosts(islands()), "two-level")


@ROUTES
@on_ranks(3, gpu=True)
def test_training_on_a_forced_route(name, tmp_path):
    config = replace(SMALL_GROUPS, route=name, topology=islands())
    twins = Twins(MixedDtypes(), config)
    twins.train(17)
    assert set(twins.fused.fusion.plan.routes) == {name}
    twins.fused.fusion.plan.save(tmp_path / "plan.json")
    saved = Twins(MixedDtypes(), arfuse.Config(plan=tmp_path / "plan.json", topology=islands()))
    saved.train(2)
    assert saved.fused.fusion.plan == twins.fused.fusion.plan


@ROUTES
@on_ranks(3, gpu=True)
def test_with_rows_a_narrow_wire_sparse_gradients_and_sharding(name):
    config = arfuse.Config(route=name, topology=islands())
    for wire_dtype in (None, torch.bfloat16):
        module = Language(tied=True)
        plan = rows_plan(module, tied=True)
        groups = tuple(replace(g, **{"via" if g.payload else "route": name}) for g in plan.groups)
        saved = arfuse.Config(
            plan=replace(plan, groups=groups), topology=islands(), wire_dtype=wire_dtype
        )
        twins = Twins(module, saved, tolerance=wire_dtype and 0.05)
        run(twins, lambda model: loss_of(model(tokens())).backward())  # the plan is admitted
        with message_sizes() as sent_flat:
            for _ in range(2):
                run(twins, lambda model: loss_of(model(tokens())).backward())
        assert max(sent_flat, default=0) <= (64 if device().type == "cuda" else 0)  # its two ends
    torch.use_deterministic_algorithms(True)
    if device().type == "cpu":
        twins = Twins(TiedLanguageModel(tied=False, sparse=True), config)
        twins.train(3)
        assert set(twins.fused.fusion.plan.routes) == {name, "flat"}
    trainers = Trainers(mlp(), config=config)
    trainers.train(4)
    trainers.assert_same_weights()


def test_the_planner_chooses_for_each_group():
    cost = CostModel({"flat": Link.assumed(1e-4, 1e8), "two-level": Link.assumed(1e-2, 2e8)})
    sizes = {"large": 10**8, "small": 10**3}
    gradients = [Gradient(n, (s,), "float32", s, ready_s=1 / s) for n, s in sizes.items()]
    graph = BackwardGraph((gradients[0], replace(gradients[1], ready_s=1.0)), 1.0)
    assert Plan.priced(Optimal().layout(graph, cost), "", graph, cost).routes == (
        "two-level",
        "flat",
    )


def test_a_route_that_is_faster_only_within_noise_loses_to_flat():
    flat = Link((1.0, 10.0), (1.0, 10.0))
    assert Link((1.0, 10.0), (0.98, 7.0)).distrusted(flat, 0.05).times_s == (1.05, 7.0)


def has_islands(fusion):
    return any(spec.name != EVERYONE for spec in fusion.groups.record)


@pytest.mark.parametrize("faster", ["flat", "two-level"])
@on_ranks(3)
def test_torchruns_nodes_are_probed_and_unused_groups_end(faster):
    def probe(peers, routes, *_):
        assert set(routes) == {"flat", "two-level"}
        return CostModel({n: Link.assumed(1e-5, 1e7 if n == faster else 1e6) for n in routes})

    with (
        mock.patch.dict(os.environ, GROUP_RANK=str(dist.get_rank() % 2)),
        mock.patch("torch_arfuse.lifecycle.preparation.probe", probe),
        mock.patch("torch_arfuse.lifecycle.trial.Trial.plan_wins", True),
    ):
        twins = Twins(mlp())
        assert has_islands(twins.fused.fusion) == (faster != "flat"), "before any step"
        twins.train()
    fusion = twins.fused.fusion
    assert fusion.topology.hosts == ((0, 2), (1,)) and set(fusion.plan.routes) == {faster}
    assert has_islands(fusion) == (faster != "flat")
    assert bool(fusion.groups.record) == (fusion.plan.planner != "ddp")


@on_ranks(3, gpu=True)
def test_one_nvswitch_node_makes_no_group():
    with mock.patch("torch_arfuse.compat.private_group", side_effect=AssertionError) as made:
        # Without this promise, planning on Gloo takes a process group on any topology.
        config = arfuse.Config(topology=switched(8), same_backward=device().type == "cpu")
        model = arfuse.FusedDDP(mlp().to(device()), config=config)
        settle(model)
    assert not made.called and set(model.fusion.plan.routes) == {"flat"}


@on_ranks(2)
def test_a_route_that_does_not_apply_gives_way_to_flat():
    twins = Twins(mlp(), replace(SMALL_GROUPS, route="two-level"))
    twins.train(15)
    plan = twins.fused.fusion.plan
    assert set(plan.routes) == {"flat"} and "several islands" in plan.summary()
    foreign = replace(plan, groups=tuple(replace(g, route="two-level") for g in plan.groups))
    twins = Twins(mlp(), arfuse.Config(plan=replace(foreign, notes=())))
    twins.train(2)
    assert "several islands" in twins.fused.fusion.plan.summary()


@on_ranks(3)
def test_a_given_topology(tmp_path):
    def wrap(topology):
        return arfuse.FusedDDP(mlp(), config=arfuse.Config(topology=topology, route="flat"))

    file = MACHINES / "bridged-pairs.txt"
    with mock.patch.dict(os.environ, LOCAL_RANK=str(dist.get_rank() + 1)):
        assert wrap(file).fusion.topology.islands == ((0,), (1, 2))
    with pytest.raises(arfuse.TopologyError, match=r"on rank 1: cannot load.*No such file"):
        wrap(tmp_path / "none" if dist.get_rank() == 1 else file)
    with pytest.raises(arfuse.ConfigError, match="topology is one of"):
        wrap(pairs(3) if dist.get_rank() else file)
    with pytest.raises(arfuse.TopologyError, match="has 2 GPU"):
        wrap(pairs(2))
    with pytest.raises(arfuse.ConfigError, match="exactly once"):
        wrap([[0, 1], [1, 2]])
