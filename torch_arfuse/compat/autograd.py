"""The autograd engine and its nodes."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.utils.hooks import RemovableHandle


def in_backward() -> bool:
    return backward_id() != -1


def at_end_of_backward(callback: Callable[[], None]) -> None:
    """Callbacks run in the order queued. One queued by a comm hook precedes DDP's own."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def backward_id() -> int:
    return torch._C._current_graph_task_id()


def will_run(node: Node) -> bool:
    """Whether the current backward runs ``node``."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # an accumulator whose input autograd.grad returns
        return False


def is_captured(node: Node) -> bool:
    """Whether the current backward is an ``autograd.grad`` for this accumulator's parameter."""
    try:
        torch._C._will_engine_execute_node(node)
    except RuntimeError:
        return True
    return False


def accumulator(parameter: Tensor) -> Node:
    """The node that writes ``parameter.grad``, even if the parameter is frozen for now."""
    trainable = parameter.requires_grad
    try:
        return torch.autograd.graph.get_gradient_edge(parameter.requires_grad_(True)).node
    finally:
        parameter.requires_grad_(trainable)


def is_lookup(node: Node) -> bool:
    return node.name() == "EmbeddingBackward0"


def lookup_indices(node: Node) -> Tensor | None:
    """None if ``node`` is no dense look-up, or if reading them would run a saved-tensor hook."""
    if not is_lookup(node) or node._saved_sparse:  # type: ignore[attr-defined]
        return None
    saved = node._raw_saved_indices  # type: ignore[attr-defined]
    return saved.data if saved.unpack_hook is None else None


def hook_counter(handle: RemovableHandle) -> Callable[[], int]:
    """Counts the Python hooks of the same kind on the same node."""
    hooks = handle.hooks_dict_ref
    return lambda: len(hooks() or ())


def has_foreign_hooks(parameter: Tensor) -> bool:
    tables = parameter._backward_hooks, parameter._post_accumulate_grad_hooks
    functions = (getattr(hook, "func", hook) for hooks in tables for hook in (hooks or {}).values())
    return any(not str(getattr(f, "__module__", "")).startswith("torch_arfuse.") for f in functions)
