"""Lightning: ``Trainer(strategy=FusedDDPStrategy())``."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch.strategies import DDPStrategy
from torch.optim import Optimizer

from ..config import Config
from ..ddp import attach
from ..fusion import Fusion
from ..sharded import ShardedOptimizer
from .overrides import overridden


class FusedDDPStrategy(DDPStrategy):  # type: ignore[misc]
    """Runs Lightning's DDP fused. Takes ``DDPStrategy``'s arguments, plus ``config``.

    ``configure_optimizers`` may return ``ShardedOptimizer(self.trainer.model, ...)``.
    """

    def __init__(self, *args: Any, config: Config | None = None, **kwargs: Any) -> None:
        if kwargs.get("ddp_comm_hook") is not None:
            raise ValueError(
                "DDP takes one comm hook, and torch_arfuse is using it. For fp16 or bf16 "
                "compression pass config=Config(wire_dtype=...)."
            )
        super().__init__(*args, **kwargs)
        self._config = config
        self.fusion: Fusion | None = None
        """Of the latest ``fit`` in this process."""
        self._undo = contextlib.ExitStack()

    def configure_ddp(self) -> None:
        super().configure_ddp()
        if self.root_device.type == "cuda":
            # Lightning builds DDP on a side stream, and does not wait for rank 0's weights.
            torch.cuda.synchronize(self.root_device)
        self.fusion = attach(self.model, self._config)

    def setup_optimizers(self, trainer: Any) -> None:
        super().setup_optimizers(trainer)
        self._undo.close()
        if not (sharded := [o for o in self.optimizers if isinstance(o, ShardedOptimizer)]):
            return
        if any(optimizer.model is not self.model for optimizer in sharded):
            raise ValueError(
                "Lightning wraps the module itself, and this ShardedOptimizer is for another "
                "wrapper: in configure_optimizers, give it self.trainer.model"
            )
        plugin = self.precision_plugin
        for name, clip in (
            ("clip_grad_by_norm", ShardedOptimizer.clip_grad_norm_),
            ("clip_grad_by_value", ShardedOptimizer.clip_grad_value_),
        ):
            method = functools.partial(_clip, clip, getattr(plugin, name))
            self._undo.enter_context(overridden(plugin, name, method))
        for optimizer in sharded:  # teardown moves the gradients, and these cannot be read
            self._undo.callback(optimizer.zero_grad)

    def optimizer_state(self, optimizer: Optimizer) -> Any:
        """Return the state for a checkpoint. A sharded optimizer's is that of the plain one."""
        if isinstance(optimizer, ShardedOptimizer):
            return optimizer.full_state_dict()
        return super().optimizer_state(optimizer)

    def teardown(self) -> None:
        self._undo.close()
        super().teardown()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "fusion": None, "_undo": contextlib.ExitStack()}


def _clip(
    sharded: Callable[..., object], plain: Callable[..., object], optimizer: Any, clip_val: float
) -> None:
    (sharded if isinstance(optimizer, ShardedOptimizer) else plain)(optimizer, clip_val)
