"""The autograd engine and its nodes."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node


def in_backward() -> bool:
    return backward_id() != -1


def at_end_of_backward(callback: Callable[[], Any]) -> None:
    """Queue a callback. They run in order, so one from a comm hook precedes DDP's own."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def backward_id() -> int:
    return torch._C._current_graph_task_id()


def will_run(node: Node) -> bool:
    """Say whether the current backward runs ``node``."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # an accumulator whose input autograd.grad returns
        return False


def is_captured(node: Node) -> bool:
    """Say whether this backward is an ``autograd.grad`` for the accumulator's parameter."""
    try:
        torch._C._will_engine_execute_node(node)
    except RuntimeError:
        return True
    return False


@contextlib.contextmanager
def trainable(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Unfreeze for a while those that the user has frozen since DDP was built."""
    frozen = [p.requires_grad_(True) for p in parameters if not p.requires_grad]
    try:
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)


def accumulator(parameter: Tensor) -> Node:
    """Return the node that writes ``parameter.grad``, even if the parameter is frozen for now."""
    with trainable([parameter]):
        return torch.autograd.graph.get_gradient_edge(parameter).node


def is_lookup(node: Node) -> bool:
    return node.name() == "EmbeddingBackward0"


def is_sparse(lookup: Any) -> bool:
    return bool(lookup._saved_sparse)


def is_function(node: Node) -> bool:
    """Say whether ``node`` is an ``autograd.Function``'s backward, as a compiled region's is."""
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def sequence_number(node: Any) -> int:
    """Return the node's priority in backward. Accumulators have the highest."""
    return int(node._sequence_nr())


def result_sizes(node: Any) -> list[tuple[tuple[int, ...], int]]:
    """Return the shape and the bytes of each result of the node's forward operator."""
    sizes: list[tuple[tuple[int, ...], int]] = []
    for result in node._input_metadata:
        try:
            shape = () if result.is_nested_tensor else tuple(result.shape)
            sizes.append((shape, math.prod(shape) * result.dtype.itemsize))
        except RuntimeError:  # a result that has no gradient
            sizes.append(((), 0))
    return sizes


def is_checkpoints(hook: object) -> bool:
    """Say whether a saved-tensor hook is that of non-reentrant activation checkpointing."""
    return getattr(hook, "__module__", "") == "torch.utils.checkpoint"


def saving(node: Any) -> tuple[bool, bool]:
    """Say, without unpacking, if ``node`` saves tensors and if a checkpoint recomputes them.

    Before torch 2.10, a saved tensor does not show its hook, so no checkpoint is seen.
    """
    names = () if is_function(node) else _saved_names(type(node))  # type: ignore[arg-type]
    for name in names:
        try:
            hook = getattr(getattr(node, name), "unpack_hook", None)
        except RuntimeError:  # a list that an earlier backward has freed
            break
        if hook is not None:
            return True, is_checkpoints(hook)
    return bool(names), False


@functools.cache
def _saved_names(node_type: type) -> tuple[str, ...]:
    return tuple(name for name in dir(node_type) if name.startswith("_raw_saved_"))


def saved_shape(node: Node, name: str) -> tuple[int, ...] | None:
    """Return the shape of a saved tensor, without unpacking it.

    It is None if a hook has packed the tensor into something else, and always before torch 2.10.
    """
    data = getattr(getattr(node, f"_raw_saved_{name}"), "data", None)
    return tuple(data.shape) if isinstance(data, Tensor) and data.dim() > 2 else None


def convolution_options(node: Any) -> tuple[tuple[int, ...], bool]:
    """Return a convolution's stride, and whether it is transposed."""
    return node._saved_stride, node._saved_transposed
