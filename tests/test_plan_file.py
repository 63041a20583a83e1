import json
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

from torch_arfuse.planning import Group, Parameter, Plan, PlanError, plan_file

VERSION_1 = Path(__file__).parent / "data" / "plan_v1.json"
PLAN = Plan(
    groups=(Group(("head.bias", "head.weight")), Group(("stém.weight",))),
    parameters={
        "head.bias": Parameter((2,), "float32", 8),
        "head.weight": Parameter((2, 3), "float32", 24),
        "stém.weight": Parameter((3, 4), "bfloat16", 24),
    },
    planner="optimal",
    predicted_step_s=0.25,
    baselines={"ddp": 0.3},
    traced=True,
    measured=True,
    notes=("a note",),
)
VERSION_2 = VERSION_1.with_name("plan_v2.json")


def test_format_version_2_opens_whole():
    groups = (PLAN.groups[0], Group(("stém.weight",), "rows", dense_part_before=0))
    assert Plan.load(VERSION_2) == replace(PLAN, groups=groups)


def test_format_version_1_opens_whole():
    assert Plan.load(VERSION_1) == PLAN


def test_round_trip(tmp_path):
    PLAN.save(path := tmp_path / "new folder" / "plan.json")
    assert Plan.load(path) == PLAN and list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_plan_saved_by_a_windows_editor(tmp_path, encoding):
    path = tmp_path / "plan.json"
    path.write_text(VERSION_1.read_text("utf-8"), encoding, newline="\r\n")
    assert Plan.load(path) == PLAN


def test_a_failed_save_leaves_the_old_file(tmp_path):
    (path := tmp_path / "plan.json").write_text("old")
    with mock.patch("os.fsync", side_effect=OSError("disk full")), pytest.raises(OSError):
        PLAN.save(path)
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda plan: plan.pop("format"), "not a plan"),
        (lambda plan: plan.update(version=4), "version 4.*upgrade"),
        (lambda plan: plan.pop("groups"), '"groups" is missing'),
        (lambda plan: plan["groups"][0].update(params="head.bias"), "type list"),
        (lambda plan: plan["groups"][0]["params"].pop(), "'head.weight' is in no group"),
        (lambda plan: plan["groups"].append(plan["groups"][1]), "more than once"),
        (lambda plan: plan["groups"][1]["params"].append("new"), "'new' has no shape"),
        (lambda plan: plan["groups"].append({"params": [], "route": "flat"}), "group 2 is empty"),
        (lambda plan: plan["parameters"]["head.bias"].update(dtype="float64"), "mixes"),
        (lambda plan: plan.update(predicted_step_s="fast"), "predicted_step_s"),
        (lambda plan: plan["groups"][0].update(route="rows"), "for one table"),
        (lambda plan: plan["groups"][1].update(dense_part_before=2), "a group from 0 to 1"),
        (lambda plan: plan["groups"][0].update(dense_part_before=0), "must be null"),
    ],
)
def test_a_damaged_plan(tmp_path, damage, message):
    damage(data := json.loads(VERSION_2.read_bytes()))
    (path := tmp_path / "plan.json").write_text(json.dumps(data))
    with pytest.raises(PlanError, match=rf"plan\.json: .*{message}"):
        Plan.load(path)


@pytest.mark.parametrize(
    "content", [b"", b"[]", b"\x80\x02}q", b"[" * 10**5, b'{"format": '], ids=len
)
def test_a_file_that_is_no_plan(tmp_path, content):
    (path := tmp_path / "plan.json").write_bytes(content)
    with pytest.raises(PlanError, match=r"not valid JSON|not a plan"):
        Plan.load(path)


def test_a_huge_file_is_refused(tmp_path):
    with open(path := tmp_path / "checkpoint.pt", "wb") as file:
        file.truncate(100 * plan_file.MAX_BYTES)
    with pytest.raises(PlanError, match="limit of 64 MiB"):
        Plan.load(path)


def test_printing():
    lines = str(PLAN).splitlines()
    assert "250.0 ms" in lines[0] and "1.200x" in lines[0] and "a note" in lines[0]
    assert lines[2].endswith("head.bias .. head.weight") and len(lines) == 4
