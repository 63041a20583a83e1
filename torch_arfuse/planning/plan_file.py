"""Plans as versioned JSON. docs/plans.md describes the format."""

import json
import os
import uuid
from dataclasses import asdict
from pathlib import Path
from typing import Any

from .plan import Group, Parameter, Plan, PlanError

FORMAT = "torch_arfuse.plan"
VERSION = 2
MAX_BYTES = 64 * 2**20

_NUMBER = (int, float)


def to_json(plan: Plan) -> dict[str, Any]:
    return {"format": FORMAT, "version": VERSION, **asdict(plan)}


def from_json(data: object) -> Plan:
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise PlanError(f'it is not a plan: it lacks "format": "{FORMAT}"')
    if not 1 <= (version := _field(data, "version", int)) <= VERSION:
        raise PlanError(
            f"it has format version {version}, and this release reads versions 1 to {VERSION}; "
            "upgrade torch_arfuse"
        )
    return Plan(
        groups=tuple(
            Group(
                _items(group, "params", str),
                _field(group, "route", str),
                _checked(group.get("dense_part_before"), "dense_part_before", (int, type(None))),
            )
            for group in _items(data, "groups", dict)
        ),
        parameters={
            name: Parameter(
                _items(entry, "shape", int),
                _field(entry, "dtype", str),
                _field(entry, "size_bytes", int),
            )
            for name, entry in _mapping(data, "parameters", dict).items()
        },
        planner=_field(data, "planner", str),
        predicted_step_s=_field(data, "predicted_step_s", *_NUMBER, type(None)),
        baselines=_mapping(data, "baselines", *_NUMBER),
        traced=_field(data, "traced", bool),
        measured=_field(data, "measured", bool),
        notes=_items(data, "notes", str),
    )


def write(plan: Plan, path: str | os.PathLike[str]) -> None:
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with scratch.open("x", encoding="utf-8") as file:
            print(json.dumps(to_json(plan), indent=2), file=file, flush=True)
            os.fsync(file.fileno())
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


def read(path: str | os.PathLike[str]) -> Plan:
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise PlanError(f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
        return from_json(json.loads(content))
    except PlanError as error:
        cause = str(error)
    except OSError as error:
        cause = error.strerror or str(error)
    except (ValueError, RecursionError) as error:
        cause = f"it is not valid JSON ({error})"
    raise PlanError(f"cannot load the plan {os.fspath(path)}: {cause}")


def _checked(value: Any, key: str, kinds: tuple[type, ...]) -> Any:
    if type(value) not in kinds:
        raise PlanError(
            f'"{key}" holds {value!r:.60} in place of a value of type {kinds[0].__name__}'
        )
    return value


def _field(data: dict[str, Any], key: str, *kinds: type) -> Any:
    if key not in data:
        raise PlanError(f'"{key}" is missing')
    return _checked(data[key], key, kinds)


def _items(data: dict[str, Any], key: str, *kinds: type) -> tuple[Any, ...]:
    return tuple(_checked(item, key, kinds) for item in _field(data, key, list))


def _mapping(data: dict[str, Any], key: str, *kinds: type) -> dict[str, Any]:
    return {name: _checked(item, key, kinds) for name, item in _field(data, key, dict).items()}
