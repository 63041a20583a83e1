"""Lightning: ``Trainer(strategy=FusedDDPStrategy())``."""

from typing import Any

import torch
from lightning.pytorch.strategies import DDPStrategy

from ..config import Config
from ..ddp import attach
from ..runtime import Fusion


class FusedDDPStrategy(DDPStrategy):  # type: ignore[misc]
    """Takes ``DDPStrategy``'s arguments, plus ``config``."""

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

    def configure_ddp(self) -> None:
        super().configure_ddp()
        if self.root_device.type == "cuda":
            # Lightning builds DDP on a side stream, and does not wait for rank 0's weights.
            torch.cuda.synchronize(self.root_device)
        self.fusion = attach(self.model, self._config)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "fusion": None}
