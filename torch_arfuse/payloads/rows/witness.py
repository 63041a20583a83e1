"""Knowing a gradient's rows without reading it, so that the host never waits for backward.

The indices of each look-up are copied to the host when forward ends. They are the answer only if
nothing else adds to the gradient, and a use of the weight in the loss is in no graph that we see.
So the first part of the gradient is stamped with an unlikely version. Autograd adds each later
part to it in place, which counts up by one. Any other version at the end means that something
else took part, and then every row counts.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import Node

from ... import compat, kernels
from ...weak import weakly
from .finder import Finder, Grads
from .masks import Mask

_STAMP = 0x2AF05E00

_Index = Callable[[], Tensor]
"""Returns row numbers or a mask, in host memory."""


@dataclass
class _Backward:
    """What has been seen of one backward."""

    task: int
    kept: tuple[int, int] | None
    """The fingerprint of the ``.grad`` that the base or ``rows`` accounts for."""
    rows: list[_Index] = field(default_factory=list)
    parts: int = 0
    accumulated: bool = False
    doubt: str = ""


class Witness(Finder):
    def __init__(self, weight: Tensor, tied: bool) -> None:
        super().__init__(weight, tied)
        self._backward: _Backward | None = None
        before = self.accumulator.register_prehook(weakly(self._on_accumulate))
        after = self.accumulator.register_hook(lambda *_: None)  # to see who else has one
        self._handles = before, after
        for handle in self._handles:
            weakref.finalize(self, handle.remove)

    @property
    def _keeps_parts(self) -> bool:
        """Never: the stamp shows only what autograd adds in place."""
        return False

    @property
    def needs_graph(self) -> bool:
        return not self.idle

    def after_forward(self, roots: Sequence[Node], users: Sequence[Node]) -> None:
        super().after_forward(roots, users)
        for node in roots:
            node.register_prehook(weakly(self._on_start))

    def take_base(self) -> Tensor | None:
        base, self._base = super().take_base(), None  # never compared, so not kept
        return base

    def _fix_base(self) -> None:
        if seen := self._backward:
            if seen.accumulated and self._base is not None:
                seen.doubt = "its dense part came late"  # and is about to be counted twice
            seen.kept = self._fingerprint()
        super()._fix_base()

    def _changed(self, gradient: Tensor) -> Mask:
        seen, self._backward = self._current(), None
        self.blind_because = seen.doubt if seen else "backward did not pass the model's outputs"
        if seen and not seen.accumulated and seen.kept != self._fingerprint():
            self.blind_because = "its .grad was changed during backward"
        if seen is None or self.blind_because:
            return np.ones(len(gradient), np.bool_)
        mask = np.zeros(len(gradient), np.bool_)
        for index in seen.rows:
            mask[index().numpy()] = True
        return mask

    def _current(self) -> _Backward | None:
        seen = self._backward
        return seen if seen and seen.task == compat.backward_id() else None

    def _fingerprint(self) -> tuple[int, int] | None:
        kept = self.weight.grad
        return None if kept is None else compat.identity_and_version(kept)

    @compat.not_compiled
    def _on_start(self, _: Grads) -> None:
        if self._current() or self.idle or not self._is_reduced_backward():
            return
        self._backward = seen = _Backward(compat.backward_id(), self._fingerprint())
        if self._base_fixed or self._base is not None:
            seen.doubt = "an earlier backward did not finish"
        elif (kept := self.weight.grad) is not None and not self.tied:
            seen.rows.append(_to_host(kernels.changed_rows(compat.plain(kept).to_dense())))

    def _watch(self, node: Node) -> None:
        indices = compat.lookup_indices(node)
        index = None if indices is None else _to_host(indices.flatten())
        hooks: list[Callable[[], int]] = []
        known = index is not None or not compat.is_lookup(node)
        on_part = partial(weakly(self._on_part), self._outlets(node), index, known, hooks)
        hooks.append(compat.hook_counter(node.register_hook(on_part)))
        super()._watch(node)

    @compat.not_compiled
    def _on_part(
        self,
        outlets: list[int],
        index: _Index | None,
        known: bool,
        hooks: list[Callable[[], int]],
        grads: Grads,
        _: Grads,
    ) -> Grads | None:
        outlets = [outlet for outlet in outlets if grads[outlet] is not None]
        if not (seen := self._current()) or seen.doubt or not outlets:
            return None
        if torch.is_grad_enabled():
            seen.doubt = "backward creates a graph"
        elif not known:
            seen.doubt = "its look-up is checkpointed or offloaded"
        elif hooks[0]() > 1 + (self.tied and index is None):
            seen.doubt = "a hook sees its gradient"
        elif index is not None:
            seen.rows.append(index)
        elif not self.tied or self._base_fixed or any(g is not None and g.is_sparse for g in grads):
            seen.doubt = "a late part of its gradient is compiled, or not from a look-up"
        first = seen.parts == 0
        seen.parts += len(outlets)
        if seen.doubt or not first:
            return None
        stamped = list(grads)
        grad = grads[outlets[0]]
        assert grad is not None, "filtered above"
        # Autograd adds in place only to a tensor that nothing else shares.
        stamped[outlets[0]] = compat.with_version(grad if index else grad.clone(), _STAMP)
        return tuple(stamped)

    @compat.not_compiled
    def _on_accumulate(self, grads: Grads) -> None:
        if (seen := self._backward) is None or seen.doubt:
            return
        (grad,) = grads
        expected = _STAMP + seen.parts - 1 if seen.parts else None
        if compat.has_foreign_hooks(self.weight) or any(
            compat.hook_counter(handle)() > 1 for handle in self._handles
        ):
            seen.doubt = "a hook sees its gradient"
        elif seen is not self._current() or expected != (
            None if grad is None else compat.identity_and_version(grad)[1]
        ):
            seen.doubt = "something outside the model's look-ups adds to its gradient"
        elif seen.kept != self._fingerprint():
            seen.doubt = "its .grad was changed during backward"
        seen.accumulated = True


def _to_host(tensor: Tensor) -> _Index:
    if not tensor.is_cuda:
        return tensor.clone().contiguous
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    copy.copy_(tensor, non_blocking=True)
    copied = torch.cuda.current_stream(tensor.device).record_event()
    return lambda: (copied.synchronize(), copy)[1]
