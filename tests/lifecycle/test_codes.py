"""When packing gets a trial, on which path, and what happens if the ranks cannot connect."""

import contextlib
import os
import random
import threading
import time
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import cuda_standin
import torch_arfuse as arfuse
from ranks import assert_same_on_every_rank, device, on_gpus, on_ranks
from torch_arfuse.comm.groups import GroupError, GroupManager, GroupSpec
from torch_arfuse.comm.groups.connect import swap_tokens
from torch_arfuse.lifecycle import codes, timings
from torch_arfuse.lifecycle.trial import Trial
from torch_arfuse.planning import CostModel, Link, Parameter
from torch_arfuse.planning.exchange import Speed
from torch_arfuse.planning.profile import Profile
from torch_arfuse.trace import describe
from trainers import Trainers
from twins import SETTLES_WITHIN, TINY_BUCKETS, WIDTH, Twins, batch, loss_of

FAST, SLOW = Link.assumed(1e-8, 1e13), Link.assumed(1e-5, 1e6)
WON, LOST = Trial(8, 1.0, 0.0, 2.0), Trial(8, -1.0, 0.0, 2.0)
HOSTS = [[0, 1], [2, 3]]


def wide():
    return nn.Sequential(nn.Linear(WIDTH, 256), nn.Tanh(), nn.Linear(256, 256))


@contextlib.contextmanager
def measuring(link, exposed, trials=(WON,), speed=None):
    """Put these figures in place of every clock that decides anything."""

    def probe(peers, paths, *_):
        return CostModel(dict.fromkeys(paths, link))

    with (
        mock.patch("torch_arfuse.lifecycle.preparation.probe", probe),
        mock.patch.object(timings, "pool_exposed_share", return_value=exposed),
        mock.patch.object(codes, "measured_speed", return_value=speed or Speed(1e-12, 1e-12)),
        mock.patch.object(Trial, "of", side_effect=[*trials] * 3) as judged,
    ):
        yield judged


def step(twins):
    x = batch()
    for model in twins:
        model.zero_grad()
        with torch.autocast(device().type, torch.bfloat16):
            loss = loss_of(model(x).float())
        loss.backward()
    twins.assert_same_gradients()


def settled(twins):
    for _ in range(SETTLES_WITHIN):
        if not twins.fused.fusion.settled:
            step(twins)
    step(twins)
    assert twins.fused.fusion.settled
    assert_same_on_every_rank(twins.fused.fusion.plan)
    return twins.fused.fusion


def verdict_of(fusion):
    return fusion.report(quiet=True).verdict


@pytest.mark.parametrize("noise", ["a fast link", "slow kernels"])
@on_ranks(2, 3, gpu=(3,))
def test_a_noisy_probe_does_not_keep_packing_from_its_trial(noise):
    link, speed = (FAST, None) if noise == "a fast link" else (SLOW, Speed(1.0, 1.0))
    with measuring(link, 0.5, speed=speed), mock.patch.object(Trial, "beats", return_value=True):
        fusion = settled(Twins(wide()))
    assert "packed" in fusion.plan.choices and "Nothing is sent" not in verdict_of(fusion)
    report = fusion.report(quiet=True)  # of steps after the trial, so no group has gone to rest
    assert sum(report.measured_sent_bytes.values()) < 0.6 * 4 * 256 * (256 + WIDTH)


@on_ranks(2, gpu=True)
def test_a_step_that_does_not_wait_pays_nothing_for_packing():
    with (
        measuring(FAST, 0.0) as judged,
        mock.patch.object(codes, "measured_shares", side_effect=AssertionError),
        mock.patch("torch_arfuse.compat.private_group", side_effect=AssertionError) as made,
    ):
        # Without this promise, planning on Gloo takes a process group whether or not it packs.
        fusion = settled(Twins(wide(), arfuse.Config(same_backward=device().type == "cpu")))
    assert not (judged.called or made.called or fusion.plan.choices or fusion.groups.record)
    assert verdict_of(fusion).endswith("packed, because the step hardly waits for the link.")


@pytest.mark.parametrize(
    "because",
    [
        "Config forbids it",
        "the gradients would keep 100% of their bytes",
        "it is predicted to be no faster, with 9% of the step exposed",
        "the packed plan did not win its trial",
    ],
)
@on_ranks(2)
def test_the_verdict_says_why_nothing_is_packed(because):
    with measuring(FAST, 0.09 if "9%" in because else 0.5, [LOST]):
        twins = Twins(wide(), arfuse.Config(packing=False if "Config" in because else None))
        for pair in zip(*(m.parameters() for m in twins), strict=True) if "100%" in because else ():
            noise = torch.randint(2**23, 2**30, pair[0].shape).int().view(torch.float32)
            noise = (noise * 2.0 ** torch.randint(100, noise.shape)) * torch.randn_like(
                noise
            ).sign()
            for parameter in pair:
                parameter.register_hook(lambda _, noise=noise: noise.clone())
        fusion = settled(twins)
    assert not fusion.plan.choices and not fusion.groups.record
    assert verdict_of(fusion).endswith(f"Nothing is sent packed, because {because}.")


@pytest.mark.parametrize(
    ("packed", "packs"),
    [(LOST, False), (Trial(8, 1.1, 0.1, 2.0), False), (Trial(8, 1.5, 0.1, 2.0), True)],
)
@on_ranks(2)
def test_a_packed_plan_displaces_the_planners_only_if_it_is_clearly_faster(packed, packs):
    # With so long a latency, one raw group beats DDP's four, and these kernels are too slow.
    with measuring(Link.assumed(1.0, 1e9), 0.5, [WON, packed], Speed(1.0, 1.0)) as judged:
        fusion = settled(Twins(wide(), **TINY_BUCKETS))
    assert judged.call_count == 2 and fusion.trial == (packed if packs else WON)
    assert fusion.plan.planner == "optimal" and ("packed" in fusion.plan.choices) == packs


@pytest.mark.parametrize("links", ["probed", "saved", "forced"])
@on_ranks(4, gpu=True)
def test_several_ranks_on_a_host_pack_on_the_two_level_path(links, tmp_path):
    config = arfuse.Config(topology=HOSTS, packing=links == "forced" or None)
    if links == "saved":
        name = "cpu" if device().type == "cpu" else ""
        Profile(CostModel({"flat": SLOW}), 4, 2, name).save(tmp_path / "links.json")
        config = replace(config, links=tmp_path / "links.json")
    with measuring(SLOW, 0.5):
        twins = Twins(wide(), config)
        assert all(len(spec.ranks) == 4 for spec in twins.fused.fusion.groups.record)
        fusion = settled(twins)
    assert {group.path for group in fusion.plan.groups if group.packed} == {"two-level"}
    code = fusion.cost.encodings["packed"]
    assert 1.2 < code.paths["two-level"].shares["2.weight"] / code.shares["2.weight"] < 1.4


def config_of(how, path="flat", **settings):
    if how != "saved":
        return arfuse.Config(route=path, packing=how == "forced" or None, **settings)
    parameters = {n: Parameter.of(describe(n, p)) for n, p in wide().named_parameters()}
    group = arfuse.Group(tuple(parameters), path, encoding="packed")
    return arfuse.Config(plan=arfuse.Plan((group,), parameters, "index"), **settings)


def connections():
    return cuda_standin.counters()["nccl_connections"]


@contextlib.contextmanager
def room_for(count):
    """Let rank 1 make only so many more connections."""
    most = connections() + (count if dist.get_rank() == 1 else 1000)
    with mock.patch.dict(os.environ, CUDA_STANDIN_CONNECTIONS=str(most)):
        yield


@pytest.mark.standin
@pytest.mark.parametrize("how", ["chosen", "forced", "saved"])
@on_gpus(3)
def test_every_pair_is_connected_before_the_first_packed_step(how):
    before = connections()
    with measuring(SLOW, 0.5), room_for(2):  # so the copy's connections must have been freed
        twins = Twins(wide(), config_of(how))
        for _ in range(0 if how == "saved" else 10):
            assert connections() == before
            step(twins)
        assert connections() == before + 2
        assert "packed" in settled(twins).plan.choices


@pytest.mark.standin
@on_gpus(3)
def test_a_rank_that_connects_just_as_another_fails_lives_on():
    def at_any_moment(*arguments):
        time.sleep(random.random() * 0.01)
        swap_tokens(*arguments)

    before, manager = dict(os.environ), GroupManager(dist.group.WORLD, device())
    manager.create([GroupSpec("all", (0, 1, 2))])
    with room_for(1), mock.patch("torch_arfuse.comm.groups.connect.swap_tokens", at_any_moment):
        for _ in range(60):
            with pytest.raises(GroupError, match="could not connect in pairs"):
                manager.connect_pairs(["all"], 3)
    for thread in threading.enumerate():
        if thread.name == "torch_arfuse connect":
            thread.join(10)  # torch ends a process some 15 s after it has decided to
            assert not thread.is_alive()
    assert os.environ == before


@pytest.mark.standin
@pytest.mark.parametrize("how", ["chosen", "forced", "saved"])
@on_gpus(3)
def test_if_one_rank_cannot_connect_all_do_without_packing(how):
    dist.barrier()
    before = cuda_standin.counters()
    with measuring(SLOW, 0.5), room_for(1):
        fusion = settled(Twins(wide(), config_of(how)))
    assert not fusion.plan.choices
    for text in (verdict_of(fusion), fusion.plan.summary()):
        assert "could not connect in pairs; /dev/shm" in text and "on rank 1" in text
    for counter in ("nccl_communicators", "nccl_connections"):
        assert cuda_standin.counters()[counter] == before[counter]


@pytest.mark.standin
@pytest.mark.parametrize("room", [1, 2])
@on_gpus(6)
def test_the_two_level_path_connects_only_across_the_islands(room):
    before = connections()
    with room_for(room):
        twins = Twins(wide(), config_of("saved", "two-level", topology=[[0, 1], [2, 3], [4, 5]]))
        assert connections() == before + (2 if room == 2 else 0)
        fusion = settled(twins)
    assert fusion.plan.choices == ({"two-level", "packed"} if room == 2 else {"two-level"})


@pytest.mark.standin
@pytest.mark.parametrize("room", [0, 1])
@on_gpus(2)
def test_two_ranks_connect_only_for_a_reduce_scatter(room):
    before = connections()
    with room_for(room):
        model = arfuse.FusedDDP(wide().to(device()), config=config_of("saved"))
        assert connections() == before and "packed" in model.fusion.plan.choices
        trainers = Trainers(wide(), config=config_of("saved"))
        assert connections() == before + room
        trainers.train(3)
    trainers.assert_same_weights()
    fusion = trainers.fused.fusion
    assert ("packed" in fusion.plan.choices) == bool(room)
    assert ("could not connect" in verdict_of(fusion)) != bool(room)


@pytest.mark.standin
@pytest.mark.parametrize("room", [1, 2])
@on_gpus(3)
def test_a_path_that_sends_from_rank_to_rank_is_connected_before_it_is_timed(room):
    before, seen = connections(), []

    def probe(peers, paths, *_):
        seen.append((set(paths), connections() - before))
        return CostModel(dict.fromkeys(paths, SLOW))

    with mock.patch("torch_arfuse.lifecycle.preparation.probe", probe), room_for(room):
        settled(Twins(wide(), arfuse.Config(route="trees", planner="size")))
    assert seen == [({"flat", "trees"}, 2) if room == 2 else ({"flat"}, 0)]
