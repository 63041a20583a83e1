"""One call of a deployed model: check the inputs, run the user's forward, gather what it leaves."""

import gc
import socket
from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, fx, nn

from .. import compat
from ..checksum import Checksum
from ..comm.groups import Kind, Lease
from ..comm.peers import Peers
from ..weak import weakly
from .agreement import Agreement, DeployError, generators, take_rank_0s, take_rank_0s_generators
from .checkpoints import non_reentrant_checkpoints, stop_redirecting
from .comm import Comm
from .cuts import Cuts
from .dispatch import Dispatcher
from .info import DeployInfo
from .proxy import Proxy, whole_of
from .recording import OUTPUT, Recording

_SAME_CALL = "every rank must call a deployed model with the same shapes, options and modes"
_SAME_INPUTS = "every rank must call a deployed model with the same whole input, but values differ"
_SAME_WEIGHTS = "every rank must hold the same weights and buffers: load a checkpoint on all"
_SAME_KEPT = "every rank must keep the same activations: register a forward hook on all or on none"
_SAME_DRAWS = (
    "forward uses tensors whose values differ between the ranks. If they are random, give their "
    "generator one seed on all ranks"
)


class Calls:
    def __init__(self, model: nn.Module, cut: str, peers: Peers) -> None:
        self._model, self._peers = model, peers
        self._lease = lease = Lease(peers)
        group = lease.group_of_all("deploy", Kind.SEPARATE if lease.is_native else Kind.SHARED)
        self.comm = Comm(peers.rank, peers.size, group)
        self.comm.before_collective = weakly(self._check_progress)
        self.agreement = Agreement(peers)
        self.dispatcher = Dispatcher(self.comm, self.agreement, peers.device.type)
        self._cuts = Cuts(cut, peers)
        self.graph = fx.Graph()
        self.info = DeployInfo(tuple(peers.gather(f"{peers.device} on {socket.gethostname()}")))

    def close(self) -> None:
        self._lease.give_back()
        stop_redirecting(id(self.dispatcher))

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        """Return the model's whole output. A collective."""
        leaves = compat.leaves((args, kwargs))
        inputs = [_plain(leaf) for leaf in leaves if isinstance(leaf, Tensor)]
        kind = self._check_inputs(leaves, inputs)
        cut = self._cuts.for_call(kind, inputs)
        take_rank_0s_generators(self._peers)
        with self.dispatcher.forward() as recording:
            try:
                output = self._run_model(cut, args, kwargs)
                self._gather_kept(recording)
            except Exception as error:
                self._after_failure(error)
                raise
            output = _unwrapped(output)
        for module in self._model.modules():
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
                if isinstance(buffer, Proxy):
                    setattr(module, name, _plain(buffer))
        self._describe(kind, cut, inputs, recording)
        return output

    def _check_inputs(self, leaves: list[object], inputs: list[Tensor]) -> str:
        """Return the kind of the call: all that its cut depends on."""
        device_type = self._peers.device.type
        autocast = torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type)
        kind = (
            f"{', '.join(map(_described, inputs))}; gradients: {torch.is_grad_enabled()}; "
            f"autocast: {autocast}; "
            f"{sum(module.training for module in self._model.modules())} module(s) in training mode"
        )
        options = [_described(leaf) for leaf in leaves if not isinstance(leaf, Tensor)]
        state = _whole(chain(self._model.named_parameters(), self._model.named_buffers()))
        with compat.without_dispatch_modes():
            facts = {
                _SAME_CALL: "; ".join([kind, *options]),
                _SAME_INPUTS: str(Checksum(inputs)),
                _SAME_WEIGHTS: str(Checksum(state.values())),
            }
        difference = self.agreement.difference(facts)
        if difference.startswith(_SAME_WEIGHTS):
            self.agreement.check(
                {f"{_SAME_WEIGHTS}. {n} differs": str(Checksum([t])) for n, t in state.items()}
            )
        if difference:
            raise DeployError(difference)
        if strange := [option for option in options if option.startswith("a ")]:
            raise DeployError(
                "inputs must be tensors, numbers, strings, generators or None, or lists, tuples "
                f"and dicts of them, and one is {strange[0]}"
            )
        return kind

    def _run_model(self, cut: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._peers.size == 1:
            return self._model(*args, **kwargs)
        proxies: dict[int, Tensor] = {}

        def wrap(tensor: Tensor) -> Tensor:
            return proxies.setdefault(id(tensor), self.dispatcher.wrap(_plain(tensor), cut))

        given = [*args, *kwargs.values()]
        passed = compat.tree_map_only(Tensor, wrap, given)
        try:
            with compat.compiled_code_runs_eagerly(), non_reentrant_checkpoints():
                keywords = dict(zip(kwargs, passed[len(args) :], strict=True))
                return self._model(*passed[: len(args)], **keywords)
        finally:
            # Forward had copies of the caller's lists and dicts, and may have stored things there.
            for theirs, ours in zip(given, passed, strict=True):
                if type(theirs) is list:
                    theirs[:] = [_given(item, proxies) for item in ours]
                elif type(theirs) is dict:
                    theirs.clear()
                    theirs.update({key: _given(item, proxies) for key, item in ours.items()})

    def _after_failure(self, error: Exception) -> None:
        """Tell the other ranks, and leave all of them ready for the next call."""
        if self.comm.busy:
            return
        self.agreement.report(error)
        if self.agreement.diverged:  # then some ranks have updated more buffers than others
            buffers = _whole(self._model.named_buffers())
            shapes = repr([(name, b.shape, b.dtype) for name, b in buffers.items()])
            if not self.agreement.difference({_SAME_WEIGHTS: shapes}):
                take_rank_0s(buffers.values(), self._peers)

    def _gather_kept(self, recording: Recording) -> None:
        """Gather the cut tensors that the user can still reach, so that any rank may read them."""
        references = self.dispatcher.cut_proxies
        for generator in generators(self._peers.device):
            self.dispatcher.constants.add(generator.get_state())
        for may_be_garbage in (True, False):
            kept = [i for i, held in enumerate(compat.held_by_python(references)) if held]
            difference = self.agreement.difference(
                {_SAME_DRAWS: str(self.dispatcher.constants), _SAME_KEPT: f"cut tensors {kept}"}
            )
            if not (may_be_garbage and difference.startswith(_SAME_KEPT)):
                break
            gc.collect()
        if difference:
            raise DeployError(difference)
        proxies = [proxy for index in kept if (proxy := references[index]()) is not None]
        self.comm.operator = OUTPUT
        recording.finish(proxies)
        for proxy in proxies:
            _plain(proxy)

    def _describe(self, kind: str, cut: str, inputs: list[Tensor], recording: Recording) -> None:
        weights = [p for p in self._model.parameters() if p.requires_grad]
        training = torch.is_grad_enabled() and any(t.requires_grad for t in (*weights, *inputs))
        cut_s, whole_s = recording.times_s(recording.cut_nodes)
        cut = cut if cut_s else "none"
        self.info = DeployInfo(
            self.info.devices,
            cut,
            tuple(tuple(tensor.shape) for tensor in inputs),
            self._cuts.slices(cut, inputs),
            tuple(self.comm.log),
            cut_s and cut_s / (cut_s + whole_s),
            training,
        )
        self.graph = recording.graph
        gradient_bytes = sum(weight.nbytes for weight in weights) if training else None
        self._cuts.price(kind, inputs, recording, gradient_bytes)

    def _check_progress(self) -> None:
        # Backward follows a graph on which the ranks have agreed.
        if self.dispatcher.in_forward or not compat.in_backward():
            self.agreement.check()


def _plain(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Proxy):
        return tensor
    tensor.adopt()
    tensor.memory.refresh()
    return tensor.whole()


def _whole(tensors: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    """Leave out the cut tensors that a failed call has stored."""
    return {name: whole_of(t) for name, t in tensors if not (isinstance(t, Proxy) and t.part)}


def _unwrapped(output: Any) -> Any:
    """Replace proxies by tensors. Those in other kinds of object stay, and act as whole."""
    if any(isinstance(leaf, Proxy) for leaf in compat.leaves(output)):
        return compat.tree_map_only(Proxy, _plain, output)
    return output


def _given(value: Any, inputs: dict[int, Tensor]) -> Any:
    """Put the caller's own tensors in the place of their proxies."""
    ids = set(map(id, inputs.values()))
    return compat.tree_map_only(Proxy, lambda p: p.whole() if id(p) in ids else p, value)


def _described(leaf: object) -> str:
    if isinstance(leaf, Tensor):
        return f"{leaf.dtype} {list(leaf.shape)}{' with a gradient' if leaf.requires_grad else ''}"
    if isinstance(leaf, torch.Generator):
        return f"generator ({Checksum([leaf.get_state()])})"
    plain = isinstance(leaf, int | float | str | torch.dtype | None)
    return repr(leaf) if plain else f"a {type(leaf).__name__}"
