"""Running the user's optimizer class on this rank's shares of the parameters."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .. import compat
from ..compat import weight_guard
from ..compat.optim import step_without_hooks
from ..fusion import Fusion
from ..log import logger
from ..payloads import shares
from ..planning import RAW, Plan
from . import kinds
from .agreement import RankCheck
from .gradient_guard import PartlyReduced
from .sharding import Sharding
from .states import ParamGroup, State, blank_states, is_per_element, settings_of, share_size
from .weight import Weight


class Updater:
    """Owns the inner optimizer. The user's groups and state are lent to it for each call.

    A weight that differs between the ranks cannot be put together from their shares. From the step
    that finds one, every rank gathers its gradient, keeps all of its state and updates all of it.
    """

    def __init__(self, fusion: Fusion, overlap: bool) -> None:
        self._fusion, self._peers, self._overlap = fusion, fusion.peers, overlap
        internals = fusion.internals
        rows = zip(internals.parameters, internals.names, internals.sparse, strict=True)
        self.names = {id(p): name for p, name, sparse in rows if not (sparse or p.is_complex())}
        """Of the parameters that can be sharded. Like the other tables, it is keyed by id."""
        self.whole: set[int] = set()
        """The parameters that are no longer shared out."""
        self.agreement = RankCheck(self._peers, self.names)
        self.inner: Optimizer
        self._weights: dict[int, Weight] = {}
        self._gathered: list[Weight] = []
        """Those that were in the groups when the ranks last compared them."""
        self._groups: dict[int, tuple[ParamGroup, ParamGroup]] = {}
        """Each of the user's groups, and the inner optimizer's counterpart of it."""
        self._plan: Plan | None = None
        """The model's, when the gathers' encoding was chosen."""

    def build(self, outer: Optimizer, factory: Callable[[list[ParamGroup]], Optimizer]) -> None:
        """Make the inner optimizer. Local. Call ``take_up`` next."""
        with self._loaded(outer.param_groups):
            groups = list(map(self._counterpart, outer.param_groups))
            self.inner = factory(groups)
        kinds.check_instance(self.inner)
        self._read_back(outer, outer.param_groups, {})

    def add_last_group(self, outer: Optimizer) -> None:
        """Give the inner optimizer the group that was just added. Local. Call ``take_up`` next."""
        *earlier, group = outer.param_groups
        self._lend(outer, earlier)
        with self._loaded([group]):
            self.inner.add_param_group(self._counterpart(group))
        self._read_back(outer, outer.param_groups, {})

    def take_up(self, outer: Optimizer) -> None:
        """Reduce-scatter and gather for the parameters that the groups now have. A collective."""
        parameters = self.parameters_in(outer.param_groups)
        self._weights = {key: self._weight(parameter) for key, parameter in parameters.items()}
        self._gathered = list(self._weights.values())
        self.sharding = Sharding.of(self._fusion, parameters.values())
        self.sharding.land_weights()
        self.gatherer, self._plan = self.sharding.gatherer(self._gathered, self._overlap), None

    def parameters_in(self, groups: Sequence[ParamGroup]) -> dict[int, Tensor]:
        """Return the parameters that are updated, which leaves out the frozen ones."""
        return {id(p): p for group in groups for p in group["params"] if id(p) in self.names}

    def after_load(self, outer: Optimizer) -> None:
        """Take all state to be in shares, and let the inner optimizer bring it up to date."""
        self.whole.clear()
        self._cut([weight for weight in self._weights.values() if weight.whole])
        with self.lending(outer):
            inner = self.inner
            inner.__setstate__({"state": inner.state, "param_groups": inner.param_groups})

    def step(self, outer: Optimizer) -> None:
        """Update the weights, and gather them or start to. A collective."""
        self.sharding.land_weights()
        self.sharding.require_own_backward()
        parameters = self.parameters_in(outer.param_groups)
        shared = self.sharding.gradient_shares([p.grad for p in parameters.values()])
        gradients = dict(zip(parameters, shared, strict=True))
        self._compare("step()", outer, with_gradients=True)
        for group in outer.param_groups:
            if any(p.grad is not None for p in group["params"] if id(p) not in parameters):
                raise RuntimeError(
                    "a parameter in param_groups has a gradient that DDP does not reduce-scatter. "
                    "If it was frozen or absent when DDP was built, wrap the model again and make "
                    "a new optimizer. Otherwise give it to a second, plain optimizer."
                )
        for key, parameter in parameters.items():
            if key in self.whole:
                gathered = self.gather(gradients[key], parameter)
                if isinstance(gradient := parameter.grad, PartlyReduced):
                    gradients[key] = gathered
                elif gradient is not None:
                    gradients[key] = shares.share_of(gradient, 0, 1)
        self._follow_plan()
        with compat.label("update and gather"), self._writing(), self.lending(outer):
            try:
                for key, gradient in gradients.items():
                    self._weights[key].stand_in.grad = gradient
                step_without_hooks(self.inner)
            finally:
                for weight in self._gathered:
                    weight.stand_in.grad = None

    @contextlib.contextmanager
    def writing_in(self, method: str, outer: Optimizer) -> Iterator[None]:
        """Let a method other than ``step`` change the shares, and gather them. A collective."""
        self.agreement.wait_for_every_rank(method)
        self.sharding.land_weights()
        self._compare(method, outer, with_gradients=False)
        with self._writing():
            yield
        self.sharding.land_weights()

    @contextlib.contextmanager
    def lending(self, outer: Optimizer) -> Iterator[None]:
        """Give the inner optimizer the groups and the state, and take back its changes. Local."""
        groups = list(outer.param_groups)
        lent = self._lend(outer, groups)
        try:
            yield
        finally:
            self._read_back(outer, groups, lent)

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

    def blank_states(self, outer: Optimizer) -> dict[int, State]:
        """Return the form of each parameter's live state. Local."""
        sizes = {}
        for key, parameter in self.parameters_in(outer.param_groups).items():
            place = (0, 1) if key in self.whole else (self._peers.rank, self._peers.size)
            sizes[key] = share_size(parameter, *place)
        states = {id(parameter): state for parameter, state in outer.state.items()}
        return blank_states(type(self.inner), outer.param_groups, states, sizes)

    def agreed_blank_states(self, outer: Optimizer) -> dict[int, State]:
        """Return ``blank_states``, if every rank would gather the same entries. A collective."""
        with self.agreement.on_every_rank(outer) as facts:
            blanks = self.blank_states(outer)
            for parameter in self.parameters_in(outer.param_groups).values():
                state, blank = outer.state.get(parameter, {}), blanks[id(parameter)]
                entries = [key for key in state if is_per_element(key, state[key], blank)]
                facts[f"the state of {self.names[id(parameter)]}"] = sorted(entries)
        return blanks

    def _weight(self, parameter: Tensor) -> Weight:
        if (key := id(parameter)) not in self._weights:
            weight_guard.wait_for(parameter)
            self._weights[key] = Weight(self.names[key], parameter, self._peers, key in self.whole)
        return self._weights[key]

    def _stand_ins(self, group: ParamGroup) -> list[Tensor]:
        return [self._weight(p).stand_in for p in group["params"] if id(p) in self.names]

    def _counterpart(self, group: ParamGroup) -> ParamGroup:
        """Update the inner group in place, since the inner optimizer may keep a reference to it."""
        _, inner = self._groups.setdefault(id(group), (group, {}))
        inner.clear()
        inner.update(group, params=self._stand_ins(group))
        if "param_names" in group:
            kept = (id(parameter) in self.names for parameter in group["params"])
            inner["param_names"] = list(compress(group["param_names"], kept))
        return inner

    @contextlib.contextmanager
    def _loaded(self, groups: Sequence[ParamGroup]) -> Iterator[None]:
        """Check new groups, and fill their stand-ins for a constructor that makes state of them."""
        for parameter in (parameter for group in groups for parameter in group["params"]):
            if parameter.requires_grad and id(parameter) not in self.names:
                raise ValueError(
                    f"ShardedOptimizer takes only real parameters with dense gradients that this "
                    f"DDP reduces, and one of shape {list(parameter.shape)} is not. Give it to a "
                    "second, plain optimizer."
                )
        weights = map(self._weight, self.parameters_in(groups).values())
        copied = [weight for weight in weights if not weight.is_contiguous]
        for weight in copied:
            weight.load()
        yield
        for weight in copied:
            weight.unload()

    def _lend(self, outer: Optimizer, groups: Sequence[ParamGroup]) -> dict[int, Any]:
        """Return the keys of the state that was lent, by the id of the inner key."""
        self.inner.param_groups[:] = map(self._counterpart, groups)
        self._groups = {id(group): self._groups[id(group)] for group in groups}
        self.inner.state.clear()
        lent = {}
        for key, state in outer.state.items():
            if weight := self._weights.get(id(key)):
                self.inner.state[weight.stand_in], lent[id(weight.stand_in)] = state, key
            elif not isinstance(key, Tensor):  # some optimizers keep a counter beside the others
                self.inner.state[key], lent[id(key)] = state, key
        return lent

    def _read_back(
        self, outer: Optimizer, groups: Sequence[ParamGroup], lent: dict[int, Any]
    ) -> None:
        real = {id(weight.stand_in): weight.parameter for weight in self._weights.values()}
        for key in lent.keys() - map(id, self.inner.state):
            del outer.state[lent[key]]
        outer.state.update((real.get(id(key), key), s) for key, s in self.inner.state.items())
        self.inner.state.clear()
        found = [list(map(id, inner["params"])) for inner in self.inner.param_groups]
        if found != [list(map(id, self._stand_ins(group))) for group in groups]:
            raise ValueError(
                f"{type(self.inner).__name__} has regrouped its parameters, of which it sees only "
                "flat shares. Give ShardedOptimizer the groups, or edit its param_groups."
            )
        for group, inner in zip(groups, self.inner.param_groups, strict=True):
            for deleted in settings_of(group).keys() - inner.keys():
                del group[deleted]
            group.update(settings_of(inner))
            self._groups[id(group)] = group, inner

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """Have the stand-ins hold the shares for the body, and gather them. A collective."""
        copied = [weight for weight in self._gathered if not weight.is_contiguous]
        for weight in copied:
            weight.load()
        failure = None
        try:
            yield
        except Exception as error:  # some shares have changed, and the other ranks are waiting
            failure = error
        for weight in self._gathered:
            if weight.stand_in.data_ptr() != weight.own_address:
                weight.take_back()
        self.gatherer.gather()
        for weight in copied:
            weight.unload()
        torch.autograd.graph.increment_version([weight.parameter for weight in self._gathered])
        self.gatherer.guard()
        if failure:
            raise failure

    def _cut(self, weights: Sequence[Weight]) -> None:
        if weights:
            self.sharding.land_weights()
            self.gatherer.forget_views()
        for weight in weights:
            weight.whole = id(weight.parameter) in self.whole
            weight.cut()

    def _compare(self, method: str, outer: Optimizer, with_gradients: bool) -> None:
        """Follow edits to the groups, and find the weights that differ. A collective."""

        def differing() -> list[Tensor]:
            shared = [weight.parameter for weight in self._gathered if not weight.whole]
            return self.agreement.differing(method, outer, shared, with_gradients)

        found = differing()
        parameters = self.parameters_in(outer.param_groups)
        if parameters.keys() != {id(weight.parameter) for weight in self._gathered}:
            self.take_up(outer)
            found = differing()
        self._cut([weight for weight in self._gathered if weight.has_moved()])
        if found:
            self._keep_whole(found, outer)

    def _keep_whole(self, parameters: Sequence[Tensor], outer: Optimizer) -> None:
        blanks = self.agreed_blank_states(outer)
        for parameter in parameters:
            for key, value in sorted(outer.state.get(parameter, {}).items()):
                if is_per_element(key, value, blanks[id(parameter)]):
                    value.data = self.gather(value, parameter)  # a running method may hold it
            self.whole.add(id(parameter))
            if self._peers.rank == 0:
                logger.info(
                    "torch_arfuse: %s differs between the ranks, so each updates all of it",
                    self.names[id(parameter)],
                )
        self._cut(list(map(self._weight, parameters)))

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
