import itertools
import random
from dataclasses import replace

import pytest

from torch_arfuse.planning import (
    BackwardGraph,
    ByIndex,
    BySize,
    CostModel,
    EqualCompute,
    Gradient,
    Link,
    Optimal,
    Plan,
    TailBudget,
    simulate,
)
from torch_arfuse.planning.cost import EncodingCost, PathCost
from torch_arfuse.planning.slowdown import fit_slowdown
from torch_arfuse.planning.unmeasured import assumed_cost, safest_layout

BYTE_A_SECOND = CostModel({"flat": Link((1,), (1.0,))})


def graph_of(sizes, ready_s, dtypes=None, backward_s=None):
    dtypes = dtypes or ["float32"] * len(sizes)
    gradients = tuple(
        Gradient(str(index), (size,), dtype, size, ready_s=at_s)
        for index, (size, at_s, dtype) in enumerate(zip(sizes, ready_s, dtypes, strict=True))
    )
    return BackwardGraph(gradients, backward_s or ready_s[-1])


def random_case(seed, count, dtypes=("float32",)):
    choice = random.Random(seed)
    sizes = [int(10 ** choice.uniform(0, 4)) for _ in range(count)]
    ready_s = list(itertools.accumulate(choice.choice((0, choice.random())) + 1e-3 for _ in sizes))
    graph = graph_of(sizes, ready_s, choice.choices(dtypes, k=count), ready_s[-1] + choice.random())

    def link():  # any rising curve, not only a line
        s_per_byte = ready_s[-1] / sum(sizes) * 10 ** choice.uniform(-1, 0.5)
        points = (1, 30, 1000, 30000)
        latency_s = choice.choice((0, 0.01, 0.3))
        times_s = sorted((latency_s + p * s_per_byte) * choice.uniform(0.5, 2) for p in points)
        return Link(points, tuple(times_s))

    cost = CostModel(
        {route: link() for route in ("flat", "other")[: choice.randint(1, 2)]},
        launch_s=choice.choice((0, 0.01, 0.2)),
        pack_s_per_byte=choice.choice((0, 1e-5)),
        slowdown=choice.choice((0, 0.2, 0.7, 1)),
        wire_dtype=choice.choice((None, "float16")),
    )
    return graph, cost


def every_cutting(gradients):
    for cuts in itertools.product((False, True), repeat=len(gradients) - 1):
        groups = [[gradients[0]]]
        for gradient, cut in zip(gradients[1:], cuts, strict=True):
            groups.append([gradient]) if cut else groups[-1].append(gradient)
        if all(other.kind == group[0].kind for group in groups for other in group[1:]):
            yield tuple(tuple(gradient.name for gradient in group) for group in groups)


def brute_force_s(graph, cost):
    return min(simulate(graph, cost, layout).step_s for layout in every_cutting(graph.gradients))


def test_the_simulator_on_a_step_worked_by_hand():
    graph = replace(graph_of([4, 2], [1.0, 4.0]), outside_s=10)
    cost = replace(BYTE_A_SECOND, launch_s=0.5, slowdown=0.5)
    timeline = simulate(graph, cost, (("0",), ("1",)))
    # The first transfer lets 2 s of the next 3.5 s of work through; the other 1.5 s follow it.
    assert [(t.start_s, t.end_s) for t in timeline.transfers] == [(1.5, 5.5), (7.0, 9.0)]
    assert timeline.step_s == 19


def test_groups_are_launched_in_order_and_queue_for_the_link():
    timeline = simulate(graph_of([4, 2], [1.0, 4.0]), BYTE_A_SECOND, (("1",), ("0",)))
    assert [(t.launch_s, t.start_s) for t in timeline.transfers] == [(4, 4), (4, 6)]


def test_each_group_takes_its_fastest_route():
    cost = CostModel({"flat": Link((1,), (1.0,)), "bulk": Link((100,), (10.0,))})
    plan = Plan.priced((("0",), ("1",)), "test", graph_of([2, 50], [0.0, 1.0]), cost)
    assert plan.routes == ("flat", "bulk") and plan.predicted_step_s == 12


def test_a_wire_dtype_shrinks_only_wider_gradients():
    graph = graph_of([8] * 3, [1.0] * 3, ["float64", "float32", "float16"])
    cost = replace(BYTE_A_SECOND, wire_dtype="bfloat16")
    assert list(map(cost.wire_bytes, graph.gradients)) == [2, 4, 8]


def test_a_link_interpolates_and_extends():
    assert Link((10, 20), (1.0, 3.0)).time_s([0, 15, 200]) == pytest.approx([1, 2, 30])


def test_the_assumed_link_is_mindspores_practical_cost():
    link = Link.assumed(latency_s=3072, bytes_per_s=1)
    assert link.time_s([1, 2048, 5000]) == pytest.approx([3072, 3072, 5000 + 1024])


def test_a_lucky_timing_does_not_make_splitting_pay():
    link = Link.fitted([1e3, 1e4, 1e5, 1e6], [3e-3, 1e-3, 4e-3, 0.1])
    for size in (2e3, 2e4, 2e5, 1e6):
        assert 2 * link.time_s(size / 2) > link.time_s(size)


@pytest.mark.parametrize("seed", range(150))
def test_optimal_equals_brute_force(seed):
    graph, cost = random_case(seed, count=1 + seed % 9)
    step_s = simulate(graph, cost, Optimal().layout(graph, cost)).step_s
    assert step_s == pytest.approx(brute_force_s(graph, cost), rel=1e-9)


@pytest.mark.parametrize("seed", range(60))
def test_optimal_equals_brute_force_in_a_code(seed):
    graph, cost = random_case(seed, count=1 + seed % 9)
    choice = random.Random(-seed)
    shares = {name: choice.uniform(0.2, 1.1) for name in graph.by_name}
    s_per_byte = cost.baseline.s_per_byte * 10 ** choice.uniform(-2, 0.3)
    path = PathCost(cost.baseline, shares, s_per_byte, choice.choice((0, 0.02, 0.3)))
    code = EncodingCost(frozenset(["float32", "float16"]), shares, {"flat": path})
    cost = replace(cost, encodings={"code": code}, encoding="code")
    step_s = simulate(graph, cost, Optimal().layout(graph, cost)).step_s
    assert step_s == pytest.approx(brute_force_s(graph, cost), rel=1e-9)


@pytest.mark.parametrize("seed", range(40))
def test_optimal_with_mixed_dtypes_is_at_least_as_good_as_brute_force(seed):
    graph, cost = random_case(seed, count=9, dtypes=("float32", "float32", "bfloat16"))
    plan = Plan.priced(Optimal().layout(graph, cost), "optimal", graph, cost)
    assert plan.predicted_step_s <= brute_force_s(graph, cost) * (1 + 1e-9)


def test_alternating_dtypes_do_not_force_tiny_groups():
    graph = graph_of([1000, 1] * 20, [i / 100 for i in range(40)], ["bfloat16", "float32"] * 20)
    assert len(Optimal().layout(graph, CostModel({"flat": Link((1e6,), (1.0,))}))) == 2


@pytest.mark.parametrize("count", [200, 5000])
def test_optimal_beats_every_rule(count):
    graph, cost = random_case(count, count)
    planners = (Optimal(), EqualCompute(), TailBudget(), BySize(0.1), ByIndex([50]))
    steps_s = [
        Plan.priced(planner.layout(graph, cost), "", graph, cost).predicted_step_s
        for planner in planners
    ]
    assert steps_s[0] <= min(steps_s) * (1 + 1e-9)


def groups_along_chains(planner, *lengths):
    """MindSpore's test graph. Its group 1 is the last to be sent, and layer 1 is at the input."""
    gradients = [
        Gradient(f"{chain}.{k}", (128, 128), "float32", 16384, ready_s=65536 + (n - k + 1) * 81920)
        for chain, n in enumerate(lengths)
        for k in range(1, n + 1)
    ]
    gradients.sort(key=lambda gradient: gradient.ready_s)
    layout = planner.layout(BackwardGraph(tuple(gradients), gradients[-1].ready_s), BYTE_A_SECOND)
    number = {name: len(layout) - index for index, names in enumerate(layout) for name in names}
    return [[number[f"{c}.{k}"] for k in range(1, n + 1)] for c, n in enumerate(lengths)]


def test_equal_compute_matches_mindspore():
    expected = [[1, 2, 2, 2], [1, 1, 1, 1, 1, 2, 2, 2]]
    assert groups_along_chains(EqualCompute(groups=2, tail=0.5), 4, 8) == expected


def test_tail_budget_matches_mindspores_rule():
    planner = TailBudget(tail_s=0.1, latency_s=0.05, s_per_byte=1e-6, s_per_depth=1.5e-6)
    assert groups_along_chains(planner, 8, 8) == [[1, 1, 2, 2, 2, 3, 3, 3]] * 2


def test_equal_compute_closes_its_intervals_above():
    graph = graph_of([1] * 5, [0.0, 0.4, 0.41, 0.8, 1.0])
    assert EqualCompute(3, 0.2).layout(graph, BYTE_A_SECOND) == (("0", "1"), ("2", "3"), ("4",))


def test_a_tail_budget_that_is_used_up_takes_all_the_rest():
    graph = graph_of([5] * 4, [1.0, 2.0, 3.0, 4.0])
    assert TailBudget(tail_s=2).layout(graph, BYTE_A_SECOND) == (("0", "1", "2"), ("3",))


def test_by_size_and_by_index():
    graph = graph_of([2**19, 2**19, 1, 2**21, 1], [1.0, 2.0, 3.0, 4.0, 5.0])
    assert BySize(1).layout(graph, BYTE_A_SECOND) == (("0", "1"), ("2",), ("3",), ("4",))
    assert ByIndex([0, 2]).layout(graph, BYTE_A_SECOND) == (("0",), ("1", "2"), ("3", "4"))
    assert ByIndex([4]).layout(graph, BYTE_A_SECOND) == (("0", "1", "2", "3", "4"),)


@pytest.mark.parametrize(
    "make",
    [
        lambda: EqualCompute(groups=1),
        lambda: EqualCompute(tail=1),
        lambda: TailBudget(tail_s=0.1, latency_s=0.2),
        lambda: TailBudget(s_per_byte=0),
        lambda: BySize(float("nan")),
        lambda: BySize("25"),
        lambda: ByIndex([3, 3]),
        lambda: ByIndex([-1]),
        lambda: ByIndex(3),
    ],
)
def test_bad_planner_settings(make):
    with pytest.raises(ValueError, match="must be"):
        make()


def test_the_slowdown_follows_clear_measurements_and_ignores_noise():
    graph, layout = graph_of([10, 1], [1.0, 100.0]), (("0",), ("1",))
    prior = replace(BYTE_A_SECOND, slowdown=0.1)
    assert fit_slowdown(graph, prior, layout, 4.0, 0.01).slowdown == pytest.approx(0.4)
    assert fit_slowdown(graph, prior, layout, 40.0, 100.0).slowdown == pytest.approx(0.1)


@pytest.mark.parametrize("wire_s", [0.003, 0.03, 0.07, 0.15, 1.0])
def test_a_layout_planned_with_no_clock_is_good_on_any_link(wire_s):
    graph = graph_of([2**20] * 100, [(i + 1) / 1000 for i in range(100)])
    guess = assumed_cost("cuda", None)
    ddp_layout = BySize(25).layout(graph, guess)
    layout = safest_layout(Optimal(), graph, guess, ddp_layout)
    real = replace(guess, links={"flat": Link.assumed(30e-6, 100 * 2**20 / wire_s)})
    assert simulate(graph, real, layout).step_s <= 1.01 * simulate(graph, real, ddp_layout).step_s
