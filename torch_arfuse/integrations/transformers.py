"""Hugging Face's Trainer: ``trainer.add_callback(FusionCallback(trainer))``."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from transformers import Trainer, TrainerCallback

from ..compat import uncompiled
from ..config import Config
from ..ddp import attach
from ..fusion import Fusion
from ..log import logger
from ..sharded import ShardedOptimizer
from .overrides import overridden


class FusionCallback(TrainerCallback):  # type: ignore[misc]
    """Attaches to the DDP that the Trainer builds when training begins.

    With ``shard_optimizer=True``, the optimizer that the Trainer builds is a ``ShardedOptimizer``,
    to which ``elementwise`` and ``overlap`` are passed. One that the Trainer is given works too.
    """

    def __init__(
        self,
        trainer: Trainer,
        config: Config | None = None,
        *,
        shard_optimizer: bool = False,
        elementwise: bool = False,
        overlap: bool = False,
    ) -> None:
        if isinstance(uncompiled(trainer.model), DistributedDataParallel):
            raise TypeError(
                "the Trainer would wrap this DDP a second time: give it the module itself, as in "
                "Trainer(model=ddp.module)"
            )
        self._sharding = {"elementwise": elementwise, "overlap": overlap}
        for name, value in self._sharding.items():
            if value and not shard_optimizer:
                raise ValueError(f"{name}=True is a setting of shard_optimizer=True: pass both")
        self._trainer = trainer
        self._config = config
        self._shard_optimizer = shard_optimizer
        self.fusion: Fusion | None = None
        """None until training begins, and if the Trainer does not use DDP."""
        # No callback runs at these three points.
        for owner, name, method in (
            (trainer, "create_optimizer", self._create_optimizer),
            (trainer, "_save_optimizer_and_scheduler", self._save_optimizer),
            (trainer.accelerator, "clip_grad_norm_", self._clip_grad_norm),
        ):
            setattr(owner, name, functools.partial(method, getattr(owner, name)))

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._attach()
        trainer, sharded = self._trainer, self._sharded
        if sharded and sharded.model is not uncompiled(trainer.model_wrapped):
            raise RuntimeError(
                "the Trainer does not call the FusedDDP that its ShardedOptimizer was given. Let "
                "it build both: FusionCallback(trainer, shard_optimizer=True)."
            )
        if self._shard_optimizer and not sharded and trainer.args.world_size > 1:
            raise RuntimeError(
                "shard_optimizer=True needs the Trainer to use DDP and to build the optimizer. "
                "Choose that with TrainingArguments(optim=...) or optimizer_cls_and_kwargs, in "
                "place of optimizers=."
            )

    @property
    def _sharded(self) -> ShardedOptimizer | None:
        optimizer = self._trainer.optimizer
        while isinstance(optimizer, AcceleratedOptimizer):
            optimizer = optimizer.optimizer
        return optimizer if isinstance(optimizer, ShardedOptimizer) else None

    def _attach(self) -> None:
        model = uncompiled(self._trainer.model_wrapped)
        if not isinstance(model, DistributedDataParallel):
            logger.info("torch_arfuse: the Trainer is not using DDP, so there is nothing to fuse")
            self.fusion = None
        elif isinstance(fusion := getattr(model, "fusion", None), Fusion) and (
            fusion is self.fusion or (fusion.active and not fusion.is_provisional) or self._sharded
        ):
            self.fusion = fusion  # from a first train(), or from before the optimizer was built
        else:
            self.fusion = attach(model, self._config)

    def _create_optimizer(self, create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Put the DDP in place before the optimizer. The Trainer leaves a wrapped model alone."""
        trainer, accelerator = self._trainer, self._trainer.accelerator
        unwrapped = trainer.model_wrapped is trainer.model
        if sharded := self._sharded:
            if unwrapped and sharded.model.module is trainer.model:
                # This mode adds mixed precision and compilation, and no second DDP. Evaluation
                # calls the bare module, which must not keep the mark that rules out a later DDP.
                with overridden(trainer.model, "_is_accelerate_prepared", False):
                    accelerator.prepare_model(trainer.model, evaluation_mode=True)
                wrapped = accelerator.prepare_model(sharded.model, evaluation_mode=True)
                trainer.model_wrapped = wrapped
            return create(*args, **kwargs)
        uses_ddp = accelerator.distributed_type.name.startswith("MULTI_")
        if not (self._shard_optimizer and uses_ddp and trainer.optimizer is None):
            return create(*args, **kwargs)
        if unwrapped:
            trainer.model_wrapped = accelerator.prepare(trainer._wrap_model(trainer.model))
        self._attach()
        kind, settings = trainer.optimizer_cls_and_kwargs or trainer.get_optimizer_cls_and_kwargs(
            trainer.args, trainer.model
        )
        sharded_kind = _sharded_class(trainer.model_wrapped, kind, self._sharding)
        with overridden(trainer, "optimizer_cls_and_kwargs", (sharded_kind, dict(settings))):
            return create(*args, **kwargs)

    def _save_optimizer(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Gather the state on every rank, for the one rank that the Trainer saves on."""
        if not (sharded := self._sharded):
            return save(*args, **kwargs)
        whole = sharded.full_state_dict()
        with overridden(sharded, "state_dict", lambda: whole):
            return save(*args, **kwargs)

    def _clip_grad_norm(
        self,
        clip: Callable[..., Any],
        parameters: Iterable[Tensor],
        max_norm: float,
        norm_type: float = 2,
    ) -> Any:
        if not (sharded := self._sharded):
            return clip(parameters, max_norm, norm_type)
        self._trainer.accelerator.unscale_gradients()
        return sharded.clip_grad_norm_(max_norm, norm_type, parameters=parameters)


def _sharded_class(model: Module, kind: Any, settings: dict[str, bool]) -> type[ShardedOptimizer]:
    """Return a class that is built as ``kind`` is. The Trainer takes no other callable for one."""
    if not (isinstance(kind, type) and issubclass(kind, Optimizer)):
        raise TypeError(f"shard_optimizer=True needs an optimizer class, and {kind} is a factory")

    class Sharded(ShardedOptimizer):
        def __init__(self, params: Iterable[Any], **defaults: Any) -> None:
            super().__init__(model, kind, params, **settings, **defaults)

    return Sharded
