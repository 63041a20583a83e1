"""``deploy``, and the module that it returns."""

import contextlib
import gc
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import fx, nn
from torch.nn.parallel import DistributedDataParallel

from ..comm.peers import Peers
from ..compat import not_compiled
from ..compat.modules import deploy_fault
from ..config import Config
from ..ddp import require_process_group
from ..fusion import Fusion
from .agreement import DeployError
from .alias import Alias
from .deployment import Deployment
from .info import DeployInfo
from .registry import AXES

_live: weakref.WeakSet["Deployed"] = weakref.WeakSet()


@not_compiled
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
    obstacle = _obstacle(model, cut)
    everyone = peers.unanimous(repr(cut), DeployError(obstacle) if obstacle else None, DeployError)
    for rank, their_cut in enumerate(everyone):
        if their_cut != everyone[0]:
            raise DeployError(f"ranks 0 and {rank} deploy by different cuts")
    return Deployed(model, cut, peers, config)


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
    return deploy_fault()


class Deployed(Alias):
    """Made by ``deploy``. Its attributes are those of ``.module``, the original model."""

    _state: Deployment

    def __init__(self, model: nn.Module, cut: str, peers: Peers, config: Config | None) -> None:
        super().__init__(model)
        vars(self)["_state"] = Deployment(model, cut, peers, config)
        _live.add(self)

    @property
    def info(self) -> DeployInfo:
        """What the latest call did."""
        return self._state.calls.info

    @property
    def graph(self) -> fx.Graph:
        """The operators that the latest call ran on its inputs, and on what came from them."""
        return self._state.calls.graph

    @property
    def fusion(self) -> Fusion | None:
        return self._state.gradients.fusion if self._state.gradients else None

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._state.call(args, kwargs) if self in _live else self.module(*args, **kwargs)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self._state.syncs = self._state.syncs, False
        try:
            yield
        finally:
            self._state.syncs = before

    def close(self) -> None:
        """From now on run the plain model. Call it on every rank, or not at all."""
        if self in _live:
            _live.discard(self)
            self._state.close()

    def train(self, mode: bool = True) -> "Deployed":
        self.module.train(mode)
        vars(self)["training"] = mode
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.load_state_dict(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["module"], name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_ours = name in vars(self) or hasattr(type(self), name)
        if is_ours:
            super().__setattr__(name, value)
        if name == "training" or not is_ours:
            setattr(self.module, name, value)
