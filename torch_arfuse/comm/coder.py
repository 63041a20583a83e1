"""Sending the chunks of one transfer in a code, step after step.

Gloo takes a message that is shorter than the buffer for it, so on the CPU each is sent as long as
it is. NCCL needs each length on the host before the data exists. There a message has a capacity,
learnt from earlier steps, and the chunk's hops work on a copy. The ranks then agree on the device
how much they needed. If anything did not fit, the chunk stays as it was, and is sent again plain.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from .. import kernels
from ..encodings import Code
from .groups import Communicator
from .pipeline import Hops, Wait
from .wire import Messages, Wire

Operation = Callable[[Tensor, int, Messages], Hops]

_STEPS_BETWEEN_CHECKS = 16
_REST_STEPS = 64
_HEADROOM = 1.03
_DECAY = 0.99  # of a capacity that was more than enough, in each step
_SPARE_BYTES = 512
_OWN, _SUMS, _FAILED = range(3)


class _Written(Messages):
    """The messages of one chunk."""

    def __init__(self, code: Code, capacities: Sequence[float] | None) -> None:
        self._code, self._capacities = code, capacities
        self.needs: tuple[list[float | Tensor], ...] = [], [], []
        """The sizes of the messages as shares of their values', and signs of failure."""

    def write(self, values: Tensor, are_sums: bool) -> Tensor:
        message = self.room_for(values, are_sums, False)
        if not len(values):
            return message
        size_bytes = self._code.encode(values, message)
        self.needs[are_sums].append((size_bytes - _SPARE_BYTES / 2) / values.nbytes)
        if values.is_cpu:
            return message[:size_bytes]
        self.needs[_FAILED].append(size_bytes > len(message))
        return message

    def room_for(self, values: Tensor, are_sums: bool, add: bool) -> Tensor:
        size_bytes = self._code.most_bytes(values) if len(values) else 0
        if self._capacities:
            learnt_bytes = int(self._capacities[are_sums] * values.nbytes) + _SPARE_BYTES
            size_bytes = min(size_bytes, learnt_bytes // 16 * 16)
        return values.new_empty(size_bytes, dtype=torch.uint8)

    def read(self, message: Tensor, values: Tensor, add: bool) -> None:
        if len(values) and (damaged := self._code.decode(message, values, add)) is not None:
            self.needs[_FAILED].append(damaged != 0)

    def most_needed(self, device: torch.device) -> Tensor:
        most = torch.zeros(len(self.needs), device=device)
        for place, needs in zip(most, self.needs, strict=True):
            if tensors := [need.float() for need in needs if isinstance(need, Tensor)]:
                torch.amax(torch.stack(tensors), 0, out=place)
            place.clamp_(min=max((n for n in needs if not isinstance(n, Tensor)), default=0))
        return most


@dataclass
class Outcome:
    """What the ranks have agreed about one chunk."""

    size_bytes: int
    needs: Tensor | None = None
    """The largest ``_Written.most_needed`` of any rank, once the chunk has ended."""
    read: Sequence[float] = ()


class Coder:
    """Every rank makes the same calls, and learns only from what all ranks have agreed on."""

    def __init__(self, code: Code, everyone: Communicator, break_even: float) -> None:
        """Above a share of ``break_even`` of the values' bytes, the code is not worth its time."""
        self._code, self._everyone, self._break_even = code, everyone, break_even
        self._capacities: dict[int, list[float]] = {}
        self._steps = self._rest_steps = 0

    def takes_next_step(self, dtype: torch.dtype) -> bool:
        if self._rest_steps:
            self._rest_steps -= 1
            return False
        self._steps += 1
        return dtype in self._code.dtypes

    def compares(self, device: torch.device) -> bool:
        """Say whether the ranks compare the sizes of their messages in this step."""
        return device.type == "cuda" or self._steps % _STEPS_BETWEEN_CHECKS == 1

    def send(
        self, operation: Operation, chunk: Tensor, factor: float, index: int, outcome: Outcome
    ) -> Callable[[int], Hops]:
        """Return what starts the hops of chunk number ``index``, given their tag."""
        messages = _Written(self._code, self._capacities.get(index))
        compares = self.compares(chunk.device)

        def on_cpu(tag: int) -> Hops:
            for row in chunk if chunk.ndim > 1 else [chunk]:
                kernels.scale_(row, factor)
            yield from operation(chunk, tag, messages)
            if compares:
                rows = messages.most_needed(chunk.device).repeat(self._everyone.size, 1)
                yield from Wire(self._everyone, tag).all_gather(rows.unbind())
                outcome.needs = rows.amax(0)

        def on_gpu(tag: int) -> Hops:
            copy = torch.mul(chunk, factor, out=chunk.new_empty(chunk.shape))
            yield from operation(copy, tag, messages)
            outcome.needs = needs = messages.most_needed(chunk.device)
            yield self._everyone.all_reduce(needs, torch.distributed.ReduceOp.MAX)
            torch.where(needs[_FAILED] > 0, chunk, copy, out=chunk)

        return on_cpu if chunk.is_cpu else on_gpu

    def learn(self, outcomes: Sequence[Outcome], on_gpu: bool) -> list[int]:
        """Take in a step's outcomes, and return the numbers of the chunks that did not fit."""
        sent_bytes = 0.0
        for index, outcome in enumerate(outcomes):
            shares = outcome.read[:_FAILED]
            if on_gpu:
                before = self._capacities.get(index, (0.0, 0.0))
                shares = [
                    max(n * _HEADROOM, b * _DECAY) for n, b in zip(shares, before, strict=True)
                ]
                self._capacities[index] = shares
            used = [share for share in shares if share] or [0.0]
            sent_bytes += outcome.size_bytes * sum(used) / len(used)
        if sent_bytes > self._break_even * sum(outcome.size_bytes for outcome in outcomes):
            self._steps, self._rest_steps, self._capacities = 0, _REST_STEPS, {}
        return [index for index, outcome in enumerate(outcomes) if outcome.read[_FAILED]]


class Outcomes:
    """Brings the outcomes of all of a step's chunks to the host at once, with one wait."""

    def __init__(self) -> None:
        self._unread: list[tuple[Wait, Sequence[Outcome]]] = []

    def add(self, wait: Wait, outcomes: Sequence[Outcome]) -> None:
        self._unread.append((wait, outcomes))

    def read(self) -> None:
        unread, self._unread = self._unread, []
        for wait, _ in unread:
            wait()
        if known := [outcome for _, outcomes in unread for outcome in outcomes]:
            rows = torch.stack([cast(Tensor, outcome.needs) for outcome in known]).tolist()
            for outcome, row in zip(known, rows, strict=True):
                outcome.read = row
