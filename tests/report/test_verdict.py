"""An honest sentence for every way of settling, and what follows it."""

import math
from dataclasses import replace
from unittest import mock

import pytest
import torch
from rich.cells import cell_len

import torch_arfuse as arfuse
from language import Language, slow_link, tokens
from ranks import on_ranks
from torch_arfuse.lifecycle.trial import Trial
from torch_arfuse.planning import BackwardGraph, CostModel, Gradient, Link, Optimal
from torch_arfuse.planning.choice import Problem
from torch_arfuse.planning.schedule import Schedule, Span
from torch_arfuse.report import tables
from torch_arfuse.report.settling import Settling
from torch_arfuse.report.verdict import measured_verdict
from trainers import Trainers
from twins import SMALL_GROUPS, TINY_BUCKETS, loss_of, mlp, settle

MIB = 2**20
STAYS = " Running as stock DDP."


def step_with(exposed_s):
    return Schedule((Span(0, "", 0.0, 0.0, 0.5, 38 * MIB),), 0.5 - exposed_s, 0.5, 0.5)


@pytest.mark.parametrize(
    ("trial", "exposed_s", "expected"),
    [
        (
            Trial(8, 0.443, 0.01, 0.974),
            0.0,
            "1.8x stock DDP: 974 -> 531 ms a step, sending 38.0 MiB in place of 102.",
        ),
        (
            Trial(8, -0.012, 0.001, 0.974),
            0.0,
            "No gain: the best plan found was 12.0 ms slower than stock DDP, which takes 974 ms "
            "a step." + STAYS,
        ),
        (
            Trial(24, 0.003, 0.004, 0.974),
            0.0,
            "No gain beyond the noise: the best plan found was 3.00 +/- 4.00 ms faster than stock "
            "DDP, which takes 974 ms a step." + STAYS,
        ),
        (
            Trial(24, 0.0, math.inf, -math.inf),
            0.0,
            "No gain was shown over stock DDP, because the trial's steps could not be timed."
            + STAYS,
        ),
        (
            None,
            0.012,
            "No gain on this link: exposed communication is 1% of the 1000 ms step." + STAYS,
        ),
        (
            None,
            0.45,
            "No faster plan was found, although exposed communication is 45% of the 1000 ms step."
            + STAYS,
        ),
    ],
)
def test_the_verdict_says_what_was_measured(trial, exposed_s, expected):
    step = step_with(exposed_s)
    assert measured_verdict(Settling(trial=trial), False, step, 38 * MIB, 102 * MIB) == expected


def verdict_of(model):
    return model.fusion.report(quiet=True).verdict


@pytest.mark.parametrize("saved_s", [1.0, -1.0])
@on_ranks(2)
def test_after_a_trial_no_timeline_is_shown_twice(saved_s):
    with slow_link(1e-3), mock.patch.object(Trial, "of", return_value=Trial(8, saved_s, 0.0, 2.0)):
        settle(model := arfuse.FusedDDP(mlp(), **TINY_BUCKETS))
    shown = tables.schedules(model.fusion.report(quiet=True))
    assert len(set(shown.values())) == len(shown) == (4 if saved_s > 0 else 2)
    won, lost = "2.0x stock DDP: 2000 -> 1000 ms a step.", "No gain: the best plan found was 1000"
    assert verdict_of(model).startswith(won if saved_s > 0 else lost)
    model.fusion.replan()
    assert verdict_of(model) == "Still planning. Nothing was compared with stock DDP."


@on_ranks(2)
def test_a_trial_whose_other_side_is_not_stock_ddp_says_so():
    with slow_link(1e-3), mock.patch.object(Trial, "of", return_value=Trial(8, 1.0, 0.0, 2.0)):
        config = arfuse.Config(wire_dtype="bf16")
        settle(model := arfuse.FusedDDP(mlp(), config=config, **TINY_BUCKETS))
        trainers = Trainers(mlp(), ddp=TINY_BUCKETS)
        trainers.train(25)
    for fused, extra in ((model, "wire_dtype=bfloat16"), (trainers.fused, "ShardedOptimizer")):
        assert verdict_of(fused) == (
            f"2.0x DDP's layout with {extra}: 2000 -> 1000 ms a step. Stock DDP was not timed."
        )


@pytest.mark.parametrize("how", ["planner=", "route='rows'", "packing=True", "deterministic"])
@on_ranks(2)
def test_a_plan_that_was_not_compared_claims_no_gain(how):
    torch.use_deterministic_algorithms(how == "deterministic")
    config = {
        "planner=": SMALL_GROUPS,
        "route='rows'": arfuse.Config(route="rows"),
        "packing=True": arfuse.Config(packing=True),
    }.get(how)
    model = arfuse.FusedDDP(Language(tied=False), config=config)
    while not model.fusion.settled:
        loss_of(model(tokens())).backward()
    verdict = verdict_of(model)
    assert (
        how in verdict
        and ". Nothing was compared with stock DDP." in verdict
        and " -> " not in verdict
    )
    model.fusion.close()
    assert verdict_of(model) == "Running as stock DDP, because the fusion was closed."


@on_ranks(1)
def test_one_rank_sends_nothing_and_gets_no_advice():
    settle(model := arfuse.FusedDDP(mlp()))
    report = model.fusion.report(quiet=True)
    assert "There is one rank, so nothing is sent." in report.verdict and not report.advice


@on_ranks(2)
def test_a_failure_of_planning_is_not_called_a_fast_link():
    with mock.patch.object(Problem, "choose", side_effect=ValueError("no")):
        settle(model := arfuse.FusedDDP(mlp()))
    assert verdict_of(model).startswith("Planning kept DDP's layout: planning failed (ValueError")


def forecast(bytes_per_s, name="w"):
    gradients = tuple(
        Gradient(f"{name}.{i}", (MIB,), "float32", 4 * MIB, ready_s=0.01 * (i + 1))
        for i in range(60)
    )
    graph = BackwardGraph(gradients, backward_s=0.6, forward_s=0.3, outside_s=0.3)
    cost = CostModel({"flat": Link.assumed(1e-5, bytes_per_s)})
    problem = Problem(Optimal(), graph, cost, (tuple(g.name for g in gradients),), True)
    return arfuse.Report(problem.described(problem.choose())), problem


def test_a_report_of_predictions_says_so_and_advises_only_gains():
    slow, fast = (report.priced(problem) for report, problem in map(forecast, (1e8, 1e12)))
    assert slow.verdict.startswith("Predicted, not measured: 1.2")
    assert fast.verdict.startswith("Predicted, not measured: no gain")
    assert slow.advice[0].saved_s > 0 and "wire_dtype" in str(slow)
    (only,) = fast.advice
    assert only.text.startswith("ShardedOptimizer would save memory, but no time.")


@pytest.mark.parametrize("name", ["model.encoder.layer." * 8, "层" * 90])
def test_the_text_fits_80_columns(name):
    report, problem = forecast(1e8, name)
    problem = replace(problem, planner=arfuse.BySize(8), notes=[f"{name} goes dense"])
    report = arfuse.Report(problem.described(problem.choose())).priced(problem)
    text = str(replace(report, recorded={0: [report.predicted]}))
    assert max(map(cell_len, text.splitlines())) <= 80 and "more; the page" in text
