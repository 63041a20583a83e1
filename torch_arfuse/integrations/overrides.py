"""Replacing a method of one object, where a trainer offers no hook."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def overridden(target: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute on ``target`` for the body, and then put back what it had."""
    own = vars(target)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        own.pop(name, None)
        own.update(before)
