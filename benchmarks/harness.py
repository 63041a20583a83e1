"""What the distributed benchmarks share: the job, and a model that takes training steps."""

import os
import platform
import re
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from workloads import Batch


def start_job() -> torch.device:
    """NCCL if every local rank has a GPU of its own, else Gloo on the CPU."""
    if torch.cuda.device_count() < int(os.environ["LOCAL_WORLD_SIZE"]):
        dist.init_process_group("gloo")
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    return device


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    name = model[1] if model else platform.machine()
    return f"{name}, {os.cpu_count()} cores, torch {torch.__version__}"


def setting(device: torch.device) -> str:
    testbed = os.environ.get("ARFUSE_TESTBED")
    where = f"an emulated network ({testbed})" if testbed else f"{dist.get_world_size()} rank(s)"
    return f"Measured on {where}: {dist.get_backend()}, {hardware(device)}"


@dataclass
class Trainer:
    model: nn.Module
    batch: Batch
    device: torch.device

    def __post_init__(self) -> None:
        # A tiny rate: learning the one batch by heart would bring denormals, which are slow.
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-7, fused=True)
        self.batch = {name: tensor.to(self.device) for name, tensor in self.batch.items()}

    def step(self) -> None:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.device.type == "cuda"):
            loss = self.model(**self.batch)["loss"]
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def warm_up(self) -> None:
        fusion = getattr(self.model, "fusion", None)
        while fusion and not fusion.settled:
            self.step()
        for _ in range(12 if self.device.type == "cuda" else 3):  # DDP times its first ten
            self.step()

    def time_s(self, steps: int) -> float:
        """Per step, on the slowest rank, with all ranks starting together."""
        self._slowest(0.0)
        start_s = time.perf_counter()
        for _ in range(steps):
            self.step()
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return self._slowest(time.perf_counter() - start_s) / steps

    def _slowest(self, time_s: float) -> float:
        tensor = torch.tensor(time_s, device=self.device)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.item()
