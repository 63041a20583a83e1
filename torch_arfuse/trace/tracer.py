"""Building the backward graph of a live model from its first step."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from ..planning import BackwardGraph, Gradient
from .capture import Capture
from .order import observed_graph


class Tracer:
    """Follows the forwards up to the first synchronised backward. It never raises, and is local."""

    def __init__(self, module: nn.Module, gradients: Sequence[Gradient], device_type: str) -> None:
        self._module, self._gradients, self._device_type = module, gradients, device_type
        self._capture: Capture | None = None
        self._traced: BackwardGraph | None = None
        self._untraced_because = ""

    def before_forward(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if self._traced is None and not self._untraced_because:
            try:
                self._capture = Capture(args, kwargs)
            except Exception as error:
                self._untraced_because = type(error).__name__

    def after_forward(self, output: object) -> None:
        capture, self._capture = self._capture, None
        if capture is not None:
            try:
                self._traced = capture.graph(self._module, self._gradients)
            except Exception as error:
                self._untraced_because = type(error).__name__

    def graph(self, order: Sequence[str]) -> BackwardGraph:
        """Return the graph. ``order`` names the gradients as the backward has produced them."""
        because = self._untraced_because or "this rank ran no forward"
        return self._traced or observed_graph(self._gradients, order, self._device_type, because)

    def close(self) -> None:
        """Let go of the step, whether or not it has ended."""
        self._capture = None
