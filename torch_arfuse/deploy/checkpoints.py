"""Reentrant activation checkpointing on proxies.

It hides the parameters that it uses from the autograd graph, and DDP must know them when backward
starts. The non-reentrant kind gives the same gradients, so on proxies that runs in its place.
"""

import functools
from typing import Any

from torch.utils import checkpoint

from .proxy import proxies_in, tensors_in


@functools.cache
def redirect_reentrant_checkpoints() -> None:
    original = checkpoint.CheckpointFunction.apply

    def apply(kind: Any, function: Any, preserve_rng_state: bool, *args: Any) -> Any:
        if kind is not checkpoint.CheckpointFunction:
            inherited: Any = super(checkpoint.CheckpointFunction, kind)
            return inherited.apply(function, preserve_rng_state, *args)
        if not (proxies_in(args) and any(tensor.requires_grad for tensor in tensors_in(args))):
            return original(function, preserve_rng_state, *args)
        with checkpoint.set_checkpoint_early_stop(False):
            return checkpoint.checkpoint(
                function, *args, use_reentrant=False, preserve_rng_state=preserve_rng_state
            )

    checkpoint.CheckpointFunction.apply = classmethod(apply)  # type: ignore[assignment, method-assign]
