"""Averaging the parameters' gradients of a deployed model, with a FusedDDP.

DDP expects one backward after each forward, through that forward's outputs. One process has no
such rule. So DDP runs every forward under ``no_sync``, and is told at the start of each backward
which gradients are to come.
"""

import weakref
from collections.abc import Callable, Iterator
from functools import partial
from itertools import compress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import compat
from ..comm.peers import Peers
from ..compat.autograd import trainable
from ..compat.ending import after_queued_callbacks
from ..compat.modules import has_reading_hooks
from ..config import Config
from ..ddp import FusedDDP
from ..weak import weakly
from .agreement import DeployError
from .alias import Alias


class _Runner(Alias):
    def __init__(self, model: nn.Module, run: Callable[..., Any]) -> None:
        super().__init__(model)
        self._run = run
        self.outputs: list[Any] = []

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        self.outputs.append(self._run(*args, **kwargs))
        return self.outputs[-1]


class _SharesDDP(FusedDDP):
    _same_graph_on_every_rank = True


class Gradients:
    """For the parameters that are trainable when it is made."""

    def __init__(
        self, model: nn.Module, run: Callable[..., Any], peers: Peers, config: Config | None
    ) -> None:
        self._runner, self._peers, self._config = _Runner(model, run), peers, config
        self._start()
        self.parameters = {n: p for n, p in model.named_parameters() if p.requires_grad}
        self._accumulators = {n: compat.accumulator(p) for n, p in self.parameters.items()}
        self._written_in: dict[str, int] = {}
        mark_written = compat.not_compiled(weakly(self._mark_written))
        self._handles = [
            node.register_prehook(partial(mark_written, name))
            for name, node in self._accumulators.items()
        ]
        self._latest_syncs = self._owes_sync = False

    @property
    def failed(self) -> bool:
        """Whether a backward has raised while DDP was averaging its gradients."""
        # A backward that is still running, around this code, still holds its callback.
        return any(not (compat.in_backward() and end()) for end in self._unfinished.values())

    def recover(self) -> None:
        """Replace the DDP, whose reducer is stuck in the middle of a step. A collective."""
        weights = self.parameters.values()
        has_views = self.fusion.config.bucket_views
        if has_views and self._peers.count(any(p.grad is not None for p in weights)):
            raise DeployError(
                "a backward has raised, and with bucket_views that leaves the gradients partly "
                "averaged. Call zero_grad() with set_to_none=True, and then call the model again"
            )
        with torch.inference_mode(False), trainable(weights):
            self._stop()
            self.average_existing()
            self._start()

    @torch.no_grad()
    def average_existing(self) -> None:
        """Average what a failed backward or ``no_sync`` has left, which a new DDP knows nothing of.

        Averaging a gradient twice does no harm. A collective.
        """
        weights, peers = self.parameters.values(), self._peers
        for weight in compress(weights, peers.max([p.grad is not None for p in weights])):
            mean = torch.zeros_like(weight) if weight.grad is None else weight.grad / peers.size
            mean = mean if mean.is_sparse else mean.contiguous()
            dist.all_reduce(mean, group=peers.group)
            weight.grad = mean if weight.grad is None else weight.grad.copy_(mean)

    def forward(self, syncs: bool, args: Any, kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            self._latest_syncs = syncs
            self._owes_sync |= syncs
        with self._ddp.no_sync():
            self._ddp(*args, **kwargs)
        # DDP returns a copy whose backward needs that DDP, and it may be replaced before then.
        return self._runner.outputs.pop()

    def watched(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the parameters whose gradients the user would see before they are averaged."""
        for name, parameter in self.parameters.items():
            captured = compat.in_backward() and compat.is_captured(self._accumulators[name])
            if captured or has_reading_hooks(parameter):
                yield name, parameter

    def expect(self) -> None:
        """Have DDP average the gradients of the backward that is running."""
        if not (self._latest_syncs or self._owes_sync):
            return
        # A gradient that is there already is averaged as that of an unused parameter.
        coming = [
            self.parameters[name]
            for name, node in self._accumulators.items()
            if compat.will_run(node) and self._written_in.get(name) != compat.backward_id()
        ]
        if not coming:
            return
        with torch.enable_grad(), trainable(coming):
            outputs = [parameter.view_as(parameter) for parameter in coming]
        self._owes_sync = False
        end = partial(self._unfinished.pop, compat.backward_id())
        self._unfinished[compat.backward_id()] = weakref.ref(end)
        after_queued_callbacks(end)
        self.fusion.expect_backward(outputs)

    def close(self) -> None:
        self._stop()
        for handle in self._handles:
            handle.remove()

    def _start(self) -> None:
        self._ddp = _SharesDDP(
            self._runner,
            process_group=self._peers.group,
            init_sync=False,
            find_unused_parameters=True,  # as one process allows
            config=self._config,
            **compat.NO_BUFFER_SYNC,
        )
        self.fusion = self._ddp.fusion
        self._unfinished: dict[int, Callable[[], object]] = {}
        """For each backward that DDP is averaging, a weak reference to its last callback."""

    def _stop(self) -> None:
        self.fusion.close()
        compat.remove_reducer_hooks(self._ddp)

    def _mark_written(self, name: str, grads: object) -> None:
        self._written_in[name] = compat.backward_id()
