"""Running the user's optimizer class on this rank's shares of the parameters."""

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
from .divergence import differing
from .gradient_guard import PartlyReduced
from .rehearsal import Rehearsal
from .sharding import Sharding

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
        self.whole: set[Tensor] = set()
        """Those that are no longer shared out. Their state is flat all the same."""
        self._stand_ins: dict[Tensor, Tensor] = {}
        """The inner optimizer's parameter for each. It has a value only during a step."""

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
            # Through .data, or as a view it would keep the weight's memory in use for good.
            self._stand_ins[parameter] = self._own(parameter).data.requires_grad_()
            stand_ins.append(self._stand_ins[parameter])
        return {**settings_of(group), "params": stand_ins}

    def keep_first(self, groups: int, parameters: int) -> None:
        """Forget the groups and parameters after these, which could not be added."""
        del self.inner.param_groups[groups:]
        for parameter in list(self.names)[parameters:]:
            del self.names[parameter], self._stand_ins[parameter]

    def take_up(self, outer: Optimizer, overlap: bool) -> None:
        """Have the model reduce-scatter the gradients of all the groups so far. A collective."""
        self._read_back(outer)
        self.sharding = Sharding.of(self._fusion, self.names)
        self.sharding.land_weights()
        weights = {name: parameter for parameter, name in self.names.items()}
        self.gatherer = self.sharding.gatherer(weights, overlap)

    @torch.no_grad()
    def step(self, outer: Optimizer) -> None:
        """Update the weights, and gather them or start to. A collective."""
        for group in outer.param_groups:
            if any(p.grad is not None and p not in self.names for p in group["params"]):
                raise RuntimeError(
                    "a parameter that was frozen when DDP was built now has a gradient, which DDP "
                    "does not reduce: wrap the model again, and make a new optimizer"
                )
        self.sharding.land_weights()
        self.sharding.require_own_backward()
        gradients = {p: self.sharding.gradient_share(p) for p in self.names}
        self._keep_differing_weights_whole(outer)
        for parameter in (p for p in self.names if p in self.whole):
            gathered = self.gather(gradients[parameter], parameter)
            if isinstance(gradient := parameter.grad, PartlyReduced):
                gradients[parameter] = gathered
            elif gradient is not None:
                gradients[parameter] = shares.share_of(gradient, 0, 1)
        failure = None
        with compat.label("update and gather"):
            # Shares are cut afresh, so any change to a weight counts.
            values = {parameter: self._own(parameter) for parameter in self.names}
            try:
                self._run_inner(outer, values, gradients)
            except Exception as error:  # some shares have changed, and the other ranks are waiting
                failure = error
            for parameter in self.whole:
                flat = values.pop(parameter)
                if not parameter.is_contiguous():
                    parameter.copy_(flat.view(parameter.shape))
            self.gatherer.gather({self.names[p]: value for p, value in values.items()})
            values.clear()  # they are aliases, for which the guard would wait
        torch.autograd.graph.increment_version(list(self.names))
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

    def _keep_differing_weights_whole(self, outer: Optimizer) -> None:
        shared = {name: p for p, name in self.names.items() if p not in self.whole}
        if not (found := {shared[name] for name in differing(shared, self._peers)}):
            return
        for _, parameter, blank in self.blank_states(outer.param_groups, outer.param_groups):
            if parameter in found and parameter not in self.whole:
                state = outer.state.get(parameter, {})
                for key in sorted(state):
                    if is_per_element(key, state[key], blank):
                        state[key] = self.gather(state[key], parameter)
                self.whole.add(parameter)
                if self._peers.rank == 0:
                    logger.info(
                        "torch_arfuse: %s differs between the ranks, so each updates all of it",
                        self.names[parameter],
                    )

    def _run_inner(
        self,
        outer: Optimizer,
        values: Mapping[Tensor, Tensor],
        gradients: Mapping[Tensor, Tensor | None],
    ) -> None:
        try:
            for parameter, stand_in in self._stand_ins.items():
                stand_in.data, stand_in.grad = values[parameter], gradients[parameter]
            for inner, group in zip(self.inner.param_groups, outer.param_groups, strict=True):
                inner.update(settings_of(group))
            self.inner.state = defaultdict(
                dict, {self._stand_ins[p]: s for p, s in outer.state.items() if p in self.names}
            )
            with without_global_step_hooks():
                self.inner.step()
        finally:
            self._read_back(outer)

    def _read_back(self, outer: Optimizer) -> None:
        for inner, group in zip(self.inner.param_groups, outer.param_groups, strict=True):
            group.update(settings_of(inner))
        for parameter, stand_in in self._stand_ins.items():
            if stand_in in self.inner.state:
                outer.state[parameter] = self.inner.state[stand_in]
            stand_in.grad, stand_in.data = None, stand_in.new_empty(0)
        self.inner.state = defaultdict(dict)

    def _own(self, parameter: Tensor) -> Tensor:
        weight_guard.wait_for(parameter)
        if parameter in self.whole:
            return shares.share_of(parameter, 0, 1)
        return shares.share_of(parameter, self._peers.rank, self._peers.size)


def settings_of(group: Mapping[str, Any]) -> ParamGroup:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def is_per_element(key: str, value: object, blank: State) -> bool:
    """Say whether an entry of a parameter's state has one value for each of its elements."""
    if not isinstance(value, Tensor):
        return False
    if key not in blank:
        return value.dim() > 0
    return isinstance(blank[key], Tensor) and blank[key].shape == (0,)
