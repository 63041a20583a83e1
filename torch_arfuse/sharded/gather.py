"""Gathering updated weights: at once, or under the next forward if the user asks for that."""

import contextlib
import functools
import logging
import math
import multiprocessing.util
import os
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from .. import compat
from ..comm.peers import Peers
from ..comm.probe import probe
from ..compat import weight_guard
from ..lifecycle.decider import plan_on_rank_0
from ..log import announce
from ..payloads import shares
from ..planning import FLAT, BackwardGraph, BySize, Group, Layout, Parameter, Plan
from ..planning.gather import gather_plan
from ..planning.unmeasured import assumed_cost
from ..trace import Clock, describe
from .channel import Channel
from .first_reads import FirstReads


class _Arrival:
    """One group of weights on its way. It lands in a buffer, so no weight is ever half written."""

    def __init__(
        self, weights: list[Tensor], own: list[Tensor], peers: Peers, channel: Channel
    ) -> None:
        self._weights = weights
        self._stream = torch.cuda.current_stream(peers.device) if weights[0].is_cuda else None
        message = shares.new_message(weights, peers.size)
        shares.pack_row(message[peers.rank], weights, own, peers.size)
        self._pending: tuple[Tensor, Callable[[], object]] | None
        self._pending = message, channel.all_gather(message)

    def land(self) -> None:
        if self._pending is None:
            return
        message, wait = self._pending
        stream = self._stream
        with (
            compat.unobserved(),
            compat.label("wait for weights"),
            stream or contextlib.nullcontext(),
        ):
            wait()
            # Through .data: step() has already counted this change.
            shares.unpack(message, [weight.data for weight in self._weights])
        if stream and stream != torch.cuda.current_stream(stream.device):
            stream.synchronize()  # other streams may have been ordered after step() long ago
        self._pending = None
        for weight in self._weights:
            weight_guard.lift(weight)


class Gatherer:
    """Gathers the weights of one optimizer."""

    def __init__(
        self,
        weights: Mapping[str, Tensor],
        module: nn.Module,
        peers: Peers,
        channel: Channel,
        overlap: bool,
    ) -> None:
        self.overlap = overlap and peers.size > 1
        self.plan: Plan | None = None
        """None until a forward has been watched. Till then, nothing overlaps."""
        self._weights = weights
        self._peers = peers
        self._module = module
        self._channel = channel
        self._described = [describe(name, weight) for name, weight in weights.items()]
        graph = BackwardGraph(tuple(self._described), 0.0)
        self._layout: Layout = BySize().layout(graph, assumed_cost(peers.device.type, None))
        self._owners: dict[str, list[nn.Module]] = {name: [] for name in weights}
        names = {id(weight): name for name, weight in weights.items()}
        for owner in module.modules():
            for weight in owner.parameters(recurse=False):
                if id(weight) in names:
                    self._owners[names[id(weight)]].append(owner)
        self._guarded: set[str] = set()
        """The weights that a guard has been seen to cover, on every rank."""
        self._forwards = 0
        self._reads: FirstReads | None = None
        self._arrivals: list[tuple[list[str], _Arrival]] = []
        if self.overlap:
            _land_before_fork_and_exit()

    def before_forward(self) -> None:
        if self.overlap and self.plan is None and torch.is_grad_enabled():
            self.land()
            self._forwards += 1
            if self._forwards > 1:  # the first is slow, and is when torch.compile looks
                watched = {} if compat.anything_was_compiled() else self._weights
                clock = Clock(self._peers.device)
                self._reads = FirstReads(self._module, watched, self._owners, clock)

    def land(self) -> None:
        """Wait for every weight, and end any watch. Local."""
        if self._reads and self._reads.end is None:
            self._reads.stop()
        if self._arrivals:
            for weight in self._weights.values():
                weight_guard.wait_for(weight)  # under its lock
            for _, arrival in self._arrivals:
                arrival.land()
            self._arrivals = []

    def gather(self, own: Mapping[str, Tensor]) -> None:
        """Start to gather the weights of which ``own`` has this rank's share. A collective.

        Drop the shares, then call ``guard``.
        """
        if self.plan is None and self.overlap:
            self._try_to_plan()
        for group in self._layout:
            if names := [name for name in group if name in own]:
                weights = [self._weights[name] for name in names]
                arrival = _Arrival(weights, [own[n] for n in names], self._peers, self._channel)
                self._arrivals.append((names, arrival))

    def guard(self) -> None:
        """Wait for the weights, except for the groups that may arrive late behind a guard."""
        overlap = self.overlap and not compat.anything_was_compiled()
        for names, arrival in self._arrivals:
            if not (overlap and all(map(self._can_guard, names))):
                arrival.land()
                continue
            for name in names:
                weight_guard.guard(self._weights[name], self._owners[name], arrival.land)

    def _can_guard(self, name: str) -> bool:
        weight = self._weights[name]
        return (
            name in self._guarded
            and weight_guard.can_guard(weight, self._owners[name])
            and not weight_guard.has_alias(weight)
        )

    def _try_to_plan(self) -> None:
        peers, reads = self._peers, self._reads
        if peers.count(reads is None) or reads is None:
            return
        (forward_s,) = peers.max([reads.forward_s()])
        earliest_s = [-at_s for at_s in peers.max([-reads.read_s(name) for name in self._weights])]
        read_s = dict(zip(self._weights, earliest_s, strict=True))
        self._guarded = {name for name, at_s in read_s.items() if math.isfinite(at_s)}
        size_bytes = sum(weight.size_bytes for weight in self._described)
        cost = probe(
            peers,
            {FLAT: functools.partial(_gather_any, self._channel, peers.size)},
            size_bytes,
            None,
        )
        needed_s = {name: max(0.0, at_s) for name, at_s in read_s.items()}
        choose = functools.partial(gather_plan, self._described, needed_s, forward_s, cost)
        self.plan = plan_on_rank_0(peers, choose, self._keep_layout)
        self._layout, self._reads = self.plan.layout, None

    def _keep_layout(self, error: str) -> Plan:
        """Return a plan of the present groups, since any layout is correct."""
        announce(logging.WARNING, f"planning the gathers failed ({error})")
        parameters = {weight.name: Parameter.of(weight) for weight in self._described}
        return Plan(tuple(map(Group, self._layout)), parameters, BySize.name)


def _gather_any(channel: Channel, ranks: int, tensor: Tensor) -> Callable[[], object]:
    """Start an all-gather on a buffer of the probe's."""
    width = len(tensor) // ranks
    message = tensor[: ranks * width] if width else tensor.new_zeros(ranks)
    wait = channel.all_gather(message.view(ranks, -1))
    return lambda: (wait(), message)


@functools.cache
def _land_before_fork_and_exit() -> None:
    """Finish the gathers before a fork, whose child cannot, and before an early exit."""

    def land() -> None:
        with contextlib.suppress(RuntimeError):  # the peers are gone, as has been reported
            weight_guard.wait_for_all()

    os.register_at_fork(before=land)
    multiprocessing.util.Finalize(None, land, exitpriority=0)  # unlike atexit, in workers too
