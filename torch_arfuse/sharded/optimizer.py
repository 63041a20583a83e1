"""The optimizer that users see. An inner one, of their class, updates this rank's shares."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import compat
from ..fusion import Fusion
from ..planning import Plan
from . import checkpoint, clipping, gradient_guard
from .updater import ParamGroup, Updater


class ShardedOptimizer(Optimizer):
    """``optimizer_class(params, **defaults)``, with each rank updating a share of every parameter.

    ``model`` is a ``FusedDDP``, and ``params`` defaults to all its parameters. Construct it, and
    call ``step``, on every rank.

    With ``overlap=True``, ``step`` returns early and the weights arrive under the next forward.
    Torch functions and modules wait for them. Code that hands a kept reference to a parameter
    straight to ``torch.tensor``, ``torch.as_tensor`` or an extension may read old values.
    """

    # Lightning calls these methods on a proxy that only forwards reads. So after __init__, they
    # change objects in place: an attribute that they set would stay on the proxy.

    def __init__(
        self,
        model: nn.Module,
        optimizer_class: Callable[..., Optimizer],
        params: Iterable[Any] | None = None,
        *,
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
        self._peers = fusion.peers
        self._overlap = bool(overlap)
        self._updater = updater = Updater(fusion, optimizer_class, defaults)
        self._built = False
        with self._on_every_rank():
            super().__init__(model.parameters() if params is None else params, {})
            groups = [updater.inner_group(group) for group in self.param_groups]
            updater.inner = optimizer_class(groups, **defaults)
        self._built = True
        self.defaults = updater.inner.defaults
        updater.take_up(self, self._overlap)

    @property
    def gather_plan(self) -> Plan | None:
        """The groups in which weights are gathered under ``overlap=True``, from the second step."""
        return self._updater.gatherer.plan

    def add_param_group(self, param_group: ParamGroup) -> None:
        """Add a group of parameters. Call it on every rank."""
        if not self._built:
            return super().add_param_group(param_group)
        updater = self._updater
        updater.sharding.land_weights()
        groups, parameters = len(self.param_groups), len(updater.names)
        try:
            with self._on_every_rank():
                super().add_param_group(param_group)
                updater.inner.add_param_group(updater.inner_group(param_group))
        except Exception:
            del self.param_groups[groups:]
            updater.keep_first(groups, parameters)
            raise
        updater.take_up(self, self._overlap)

    @compat.not_compiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update this rank's shares, and gather the others'. Call it on every rank."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._updater.step(self)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        gradients = (parameter.grad for parameter in self._updater.names)
        with gradient_guard.zeroing(gradients, in_place=not set_to_none):
            super().zero_grad(set_to_none)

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

    def clip_grad_value_(
        self, clip_value: float, *, parameters: Iterable[Tensor] | None = None
    ) -> None:
        """Do ``torch.nn.utils.clip_grad_value_``, by default over this optimizer's parameters.

        Call it on every rank.
        """
        clipping.clip_by_value_(self._updater.sharding, self._chosen(parameters), clip_value)

    def full_state_dict(self) -> dict[str, Any]:
        """Return what the plain optimizer's ``state_dict()`` would, as a copy on the CPU.

        Call it on every rank. Each gets the whole state, so any one of them can save it.
        """
        own = dict(self.state)
        whole = checkpoint.whole_states(self._updater, self.param_groups, own)
        try:
            self.state.update(whole)  # so that state dict hooks see the whole state too
            state_dict = super().state_dict()
        finally:
            self.state.update(own)
        return {**state_dict, "param_groups": checkpoint.copy_to_cpu(state_dict["param_groups"])}

    def state_dict(self) -> dict[str, Any]:
        """Return this rank's shares as DTensors, for ``torch.distributed.checkpoint``. Local.

        ``torch.save`` refuses them. For one file, use ``full_state_dict``.
        """
        state_dict, updater = super().state_dict(), self._updater
        translator, states = checkpoint.Translator(self._peers), state_dict["state"]
        groups, whole = state_dict["param_groups"], updater.whole
        for key, parameter, blank in updater.blank_states(groups, self.param_groups):
            states[key] = translator.stored(states.get(key), parameter, blank, parameter in whole)
        for group in groups:
            group[checkpoint.VERSION_KEY] = checkpoint.VERSION
        return state_dict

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
        states = {
            key: state
            for key, parameter, blank in self._updater.blank_states(groups, self.param_groups)
            if (state := translator.live(stored.get(key, {}), names[parameter], parameter, blank))
        }
        own_state, own_groups = self.state, self.param_groups
        super().load_state_dict({"state": states, "param_groups": groups})
        own_state.clear()
        own_state.update(self.state)
        own_groups[:] = self.param_groups
        self.state, self.param_groups = own_state, own_groups
        self._updater.share_out_again()

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError(
            "a ShardedOptimizer cannot be copied or pickled: save its full_state_dict(), or use "
            "torch.distributed.checkpoint"
        )

    def _chosen(self, parameters: Iterable[Tensor] | None) -> list[Tensor]:
        if isinstance(parameters, Tensor):
            return [parameters]
        return list(self._updater.names if parameters is None else parameters)

    @contextlib.contextmanager
    def _on_every_rank(self) -> Iterator[None]:
        """Raise on all ranks if any fails in the body, or if they differ in their parameters."""
        failure = None
        try:
            yield
        except Exception as error:
            failure = error
        names = list(self._updater.names.values())
        everyone = self._peers.unanimous([names, self._overlap], failure, ValueError, TypeError)
        for rank, arguments in enumerate(everyone):
            if arguments != everyone[0]:
                raise ValueError(
                    f"every rank must give ShardedOptimizer the same parameters in the same "
                    f"order, and the same overlap, but ranks 0 and {rank} differ"
                )
