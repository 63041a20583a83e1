"""What the distributed benchmarks share: the job, and a model that takes training steps."""

import os
import platform
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from shared_gpu import share_gpu
from torch_arfuse.cli.probe import start_job as join_job
from workloads import Batch


def start_job(share_gpus: bool = False) -> torch.device:
    """With ``share_gpus``, ranks take turns on too few GPUs, so a step's time means nothing."""
    if share_gpus and 0 < (gpus := torch.cuda.device_count()) < int(os.environ["LOCAL_WORLD_SIZE"]):
        rank = int(os.environ["LOCAL_RANK"])
        share_gpu(rank)
        os.environ.update(LOCAL_RANK=str(rank % gpus), LOCAL_WORLD_SIZE=str(gpus))
    return join_job()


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


def bytes_sent() -> int:
    """Read the counter of the interface that Gloo has been told to use, or return 0."""
    interface = os.environ.get("GLOO_SOCKET_IFNAME")
    return (
        int(Path(f"/sys/class/net/{interface}/statistics/tx_bytes").read_text()) if interface else 0
    )


class Timed(ABC):
    device: torch.device

    @abstractmethod
    def step(self) -> None: ...

    def drain(self) -> None:  # noqa: B027
        """Wait for what the last step left in flight."""

    def time_s(self, steps: int, lead_in: bool = False) -> float:
        """Per step, on the slowest rank, with all ranks starting together.

        After a lead-in step, work that a step hands on to the next one is counted exactly once.
        """
        self._slowest(0.0)
        if lead_in:
            self.step()
        start_s = self._now_s()
        for _ in range(steps):
            self.step()
        time_s = self._now_s() - start_s
        self.drain()
        return self._slowest(time_s) / steps

    def _now_s(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        return time.perf_counter()

    def _slowest(self, time_s: float) -> float:
        tensor = torch.tensor(time_s, device=self.device)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.item()


@dataclass(frozen=True)
class Recipe:
    """How a step is computed."""

    precision: str = "bf16"
    """Autocast to ``bf16`` or ``fp16``, plain ``fp32``, or a ``bf16-model``."""
    micro_batches: int = 1

    def cast(self, module: nn.Module) -> nn.Module:
        return module.bfloat16() if self.precision == "bf16-model" else module


PRECISIONS = ("bf16", "fp16", "fp32", "bf16-model")
_FP16_LOSS_SCALE = 1024.0


@dataclass
class Trainer(Timed):
    model: nn.Module
    optimizer: torch.optim.Optimizer
    draw: Callable[[], Batch]
    device: torch.device
    recipe: Recipe = Recipe()

    def backward(self) -> None:
        precision = self.recipe.precision
        batch = {name: tensor.to(self.device) for name, tensor in self.draw().items()}
        if precision == "bf16-model":
            batch = {n: t.bfloat16() if t.is_floating_point() else t for n, t in batch.items()}
        dtype = torch.float16 if precision == "fp16" else torch.bfloat16
        with torch.autocast(self.device.type, dtype, enabled=precision in ("bf16", "fp16")):
            loss = self.model(**batch)["loss"]
        (loss * _FP16_LOSS_SCALE if precision == "fp16" else loss).backward()

    def step(self) -> None:
        for _ in range(self.recipe.micro_batches - 1):
            with getattr(self.model, "no_sync", nullcontext)():
                self.backward()
        self.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def drain(self) -> None:
        self.model.state_dict()

    def warm_up(self) -> None:
        fusion = getattr(self.model, "fusion", None)
        while fusion and not fusion.settled:
            self.step()
        for _ in range(12 if self.device.type == "cuda" else 2):  # DDP times its first ten
            self.step()
        self.drain()

    def state_bytes(self) -> int:
        """Of the optimizer, on this rank."""
        optimizer = getattr(self.optimizer, "optim", self.optimizer)  # ZeRO's local one
        values = [value for state in optimizer.state.values() for value in state.values()]
        return sum((v.to_local() if isinstance(v, DTensor) else v).nbytes for v in values)
