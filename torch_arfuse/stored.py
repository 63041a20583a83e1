"""Reading and writing the user's files: plans, link profiles, topologies and reports."""

import contextlib
import json
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

_JSON_START = re.compile(r'\{\s*"')
_MOST_BROKEN_OBJECTS = 100  # each costs a pass over the text, to number its line


class _Header(msgspec.Struct):
    version: int


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """Write the file atomically, and make its folder if need be."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():  # such as /dev/stdout, which must not be replaced
        target.write_text(text, "utf-8")
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with scratch.open("x", encoding="utf-8") as file:
            print(text, file=file, flush=True)
            os.fsync(file.fileno())
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


@contextlib.contextmanager
def reading(
    path: str | os.PathLike[str], kind: str, error_type: type[Exception], limit_mb: int = 64
) -> Iterator[str]:
    """Yield the file's text. If reading or parsing it fails, raise an error that names the file."""
    try:
        with open(path, "rb") as file:
            content = file.read(limit_mb * 2**20 + 1)
        if len(content) > limit_mb * 2**20:
            raise ValueError(f"it is larger than the limit of {limit_mb} MiB")
        yield content.decode(json.detect_encoding(content), errors="replace")
    except (OSError, ValueError, OverflowError, msgspec.ValidationError) as error:
        cause = getattr(error, "strerror", None) or error
        raise error_type(f"cannot load the {kind} {os.fspath(path)}: {cause}") from None


def json_objects(text: str) -> Iterator[dict[str, Any]]:
    """Yield the whole JSON objects that lie among prompts, fences and other commands' output."""
    at = broken = 0
    while broken < _MOST_BROKEN_OBJECTS and (start := _JSON_START.search(text, at)):
        try:
            data, at = json.JSONDecoder().raw_decode(text, start.start())
            yield data
        except (ValueError, RecursionError) as error:
            at, broken = max(start.end(), getattr(error, "pos", 0)), broken + 1


def parse_json(text: str) -> Any:
    """Return the object that this package wrote. With none, return the first, or say its fault."""
    ours = [data for data in json_objects(text) if "torch_arfuse" in str(data.get("format"))]
    if any(data != ours[0] for data in ours[1:]):
        raise ValueError("it holds several saved files that differ; keep one")
    if ours:
        return ours[0]
    try:
        start = _JSON_START.search(text)
        return json.JSONDecoder().raw_decode(text, start.start())[0] if start else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON ({error})") from None


def check_range(name: str, value: float, least: float, most: float) -> None:
    """Raise ValueError unless the number is in this range, which NaN never is."""
    if not least <= value <= most:
        raise ValueError(f"{name} must be between {least:g} and {most:g}, not {value!s:.24}")


def versioned(data: Any, kind: str, format_name: str, newest: int) -> dict[str, Any]:
    """Return parsed JSON, after checking that it has this format in a version that we can read."""
    if not isinstance(data, dict) or data.get("format") != format_name:
        raise ValueError(f'it is not a {kind}: it lacks "format": "{format_name}"')
    if not 1 <= (version := msgspec.convert(data, _Header).version) <= newest:
        raise ValueError(
            f"it has format version {version}, and this release reads up to version {newest}; "
            "upgrade torch_arfuse"
        )
    return data
