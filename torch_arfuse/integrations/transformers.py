"""Hugging Face's Trainer: ``trainer.add_callback(FusionCallback(trainer))``."""

from typing import Any

from torch.nn.parallel import DistributedDataParallel
from transformers import Trainer, TrainerCallback

from ..compat import uncompiled
from ..config import Config
from ..ddp import attach
from ..runtime import Fusion
from ..runtime.log import logger


class FusionCallback(TrainerCallback):  # type: ignore[misc]
    """Attaches to the DDP that the Trainer builds when training begins."""

    def __init__(self, trainer: Trainer, config: Config | None = None) -> None:
        self._trainer = trainer
        self._config = config
        self.fusion: Fusion | None = None
        """None until training begins, and if the Trainer does not use DDP."""

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        model = uncompiled(self._trainer.model_wrapped)
        if not isinstance(model, DistributedDataParallel):
            logger.info("torch_arfuse: the Trainer is not using DDP, so there is nothing to fuse")
            self.fusion = None
        elif isinstance(fusion := getattr(model, "fusion", None), Fusion) and fusion.active:
            self.fusion = fusion  # a second train()
        else:
            self.fusion = attach(model, self._config)
