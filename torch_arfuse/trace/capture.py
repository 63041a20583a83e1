"""Capturing forward and backward as one torch.fx graph, without touching the model.

The trace runs on a deep copy whose tensors are fake: shapes with no memory. Whatever forward does
to its buffers, attributes and inputs, it does to the copy.
"""

import contextlib
import copy
import logging
import random
import warnings
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.proxy_tensor import make_fx

from .. import compat
from ..planning import BackwardGraph, Gradient
from . import op_cost
from .observe import describe
from .order import with_unused

MAX_OPERATORS = 200_000


def trace(module: nn.Module, /, *args: Any, **kwargs: Any) -> BackwardGraph:
    """The graph of ``module(*args, **kwargs)``. Raises if the module cannot be traced."""
    trainable = [describe(n, p) for n, p in module.named_parameters() if p.requires_grad]
    return Capture(args, kwargs).graph(module, trainable)


class Capture:
    """Takes the inputs before the real forward can change them, and traces after it.

    By then, whatever forward builds lazily or caches globally is real, so no fake can end up there.
    """

    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._mode = compat.fake_tensor_mode()
        self._args, self._kwargs = self._fake_copy((args, kwargs), {})

    def graph(
        self,
        module: nn.Module,
        gradients: Sequence[Gradient],
        roofline: op_cost.Roofline | None = None,
    ) -> BackwardGraph:
        twin = self._fake_copy(module, _without_user_hooks(module) | self._meta_on_cpu(module))
        for real, copied in zip(module.modules(), twin.modules(), strict=True):
            if real.forward is copied.forward:
                raise ValueError(f"a {type(real).__name__}'s forward was replaced by a closure")
        by_name = dict(twin.named_parameters())
        live = [gradient for gradient in gradients if by_name[gradient.name].requires_grad]
        parameters = [by_name[gradient.name] for gradient in live]
        device_type = parameters[0].device.type

        def step(*_: Tensor) -> tuple[Tensor, Sequence[Tensor | None]]:
            with _Guard(module):
                output = twin(*self._args, **self._kwargs)
                outputs = [tensor for tensor in compat.find_tensors(output) if tensor.requires_grad]
                if not outputs:
                    raise ValueError("forward returns no tensor that requires a gradient")
                seeds = [torch.ones_like(tensor) for tensor in outputs]
                with torch.autocast(device_type, enabled=False):
                    grads = torch.autograd.grad(outputs, parameters, seeds, allow_unused=True)
            return seeds[0], grads

        with _isolated(parameters[0].device), _without_logged_errors(), self._mode:
            joint = make_fx(step)(*parameters).graph
        graph = _backward_graph(joint, live, roofline or op_cost.roofline(device_type))
        return replace(graph, gradients=with_unused(graph.gradients, gradients))

    def _meta_on_cpu(self, module: nn.Module) -> dict[int, Any]:
        """A deepcopy memo, so that a model built with no memory meets its inputs on one device."""
        memo: dict[int, Any] = {}
        with self._mode:
            for real in (*module.parameters(), *module.buffers()):
                if real.is_meta:
                    fake = torch.empty_strided(real.shape, real.stride(), dtype=real.dtype)
                    is_weight = isinstance(real, nn.Parameter)
                    memo[id(real)] = nn.Parameter(fake, real.requires_grad) if is_weight else fake
        return memo

    def _fake_copy(self, value: Any, memo: dict[int, Any]) -> Any:
        with warnings.catch_warnings(), compat.FakeCopyMode(self._mode):
            warnings.simplefilter("ignore")
            return copy.deepcopy(value, memo)


def _without_user_hooks(module: nn.Module) -> dict[int, Any]:
    """A deepcopy memo that leaves out module hooks, which would hand fakes to the user's code.

    torch's own stay: weight_norm and pruning compute the weight in one.
    """
    memo: dict[int, Any] = {}
    for submodule in module.modules():
        for table in compat.MODULE_HOOK_TABLES:
            hooks = getattr(submodule, table)
            memo[id(hooks)] = OrderedDict(
                (key, hook)
                for key, hook in hooks.items()
                if type(hook).__module__.startswith("torch.nn.utils.")
            )
    return memo


@contextlib.contextmanager
def _isolated(device: torch.device) -> Iterator[None]:
    """Keep the process's own state, which a copy of the model shares, out of the trace's reach."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with (
            torch.random.fork_rng([device] if device.type == "cuda" else []),
            torch.enable_grad(),
            torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x),
            compat.compiled_code_runs_eagerly(),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextlib.contextmanager
def _without_logged_errors() -> Iterator[None]:
    """Stop fake tensors from logging the traceback of an error that they also raise."""

    def is_not_an_error(record: logging.LogRecord) -> bool:
        return record.levelno < logging.ERROR

    logger = logging.getLogger(compat.FakeCopyMode.__module__)
    logger.addFilter(is_not_an_error)
    try:
        yield
    finally:
        logger.removeFilter(is_not_an_error)


class _Guard(compat.TorchDispatchMode):
    """Stops a trace that reaches the real model through a closure, or would take minutes."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._real = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
        self._count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._real.isdisjoint(map(id, compat.find_tensors((args, kwargs)))):
            raise ValueError("forward reaches the model through a closure or a global")
        self._count += func.namespace != "prim"
        if self._count > MAX_OPERATORS:
            raise ValueError(f"a step has more than {MAX_OPERATORS:,} operators")
        return func(*args, **(kwargs or {}))


def _backward_graph(
    joint: fx.Graph, gradients: Sequence[Gradient], roofline: op_cost.Roofline
) -> BackwardGraph:
    """The nodes of ``joint`` are in the order that they ran, and backward starts at the seed."""
    nodes = list(joint.nodes)
    seed, grads = joint.process_outputs(nodes[-1].args[0])
    forward = set(nodes[: nodes.index(seed)])
    forward_s = flops = traffic_bytes = backward_s = 0.0
    before: dict[fx.Node, tuple[float, float, float]] = {}
    for node in nodes:
        if work := op_cost.work(node):
            if node in forward:
                forward_s += roofline.time_s(*work)
            else:
                flops, traffic_bytes = flops + work[0], traffic_bytes + work[1]
                backward_s += roofline.time_s(*work)
        before[node] = flops, traffic_bytes, backward_s
    position = {node: index for index, node in enumerate(nodes)}
    used = [row for row in zip(gradients, nodes, grads, strict=False) if row[2] is not None]
    if not used:
        raise ValueError("no parameter of the module reaches its output")
    timed = []
    for gradient, source, grad in sorted(used, key=lambda row: position[row[2]]):
        lookups = sum(op_cost.indices_looked_up(user) for user in source.users if user in forward)
        dense_s = [before[part][2] for part in _terms(grad) if not op_cost.is_lookup_backward(part)]
        timed.append(
            replace(
                gradient,
                users=tuple(user.name for user in _users(source, forward)),
                flops=before[grad][0],
                traffic_bytes=before[grad][1],
                ready_s=before[grad][2],
                lookups=lookups,
                dense_ready_s=max(dense_s) if lookups and dense_s else None,
            )
        )
    return BackwardGraph(tuple(timed), backward_s, forward_s, forward_s=forward_s)


def _terms(grad: fx.Node) -> list[fx.Node]:
    """What autograd adds up to make a gradient."""
    terms, sums = [], [grad]
    while sums:
        node = sums.pop()
        if op_cost.is_sum(node):
            sums += node.all_input_nodes
        else:
            terms.append(node)
    return terms


def _users(node: fx.Node, forward: set[fx.Node]) -> Iterator[fx.Node]:
    for user in node.users:
        if user not in forward:
            continue
        if op_cost.is_view(user) or op_cost.is_cast(user):
            yield from _users(user, forward)
        else:
            yield user
