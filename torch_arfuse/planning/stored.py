"""What our file formats share: versioned JSON, written atomically, with checked fields."""

import json
import os
import uuid
from pathlib import Path
from typing import Any

NUMBER = (int, float)


class FormatError(ValueError):
    """Says what is wrong with a file. The reader adds which file it is."""


def write_text(path: str | os.PathLike[str], text: str) -> None:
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


def read_bytes(path: str | os.PathLike[str], limit_bytes: int) -> bytes:
    try:
        with open(path, "rb") as file:
            content = file.read(limit_bytes + 1)
    except OSError as error:
        raise FormatError(error.strerror or str(error)) from None
    if len(content) > limit_bytes:
        raise FormatError(f"it is larger than the limit of {limit_bytes >> 20} MiB")
    return content


def parsed(content: str | bytes) -> object:
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"it is not valid JSON ({error})") from None


def versioned(data: object, kind: str, name: str, newest: int) -> dict[str, Any]:
    if not isinstance(data, dict) or data.get("format") != name:
        raise FormatError(f'it is not a {kind}: it lacks "format": "{name}"')
    if not 1 <= (version := field(data, "version", int)) <= newest:
        raise FormatError(
            f"it has format version {version}, and this release reads up to version {newest}; "
            "upgrade torch_arfuse"
        )
    return data


def checked(value: Any, key: str, *kinds: type) -> Any:
    if type(value) not in kinds:
        raise FormatError(
            f'"{key}" holds {value!r:.60} in place of a value of type {kinds[0].__name__}'
        )
    return value


def field(data: dict[str, Any], key: str, *kinds: type) -> Any:
    if key not in data:
        raise FormatError(f'"{key}" is missing')
    return checked(data[key], key, *kinds)


def items(data: dict[str, Any], key: str, *kinds: type) -> tuple[Any, ...]:
    return tuple(checked(item, key, *kinds) for item in field(data, key, list))


def mapping(data: dict[str, Any], key: str, *kinds: type) -> dict[str, Any]:
    return {name: checked(item, key, *kinds) for name, item in field(data, key, dict).items()}
