"""Accelerate. Needs the extra ``accelerate``, and transformers for the model.

torchrun --standalone --nproc-per-node 2 examples/with_accelerate.py
"""

from typing import Any

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

import counting
import torch_arfuse as arfuse


def train(accelerator: Accelerator, fuse: bool = True) -> Any:
    model = counting.model()
    optimizer = torch.optim.AdamW(model.parameters())
    batches: Any = DataLoader(counting.dataset(), batch_size=1)
    model, optimizer, batches = accelerator.prepare(model, optimizer, batches)
    if fuse:
        arfuse.attach(model)  # the one added line
    for batch in batches:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch).loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    return model


if __name__ == "__main__":
    accelerator = Accelerator(cpu=not torch.cuda.is_available(), gradient_accumulation_steps=2)
    model = train(accelerator)
    if accelerator.is_main_process:
        model.fusion.report()
    accelerator.end_training()
