"""Hugging Face's Trainer. Needs the extra ``transformers``.

torchrun --standalone --nproc-per-node 2 examples/with_transformers.py
"""

import tempfile
from typing import Any

import torch
from transformers import Trainer, TrainingArguments

import counting
from torch_arfuse.integrations.transformers import FusionCallback


def new_trainer(folder: str, **settings: Any) -> Any:
    arguments = TrainingArguments(
        folder,
        max_steps=42,
        per_device_train_batch_size=2,
        learning_rate=1e-3,
        use_cpu=not torch.cuda.is_available(),
        disable_tqdm=True,
        **settings,
    )
    return Trainer(counting.model(), arguments, train_dataset=counting.dataset())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        trainer = new_trainer(folder)
        trainer.add_callback(callback := FusionCallback(trainer))  # the one added line
        trainer.train()
    if callback.fusion and trainer.is_world_process_zero():
        callback.fusion.report()
