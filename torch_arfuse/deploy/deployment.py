"""The state behind a deployed model, from one call and one backward to the next."""

import zlib
from itertools import compress
from typing import Any

import torch
from torch import nn

from .. import compat
from ..comm.peers import Peers
from ..compat.modules import has_reading_hooks
from ..config import Config
from ..weak import weakly
from .agreement import take_rank_0s, take_rank_0s_generators
from .calls import Calls
from .gradients import Gradients

_SAME_MODEL = "the ranks deploy different models, or have changed their parameters differently"
_SAME_FAILURE = "the previous backward raised on only some ranks: call the model again"


class Deployment:
    """Ties a model's calls to the averaging of its gradients."""

    def __init__(self, model: nn.Module, cut: str, peers: Peers, config: Config | None) -> None:
        self._model, self._peers, self._config = model, peers, config
        self._hook = compat.not_compiled(weakly(self._before_backward))
        self.calls = Calls(model, cut, peers)
        self.calls.comm.before_partial_gradients = self._hook
        self.gradients: Gradients | None = None
        self.syncs = True
        self._parameters: list[tuple[nn.Parameter, torch.dtype]] | None = None
        self._backward_id = -1
        self._follow_parameters()

    @compat.not_compiled
    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._follow_parameters()
        if self.gradients is None:
            return self.calls.run(*args, **kwargs)
        self._prepare(self.gradients)
        output = self.gradients.forward(self.syncs, args, kwargs)
        for node in {tensor.grad_fn for tensor in compat.find_tensors(output)}:
            if node:
                node.register_prehook(self._hook)
        return output

    def close(self) -> None:
        if self.gradients:
            self.gradients.close()
        self.calls.close()

    def _follow_parameters(self) -> None:
        """Take rank 0's weights, and average their gradients, at first and after any change."""
        now, dispatcher = [(p, p.dtype) for p in self._model.parameters()], self.calls.dispatcher
        changed = (
            self._parameters is None
            or [(id(p), d) for p, d in now] != [(id(p), d) for p, d in self._parameters]
            or any(p.requires_grad and id(p) not in dispatcher.reduced for p, _ in now)
        )
        state = [*self._model.parameters(), *self._model.buffers()] if changed else []
        shapes = [(tuple(tensor.shape), tensor.dtype, tensor.requires_grad) for tensor in state]
        self.calls.agreement.restart()
        self.calls.agreement.check({_SAME_MODEL: _summary(shapes) if changed else "no change"})
        if not changed:
            return
        with torch.inference_mode(False):
            if self.gradients:
                self.gradients.close()
                self.gradients.average_existing()
            take_rank_0s(state, self._peers)
            dispatcher.reduced = {id(p) for p, _ in now if p.requires_grad}
            dispatcher.partial &= dispatcher.reduced
            self._parameters, self.gradients = now, None
            if dispatcher.reduced:
                self.gradients = Gradients(self._model, self.calls.run, self._peers, self._config)

    def _prepare(self, gradients: Gradients) -> None:
        """Act on what any rank knows: that a backward has raised, or that a weight has a hook."""
        weights = gradients.parameters.values()
        has_failed, *hooked = self._peers.max([gradients.failed, *map(has_reading_hooks, weights)])
        self.calls.dispatcher.hooked = set(map(id, compress(weights, hooked)))
        if has_failed:
            gradients.recover()

    def _before_backward(self, grads: object = None) -> None:
        if self.gradients is None or self._backward_id == compat.backward_id():
            return
        self._backward_id = compat.backward_id()
        partial = self.calls.dispatcher.partial
        name = next((name for name, p in self.gradients.watched() if id(p) in partial), None)
        has_failed = self.gradients.failed
        self.calls.agreement.refuse(
            f"torch.autograd.grad, or a hook that was registered after the first call, would see "
            f"only this rank's part of the gradient of {name}. Call backward(), and read or change "
            ".grad after it"
            if name
            else "",
            {_SAME_FAILURE: str(has_failed)},
        )
        if has_failed:
            self.gradients.recover()
        take_rank_0s_generators(self._peers)
        self.gradients.expect()


def _summary(shapes: list[Any]) -> str:
    return f"{len(shapes)} tensors (checksum {zlib.crc32(repr(shapes).encode()):x})"
