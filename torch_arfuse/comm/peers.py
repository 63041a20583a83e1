"""Small control messages between the ranks. Each call is a collective, and waits for it."""

import json
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from ..compat import let_gloo_finish_before_exit


class Peers:
    """Sends tensors on the model's own device, whichever device is current."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self.group = group
        self.device = device
        self.rank = group.rank()
        self.size = group.size()
        let_gloo_finish_before_exit()

    def max(self, values: Sequence[float]) -> list[float]:
        return self._reduce(values, dist.ReduceOp.MAX)

    def count(self, counted: bool) -> int:
        return int(self._reduce([counted], dist.ReduceOp.SUM)[0])

    def broadcast(self, value: Any) -> Any:
        """Rank 0's value, as JSON carries it."""
        message = self._encode(value if self.rank == 0 else None)
        dist.broadcast(message, group=self.group, group_src=0)
        return self._decode(message)

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, as JSON carries it."""
        message = self._encode(value)
        messages = [torch.empty_like(message) for _ in range(self.size)]
        dist.all_gather(messages, message, group=self.group)
        return [self._decode(message) for message in messages]

    def unanimous(
        self, value: Any, failure: Exception | None, *kinds: type[Exception]
    ) -> list[Any]:
        """Gather every rank's value, unless some rank has failed. Then raise on every rank.

        Each raises the failure's own class if that is one of ``kinds``, and otherwise the first.
        """
        report = failure and [type(failure).__name__, str(failure)]
        values, reports = zip(*self.gather([value, report]), strict=True)
        if failed := [rank for rank, theirs in enumerate(reports) if theirs]:
            name, text = reports[failed[0]]
            where = "" if len(failed) == self.size else f"on rank {failed[0]}: "
            kind = next((kind for kind in kinds if kind.__name__ == name), kinds[0])
            raise kind(where + text) from failure
        return list(values)

    def _reduce(self, values: Sequence[float], op: Any) -> list[float]:
        tensor = torch.tensor(values, dtype=torch.float64, device=self.device)
        dist.all_reduce(tensor, op, group=self.group)
        return tensor.tolist()

    def _encode(self, value: Any) -> torch.Tensor:
        text = json.dumps(value).encode()
        padded = text.ljust(int(self.max([len(text)])[0]))
        return torch.frombuffer(bytearray(padded), dtype=torch.uint8).to(self.device)

    @staticmethod
    def _decode(message: torch.Tensor) -> Any:
        return json.loads(message.cpu().numpy().tobytes())
