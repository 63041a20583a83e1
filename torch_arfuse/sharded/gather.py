"""Gathering updated weights: at once, or under the next forward if the user asks for that."""

import contextlib
import functools
import logging
import math
import multiprocessing.util
import os
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from .. import compat
from ..comm.peers import Peers
from ..comm.pipeline import Wait
from ..compat import weight_guard
from ..compat.weight_guard import Guard
from ..encodings import ENCODINGS
from ..lifecycle.decider import plan_on_rank_0
from ..log import announce
from ..planning import FLAT, RAW, BackwardGraph, BySize, Group, Layout, Parameter, Plan
from ..planning.gather import gather_plan
from ..planning.unmeasured import assumed_cost
from ..probing.codes import measured_shares, sample_of
from ..probing.links import probe
from ..trace import Clock, describe
from .arrival import Arrival
from .channel import Channel
from .first_reads import FirstReads
from .weight import Weight


class Gatherer:
    """Gathers the weights of one optimizer."""

    def __init__(
        self,
        weights: Sequence[Weight],
        module: nn.Module,
        peers: Peers,
        channel: Channel,
        overlap: bool,
    ) -> None:
        self.overlap = overlap and peers.size > 1 and bool(weights)
        self.plan: Plan | None = None
        """None until a forward has been watched. Till then, nothing overlaps."""
        self.encoding = RAW
        self._weights = {weight.name: weight for weight in weights}
        self._parameters = {weight.name: weight.parameter for weight in weights}
        self._peers = peers
        self._module = module
        self._channel = channel
        self._described = [describe(name, weight) for name, weight in self._parameters.items()]
        graph = BackwardGraph(tuple(self._described), 0.0)
        self._layout: Layout = BySize().layout(graph, assumed_cost(peers.device.type, None))
        self._owners: dict[str, list[nn.Module]] = {name: [] for name in self._weights}
        names = {id(weight): name for name, weight in self._parameters.items()}
        for owner in module.modules():
            for weight in owner.parameters(recurse=False):
                if id(weight) in names:
                    self._owners[names[id(weight)]].append(owner)
        self._guarded: set[str] = set()
        """The weights that a guard has been seen to cover, on every rank."""
        self._forwards = 0
        self._reads: FirstReads | None = None
        self._arrivals: list[Arrival] = []
        if self.overlap and weight_guard.users_of_a_lone_tensor() is None and peers.rank == 0:
            cause = f"torch {torch.__version__} does not show who else may read a weight"
            announce(logging.WARNING, f"overlap=True has no effect, because {cause}")
        if self.overlap:
            _land_before_fork_and_exit()

    def before_forward(self) -> None:
        if self.overlap and self.plan is None and torch.is_grad_enabled():
            self.land()
            self._forwards += 1
            if self._forwards > 1:  # the first is slow, and is when torch.compile looks
                watched = {} if compat.anything_was_compiled() else self._parameters
                clock = Clock(self._peers.device)
                self._reads = FirstReads(self._module, watched, self._owners, clock)

    def land(self) -> None:
        """Wait for every weight, and end any watch. Local."""
        if self._reads and self._reads.end is None:
            self._reads.stop()
        for arrival in self._arrivals:
            arrival.land()

    def forget_views(self) -> None:
        """Let go of the weights' views, because they or the channel are about to change."""
        self.land()
        self._arrivals = []

    def choose_encoding(self, break_even: Mapping[str, float]) -> None:
        """Take the encoding that shrinks the weights most, if that pays. A collective.

        ``break_even`` has, for each, the share of the bytes above which raw values are as fast. On
        CUDA the weights stay raw, because the host would have to wait for each message's length.
        """
        self.encoding, least = RAW, 1.0
        if not (break_even and self._channel.is_direct):
            return
        samples = {name: sample_of(w.values) for name, w in self._weights.items()}
        sizes = {weight.name: weight.size_bytes for weight in self._described}
        for encoding, limit in sorted(break_even.items()):
            sent = measured_shares(self._peers, encoding, samples)
            share = sum(sent.get(n, 1.0) * sizes[n] for n in sizes) / max(1, sum(sizes.values()))
            if share < min(*self._peers.max([limit]), least):  # each rank has fitted its own
                self.encoding, least = encoding, share

    def gather(self) -> None:
        """Start to gather the weights from their stand-ins. A collective. Call ``guard`` next."""
        if self.plan is None and self.overlap:
            self._try_to_plan()
        self._arrivals = self._arrivals or list(self._new_arrivals())
        overlap = self.overlap and not compat.anything_was_compiled()
        for arrival in self._arrivals:
            arrival.start(ENCODINGS[self.encoding].code, overlap)

    def guard(self) -> None:
        """Wait for the weights, except for the groups that may arrive late behind a guard."""
        for arrival in self._arrivals:
            arrival.guard_or_land()

    def _new_arrivals(self) -> Iterator[Arrival]:
        for group in self._layout:
            if names := [name for name in group if not self._weights[name].whole]:
                owners = (owner for name in names for owner in self._owners[name])
                guard = Guard([self._parameters[name] for name in names], owners)
                yield Arrival(
                    [self._weights[name] for name in names],
                    guard if self._guarded.issuperset(names) else None,
                    self._peers,
                    self._channel,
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
        self._layout, self._reads, self._arrivals = self.plan.layout, None, []

    def _keep_layout(self, error: str) -> Plan:
        """Return a plan of the present groups, since any layout is correct."""
        announce(logging.WARNING, f"planning the gathers failed ({error})")
        parameters = {weight.name: Parameter.of(weight) for weight in self._described}
        return Plan(tuple(map(Group, self._layout)), parameters, BySize.name)


def _gather_any(channel: Channel, ranks: int, tensor: Tensor) -> Wait:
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
