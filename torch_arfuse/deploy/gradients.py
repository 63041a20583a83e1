"""Averaging the parameters' gradients of a deployed model, with a FusedDDP.

DDP expects one backward after each forward, through that forward's outputs. One process has no
such rule. So DDP runs every forward under ``no_sync``, and is told at the start of each backward
which gradients are to come.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import compat
from ..config import Config
from ..ddp import FusedDDP
from ..weak import weakly
from .alias import Alias


class _Runner(Alias):
    def __init__(self, model: nn.Module, run: Callable[..., Any]) -> None:
        super().__init__(model)
        self._run = run

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(*args, **kwargs)


class _SharesDDP(FusedDDP):
    _same_graph_on_every_rank = True


class Gradients:
    """For the parameters that are trainable when it is made."""

    def __init__(
        self,
        model: nn.Module,
        run: Callable[..., Any],
        group: dist.ProcessGroup,
        config: Config | None,
    ) -> None:
        self._ddp = _SharesDDP(
            _Runner(model, run),
            process_group=group,
            init_sync=False,
            find_unused_parameters=True,  # as one process allows
            config=config,
            **compat.NO_BUFFER_SYNC,
        )
        self.fusion = self._ddp.fusion
        self.parameters = {n: p for n, p in model.named_parameters() if p.requires_grad}
        self._accumulators = {n: compat.accumulator(p) for n, p in self.parameters.items()}
        self._written_in: dict[str, int] = {}
        self._handles = [
            node.register_prehook(partial(weakly(self._mark_written), name))
            for name, node in self._accumulators.items()
        ]
        self._latest_syncs = self._owes_sync = False

    def forward(self, syncs: bool, args: Any, kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            self._latest_syncs = syncs
            self._owes_sync |= syncs
        with self._ddp.no_sync():
            return self._ddp(*args, **kwargs)

    def watched(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the parameters whose gradients the user would see before they are averaged."""
        for name, parameter in self.parameters.items():
            captured = compat.in_backward() and compat.is_captured(self._accumulators[name])
            if captured or compat.has_foreign_hooks(parameter):
                yield name, parameter

    def expect(self) -> None:
        """Have DDP average the gradients of the backward that is running."""
        if not (self._latest_syncs or self._owes_sync):
            return
        with torch.enable_grad():
            # A gradient that is there already is averaged as that of an unused parameter.
            coming = [
                self.parameters[name].view_as(self.parameters[name])
                for name, node in self._accumulators.items()
                if compat.will_run(node) and self._written_in.get(name) != compat.backward_id()
            ]
        if coming:
            self._owes_sync = False
            self.fusion.expect_backward(coming)

    def close(self) -> None:
        self.fusion.close()
        compat.remove_reducer_hooks(self._ddp)
        for handle in self._handles:
            handle.remove()

    def _mark_written(self, name: str, grads: object) -> None:
        self._written_in[name] = compat.backward_id()
