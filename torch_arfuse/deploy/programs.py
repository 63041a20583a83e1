"""One captured and cut forward for each way of calling a model. Each call is a collective."""

import contextlib
import hashlib
import socket
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .. import compat
from ..planning import FLAT, Link
from ..planning.unmeasured import assumed_cost
from ..runtime.groups import Kind, Lease
from ..runtime.log import one_line
from ..runtime.peers import Peers
from ..runtime.probe import probe
from ..runtime.routes.flat import FlatRoute
from .capture import DeployError, Forward, Modes, capture, plain_attributes
from .choose import Candidate, cheapest
from .comm import Comm
from .info import DeployInfo
from .interpreter import Interpreter
from .part import shares
from .registry import AXES, RULES

_KEPT_PROGRAMS = 64
_PROBE_BYTES, _PROBE_S = 2**22, 0.3


@dataclass(frozen=True)
class _Program:
    forward: Forward
    info: DeployInfo


class Programs:
    def __init__(self, model: nn.Module, cut: str, peers: Peers) -> None:
        self._model, self._cut, self._peers = model, cut, peers
        self._lease = lease = Lease(peers)
        self._group = lease.everyone("deploy", Kind.SEPARATE if lease.is_native else Kind.SHARED)
        self._comm = Comm(peers.rank, peers.size, self._group)
        self._link = self._measure_link()
        self._kept: OrderedDict[Any, _Program] = OrderedDict()
        self.info = DeployInfo(tuple(peers.gather(f"{peers.device} on {socket.gethostname()}")))

    def close(self) -> None:
        self._lease.give_back()

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Forward, list[Tensor]]:
        """Returns the whole tensors of the output."""
        leaves, structure = compat.flatten((args, kwargs))
        inputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        program = self._program(leaves, structure, inputs)
        self.info = program.info
        if torch.is_grad_enabled():
            inputs = [self._comm.with_mean_gradient(t) if t.requires_grad else t for t in inputs]
        cut, device_type = program.info.cut or "none", self._peers.device.type
        with self._rank_0s_randomness() if program.forward.is_random else contextlib.nullcontext():
            tensors = Interpreter(program.forward, cut, self._comm, device_type).run(inputs)
        for module, name, value in program.forward.writes:
            setattr(module, name, value)
        return program.forward, tensors

    def _program(self, leaves: list[Any], structure: Any, inputs: list[Tensor]) -> _Program:
        modules = list(self._model.modules())
        call = (
            f"{', '.join(map(_described, leaves))}; {Modes.now(self._peers.device.type)}; "
            f"{sum(module.training for module in modules)} module(s) in training mode"
        )
        key = (
            call,
            repr(structure),
            tuple(tensor.stride() for tensor in inputs),
            tuple((id(t), t.dtype, t.requires_grad) for t in _state(self._model)),
            tuple((id(m), *plain_attributes(m).items(), *compat.hook_ids(m)) for m in modules),
            sum(map(len, RULES.values())),
        )
        if self._agree(call, known=key in self._kept):
            self._kept.move_to_end(key)
            return self._kept[key]
        if strange := [x for x in leaves if _described(x).startswith("a ")]:
            raise DeployError(
                "inputs must be tensors, numbers, strings or None, or lists, tuples and dicts of "
                f"them, and one is {_described(strange[0])}"
            )

        def with_inputs(model: nn.Module, tensors: list[Tensor]) -> Any:
            supply = iter(tensors)
            filled = [next(supply) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            args, kwargs = compat.unflatten(filled, structure)
            return model(*args, **kwargs)

        self._kept[key] = program = self._build(with_inputs, inputs)
        if len(self._kept) > _KEPT_PROGRAMS:
            self._kept.popitem(last=False)
        return program

    def _agree(self, call: str, known: bool) -> bool:
        """Whether every rank has a program for this call."""
        digest = int.from_bytes(hashlib.sha256(call.encode()).digest()[:6], "big")
        highest, lowest, missing = self._peers.max([digest, -digest, not known])
        if highest != -lowest:
            first, *others = self._peers.gather(call)
            rank, other = next((r, c) for r, c in enumerate(others, start=1) if c != first)
            raise DeployError(
                "every rank must call a deployed model with the same whole input, but the shapes "
                f"or modes differ. Rank 0: {first}. Rank {rank}: {other}."
            )
        return not missing

    def _build(self, call: Any, inputs: list[Tensor]) -> _Program:
        peers, failure, digest = self._peers, None, ""
        try:
            grad = torch.is_grad_enabled()
            with torch.inference_mode(False), torch.set_grad_enabled(grad):
                forward = capture(self._model, call, inputs, peers.device.type)
                info = self._choose(forward, inputs)
            digest = hashlib.sha256(
                repr((info, [n.name for n in forward.graph.nodes])).encode()
            ).hexdigest()
        except Exception as error:
            failure = error
        text = str(failure) if isinstance(failure, DeployError) else failure and one_line(failure)
        everyone = peers.gather([text, digest])
        for rank, (theirs, their_digest) in enumerate(everyone):
            if theirs:
                raise DeployError(theirs if failure else f"on rank {rank}: {theirs}") from failure
            if their_digest != everyone[0][1] and not any(error for error, _ in everyone):
                raise DeployError(f"ranks 0 and {rank} run different operators, or different rules")
        return _Program(forward, info)

    def _choose(self, forward: Forward, inputs: Sequence[Tensor]) -> DeployInfo:
        peers = self._peers
        cuts = list(AXES) if self._cut == "auto" else [self._cut]
        tried = [
            Candidate.of(forward, cut, peers.rank, peers.size, peers.device.type)
            for cut in (cuts if peers.size > 1 else ())
        ]
        candidates = [c for c in tried if c.cut_s] or [Candidate("none", (), 0.0, 1.0)]
        weights = [p for p in self._model.parameters() if p.requires_grad]
        training = torch.is_grad_enabled() and any(t.requires_grad for t in (*weights, *inputs))
        gradient_bytes = sum(weight.nbytes for weight in weights) if training else None
        sizes = [self._size_along(candidate.cut, inputs) for candidate in candidates]
        costs_s = [
            c.costs_s(
                self._link,
                -(-size // peers.size) / size if size else 1 / peers.size,
                gradient_bytes,
            )
            for c, size in zip(candidates, sizes, strict=True)
        ]
        best, size = candidates[index := cheapest(costs_s)], sizes[index]
        return DeployInfo(
            self.info.devices,
            best.cut,
            tuple(tuple(tensor.shape) for tensor in inputs),
            tuple(shares(size, peers.size)) if size else (),
            best.collectives,
            best.cut_s / (best.cut_s + best.whole_s),
            training,
        )

    def _size_along(self, cut: str, inputs: Sequence[Tensor]) -> int:
        sizes = (t.shape[AXES[cut]] for t in inputs if cut in AXES and t.ndim > AXES[cut])
        return next((size for size in sizes if size >= self._peers.size), 0)

    def _measure_link(self) -> Link:
        peers = self._peers
        if self._cut != "auto" or peers.count(torch.are_deterministic_algorithms_enabled()):
            return assumed_cost(peers.device.type, None).links[FLAT]
        return probe(peers, {FLAT: FlatRoute(peers.group)}, _PROBE_BYTES, None, _PROBE_S).links[
            FLAT
        ]

    @contextlib.contextmanager
    def _rank_0s_randomness(self) -> Iterator[None]:
        """Rank 0's generators move on as one process's would. The others' are left as they were."""
        peers = self._peers
        generators = [torch.default_generator]
        if peers.device.type == "cuda":
            generators.append(torch.cuda.default_generators[peers.device.index])
        own = [generator.get_state() for generator in generators]
        for generator, state in zip(generators, own, strict=True):
            message = state.to(peers.device, copy=True)
            torch.distributed.broadcast(message, group=peers.group, group_src=0)
            generator.set_state(message.cpu())
        try:
            yield
        finally:
            for generator, state in zip(generators, own, strict=True):
                if peers.rank:
                    generator.set_state(state)


def _described(leaf: object) -> str:
    if isinstance(leaf, Tensor):
        return f"{leaf.dtype} {list(leaf.shape)}{' with a gradient' if leaf.requires_grad else ''}"
    plain = isinstance(leaf, int | float | str | torch.dtype | None)
    return repr(leaf) if plain else f"a {type(leaf).__name__}"


def _state(model: nn.Module) -> Iterator[Tensor]:
    yield from model.parameters()
    yield from model.buffers()
    for module in model.modules():
        yield from (value for value in vars(module).values() if isinstance(value, Tensor))
