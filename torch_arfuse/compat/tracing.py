"""Fake tensors, module hooks and torch.compile."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar
from unittest import mock

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeCopyMode, FakeTensorMode
from torch.nn.parallel.distributed import _find_tensors
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

_F = TypeVar("_F", bound=Callable[..., Any])

MODULE_HOOK_TABLES = (
    "_forward_pre_hooks",
    "_forward_hooks",
    "_backward_pre_hooks",
    "_backward_hooks",
)


def find_tensors(output: object) -> list[Tensor]:
    """Return the tensors that DDP sees in a model's output."""
    return list(_find_tensors(output))


def fake_tensor_mode() -> FakeTensorMode:
    """Make a mode that runs no real kernel, and raises if an extension asks for an address."""
    from torch._functorch import config

    with config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
        mode: FakeTensorMode = FakeTensorMode(
            allow_non_fake_inputs=True, allow_fallback_kernels=False
        )
    return mode


def not_compiled(function: _F) -> _F:
    """Hide ``function`` and all that it calls from torch.compile."""
    return torch._disable_dynamo(function)  # type: ignore[return-value]


def isolated(function: _F) -> _F:
    """Keep torch.compile, autocast and autograd's modes around the caller out of ``function``."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with torch.inference_mode(False), torch.no_grad(), torch._C._DisableAutocast():
            return function(*args, **kwargs)

    return not_compiled(call)  # type: ignore[return-value]


@contextlib.contextmanager
def compiled_code_runs_eagerly() -> Iterator[None]:
    with (
        torch.compiler.set_stance("force_eager"),
        torch._dynamo.config.patch(error_on_nested_fx_trace=False),
    ):
        yield


def checkpoints_are_not_reentrant() -> contextlib.AbstractContextManager[Any]:
    """Turn reentrant checkpoints into the other kind, whose operators the autograd graph shows."""

    def apply(function: Callable[..., Any], _: bool, *args: Any) -> Any:
        return checkpoint.checkpoint(function, *args, use_reentrant=False)

    return mock.patch.object(checkpoint.CheckpointFunction, "apply", apply)


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """Return the module that ``torch.compile(module)`` calls, and any other module as it is.

    Accelerate's regional compilation sets ``_orig_mod`` too, but on a copy that never calls it.
    """
    while (inner := getattr(module, "_modules", {}).get("_orig_mod")) is not None:
        module = inner
    return module


def anything_was_compiled() -> bool:
    return bool(getattr(sys.modules.get("torch._dynamo.convert_frame"), "FRAME_COUNTER", 0))


def label(name: str) -> contextlib.AbstractContextManager[Any]:
    """Name our work in torch.profiler, at next to no cost when that is off."""
    if torch.autograd._profiler_enabled():
        return torch.profiler.record_function(f"arfuse::{name}")
    return contextlib.nullcontext()
