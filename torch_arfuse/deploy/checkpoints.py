"""Reentrant activation checkpointing on proxies.

It hides the parameters that it uses from the autograd graph, and DDP must know them when backward
starts. The non-reentrant kind gives the same gradients, so on proxies that runs in its place.
``Function.apply`` asks no tensor subclass, so it has to be replaced while a model runs.
"""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any
from unittest import mock

from torch.utils import checkpoint

from ..compat.subclasses import saved_tensors_hook
from .proxy import handler_of, proxies_in, tensors_in

_lock = threading.RLock()
_users: set[int] = set()
_patch = contextlib.ExitStack()


@contextlib.contextmanager
def non_reentrant_checkpoints() -> Iterator[None]:
    _redirect_for(call := object())
    try:
        yield
    finally:
        stop_redirecting(id(call))


def stop_redirecting(user_id: int) -> None:
    with _lock:
        _users.discard(user_id)
        if not _users:
            _patch.close()


def _redirect_for(user: object) -> None:
    with _lock:
        is_first = not _users
        _users.add(id(user))
        if is_first:
            _patch.enter_context(mock.patch.object(checkpoint.CheckpointFunction, "apply", _apply))


@classmethod  # type: ignore[misc]
def _apply(kind: Any, *args: Any) -> Any:
    is_ours = kind is checkpoint.CheckpointFunction and proxies_in(args)
    if not (is_ours and any(tensor.requires_grad for tensor in tensors_in(args))):
        inherited: Any = super(checkpoint.CheckpointFunction, kind)
        return inherited.apply(*args)
    handler = handler_of(args, {})
    if saved_tensors_hook() and id(handler) not in _users:
        # A checkpoint around this one comes here again in backward, after the call has ended.
        _redirect_for(handler)
        weakref.finalize(handler, stop_redirecting, id(handler))
    function, preserve_rng_state, *inputs = args
    with checkpoint.set_checkpoint_early_stop(False):
        return checkpoint.checkpoint(
            function, *inputs, use_reentrant=False, preserve_rng_state=preserve_rng_state
        )
