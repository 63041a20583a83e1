"""What the deploy pass needs of modules, autograd and DDP."""

import functools
import inspect
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils import checkpoint
from torch.utils._pytree import tree_map_only

from .autograd import accumulator, at_end_of_backward, in_backward, is_captured, will_run
from .subclasses import held_by_python, in_checkpoint, version_of, without_dispatch_modes

MODULE_TABLES = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")

# torch 2.13 renamed it.
_RENAMED = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
NO_BUFFER_SYNC: dict[str, Any] = {
    "forward_sync_buffers" if _RENAMED else "broadcast_buffers": False
}

_TRACKERS = "torch.utils.module_tracker", "torch.distributed._tools.mod_tracker"

batch_norm_backward = torch.ops.aten.native_batch_norm_backward


def storage_id(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def remove_reducer_hooks(ddp: DistributedDataParallel) -> None:
    ddp.reducer._remove_autograd_hooks()


def _multi_grad_state(hook: object) -> dict[str, Any]:
    """Return the variables of a hook that ``register_multi_grad_hook`` has made."""
    if not inspect.isfunction(hook) or hook.__globals__ is not vars(torch.autograd.graph):
        return {}
    cells = (cell.cell_contents for cell in hook.__closure__ or ())
    return dict(zip(hook.__code__.co_freevars, cells, strict=True))


def is_module_tracker(hook: object) -> bool:
    """Say whether a hook only notes when a gradient comes, as those of FlopCounterMode do."""
    return getattr(_multi_grad_state(hook).get("fn"), "__module__", "") in _TRACKERS


def wait_for_instead(hook: object, old: object, new: object) -> None:
    """If this is a multi-grad hook that waits for the node ``old``, have it wait for ``new``."""
    nodes = _multi_grad_state(hook).get("grad_fns", [])
    nodes[:] = [new if node is old else node for node in nodes]


def has_reading_hooks(parameter: Tensor) -> bool:
    """Say whether the user has a hook that could read or change the parameter's gradient."""
    for hooks in (parameter._backward_hooks, parameter._post_accumulate_grad_hooks):
        for hook in hooks.values() if hooks else ():
            inner = inspect.unwrap(hook)
            module = str(getattr(getattr(inner, "func", inner), "__module__", ""))
            if not (module.startswith("torch_arfuse.") or is_module_tracker(hook)):
                return True
    return False


@functools.cache
def deploy_fault() -> str:
    """Rehearse on toys what could go wrong in silence with an unknown torch, and name the first."""
    try:
        with (
            without_dispatch_modes(),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
            torch.device("cpu"),
        ):
            fault = next((what for what, works in _rehearsal() if not works), "")
    except Exception as error:
        fault = f"{type(error).__name__}: {error}".splitlines()[0]
    return fault and f"deploy does not work with torch {torch.__version__}: {fault}"


class _Toy(Tensor):
    """Has a Python object of its own, as a proxy does."""


def _rehearsal() -> Iterator[tuple[str, bool]]:
    tensors = [torch.ones(1).as_subclass(_Toy) for _ in range(4)]
    references = list(map(weakref.ref, tensors))
    holders = torch.ones(1), torch.ones(1)
    holders[0].grad, holders[1].grad = tensors[0], tensors[2]
    del tensors[2:]
    yield "it counts references differently", held_by_python(references) == [1, 1, 0, 0]

    base = torch.ones(2)
    view, copy, version = base[1:], base.clone(), version_of(base)
    yield "it names memory differently", storage_id(base) == storage_id(view) != storage_id(copy)
    view.detach().add_(1)
    yield "it counts changes in place differently", version_of(base) != version

    module = torch.nn.Module()
    tables = [id(vars(module)[table]) for table in MODULE_TABLES]
    module.weight = weight = torch.nn.Parameter(torch.ones(1))
    module.register_buffer("level", base, persistent=False)
    module.child = torch.nn.Module()
    filled = [id(vars(module)[table]) for table in MODULE_TABLES if vars(module)[table]]
    yield "modules keep their state differently", filled == tables

    for register in (weight.register_hook, weight.register_post_accumulate_grad_hook):
        with register(print):
            yield "it keeps hooks differently", has_reading_hooks(weight)

    seen: list[object] = []
    node, unused = accumulator(weight), accumulator(torch.ones(1, requires_grad=True))

    def block(x: Tensor) -> Tensor:
        seen.append((in_checkpoint(), in_backward()))
        return x.sin()

    def look(grad: Tensor) -> None:
        seen.append((will_run(node), will_run(unused), is_captured(node)))
        at_end_of_backward(functools.partial(seen.append, "end"))

    output = checkpoint.checkpoint(block, weight, use_reentrant=False, preserve_rng_state=False)
    with output.register_hook(look):
        output.backward(retain_graph=True)
        torch.autograd.grad(output, weight)
    expected = [(True, False), (True, False, False), (True, True), "end"]
    yield "backward runs differently", seen == [*expected, (False, False, True), *expected[2:]]

    output, other = weight * 2, weight * 3
    with torch.autograd.graph.register_multi_grad_hook([output], lambda _: seen.clear()):
        for hook in (output._backward_hooks or {}).values():
            wait_for_instead(hook, output.grad_fn, other.grad_fn)
        output.sum().backward()
    yield "multi-grad hooks work differently", bool(seen)
