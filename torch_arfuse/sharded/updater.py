"""Running the user's optimizer class on this rank's shares of the parameters."""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .. import compat
from ..compat import weight_guard
from ..compat.optim import without_global_step_hooks
from ..fusion import Fusion
from ..log import logger
from ..payloads import shares
from ..planning import RAW, Plan
from .divergence import differing
from .gradient_guard import PartlyReduced
from .rehearsal import Rehearsal
from .sharding import Sharding
from .weight import Weight

ParamGroup = dict[str, Any]
State = dict[str, Any]


class Updater:
    """Owns the inner optimizer. The settings and the state are lent to it for each step.

    A weight that differs between the ranks cannot be put together from their shares. From the step
    that finds one, every rank gathers its gradient, keeps all of its state and updates all of it.
    """

    def __init__(
        self, fusion: Fusion, optimizer_class: Callable[..., Optimizer], defaults: dict[str, Any]
    ) -> None:
        self._fusion = fusion
        self._peers = fusion.peers
        self._rehearsal = Rehearsal(optimizer_class, defaults, self._peers.device)
        self.inner: Optimizer
        self.names: dict[Tensor, str] = {}
        """The parameters that are updated, in order."""
        self._weights: list[Weight] = []
        self._plan: Plan | None = None
        """The model's, when the gathers' encoding was chosen."""

    @property
    def whole(self) -> set[Tensor]:
        """The parameters that are no longer shared out."""
        return {weight.parameter for weight in self._weights if weight.whole}

    def inner_group(self, group: ParamGroup) -> ParamGroup:
        """Check a parameter group, and return the inner optimizer's counterpart of it."""
        self._rehearsal.require_element_wise(settings_of(group))
        internals = self._fusion.internals
        rows = zip(internals.parameters, internals.names, internals.sparse, strict=True)
        reduced = {parameter: name for parameter, name, sparse in rows if not sparse}
        stand_ins = []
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
            self.names[parameter] = name
            weight_guard.wait_for(parameter)
            self._weights.append(Weight(name, parameter, self._peers))
            stand_ins.append(self._weights[-1].stand_in)
        return {**settings_of(group), "params": stand_ins}

    def keep_first(self, groups: int, parameters: int) -> None:
        """Forget the groups and parameters after these, which could not be added."""
        del self.inner.param_groups[groups:]
        for parameter in list(self.names)[parameters:]:
            del self.names[parameter]
        del self._weights[parameters:]

    def take_up(self, outer: Optimizer, overlap: bool) -> None:
        """Have the model reduce-scatter the gradients of all the groups so far. A collective."""
        self._parameters = list(self.names)
        self._stand_ins = {id(weight.parameter): weight.stand_in for weight in self._weights}
        self._read_back(outer, [])
        self.sharding = Sharding.of(self._fusion, self.names)
        self.sharding.land_weights()
        self.gatherer, self._plan = self.sharding.gatherer(self._weights, overlap), None

    def share_out_again(self) -> None:
        """Take every weight's state to be in shares, as it is after a load."""
        self._cut([weight for weight in self._weights if weight.whole], whole=False)

    @torch.no_grad()
    def step(self, outer: Optimizer) -> None:
        """Update the weights, and gather them or start to. A collective."""
        for group in outer.param_groups:
            if any(p.grad is not None for p in group["params"] if id(p) not in self._stand_ins):
                raise RuntimeError(
                    "a parameter that was frozen when DDP was built now has a gradient, which DDP "
                    "does not reduce: wrap the model again, and make a new optimizer"
                )
        self.sharding.land_weights()
        self.sharding.require_own_backward()
        gradients = self._gradients_to_apply(outer)
        self._follow_plan()
        failure = None
        with compat.label("update and gather"):
            copied = [weight for weight in self._weights if not weight.is_contiguous]
            for weight in copied:
                weight.load()
            try:
                self._run_inner(outer, gradients)
            except Exception as error:  # some shares have changed, and the other ranks are waiting
                failure = error
            self.gatherer.gather()
            for weight in copied:
                weight.unload()
        torch.autograd.graph.increment_version(self._parameters)
        self.gatherer.guard()
        if failure:
            raise failure

    def gather(self, share: Tensor | None, parameter: Tensor) -> Tensor:
        """Put the ranks' shares together as one flat tensor. A collective."""
        peers = self._peers
        size = shares.padded_size(parameter, peers.size)
        dtype = parameter.dtype if share is None else share.dtype
        own = torch.zeros(size, dtype=dtype, device=peers.device)
        if share is not None:
            own[: len(share)] = share
        whole = own.new_empty(size * peers.size)
        if size:
            compat.all_gather_single(whole, own, group=peers.group)
        return whole[: parameter.numel()]

    def blank_states(
        self, stored_groups: Sequence[ParamGroup], groups: Sequence[ParamGroup]
    ) -> Iterator[tuple[Any, Tensor, State]]:
        """Yield each parameter's key in ``stored_groups``, itself, and the form of its state."""
        for stored, group in zip(stored_groups, groups, strict=True):
            blanks: dict[torch.dtype, State] = {}
            for key, parameter in zip(stored["params"], group["params"], strict=True):
                if parameter in self.names:
                    if (dtype := parameter.dtype) not in blanks:
                        blanks[dtype] = self._rehearsal.blank_state(settings_of(stored), dtype)
                    yield key, parameter, blanks[dtype]

    def _cut(self, weights: Sequence[Weight], whole: bool | None = None) -> None:
        if weights:
            self.sharding.land_weights()
            self.gatherer.forget_views()
        for weight in weights:
            weight.whole = weight.whole if whole is None else whole
            weight.cut()

    def _gradients_to_apply(self, outer: Optimizer) -> list[Tensor | None]:
        """Find the weights that differ, and return each stand-in's gradient. A collective."""
        weights, sharding = self._weights, self.sharding
        gradients = [parameter.grad for parameter in self._parameters]
        own = sharding.gradient_shares(gradients)
        moved = [
            place
            for place, (p, weight) in enumerate(zip(self._parameters, weights, strict=True))
            if p.data_ptr() != weight.address or p.stride() != weight.stride
        ]
        self._cut([weights[place] for place in moved])
        shared = [weight for weight in weights if not weight.whole]
        differs = differing([weight.parameter for weight in shared], self._peers)
        if found := [weight for weight, is_so in zip(shared, differs, strict=True) if is_so]:
            self._keep_whole(found, outer)
        for place in [place for place, weight in enumerate(weights) if weight.whole]:
            gathered = self.gather(own[place], self._parameters[place])
            if isinstance(gradient := gradients[place], PartlyReduced):
                own[place] = gathered
            elif gradient is not None:
                own[place] = shares.share_of(gradient, 0, 1)
        return own

    def _keep_whole(self, weights: Sequence[Weight], outer: Optimizer) -> None:
        found = {weight.parameter for weight in weights}
        for _, parameter, blank in self.blank_states(outer.param_groups, outer.param_groups):
            if parameter in found:
                found.remove(parameter)  # a group may name it twice
                state = outer.state.get(parameter, {})
                for key in sorted(state):
                    if is_per_element(key, state[key], blank):
                        state[key] = self.gather(state[key], parameter)
                if self._peers.rank == 0:
                    logger.info(
                        "torch_arfuse: %s differs between the ranks, so each updates all of it",
                        self.names[parameter],
                    )
        self._cut(weights, whole=True)

    def _follow_plan(self) -> None:
        """Have the gathers try the encodings that a new plan gives the gradients. A collective."""
        if (plan := self._fusion.plan) is self._plan or not (plan and self._fusion.active):
            return
        self._plan, used = plan, {group.encoding for group in plan.groups}
        # A saved plan has no prices, and what pays for gradients may not for weights.
        limits = self._fusion.cost.break_even if self._fusion.cost else {}
        limits[self._fusion.config.forced_encoding] = 1.0
        self.gatherer.choose_encoding(
            {name: limit for name, limit in limits.items() if name in used - {RAW}}
        )

    def _run_inner(self, outer: Optimizer, gradients: Sequence[Tensor | None]) -> None:
        stand_ins = self._stand_ins
        self.inner.state = defaultdict(
            dict, {stand_ins[id(p)]: s for p, s in outer.state.items() if id(p) in stand_ins}
        )
        lent = list(self.inner.state.values())
        try:
            for stand_in, gradient in zip(stand_ins.values(), gradients, strict=True):
                stand_in.grad = gradient
            for inner, group in zip(self.inner.param_groups, outer.param_groups, strict=True):
                inner.update(settings_of(group))
            with without_global_step_hooks():
                self.inner.step()
        finally:
            for weight in self._weights:
                weight.stand_in.grad = None
                if weight.stand_in.data_ptr() != weight.own_address:
                    weight.take_back()
            self._read_back(outer, lent)

    def _read_back(self, outer: Optimizer, lent: Sequence[State]) -> None:
        for inner, group in zip(self.inner.param_groups, outer.param_groups, strict=True):
            group.update(settings_of(inner))
        states, self.inner.state = self.inner.state, defaultdict(dict)
        if len(states) != len(lent) or not all(map(operator.is_, states.values(), lent)):
            for weight in self._weights:
                if weight.stand_in in states:
                    outer.state[weight.parameter] = states[weight.stand_in]


def settings_of(group: Mapping[str, Any]) -> ParamGroup:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def is_per_element(key: str, value: object, blank: State) -> bool:
    """Say whether an entry of a parameter's state has one value for each of its elements."""
    if not isinstance(value, Tensor):
        return False
    if key not in blank:
        return value.dim() > 0
    return isinstance(blank[key], Tensor) and blank[key].shape == (0,)
