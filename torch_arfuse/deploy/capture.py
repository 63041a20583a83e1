"""One forward as a torch.fx graph of torch's Python-level operators, for one shape of input.

It is recorded from a run on fake tensors, because symbolic tracing fails on any model that looks
at a shape, and tracing ATen would lose the backward of a custom autograd Function.
"""

import copy
import operator
import pickle
import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction
from torch.utils.flop_counter import flop_registry

from .. import compat
from ..runtime.log import one_line

_UNTRACEABLE = ("register_hook", "retain_grad", "backward", "grad", "__set__")
_PLAIN = (bool, int, float, str, type(None))


class DeployError(RuntimeError):
    """A model cannot be deployed, or the ranks call it differently. Raised on every rank."""


@dataclass(frozen=True)
class Modes:
    grad: bool
    autocast: torch.dtype | None

    @classmethod
    def now(cls, device_type: str) -> "Modes":
        on = torch.is_autocast_enabled(device_type)
        return cls(torch.is_grad_enabled(), torch.get_autocast_dtype(device_type) if on else None)


@dataclass(frozen=True)
class Forward:
    """A node's ``meta`` has ``val``; a call's also what ``_Recorder._record`` notes."""

    graph: fx.Graph
    fake_mode: Any
    output: Any
    """With the fakes of the output node in it."""
    is_random: bool
    writes: Sequence[tuple[nn.Module, str, Any]]
    """The plain attributes that forward sets."""


def plain_attributes(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if type(value) in _PLAIN}


def capture(
    module: nn.Module,
    call: Callable[[nn.Module, list[Tensor]], Any],
    inputs: Sequence[Tensor],
    device_type: str,
) -> Forward:
    try:
        return _capture(module, call, inputs, device_type)
    except Exception as error:
        raise DeployError(
            f"cannot trace the model ({one_line(error)}). Its forward may depend on the shapes of "
            "tensors, but not on their values."
        ) from error


def _capture(
    module: nn.Module,
    call: Callable[[nn.Module, list[Tensor]], Any],
    inputs: Sequence[Tensor],
    device_type: str,
) -> Forward:
    if any(getattr(m, table) for m in module.modules() for table in compat.MODULE_HOOK_TABLES[2:]):
        raise ValueError("a module has a backward hook")
    # A copy that shares the tensors, so that whatever forward stores, it stores there.
    held = compat.leaves([list(vars(submodule).values()) for submodule in module.modules()])
    twin = copy.deepcopy(module, {id(leaf): leaf for leaf in held if isinstance(leaf, Tensor)})
    recorder = _Recorder(device_type)
    fakes = [recorder.placeholder(tensor) for tensor in inputs]
    host_random = _host_random_state()
    with (
        recorder.fake_mode,
        recorder.meter,
        compat.compiled_code_runs_eagerly(),
        compat.intercepting_autograd_functions(recorder.apply),
        recorder,
    ):
        output = call(twin, fakes)
    if host_random != _host_random_state():
        raise ValueError("forward draws random numbers from Python or numpy, and not from torch")
    if list(map(id, twin.buffers())) != list(map(id, module.buffers())):
        raise ValueError("forward replaces a buffer, and does not update it in place")
    recorder.finish(output)
    writes = [
        (real, name, value)
        for real, copied in zip(module.modules(), twin.modules(), strict=True)
        for name, value in plain_attributes(copied).items()
        if vars(real).get(name, ()) is not value
    ]
    return Forward(recorder.graph, recorder.fake_mode, output, recorder.meter.is_random, writes)


def _host_random_state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


class _Meter(compat.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.flops, self.is_random = 0.0, False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.is_random |= torch.Tag.nondeterministic_seeded in func.tags
        if formula := flop_registry.get(func.overloadpacket):
            self.flops += formula(*args, **(kwargs or {}), out_val=result)
        return result


class _Recorder(TorchFunctionMode):
    """An in-place operator's node stands for its tensor from then on.

    That is all that mutation needs, unless the memory has a second name. Then every node that
    touches it is marked ``whole``, and runs just as it does in one process.
    """

    def __init__(self, device_type: str) -> None:
        super().__init__()
        self.graph, self.meter = fx.Graph(), _Meter()
        self.fake_mode = compat.fake_tensor_mode()
        self._device_type = device_type
        self._inside = False
        self._nodes: dict[int, fx.Node] = {}
        self._tensors: list[Tensor] = []  # so that no id is used twice
        self._names: dict[int, set[int]] = defaultdict(set)
        self._makers: dict[int, list[fx.Node]] = defaultdict(list)
        self._shared: set[int] = set()

    def placeholder(self, real: Tensor, constant: bool = False) -> Tensor:
        node = self.graph.placeholder(f"input{len(self._tensors)}")
        with self.fake_mode:
            fake = torch.empty_strided(
                real.shape, real.stride(), dtype=real.dtype, device=real.device
            )
            fake.requires_grad_(real.requires_grad)
            if not real.is_leaf:
                fake = fake.clone()
        self._bind(fake, node)
        self._names[compat.storage_id(fake)].add(id(real))  # its owner sees any change
        if constant:
            node.meta["constant"], self._nodes[id(real)] = real, node
        return fake

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._inside:
            return func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") in _UNTRACEABLE:
            raise ValueError(f"forward calls {torch.overrides.resolve_name(func) or func}")
        return self._record(func, func, func, args, kwargs or {})

    def apply(self, kind: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """A custom autograd Function is one operator."""
        if self._inside:
            return run(*args, **kwargs)
        if kind is CheckpointFunction:
            return args[0](*args[2:])
        if kind.__module__ == CheckpointFunction.__module__:  # it only keeps the inputs
            return run(*args, **kwargs)
        return self._record(kind, kind.apply, run, args, kwargs)

    def finish(self, output: Any) -> None:
        tensors = {id(t): t for t in (*_tensors_in(output), *compat.find_tensors(output))}
        nodes = [self._node_of(tensor) for tensor in tensors.values()]
        self.graph.output(nodes).meta["val"] = list(tensors.values())
        for storage in self._shared:
            for node in self._makers[storage]:
                node.meta["whole"] = True

    def _record(self, key: Any, target: Any, run: Any, args: Any, kwargs: Any) -> Any:
        self._inside = True
        try:
            linked: Any = _mapped((args, kwargs), self._node_of)
            args, kwargs = fx.node.map_arg(linked, lambda node: node.meta["val"])
            given = _tensors_in((args, kwargs))
            versions, flops = list(map(_version, given)), self.meter.flops
            result = run(*args, **kwargs)
            changed = [
                t for t, before in zip(given, versions, strict=True) if _version(t) != before
            ]
            made = _tensors_in(result)
            if made or changed:
                name = getattr(key, "__name__", "call").strip("_").replace(".", "_")
                node = self.graph.create_node("call_function", target, linked[0], linked[1], name)
                traffic_bytes = sum(t.numel() * t.itemsize for t in (*given, *made))
                node.meta.update(
                    key=key,
                    val=result,
                    modes=Modes.now(self._device_type),
                    mutates=bool(changed),
                    copies=isinstance(result, Tensor)
                    and compat.storage_id(result) not in map(compat.storage_id, given),
                    whole="out" in kwargs,
                    work=(self.meter.flops - flops, traffic_bytes),
                )
                self._note_results(node, result, changed)
            return result
        finally:
            self._inside = False

    def _note_results(self, node: fx.Node, result: Any, changed: list[Tensor]) -> None:
        for tensor in changed:
            storage = compat.storage_id(tensor)
            self._makers[storage].append(node)
            if tensor is not result or len(self._names[storage]) > 1:
                self._shared.add(storage)
        if isinstance(result, Tensor):
            if not changed and id(result) in self._nodes:  # such as a needless .contiguous()
                node.meta["work"] = 0, 0
            self._bind(result, node)
        elif isinstance(result, Sequence):
            for index, item in enumerate(result):
                if isinstance(item, Tensor):
                    self._bind(item, self.graph.call_function(operator.getitem, (node, index)))
                    self._makers[compat.storage_id(item)].append(node)

    def _bind(self, fake: Tensor, node: fx.Node) -> None:
        node.meta["val"], self._nodes[id(fake)] = fake, node
        self._tensors.append(fake)
        self._names[compat.storage_id(fake)].add(id(fake))
        self._makers[compat.storage_id(fake)].append(node)

    def _node_of(self, tensor: Tensor) -> fx.Node:
        if id(tensor) not in self._nodes:
            if isinstance(tensor, compat.FakeTensor):
                raise ValueError("a tensor comes from TorchScript or an extension")
            self.placeholder(tensor, constant=True)
        return self._nodes[id(tensor)]


def _version(tensor: Tensor) -> int:
    return compat.identity_and_version(tensor)[1]


def _mapped(value: Any, change: Callable[[Tensor], Any]) -> Any:
    return fx.node.map_aggregate(value, lambda x: change(x) if isinstance(x, Tensor) else x)


def _tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in compat.leaves(value) if isinstance(leaf, Tensor)]
