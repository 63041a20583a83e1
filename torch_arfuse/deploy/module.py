"""``deploy``, and the module that it returns."""

import contextlib
import copy
import gc
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .. import compat
from ..config import Config
from ..ddp import FusedDDP, require_process_group
from ..runtime import Fusion
from ..runtime.peers import Peers
from ..runtime.weak import weakly
from .capture import DeployError
from .info import DeployInfo
from .interpreter import output_of
from .programs import Programs
from .registry import AXES

_live: weakref.WeakSet["Deployed"] = weakref.WeakSet()


def deploy(
    model: nn.Module,
    cut: str = "auto",
    group: dist.ProcessGroup | None = None,
    config: Config | None = None,
) -> "Deployed":
    """Cut ``model`` across the ranks, which all call the result with the same whole input.

    Call it on every rank. ``config`` is for the fusion that reduces the parameters' gradients.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"deploy needs a torch.nn.Module, not a {type(model).__name__}")
    require_process_group(group)
    state = [*model.parameters(), *model.buffers()]
    parent: Any = group or dist.group.WORLD
    peers = Peers(parent, state[0].device if state else _default_device(parent))
    everyone = peers.gather([repr(cut), _obstacle(model, cut), [list(t.shape) for t in state]])
    for rank, (their_cut, obstacle, shapes) in enumerate(everyone):
        if obstacle:
            raise DeployError(obstacle)
        if [their_cut, shapes] != everyone[0][::2]:
            raise DeployError(f"ranks 0 and {rank} deploy different models, or by different cuts")
    for tensor in state:
        dist.broadcast(value := tensor.detach().contiguous(), group=parent, group_src=0)
        tensor.detach().copy_(value)
    return Deployed(model, Programs(model, cut, peers), parent, config)


def _default_device(group: dist.ProcessGroup) -> torch.device:
    if "cpu:" in dist.get_backend_config(group):
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


def _obstacle(model: nn.Module, cut: object) -> str:
    def is_deployed() -> bool:
        return any(inner is deployed.module for inner in model.modules() for deployed in _live)

    if cut not in ("auto", *AXES):
        return f"cut must be 'auto', 'batch' or 'height', not {cut!r}"
    if any(isinstance(inner, DistributedDataParallel) for inner in model.modules()):
        return "deploy takes the plain module, and reduces its gradients itself: leave DDP out"
    if is_deployed():
        gc.collect()  # perhaps its wrapper has been dropped
    if is_deployed() or any(isinstance(inner, Deployed) for inner in model.modules()):
        return "this model is already deployed; close() that first, or deploy a copy"
    return ""


class _Alias(nn.Module):
    """Has the model's own parameters, buffers and children, under their own names."""

    module: nn.Module

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        vars(self).update({table: vars(model)[table] for table in compat.MODULE_TABLES})
        vars(self)["module"] = model
        self.training = model.training

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        """A copy is the plain model: deploying takes all ranks, and copying may take just one."""
        return copy.deepcopy(self.module, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return copy.copy, (self.module,)


class _Shares(_Alias):
    """What DDP wraps."""

    def __init__(self, model: nn.Module, programs: Programs) -> None:
        super().__init__(model)
        self._programs = programs
        self.before_backward: Callable[[list[Tensor]], None] | None = None

    @compat.not_compiled
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        forward, tensors = self._programs.run(args, kwargs)
        if self.before_backward and (roots := [t for t in tensors if t.grad_fn]):
            handles = [root.flatten()[:0].clone() for root in roots]
            marked = iter(_Exit.apply(lambda call=self.before_backward: call(handles), *roots))
            tensors = [next(marked) if tensor.grad_fn else tensor for tensor in tensors]
        return output_of(forward, tensors)


class _SharesDDP(FusedDDP):
    _same_graph_on_every_rank = True


class _Exit(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, callback: Callable[[], None], *roots: Tensor) -> tuple[Tensor, ...]:
        ctx.callback = callback
        ctx.set_materialize_grads(False)
        return tuple(root.clone() for root in roots)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.callback()
        return None, *grads


class Deployed(_Alias):
    """Made by ``deploy``. ``.module`` is the original model."""

    def __init__(
        self, model: nn.Module, programs: Programs, group: dist.ProcessGroup, config: Config | None
    ) -> None:
        super().__init__(model)
        self._programs = programs
        shares, ddp = _Shares(model, programs), None
        if any(parameter.requires_grad for parameter in model.parameters()):
            ddp = _SharesDDP(
                shares,
                process_group=group,
                init_sync=False,
                find_unused_parameters=True,  # as one process allows
                config=config,
                **compat.NO_BUFFER_SYNC,
            )
        self._inner: tuple[_Shares, FusedDDP | None] | None = shares, ddp
        self._reduced = {id(p) for p in model.parameters() if p.requires_grad}
        self.fusion: Fusion | None = ddp.fusion if ddp else None
        _live.add(self)

    @property
    def info(self) -> DeployInfo:
        """Of the latest call."""
        return self._programs.info

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._inner is None:
            return self.module(*args, **kwargs)
        shares, ddp = self._inner
        if any(p.requires_grad and id(p) not in self._reduced for p in self.parameters()):
            raise DeployError(
                "a parameter became trainable after deploy: close(), and deploy again"
            )
        if ddp is None:
            return shares(*args, **kwargs)
        synchronised = ddp.require_backward_grad_sync
        shares.before_backward = weakly(ddp.fusion.expect_backward) if synchronised else None
        return ddp(*args, **kwargs)

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        ddp = self._inner and self._inner[1]
        return ddp.no_sync() if ddp else contextlib.nullcontext()

    def close(self) -> None:
        """From now on run the plain model. Call it on every rank, or not at all."""
        if self._inner and (ddp := self._inner[1]):
            ddp.fusion.close()
            compat.remove_reducer_hooks(ddp)
        self._programs.close()
        self._inner = None
        _live.discard(self)

    def train(self, mode: bool = True) -> "Deployed":
        self.module.train(mode)
        self.training = mode
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.load_state_dict(*args, **kwargs)
