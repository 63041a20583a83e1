"""Keeping the reducer in its place among the user's hooks on the AccumulateGrad nodes.

A hook that edits ``.grad`` counts only if it runs before the reducer takes the gradient. All Python
hooks of one node run together, before the reducer's if the first was registered before DDP was
built. But a new reducer's hooks always come last. Where that would change the order, the reducer is
called from a Python hook instead.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.utils.hooks import RemovableHandle

from .autograd import accumulator

_Hooks = dict[int, Callable[..., Any]]


def next_hook_number() -> int:
    """Return a number that tells the hooks that exist now from later ones."""
    return RemovableHandle.next_id


class HookOrder:
    def __init__(self, parameters: Sequence[Tensor], built_at: int | None) -> None:
        """``built_at`` is ``next_hook_number()`` from before DDP was built, if that is known."""
        self._nodes, self._built_at = list(map(accumulator, parameters)), built_at
        self._handles: list[RemovableHandle] = []

    @cached_property
    def ahead(self) -> list[bool] | None:
        """Whether each node's hooks precede DDP's; None if that cannot be told. Read it early."""
        found, built_at = hooks_of(self._nodes), self._built_at
        if built_at is None and any(found):
            return None
        return [hooks is not None and min(hooks, default=-1) < (built_at or 0) for hooks in found]

    def restore(self, reducer: Any, take: Callable[..., None]) -> None:
        """Give a new reducer the first one's place. ``take(index)`` hands it a gradient."""
        self.remove()
        assert self.ahead is not None, "or the model has stayed stock DDP"
        pairs = zip(hooks_of(self._nodes), self.ahead, strict=True)
        if all(hooks is None or is_ahead for hooks, is_ahead in pairs):
            return
        reducer._remove_autograd_hooks()
        for index, (node, is_ahead) in enumerate(zip(self._nodes, self.ahead, strict=True)):
            self._handles.append(handle := node.register_hook(partial(take, index)))
            hooks: Any = handle.hooks_dict_ref()
            for number in () if is_ahead else list(hooks)[:-1]:
                hooks[number] = hooks.pop(number)  # autograd does not heed move_to_end

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()


def hooks_of(nodes: Sequence[Node]) -> list[_Hooks | None]:
    """Return each node's Python hooks, or None if it never had one.

    torch shows them only while it registers another, so that is begun and broken off.
    """
    function: Any = torch.autograd.Function
    register, found = function._register_hook, list[_Hooks | None]()

    def look(hooks: _Hooks | None, hook: object) -> object:
        if hook is not look:  # from another thread
            return register(hooks, hook)
        raise LookupError(hooks)

    with mock.patch.object(function, "_register_hook", staticmethod(look)):
        for node in nodes:
            try:
                node.register_hook(look).remove()
            except LookupError as shown:
                found.append(shown.args[0])
    return found
