"""What an operator would return on whole tensors. A rule needs that before it has any values."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from .. import compat
from .proxy import Proxy, mapped, tensors_in

_KEPT_OUTCOMES = 2**14


@dataclass(frozen=True)
class Spec:
    """A tensor without its values."""

    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "Spec":
        if isinstance(tensor, Proxy) and tensor.part is None:
            tensor = tensor.whole()
        with compat.without_subclass_hooks():
            if tensor.layout != torch.strided or tensor.is_nested:
                return cls(torch.Size([0]), (), tensor.dtype, tensor.device)
            return cls(tensor.shape, tensor.stride(), tensor.dtype, tensor.device)

    @property
    def size_bytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize

    def fake(self) -> Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=self.device)


@dataclass(frozen=True)
class FakeResult:
    result: Any
    """With fake tensors."""
    first: Tensor
    """The first tensor among the arguments, also fake."""
    is_first: bool
    """Whether the result is the first argument itself."""
    is_view: bool
    """Whether the result is in the first argument's memory."""
    mutates: bool
    flops: float


class Shapes:
    """Runs torch's operators on fake tensors, once for each kind of argument."""

    def __init__(self, device_type: str) -> None:
        self.device_type = device_type
        self._known: dict[tuple[Any, ...], FakeResult | None] = {}

    @functools.cached_property
    def _mode(self) -> Any:
        return compat.fake_tensor_mode()

    @contextlib.contextmanager
    def faking(self) -> Iterator[None]:
        with compat.without_dispatch_modes(), torch.inference_mode(False), self._mode:
            yield

    def outcome(self, function: Callable[..., Any], args: Any, kwargs: Any) -> FakeResult | None:
        """Return None if no rule may take the call, as when its shape depends on values."""
        on = torch.is_autocast_enabled(self.device_type)
        autocast = on and torch.get_autocast_dtype(self.device_type)
        key = function, autocast, torch.get_default_dtype(), repr(mapped((args, kwargs), Spec.of))
        if key not in self._known:
            if len(self._known) == _KEPT_OUTCOMES:
                self._known.clear()
            self._known[key] = None
            # If the arguments are wrong, running the operator whole gives torch's own error.
            with contextlib.suppress(Exception), self.faking():
                fakes = mapped((args, kwargs), lambda tensor: Spec.of(tensor).fake())
                self._known[key] = _outcome(function, *fakes)
        return self._known[key]


def _outcome(function: Callable[..., Any], args: Any, kwargs: Any) -> FakeResult | None:
    first, *others = tensors_in((args, kwargs))
    versions = list(map(compat.version_of, (first, *others)))
    with _FlopCounter() as counter:
        result = function(*args, **kwargs)
    changed = [compat.version_of(t) != v for t, v in zip((first, *others), versions, strict=True)]
    made = set(map(compat.storage_id, tensors_in(result)))
    is_view = compat.storage_id(first) in made
    if any(changed[1:]) or made & set(map(compat.storage_id, others)) or not made:
        return None
    if (changed[0] and result is not first) or (is_view and not (args and args[0] is first)):
        return None
    return FakeResult(result, first, result is first, is_view, changed[0], counter.flops)


class _FlopCounter(compat.TorchDispatchMode):
    flops = 0.0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if formula := flop_registry.get(func.overloadpacket):
            self.flops += formula(*args, **(kwargs or {}), out_val=result)
        return result
