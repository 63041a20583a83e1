"""Which codes the planner may use: those that shrink the gradients of a step that waits."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ..comm import Peers, Routes
from ..comm.routes import BREAK_EVEN
from ..compat import isolated
from ..config import Config
from ..encodings import ENCODINGS, Cast, Encoding
from ..planning import CostModel, Gradient, Optimal
from ..planning.exchange import Coding, mean_share, priced, terms_of
from ..probing.codes import measured_shares, measured_speed, sample_of, unpriced
from ..probing.traffic import Machine

TRIED_FROM = 0.1
"""If this share of a step is exposed, a code gets a trial whatever the simulator predicts."""

_LEAST_SAVED_BYTES = 2**16  # in a step; a message of less is all latency
_TIMED_TERMS = 4


class Codes:
    """Every method is a collective, with the same result on every rank."""

    def __init__(
        self, peers: Peers, routes: Routes, config: Config, gradients: Sequence[Gradient]
    ) -> None:
        self._peers, self._routes, self._config = peers, routes, config
        self._gradients = [gradient for gradient in gradients if not gradient.sparse]
        offered = [name for name, encoding in ENCODINGS.items() if encoding.code and peers.size > 1]
        if not isinstance(config.planner_object, Optimal):
            offered = [name for name in offered if name == config.forced_encoding]
        self.unused = {n: "Config forbids it" for n in offered if n in config.forbidden_encodings}
        """Why a code is not in the plan, where that is known."""
        wanted = set(offered) - config.forbidden_encodings
        routes.closed_because |= {n: why for n, why in routes.unavailable.items() if n in wanted}
        self.names = [n for n in offered if n not in self.unused and n not in routes.closed_because]
        """Those that are still in the running."""
        self._samples: dict[str, Tensor] = {}
        self._shares: dict[str, dict[str, float]] = {}

    @contextlib.contextmanager
    def sampling(self, parameters: Mapping[str, Tensor]) -> Iterator[None]:
        """Keep a sample of each gradient of one step, as it is before it is sent."""
        dense = {g.name: parameters[g.name] for g in self._gradients if self.names}
        taken: dict[str, Tensor] = {}

        @isolated
        def take(name: str, parameter: Tensor) -> None:
            if (gradient := parameter.grad) is not None and not gradient.is_sparse:
                taken[name] = sample_of(gradient.as_subclass(Tensor))

        trainable = ((name, p) for name, p in dense.items() if p.requires_grad)
        handles = [p.register_post_accumulate_grad_hook(partial(take, n)) for n, p in trainable]
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()
        wire = Cast(Encoding(), self._config.wire_dtype_object or torch.float64)
        for name, parameter in dense.items():
            sample = taken[name] if name in taken else sample_of(parameter).zero_()
            self._samples[name] = sample.to(wire.wire_dtype(parameter.dtype))

    def rule_out(self, name: str, because: str) -> None:
        if name != self._config.forced_encoding:
            self.names.remove(name)
            self.unused[name] = because

    def weigh(self) -> None:
        """Rule out the codes that do not shrink the samples."""
        total_bytes = sum(gradient.size_bytes for gradient in self._gradients)
        for name in list(self.names):
            self._shares[name] = shares = measured_shares(self._peers, name, self._samples)
            # A group that would grow is sent raw.
            left = mean_share({n: min(1.0, s) for n, s in shares.items()}, self._gradients)
            if left > BREAK_EVEN:
                self.rule_out(name, f"the gradients would keep {left:.0%} of their bytes")
            elif (1 - left) * total_bytes < _LEAST_SAVED_BYTES:
                self.rule_out(name, f"it would save under {_LEAST_SAVED_BYTES // 1024} KiB a step")

    def price(self, raw: CostModel) -> CostModel:
        """Return the cost with that of each code that has been weighed, and drop the samples."""
        peers, samples, self._samples = self._peers, self._samples, {}
        if not self.names:
            return raw
        on_gpu, size_bytes = peers.device.type == "cuda", sum(g.size_bytes for g in self._gradients)
        traffic = Machine.of(self._routes.topology, on_gpu).traffic(raw.links)
        costs = {}
        for name in self.names:
            sums = {n: measured_shares(peers, name, samples, n) for n in terms_of(traffic)[1:]}
            speeds = (measured_speed(peers, name, size_bytes, n) for n in (1, _TIMED_TERMS))
            coding = Coding(unpriced(name).dtypes, {1: self._shares[name], **sums}, *speeds)
            costs[name] = priced(coding, traffic, raw, self._gradients, on_gpu)
        return replace(raw, encodings=costs)
