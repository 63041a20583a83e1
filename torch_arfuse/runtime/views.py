"""Letting gradients live in their buckets without the user being able to tell.

A ``.grad`` that is a view of its bucket saves a copy and its memory. But the next backward
overwrites it even after ``zero_grad()``, and it takes the place of a ``.grad`` that the user
supplied. Stock DDP does neither. Both show only to code that holds a gradient, or its memory, so
the views are given up as soon as anything does.
"""

import contextlib
import sys
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..compat import Buckets, storage_users


@contextlib.contextmanager
def gradients_defined(parameters: Sequence[Tensor]) -> Iterator[None]:
    """A new reducer points only existing gradients at its views, and has no other way to them."""
    missing = [parameter for parameter in parameters if parameter.grad is None]
    for parameter in missing:
        parameter.grad = parameter.new_zeros(()).expand_as(parameter)
    try:
        yield
    finally:
        for parameter in missing:
            parameter.grad = None


def any_gradient_held(parameters: Sequence[Tensor]) -> bool:
    """Whether anything but its parameter needs one of these ordinary gradients to stay as it is."""
    if not parameters:
        return False
    alone = torch.zeros(1, device="cpu")
    alone.grad = torch.zeros(1, device="cpu")
    return any(p.grad is not None and _holders(p) != _holders(alone) for p in parameters)


def _holders(parameter: Tensor) -> tuple[int, int, bool]:
    grad = parameter.grad
    assert grad is not None, "the caller checks"
    return sys.getrefcount(grad), storage_users(grad), grad.requires_grad


class BucketViews:
    """The views of one reducer. Create it while every ``.grad`` is one of them."""

    def __init__(self, parameters: Sequence[Tensor], sparse: Sequence[bool], buckets: Buckets):
        self._parameters = [[parameters[i] for i in bucket if not sparse[i]] for bucket in buckets]
        self._views = [
            [p.grad for p in bucket if p.grad is not None] for bucket in self._parameters
        ]
        self._addresses = [list(map(Tensor.data_ptr, views)) for views in self._views]
        self._references = self._count_references()
        self._users = self._count_users()
        self._unsent = set(range(len(buckets)))

    def held(self) -> bool:
        if self._count_references() != self._references or self._count_users() != self._users:
            return True
        return any_gradient_held(
            [
                parameter
                for parameters, views in zip(self._parameters, self._views, strict=True)
                for parameter, view in zip(parameters, views, strict=True)
                if parameter.grad is not None and parameter.grad is not view
            ]
        )

    def before_send(self, index: int, bucket: Tensor) -> None:
        if index in self._unsent:  # the reducer is about to keep a second view of each, as output
            self._unsent.remove(index)
            self._users[index] += len(self._views[index])
        if list(map(Tensor.data_ptr, self._views[index])) != self._addresses[index]:
            self._bring_home(index, bucket)

    def _bring_home(self, index: int, bucket: Tensor) -> None:
        """Undo ``p.grad.data = ...`` since forward, which moves the reducer's own view away."""
        offset = 0
        for parameter, view in zip(self._parameters[index], self._views[index], strict=True):
            strides = torch.empty_like(parameter, device="meta").stride()
            home = bucket.detach().view(view.dtype).as_strided(view.shape, strides, offset)
            if home.data_ptr() != view.data_ptr():
                view.data = home.copy_(view.detach())
            offset += view.numel()

    def _count_references(self) -> int:
        return sum(sum(map(sys.getrefcount, views)) for views in self._views)

    def _count_users(self) -> list[int]:
        return [storage_users(views[0]) if views else 0 for views in self._views]
