"""The optimizer that users see. An inner one, of their class, updates this rank's shares."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import compat
from ..compat.optim import versions_are_counted
from ..fusion import Fusion
from ..planning import Plan
from . import checkpoint, clipping, gradient_guard, kinds, members
from .modes import in_default_modes
from .states import ParamGroup, blank_states
from .updater import Updater

_OWN_ATTRIBUTES = ("defaults", "model", "param_groups", "state")


class ShardedOptimizer(Optimizer):
    """``optimizer_class(params, **defaults)``, with each rank updating a share of every parameter.

    ``model`` is a ``FusedDDP``, and ``params`` defaults to all its parameters. Construct it, and
    call ``step``, on every rank.

    ``optimizer_class`` is one of torch's own element-wise optimizers, such as ``AdamW`` or ``SGD``.
    Any other, even a subclass, needs ``elementwise=True``. That is your word that it updates each
    element from that element's value, gradient and state, and uses no shape, norm or mean. Its own
    attributes and methods are passed on. Call those that use the weights on every rank.

    With ``overlap=True``, ``step`` returns early and the weights arrive under the next forward.
    Torch functions and modules wait for them. Code that hands a kept reference to a parameter
    straight to ``torch.tensor``, ``torch.as_tensor`` or an extension may read old values.
    """

    # Lightning calls these methods on a proxy that only forwards reads. So after __init__, they
    # change objects in place: an attribute that they set would stay on the proxy.

    @in_default_modes
    def __init__(
        self,
        model: nn.Module,
        optimizer_class: Callable[..., Optimizer],
        params: Iterable[Any] | None = None,
        *,
        elementwise: bool = False,
        overlap: bool = False,
        **defaults: Any,
    ) -> None:
        self.model = compat.uncompiled(model)
        """The ``FusedDDP`` that forward has to go through."""
        fusion = getattr(self.model, "fusion", None)
        if not isinstance(fusion, Fusion):
            raise TypeError(
                f"ShardedOptimizer needs a fused model, not a {type(model).__name__}: wrap the "
                "module in arfuse.FusedDDP, or call arfuse.attach on the DDP. Under Lightning, "
                "pass self.trainer.model and use FusedDDPStrategy. Under Hugging Face's Trainer, "
                "use FusionCallback(trainer, shard_optimizer=True)."
            )
        if not versions_are_counted():
            raise RuntimeError(
                f"torch {torch.__version__} does not count changes to a tensor as ShardedOptimizer "
                "expects, so it could miss a change to a gradient: use a plain optimizer"
            )
        self._peers = fusion.peers
        updater = Updater(fusion, bool(overlap))
        with updater.agreement.on_every_rank(self) as facts:
            facts["overlap"] = bool(overlap)
            kinds.check_class(optimizer_class, elementwise)
            super().__init__(model.parameters() if params is None else params, {})
            updater.build(self, lambda groups: optimizer_class(groups, **defaults))
        self._updater, self.defaults = updater, updater.inner.defaults
        updater.take_up(self)

    @compat.not_compiled
    def __getattr__(self, name: str) -> Any:
        # Private names are not passed on: with them, GradScaler would leave unscaling to step().
        if name.startswith("_") or not hasattr(self, "_updater"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return members.read(self._updater, self, name)

    @compat.not_compiled
    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name.startswith("_") or name in _OWN_ATTRIBUTES or hasattr(type(self), name)
        if (
            is_own
            or not hasattr(self, "_updater")
            or type(self._updater.inner) in kinds.ELEMENTWISE
        ):
            super().__setattr__(name, value)
        else:
            members.write(self._updater, name, value)

    @property
    def gather_plan(self) -> Plan | None:
        """The groups in which weights are gathered under ``overlap=True``, from the second step."""
        return self._updater.gatherer.plan

    @in_default_modes
    def add_param_group(self, param_group: ParamGroup) -> None:
        """Add a group of parameters. Call it on every rank."""
        if not hasattr(self, "_updater"):
            return super().add_param_group(param_group)
        updater, groups, state = self._updater, len(self.param_groups), dict(self.state)
        updater.sharding.land_weights()
        try:
            with updater.agreement.on_every_rank(self):
                super().add_param_group(param_group)
                updater.add_last_group(self)
        except Exception:
            del self.param_groups[groups:]
            self.state.clear()
            self.state.update(state)
            raise
        updater.take_up(self)

    @compat.not_compiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update this rank's shares, and gather the others'. Call it on every rank."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._update()
        return loss

    @in_default_modes
    def _update(self) -> None:
        self._updater.step(self)

    @in_default_modes
    def zero_grad(self, set_to_none: bool = True) -> None:
        gradients = (parameter.grad for parameter in self._chosen(None))
        with gradient_guard.zeroing(gradients, in_place=not set_to_none):
            super().zero_grad(set_to_none)

    @in_default_modes
    def clip_grad_norm_(
        self,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = False,
        *,
        parameters: Iterable[Tensor] | None = None,
    ) -> Tensor:
        """Do ``torch.nn.utils.clip_grad_norm_``, by default over this optimizer's parameters.

        Call it on every rank. All get the same norm.
        """
        return clipping.clip_by_global_norm_(
            self._updater.sharding,
            self._chosen(parameters),
            max_norm,
            norm_type,
            error_if_nonfinite,
        )

    @in_default_modes
    def clip_grad_value_(
        self, clip_value: float, *, parameters: Iterable[Tensor] | None = None
    ) -> None:
        """Do ``torch.nn.utils.clip_grad_value_``, by default over this optimizer's parameters.

        Call it on every rank.
        """
        clipping.clip_by_value_(self._updater.sharding, self._chosen(parameters), clip_value)

    @in_default_modes
    def full_state_dict(self) -> dict[str, Any]:
        """Return what the plain optimizer's ``state_dict()`` would, as a copy on the CPU.

        Call it on every rank. Each gets the whole state, so any one of them can save it.
        """
        own = dict(self.state)
        whole = checkpoint.whole_states(self._updater, self)
        try:
            self.state.update(whole)  # so that state dict hooks see the whole state too
            state_dict = super().state_dict()
        finally:
            self.state.update(own)
        return {**state_dict, "param_groups": checkpoint.copy_to_cpu(state_dict["param_groups"])}

    @in_default_modes
    def state_dict(self) -> dict[str, Any]:
        """Return this rank's shares as DTensors, for ``torch.distributed.checkpoint``. Local.

        ``torch.save`` refuses them. For one file, use ``full_state_dict``.
        """
        state_dict, updater = super().state_dict(), self._updater
        translator, states = checkpoint.Translator(self._peers), state_dict["state"]
        groups, blanks = state_dict["param_groups"], updater.blank_states(self)
        for key, parameter in self._keyed(groups):
            blank, whole = blanks[id(parameter)], id(parameter) in updater.whole
            states[key] = translator.stored(states.get(key), parameter, blank, whole)
        for group in groups:
            group[checkpoint.VERSION_KEY] = checkpoint.VERSION
        return state_dict

    @in_default_modes
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load this rank's shares, or take them from a whole state. Call it on every rank."""
        groups = [dict(group) for group in state_dict["param_groups"]]
        for group in groups:
            checkpoint.check_version(group)
            group.pop(checkpoint.VERSION_KEY, None)
        if [len(g["params"]) for g in groups] != [len(g["params"]) for g in self.param_groups]:
            raise ValueError("the state is for an optimizer with other parameter groups")
        translator, names = checkpoint.Translator(self._peers), self._updater.names
        stored = checkpoint.by_number(state_dict["state"])
        keyed = list(self._keyed(groups))
        blanks = blank_states(
            type(self._updater.inner),
            [
                {**g, "params": own["params"]}
                for g, own in zip(groups, self.param_groups, strict=True)
            ],
            {id(parameter): stored.get(key, {}) for key, parameter in keyed},
            {id(parameter): parameter.numel() for _, parameter in keyed},
            is_live=False,
        )
        numbers = {key for group in groups for key in group["params"]}
        states = {key: state for key, state in stored.items() if key not in numbers}
        for key, p in keyed:
            if state := translator.live(stored.get(key, {}), names[id(p)], p, blanks[id(p)]):
                states[key] = state
        states = compat.tree_map_only(
            Tensor, lambda t: t.clone() if t.is_inference() else t, states
        )
        own_state, own_groups = self.state, self.param_groups
        super().load_state_dict({"state": states, "param_groups": groups})
        own_state.clear()
        own_state.update(self.state)
        own_groups[:] = self.param_groups
        self.state, self.param_groups = own_state, own_groups
        self._updater.after_load(self)

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError(
            "a ShardedOptimizer cannot be copied or pickled: save its full_state_dict(), or use "
            "torch.distributed.checkpoint"
        )

    def _chosen(self, parameters: Iterable[Tensor] | None) -> list[Tensor]:
        if isinstance(parameters, Tensor):
            return [parameters]
        if parameters is None:
            parameters = self._updater.parameters_in(self.param_groups).values()
        return list(parameters)

    def _keyed(self, stored_groups: Sequence[ParamGroup]) -> Iterator[tuple[Any, Tensor]]:
        """Yield each updated parameter, after the key that it has in a state dict."""
        for stored, group in zip(stored_groups, self.param_groups, strict=True):
            for key, parameter in zip(stored["params"], group["params"], strict=True):
                if id(parameter) in self._updater.names:
                    yield key, parameter
