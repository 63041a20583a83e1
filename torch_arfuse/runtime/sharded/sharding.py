"""The part of one model that its sharded optimizers update."""

import weakref
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from ...compat import DdpInternals
from ...compat.optim import ddps_that_have_run
from ...planning import Plan
from ..groups import Lease
from ..sender import Sender, on_the_wire
from . import gradient_guard, shares
from .channel import Channel
from .gather import Gatherer
from .gradient_guard import PartlyReduced

# A search is slow. It runs only in steps before any backward has gone through the model, which
# are rare: torch's checkpoint helpers take one, and so does code that sets gradients by hand.
_SEARCHES_FOR_ANOTHER_DDP = 3


class Sharding:
    def __init__(self, internals: DdpInternals, lease: Lease, attached: bool) -> None:
        """A collective."""
        self.peers = lease.peers
        self.attached = attached
        """Whether the model's forward and backward report here."""
        self._module = internals.ddp.module
        self._channel = Channel(lease, attached)
        self._parameters: dict[int, Tensor] = {}
        self._reduced: dict[int, Tensor] = {}
        self._gatherers: weakref.WeakSet[Gatherer] = weakref.WeakSet()
        self._accumulating = False
        self._internals = internals
        self._searches_left = _SEARCHES_FOR_ANOTHER_DDP

    def add(self, parameters: Iterable[Tensor]) -> None:
        # For good: were it tied to an optimizer's life, each rank's collector would pick the step.
        self._parameters.update((id(parameter), parameter) for parameter in parameters)

    def covers(self, parameters: Iterable[Tensor]) -> bool:
        return all(id(parameter) in self._parameters for parameter in parameters)

    def sender(self, parameters: Sequence[Tensor], wire_dtype: torch.dtype | None) -> Sender:
        return _ScatterSender(parameters, self._channel, wire_dtype, self._reduced)

    def gatherer(self, weights: dict[str, Tensor], overlap: bool) -> Gatherer:
        overlap = overlap and self.attached
        gatherer = Gatherer(weights, self._module, self.peers, self._channel, overlap)
        self._gatherers.add(gatherer)
        return gatherer

    def gather_plans(self) -> list[Plan]:
        return [gatherer.plan for gatherer in self._gatherers if gatherer.plan]

    def replan(self) -> None:
        self.land_weights()
        for gatherer in self._gatherers:
            gatherer.plan = None

    def before_forward(self) -> None:
        self._reduced.clear()  # of a backward that raised
        for gatherer in self._gatherers:
            gatherer.before_forward()

    def after_forward(self, synchronising: bool) -> None:
        self._accumulating |= torch.is_grad_enabled() and not synchronising
        self.land_weights()

    def land_weights(self) -> None:
        for gatherer in self._gatherers:
            gatherer.land()

    def after_backward(self) -> None:
        self._accumulating, self._searches_left = False, 0
        for key, parameter in self._parameters.items():
            gradient = parameter.grad
            if key in self._reduced and gradient is not None:
                gradient_guard.mark(gradient, self._reduced[key], self.peers)
            elif isinstance(gradient, PartlyReduced) and gradient_guard.was_changed(gradient):
                gradient_guard.unmark(gradient)  # this time it was allreduced
        self._reduced.clear()

    def require_own_backward(self) -> None:
        """Raise if training goes through another DDP around the same parameters, and not ours."""
        if not (self.attached and self._searches_left):
            return
        self._searches_left -= 1
        for ddp in ddps_that_have_run():
            if ddp is not self._internals.ddp and any(
                id(parameter) in self._parameters and parameter.grad is not None
                for parameter in ddp.parameters()
            ):
                self._searches_left += 1
                raise RuntimeError(
                    "the gradients come from another DDP than the FusedDDP that ShardedOptimizer "
                    "was given, so nothing is fused: the module is wrapped twice. Call the "
                    "FusedDDP itself. Under Hugging Face's Trainer, add FusionCallback(trainer). "
                    "Under Accelerate, call arfuse.attach on the prepared model, and give that to "
                    "ShardedOptimizer."
                )

    def gradient_share(self, parameter: Tensor) -> Tensor | None:
        gradient = parameter.grad
        if gradient is None:
            return None
        if self._accumulating:
            raise RuntimeError(
                "the last forward ran under no_sync(), so the gradients are not reduced: run the "
                "last one before ShardedOptimizer's step or clipping outside it"
            )
        if isinstance(gradient, PartlyReduced):
            return gradient_guard.checked_share(gradient)
        return shares.share_of(gradient, self.peers.rank, self.peers.size)

    def detach(self) -> None:
        """A collective. From now on gradients are allreduced, and nothing overlaps."""
        self.attached = False
        self.land_weights()
        for gatherer in self._gatherers:
            gatherer.overlap = False
        gradient_guard.complete(parameter.grad for parameter in self._parameters.values())
        self._channel.close()


class _ScatterSender(Sender):
    """Leaves the bucket as it is, and this rank's share of each sum in ``reduced``."""

    def __init__(
        self,
        parameters: Sequence[Tensor],
        channel: Channel,
        wire_dtype: torch.dtype | None,
        reduced: dict[int, Tensor],
    ) -> None:
        self._parameters = parameters
        self._channel = channel
        self._wire_dtype = on_the_wire(parameters[0].dtype, wire_dtype)
        self._reduced = reduced
        self._sizes = [parameter.numel() for parameter in parameters]
        # A bucket holds each gradient in its parameter's memory format.
        self._likes = [torch.empty_like(parameter, device="meta") for parameter in parameters]
        self._sums: Callable[[], list[Tensor]] | None = None

    def send(self, bucket: Tensor, factor: float) -> None:
        gradients = [
            flat if like.is_contiguous() else flat.as_strided(like.shape, like.stride())
            for flat, like in zip(bucket.split_with_sizes(self._sizes), self._likes, strict=True)
        ]
        self.launched, self._sums = self._channel.reduce_scatter(
            gradients, factor, self._wire_dtype
        )

    def collect(self, bucket: Tensor) -> None:
        assert self._sums is not None, "every bucket is sent before any is collected"
        own, self._sums = self._sums(), None
        self._reduced.update(zip(map(id, self._parameters), own, strict=True))
