"""Learning about an optimizer class by running it on toy parameters."""

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import compat
from ..compat.optim import without_global_step_hooks
from ..log import one_line

Settings = Mapping[str, Any]

_SHAPE = (136, 130)  # some optimizers factor a matrix only from 128 x 128
_CUT = 5000
_STEPS = 3


@dataclass(frozen=True)
class Rehearsal:
    optimizer_class: Callable[..., torch.optim.Optimizer]
    defaults: Settings
    device: torch.device

    def require_element_wise(self, settings: Settings) -> None:
        """Raise unless updating a matrix in two flat pieces is the same as updating it whole."""
        generator = torch.Generator().manual_seed(0)
        values = torch.randn(_STEPS + 1, *_SHAPE, generator=generator, device="cpu").float()
        values *= torch.logspace(-1, 1, _SHAPE[0], device="cpu")[:, None]
        start, *grads = values.to(self.device)
        whole = start.clone()
        self._build([whole], settings)  # its own errors need no explaining
        try:
            self._run([whole], [[grad] for grad in grads], settings)
            pieces = _cut(start)
            self._run(pieces, list(map(_cut, grads)), settings)
            allowed = 1e-4 * (whole - start).abs().max() + 1e-6 * whole.abs()
            if ((torch.cat(pieces).view(_SHAPE) - whole).abs() <= allowed).all():
                return
            cause = "a matrix updated in pieces came out differently"
        except Exception as error:
            cause = one_line(error)
        raise ValueError(
            f"ShardedOptimizer needs an optimizer that updates each element on its own, and "
            f"{getattr(self.optimizer_class, '__name__', self.optimizer_class)} does not "
            f"({cause}). Use it as a plain optimizer, or in torch's ZeroRedundancyOptimizer, "
            "which keeps each parameter whole."
        )

    def blank_state(self, settings: Settings, dtype: torch.dtype) -> dict[str, Any]:
        """Return one parameter's state entries. Those with a value per element are empty."""
        toy = torch.ones(7, dtype=dtype, device=self.device)
        state = self._run([toy], [[torch.ones_like(toy)]], settings).state[toy]
        for key, value in state.items():
            if not isinstance(value, Tensor) and compat.find_tensors(value):
                raise TypeError(f"the optimizer's {key!r} nests tensors, so it cannot be resharded")
        return {
            key: value[:0] if isinstance(value, Tensor) and value.shape == toy.shape else value
            for key, value in state.items()
        }

    def _build(self, toys: Sequence[Tensor], settings: Settings) -> torch.optim.Optimizer:
        group = {"params": [toy.requires_grad_() for toy in toys], **copy.deepcopy(dict(settings))}
        return self.optimizer_class([group], **copy.deepcopy(dict(self.defaults)))

    def _run(
        self, toys: Sequence[Tensor], steps: Sequence[Sequence[Tensor]], settings: Settings
    ) -> torch.optim.Optimizer:
        devices = [self.device] if self.device.type == "cuda" else []
        with torch.random.fork_rng(devices), warnings.catch_warnings(), without_global_step_hooks():
            warnings.simplefilter("ignore")
            optimizer = self._build(toys, settings)
            if optimizer.param_groups[0].get("lr") is not None:  # a warm-up starts from zero
                optimizer.param_groups[0]["lr"] = optimizer.param_groups[0]["lr"] * 0 + 0.01
            for grads in steps:
                for toy, grad in zip(toys, grads, strict=True):
                    toy.grad = grad.clone()
                optimizer.step()
        return optimizer


def _cut(matrix: Tensor) -> list[Tensor]:
    return [piece.clone() for piece in matrix.flatten().tensor_split([_CUT])]
