"""Keeping the caller's modes out of ShardedOptimizer."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from .. import compat

_P = ParamSpec("_P")
_R = TypeVar("_R")


def in_default_modes(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Run ``function`` uncompiled, without autograd, and outside ``inference_mode``.

    Its views and state outlive the call, and an inference tensor could not be updated later.
    """

    @functools.wraps(function)
    def run(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        with torch.inference_mode(False), torch.no_grad():
            return function(*args, **kwargs)

    return compat.not_compiled(run)
