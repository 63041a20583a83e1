"""Callbacks for holders that the garbage collector cannot see into: reducers and autograd nodes."""

import weakref
from collections.abc import Callable
from typing import Any


def weakly(method: Callable[..., Any]) -> Callable[..., Any]:
    """Calls ``method`` for as long as something else keeps its object alive."""
    reference = weakref.WeakMethod(method)

    def call(*arguments: Any) -> Any:
        return None if (alive := reference()) is None else alive(*arguments)

    return call
