"""FusedDDP and attach: the two ways in. The state lives in ``model.fusion``."""

import copyreg
import functools
from typing import Any, SupportsIndex

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from .compat import uncompiled
from .compat.ddp import is_bypassed
from .compat.hook_order import next_hook_number
from .compat.interception import InterceptedDDP, fusion_of, is_intercepted
from .config import Config
from .fusion import Fusion
from .switch import is_off


class FusedDDP(InterceptedDDP):
    """``DistributedDataParallel`` on a planned fusion of its gradients.

    Takes DDP's arguments, plus ``config``. Construct it on every rank, as you would DDP.
    """

    fusion: Fusion
    _copied_as: type = DistributedDataParallel

    def __init__(
        self, module: torch.nn.Module, *args: Any, config: Config | None = None, **kwargs: Any
    ) -> None:
        require_process_group(kwargs.get("process_group"))
        built_at = next_hook_number()
        super().__init__(module, *args, **kwargs)
        self.fusion = Fusion(self, Config() if config is None else config, built_at)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """A copy or a pickle is of the class that we came from, and needs no torch_arfuse."""
        reduced, plain = super().__reduce_ex__(2), vars(type(self)).get("_copied_as")
        if plain and reduced[0] is copyreg.__newobj__:  # type: ignore[attr-defined]
            return object.__new__, (plain,), *reduced[2:]
        return reduced


def attach(model: DistributedDataParallel, config: Config | None = None) -> Fusion:
    """Make an existing DDP a ``FusedDDP``, in place. Call it on every rank."""
    ddp = uncompiled(model)
    if not isinstance(ddp, DistributedDataParallel):
        raise TypeError(
            f"attach needs a DistributedDataParallel, not a {type(ddp).__name__}. "
            "Wrap a plain module with arfuse.FusedDDP(module)."
        )
    require_process_group(None)
    if "reducer" in vars(ddp) and is_bypassed(ddp) and not is_off():
        raise TypeError(
            "this DDP shares its reducer or its forward with a shallow copy, so a call might not "
            "go through it. Attach to the object that the training loop calls."
        )
    if (earlier := fusion_of(ddp)) and earlier.active:
        if not earlier.is_provisional:
            raise RuntimeError(
                "this model is already fused; to change that, call model.fusion.close()"
            )
        earlier.internals.follow(ddp)
        earlier.close()
    fusion = vars(ddp)["fusion"] = Fusion(ddp, Config() if config is None else config, None)
    if not is_intercepted(ddp):
        ddp.__class__ = _fused_class(type(ddp))
    return fusion


@functools.cache
def _fused_class(original: type[DistributedDataParallel]) -> type[DistributedDataParallel]:
    """Return a class in which the subclass's own methods come first, as they did."""
    if original is DistributedDataParallel:
        return FusedDDP
    return type(f"Fused{original.__name__}", (original, FusedDDP), {"_copied_as": original})


def require_process_group(group: object) -> None:
    if group is None and not dist.is_initialized():
        raise RuntimeError(
            "torch_arfuse needs a process group: launch with torchrun, and call "
            "torch.distributed.init_process_group() before wrapping the model"
        )
