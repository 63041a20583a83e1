"""Plans as versioned JSON. docs/plans.md describes the format."""

import json
import os
from dataclasses import asdict
from typing import Any

from . import stored
from .plan import Group, Parameter, Plan, PlanError
from .stored import NUMBER, checked, field, items, mapping

FORMAT = "torch_arfuse.plan"
VERSION = 3
MAX_BYTES = 64 * 2**20


def to_json(plan: Plan) -> dict[str, Any]:
    return {"format": FORMAT, "version": VERSION, **asdict(plan)}


def from_json(value: object) -> Plan:
    data = stored.versioned(value, "plan", FORMAT, VERSION)
    return Plan(
        groups=tuple(
            Group(
                items(group, "params", str),
                field(group, "route", str),
                checked(group.get("dense_part_before"), "dense_part_before", int, type(None)),
                checked(group.get("via"), "via", str, type(None)),
                checked(group.get("encoding", "raw"), "encoding", str),
            )
            for group in items(data, "groups", dict)
        ),
        parameters={
            name: Parameter(
                items(entry, "shape", int),
                field(entry, "dtype", str),
                field(entry, "size_bytes", int),
            )
            for name, entry in mapping(data, "parameters", dict).items()
        },
        planner=field(data, "planner", str),
        predicted_step_s=field(data, "predicted_step_s", *NUMBER, type(None)),
        baselines=mapping(data, "baselines", *NUMBER),
        traced=field(data, "traced", bool),
        measured=field(data, "measured", bool),
        notes=items(data, "notes", str),
    )


def write(plan: Plan, path: str | os.PathLike[str]) -> None:
    stored.write_text(path, json.dumps(to_json(plan), indent=2))


def read(path: str | os.PathLike[str]) -> Plan:
    try:
        return from_json(stored.parsed(stored.read_bytes(path, MAX_BYTES)))
    except (PlanError, stored.FormatError) as error:
        raise PlanError(f"cannot load the plan {os.fspath(path)}: {error}") from None
