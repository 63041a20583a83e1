"""The wire time of the bytes that must move, as one more contender."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn

from harness import Timed
from workloads import Batch

_MESSAGE_ELEMENTS = 2**22


@dataclass
class WireAlone(Timed):
    """Allreduces as much as a step has to, back to back."""

    buffer: Tensor
    device: torch.device
    beside: Timed | None = None
    """Compute that runs meanwhile and waits for nothing, to show what the transport takes of it."""

    @classmethod
    def of(cls, module: nn.Module, batch: Batch, device: torch.device) -> "WireAlone":
        """A table's untouched rows need not move, and a touched one goes to each other rank."""
        module(**{name: tensor.to(device) for name, tensor in batch.items()})["loss"].backward()
        tables = {m.weight for m in module.modules() if isinstance(m, nn.Embedding)}
        elements = torch.zeros((), dtype=torch.float64, device=device)
        for parameter in module.parameters():
            share = 1.0
            if parameter in tables and parameter.grad is not None:
                touched = parameter.grad.any(1).float().mean().item()
                share = min(1.0, touched * dist.get_world_size() / 2)
            elements += share * parameter.numel()
        module.zero_grad()
        dist.all_reduce(elements, dist.ReduceOp.MAX)
        return cls(torch.zeros(int(elements), device=device), device)

    def step(self) -> None:
        messages = self.buffer.split(_MESSAGE_ELEMENTS)
        works = [dist.all_reduce(message, async_op=True) for message in messages]
        if self.beside:
            self.beside.step()
        for work in works:
            work.wait()
