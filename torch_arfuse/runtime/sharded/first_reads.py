"""Watching one forward, to learn when it first reads each weight."""

import math
from collections.abc import Mapping, Sequence
from functools import partial

from torch import Tensor, nn

from ...trace import Clock, Mark
from . import weight_guard


class FirstReads:
    def __init__(
        self, weights: Mapping[str, Tensor], owners: Mapping[str, Sequence[nn.Module]], clock: Clock
    ) -> None:
        self._weights = weights
        self._clock = clock
        self._reads: dict[str, Mark] = {}
        for name, weight in weights.items():
            if weight_guard.can_guard(weight, owners[name]):
                weight_guard.guard(weight, owners[name], partial(self._on_read, name))
        self._start = clock.mark()
        self.end: Mark = None

    def stop(self) -> None:
        self.end = self._clock.mark()
        for weight in self._weights.values():
            weight_guard.lift(weight)

    def forward_s(self) -> float:
        return self._clock.between_s(self._start, self.end)

    def read_s(self, name: str) -> float:
        """Minus infinity for a weight that no guard saw: it may have been read at any time."""
        if name not in self._reads:
            return -math.inf
        return self._clock.between_s(self._start, self._reads[name])

    def _on_read(self, name: str) -> None:
        self._reads[name] = self._clock.mark()
        weight_guard.lift(self._weights[name])
