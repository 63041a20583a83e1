"""The optimizer that users see. An inner one, of their class, updates this rank's shares."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import compat
from ..planning import Plan
from ..runtime import Fusion
from ..runtime.sharded import gradient_guard, weight_guard
from ..runtime.sharded.shares import share_of
from . import checkpoint
from .clipping import clip_by_global_norm_
from .rehearsal import Rehearsal

ParamGroup = dict[str, Any]


class ShardedOptimizer(Optimizer):
    """``optimizer_class(params, **defaults)``, with each rank updating a share of every parameter.

    ``model`` is a ``FusedDDP``, and ``params`` defaults to all its parameters. Construct it, and
    call ``step``, on every rank.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer_class: Callable[..., Optimizer],
        params: Iterable[Any] | None = None,
        **defaults: Any,
    ) -> None:
        fusion = getattr(compat.uncompiled(model), "fusion", None)
        if not isinstance(fusion, Fusion):
            raise TypeError(
                f"ShardedOptimizer needs a fused model, not a {type(model).__name__}: wrap the "
                "module in arfuse.FusedDDP, or call arfuse.attach on the DDP"
            )
        self._fusion = fusion
        self._peers = fusion.peers
        self._rehearsal = Rehearsal(optimizer_class, defaults, self._peers.device)
        self._weights: dict[str, Tensor] = {}
        self._shares: dict[Tensor, Tensor] = {}
        """The inner optimizer's parameter for each of ours. It has a value only during a step."""
        self._built = False
        with self._on_every_rank():
            super().__init__(model.parameters() if params is None else params, {})
            groups = [self._inner_group(group) for group in self.param_groups]
            self._inner = optimizer_class(groups, **defaults)
        self._built = True
        self.defaults = self._inner.defaults
        self._sharding = fusion.sharding()
        self._take_up_parameters()

    @property
    def gather_plan(self) -> Plan | None:
        """The groups in which weights are gathered; None for the first two steps."""
        return self._gatherer.plan

    def add_param_group(self, param_group: ParamGroup) -> None:
        """Call it on every rank."""
        if not self._built:
            return super().add_param_group(param_group)
        self._sharding.land_weights()
        before = len(self.param_groups), dict(self._weights), dict(self._shares)
        try:
            with self._on_every_rank():
                super().add_param_group(param_group)
                self._inner.add_param_group(self._inner_group(param_group))
        except Exception:
            count, self._weights, self._shares = before
            del self.param_groups[count:], self._inner.param_groups[count:]
            raise
        self._take_up_parameters()

    @compat.not_compiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update this rank's shares, and start to gather the others'."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._sharding.land_weights()
        overlap = self._sharding.attached and self._peers.size > 1
        with torch.no_grad():
            with compat.label("update and gather"):
                self._gatherer.gather(self._update(), overlap)
            torch.autograd.graph.increment_version(self._shares)
            self._gatherer.guard(overlap)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        with compat.without_subclass_hooks():
            for parameter in self._shares:
                gradient_guard.unmark(parameter.grad)
            super().zero_grad(set_to_none)

    def clip_grad_norm_(
        self,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = False,
        *,
        parameters: Iterable[Tensor] | None = None,
    ) -> Tensor:
        """``torch.nn.utils.clip_grad_norm_``, by default over this optimizer's parameters.

        Call it on every rank. All get the same norm.
        """
        chosen = list(self._shares if parameters is None else parameters)
        return clip_by_global_norm_(self._sharding, chosen, max_norm, norm_type, error_if_nonfinite)

    def state_dict(self) -> dict[str, Any]:
        """This rank's shares as DTensors, for ``torch.distributed.checkpoint``. Local."""
        state_dict = super().state_dict()
        translator, states = checkpoint.Translator(self._peers), state_dict["state"]
        for key, _, parameter, blank in self._entries(state_dict["param_groups"]):
            states[key] = translator.stored(states.get(key), parameter, blank)
        for group in state_dict["param_groups"]:
            group[checkpoint.VERSION_KEY] = checkpoint.VERSION
        return state_dict

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes our own kind of state, or a plain optimizer's whole one. Local."""
        groups = [dict(group) for group in state_dict["param_groups"]]
        for group in groups:
            checkpoint.check_version(group)
            group.pop(checkpoint.VERSION_KEY, None)
        if [len(g["params"]) for g in groups] != [len(g["params"]) for g in self.param_groups]:
            raise ValueError("the state is for an optimizer with other parameter groups")
        translator = checkpoint.Translator(self._peers)
        stored = checkpoint.by_number(state_dict["state"])
        states = {
            key: state
            for key, name, parameter, blank in self._entries(groups)
            if (state := translator.live(stored.get(key, {}), name, parameter, blank))
        }
        super().load_state_dict({"state": states, "param_groups": groups})

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("a ShardedOptimizer cannot be copied or pickled: save its state_dict()")

    @contextlib.contextmanager
    def _on_every_rank(self) -> Iterator[None]:
        """Raise on all ranks if any fails in the body, or if they differ in their parameters."""
        failure = None
        try:
            yield
        except Exception as error:
            failure = error
        everyone = self._peers.gather([str(failure or ""), list(self._weights)])
        if failure:
            raise failure
        for rank, (error_text, names) in enumerate(everyone):
            if error_text:
                raise ValueError(f"on rank {rank}: {error_text}")
            if names != everyone[0][1]:
                raise ValueError(
                    f"every rank must give ShardedOptimizer the same parameters in the same "
                    f"order, but ranks 0 and {rank} differ"
                )

    def _inner_group(self, group: ParamGroup) -> ParamGroup:
        self._rehearsal.require_element_wise(_settings(group))
        reduced = self._fusion.reduced_parameters()
        shares = []
        for parameter in dict.fromkeys(group["params"]):
            name = reduced.get(parameter)
            if name is None and not parameter.requires_grad:
                continue
            if name is None or parameter.is_complex():
                raise ValueError(
                    f"ShardedOptimizer takes only real parameters with dense gradients that this "
                    f"DDP reduces, and one of shape {list(parameter.shape)} is not. Give it to a "
                    "second, plain optimizer."
                )
            self._weights[name] = parameter
            # Through .data, or as a view it would keep the weight's memory in use for good.
            self._shares[parameter] = self._own(parameter).data.requires_grad_()
            shares.append(self._shares[parameter])
        return {**_settings(group), "params": shares}

    def _take_up_parameters(self) -> None:
        self._read_back()
        self._fusion.shard(list(self._shares))
        self._sharding.land_weights()
        self._gatherer = self._sharding.gatherer(dict(self._weights))

    def _update(self) -> dict[str, Tensor]:
        """Run the inner optimizer. Shares are cut afresh, so any change to a weight counts."""
        for group in self.param_groups:
            if any(p.grad is not None and p not in self._shares for p in group["params"]):
                raise RuntimeError(
                    "a parameter that was frozen when DDP was built now has a gradient, which DDP "
                    "does not reduce: wrap the model again, and make a new optimizer"
                )
        gradients = list(map(self._sharding.gradient_share, self._shares))
        own = {name: self._own(weight) for name, weight in self._weights.items()}
        try:
            for share, value, gradient in zip(
                self._shares.values(), own.values(), gradients, strict=True
            ):
                share.data, share.grad = value, gradient
            for inner, group in zip(self._inner.param_groups, self.param_groups, strict=True):
                inner.update(_settings(group))
            self._inner.state = defaultdict(
                dict, {self._shares[p]: s for p, s in self.state.items() if p in self._shares}
            )
            self._inner.step()
        finally:
            self._read_back()
        return own

    def _read_back(self) -> None:
        for inner, group in zip(self._inner.param_groups, self.param_groups, strict=True):
            group.update(_settings(inner))
        for parameter, share in self._shares.items():
            if share in self._inner.state:
                self.state[parameter] = self._inner.state[share]
            share.grad, share.data = None, share.new_empty(0)
        self._inner.state = defaultdict(dict)

    def _own(self, parameter: Tensor) -> Tensor:
        weight_guard.wait_for(parameter)
        return share_of(parameter, self._peers.rank, self._peers.size)

    def _entries(
        self, stored_groups: list[ParamGroup]
    ) -> Iterator[tuple[Any, str, Tensor, checkpoint.State]]:
        """For each parameter: its key in a state dict, its name, itself and a blank state."""
        names = {weight: name for name, weight in self._weights.items()}
        for stored, group in zip(stored_groups, self.param_groups, strict=True):
            settings = _settings(stored)
            blank = functools.cache(functools.partial(self._rehearsal.blank_state, settings))
            for key, parameter in zip(stored["params"], group["params"], strict=True):
                if parameter in self._shares:
                    yield key, names[parameter], parameter, blank(parameter.dtype)


def _settings(group: Mapping[str, Any]) -> ParamGroup:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}
