"""Lightning. Needs the extra ``lightning``, and transformers for the model.

torchrun --standalone --nproc-per-node 2 examples/with_lightning.py
"""

from typing import Any

import lightning
import torch
from torch.utils.data import DataLoader

import counting
from torch_arfuse.integrations.lightning import FusedDDPStrategy


class Counter(lightning.LightningModule):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.model = counting.model()

    def training_step(self, batch: dict[str, torch.Tensor]) -> Any:
        return self.model(**batch).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def fit(module: Counter, strategy: Any, **settings: Any) -> Any:
    trainer = lightning.Trainer(
        strategy=strategy, devices=2, max_steps=42, barebones=True, **settings
    )
    trainer.fit(module, DataLoader(counting.dataset(), batch_size=1))
    return trainer


if __name__ == "__main__":
    strategy = FusedDDPStrategy()  # the one changed line: it was "ddp"
    if fit(Counter(), strategy).is_global_zero and strategy.fusion:
        strategy.fusion.report()
