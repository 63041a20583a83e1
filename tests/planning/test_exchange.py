"""What the simulator charges for a sum in a code."""

from dataclasses import replace

import pytest

from torch_arfuse.planning import (
    BackwardGraph,
    CostModel,
    Gradient,
    Link,
    Optimal,
    exchange,
    simulate,
)
from torch_arfuse.planning.choice import Problem
from torch_arfuse.planning.exchange import Coding, Speed, priced, terms_of
from torch_arfuse.planning.schedule import Schedule
from torch_arfuse.planning.slowdown import fit_links
from torch_arfuse.planning.unmeasured import HOST_WAIT_S
from torch_arfuse.probing.traffic import Machine

CHUNK = 2**24
BITS = {1: 11.4, 2: 14.7, 4: 16.2, 8: 17.9, 16: 19.6}
FREE = Speed(0.0, 0.0)
RAW = CostModel({"flat": Link.assumed(1e-9, 1e9)})


def gradient(name, chunks, ready_s=0.0):
    return Gradient(name, (chunks * CHUNK // 4,), "float32", chunks * CHUNK, ready_s=ready_s)


def cost_of(islands, gradients, on_gpu=True, speed=FREE, bus_bytes_per_s=1e18):
    machine = Machine(islands, on_gpu, bus_bytes_per_s)
    raw = machine.with_estimates(RAW)
    traffic = machine.traffic(raw.links)
    shares = {n: {g.name: BITS[n] / 32 for g in gradients} for n in terms_of(traffic)}
    coding = Coding(frozenset(["float32"]), shares, speed, speed)
    return replace(raw, encodings={"code": priced(coding, traffic, raw, gradients, on_gpu)})


def shares_of(islands, on_gpu):
    paths = cost_of(islands, [gradient("w", 1)], on_gpu).encodings["code"].paths
    return {path: cost.shares["w"] for path, cost in paths.items()}


@pytest.mark.parametrize(
    ("ranks", "ring", "flat", "two_level"), [(2, 1.5, 0.86, 0.46), (4, 1.75, 1.83, 0.51)]
)
def test_the_bytes_through_a_hosts_card_when_every_message_is_direct(ranks, ring, flat, two_level):
    shares = shares_of([ranks, ranks], on_gpu=False)
    assert shares["flat"] * ring == pytest.approx(flat, abs=0.01)
    assert shares["two-level"] == pytest.approx(two_level, abs=0.01)


def test_a_gpu_sends_at_capacity_and_gathers_on_a_ring():
    assert shares_of([2], on_gpu=True) == {"flat": pytest.approx(1.02 * 11.4 / 32)}
    assert shares_of([4], on_gpu=True) == shares_of([1] * 4, on_gpu=True)
    assert shares_of([4], on_gpu=True)["flat"] == pytest.approx(1.02 * (11.4 + 16.2) / 64)
    through_card = 2 * 11.4 / 32 + 7 / 8 * 17.9 / 32
    assert shares_of([4, 4], on_gpu=True)["flat"] == pytest.approx(1.02 * through_card)


@pytest.mark.parametrize(("ranks", "calls"), [(2, 3), (4, 5), (16, 5)])
def test_each_chunk_costs_backward_its_launches(ranks, calls):
    def step_s(chunks):
        graph = BackwardGraph((gradient("w", chunks),), backward_s=100.0)
        cost = replace(cost_of([ranks], graph.gradients), encoding="code")
        return simulate(graph, cost, (("w",),)).step_s

    assert step_s(11) - step_s(1) == pytest.approx(10 * calls * exchange._CALL_S)


def test_only_the_first_encoding_and_the_last_decoding_are_not_hidden():
    graph, speed = BackwardGraph((gradient("w", 20),), backward_s=0.0), Speed(1e-10, 2e-10)

    def step_s(speed):
        cost = replace(cost_of([2], graph.gradients, speed=speed), encoding="code")
        return simulate(graph, cost, (("w",),)).step_s

    sending_s = 20 * CHUNK * 1e-9 * 1.02 * 11.4 / 32
    assert step_s(FREE) == pytest.approx(sending_s + 3 * exchange._CALL_S + HOST_WAIT_S)
    assert step_s(speed) - step_s(FREE) == pytest.approx(CHUNK * 3e-10)
    assert step_s(Speed(1e-8, 1e-8)) > 20 * CHUNK * 2e-8  # slow kernels hold the link up


def problem_of(islands, **options):
    gradients = tuple(gradient(str(i), 2, 0.01 * i) for i in range(8))
    graph, layout = BackwardGraph(gradients, 0.08), tuple((g.name,) for g in gradients)
    return Problem(Optimal(), graph, cost_of(islands, gradients, **options), layout, True)


@pytest.mark.parametrize(
    ("islands", "path"),
    [([1, 1], "flat"), ([4], "flat"), ([2, 2], "two-level"), ([8, 8], "two-level")],
)
def test_several_ranks_on_a_host_take_the_two_level_path(islands, path):
    assert problem_of(islands).choose().ways == {(path, "code")}


def test_the_hops_inside_a_host_do_not_shrink():
    problem = problem_of([8, 8], bus_bytes_per_s=1e9)
    assert not problem.choose().choices and problem.choose_in("code").choices


def test_links_that_are_too_fast_are_fitted_to_the_exposed_share():
    true = problem_of([2])
    exposed = Schedule.predicted(true, true.ddp).exposed_share
    assert fit_links(true, exposed + 0.05) == fit_links(true, 0.0) == true.cost
    fitted = fit_links(replace(true, cost=true.cost.with_links_scaled(0.1)), exposed)
    assert fitted.baseline.s_per_byte == pytest.approx(1e-9, rel=0.08)
