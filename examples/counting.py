"""The task that the trainer examples share: a tiny GPT-2 learns to count upwards."""

from typing import Any

import torch
from transformers import GPT2Config, GPT2LMHeadModel


def model() -> Any:
    torch.manual_seed(0)
    sizes = {"vocab_size": 4096, "n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 16}
    module = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False))
    module.loss_type = "ForCausalLM"
    return module


def dataset() -> Any:
    rows = (torch.arange(start, start + 8) for start in range(200))
    return [{"input_ids": row, "labels": row} for row in rows]
