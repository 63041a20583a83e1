"""Running a captured forward on this rank's shares."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from ..compat import storage_id
from .capture import DeployError, Forward, Modes
from .comm import Comm
from .part import Part
from .registry import RULES, Call, local_of


class Interpreter:
    """For one call."""

    def __init__(self, forward: Forward, cut: str, comm: Comm, device_type: str) -> None:
        self._forward, self._cut, self._comm = forward, cut, comm
        self._device_type = device_type
        self._modes = Modes.now(device_type)
        self._values: dict[fx.Node, Any] = {}
        self._gathered: dict[fx.Node, Tensor] = {}
        self.cut_nodes: set[fx.Node] = set()

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The whole tensors of the output."""
        *nodes, output = self._forward.graph.nodes
        unread = {node: len(node.users) for node in nodes}
        given = iter(inputs)
        for node in nodes:
            self._comm.operator = node.name
            if "constant" in node.meta:
                self._values[node] = node.meta["val" if self._comm.dry else "constant"]
            elif node.op == "placeholder":
                self._values[node] = next(given)
            elif "key" in node.meta:
                self._values[node] = self._unshared(node, self._call(node))
            else:
                self._values[node] = self._values[node.args[0]][node.args[1]]
            for read in node.all_input_nodes:
                unread[read] -= 1
            for done in (n for n in (*node.all_input_nodes, node) if not unread[n]):
                del self._values[done]
                self._gathered.pop(done, None)
        self._comm.operator = "the output"
        return [self._whole(node) for node in output.args[0]]

    def _call(self, node: fx.Node) -> Any:
        modes: Modes = node.meta["modes"]
        args: Any
        kwargs: Any
        # A share that is cloned to be changed under no_grad would lose its history.
        hidden_write = node.meta["mutates"] and modes.grad != self._modes.grad
        if self._cut != "none" and not node.meta["whole"] and not hidden_write:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._values.__getitem__)
            function: Any = node.target
            call = Call(
                function,
                args,
                kwargs,
                node.meta["val"],
                self._cut,
                self._comm,
                node.meta["mutates"],
            )
            with self._under(modes):
                for rule in RULES.get(node.meta["key"], ()):
                    if (result := rule(call)) is not NotImplemented:
                        self.cut_nodes.add(node)
                        return self._checked(node, result)
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._whole)
        with self._under(modes):
            return node.target(*args, **kwargs)  # type: ignore[operator]

    def _unshared(self, node: fx.Node, result: Any) -> Any:
        """A share can be contiguous where the whole is not, and then a copy becomes a view."""
        if not node.meta["copies"]:
            return result
        reads = node.all_input_nodes
        given = (*map(self._gathered.get, reads), *(local_of(self._values[n]) for n in reads))
        own = local_of(result)
        if storage_id(own) not in {storage_id(t) for t in given if isinstance(t, Tensor)}:
            return result
        return replace(result, local=own.clone()) if isinstance(result, Part) else own.clone()

    def _whole(self, node: fx.Node) -> Any:
        value, like = self._values[node], node.meta["val"]
        if not isinstance(value, Part):
            return value
        if node not in self._gathered:
            whole = self._comm.gather(value)
            if not like.is_contiguous():  # a later .view() may count on the strides
                order = sorted(range(like.ndim), key=like.stride, reverse=True)
                with torch.enable_grad():
                    whole = torch.empty_permuted(
                        whole.shape, order, dtype=whole.dtype, device=whole.device
                    ).copy_(whole)
            self._gathered[node] = whole
        return self._gathered[node]

    def _checked(self, node: fx.Node, result: Any) -> Any:
        if isinstance(result, Part):
            start, end = self._comm.share(result.size)
            shape = [end - start if d == result.axis else n for d, n in enumerate(result.shape)]
            if list(result.local.shape) != shape:
                raise DeployError(
                    f"the rule for {node.name} made a share of shape {list(result.local.shape)} "
                    f"in place of {shape}"
                )
            return Part(result.local.to(node.meta["val"].dtype), result.axis, result.shape)
        return result

    @contextlib.contextmanager
    def _under(self, modes: Modes) -> Iterator[None]:
        if modes == self._modes:
            yield
            return
        autocast = torch.autocast(self._device_type, modes.autocast, modes.autocast is not None)
        with torch.set_grad_enabled(modes.grad), autocast:
            yield


def output_of(forward: Forward, tensors: Sequence[Tensor]) -> Any:
    """The model's own output structure, around real tensors."""
    (output,) = forward.graph.find_nodes(op="output")
    memo = {id(fake): real for fake, real in zip(output.meta["val"], tensors, strict=True)}
    return copy.deepcopy(forward.output, memo)
