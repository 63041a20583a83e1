"""The part of one model that its sharded optimizers update."""

import weakref
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from .. import compat
from ..compat.optim import ddps_that_have_run, version
from ..fusion import Fusion
from ..payloads import shares
from ..payloads.share import Shares
from ..planning import RAW
from . import gradient_guard
from .channel import Channel
from .gather import Gatherer
from .gradient_guard import PartlyReduced
from .weight import Weight

# A search is slow. It runs only in steps before any backward has gone through the model, which
# are rare: torch's checkpoint helpers take one, and so does code that sets gradients by hand.
_SEARCHES_FOR_ANOTHER_DDP = 3


class Sharding:
    name = "ShardedOptimizer"

    @classmethod
    def of(cls, fusion: Fusion, parameters: Iterable[Tensor]) -> "Sharding":
        """Have the model reduce-scatter these gradients from the next backward. A collective."""
        fusion.extension = self = (
            fusion.extension if isinstance(fusion.extension, cls) else cls(fusion)
        )
        # For good: were it tied to an optimizer's life, each rank's collector would pick the step.
        self._parameters.update((id(parameter), parameter) for parameter in parameters)
        if fusion.active:
            fusion.before_sharding()
            kind = Shares(fusion.engine.model, self._parameters, self._reduced)
            fusion.engine.add_kind("share", kind)
        return self

    def __init__(self, fusion: Fusion) -> None:
        internals, lease, attached = fusion.internals, fusion.lease, fusion.active
        self.peers = lease.peers
        self.attached = attached
        """Whether the model's forward and backward report here."""
        self._module = internals.ddp.module
        self.channel = Channel(lease, attached)
        self._parameters: dict[int, Tensor] = {}
        self._reduced: dict[int, Tensor] = {}
        self._gatherers: weakref.WeakSet[Gatherer] = weakref.WeakSet()
        self._accumulating = False
        self._internals = internals
        self._searches_left = _SEARCHES_FOR_ANOTHER_DDP

    def gatherer(self, weights: Sequence[Weight], overlap: bool) -> Gatherer:
        overlap = overlap and self.attached
        gatherer = Gatherer(weights, self._module, self.peers, self.channel, overlap)
        self._gatherers.add(gatherer)
        return gatherer

    def remarks(self) -> Iterator[str]:
        for plan in filter(None, (gatherer.plan for gatherer in self._gatherers)):
            yield f"ShardedOptimizer gathers the weights in {len(plan.groups)} group(s)."
        for encoding in sorted({gatherer.encoding for gatherer in self._gatherers} - {RAW}):
            yield f"ShardedOptimizer sends the weights {encoding}."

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
        with compat.without_subclass_hooks():
            for key, parameter in self._parameters.items():
                if (gradient := parameter.grad) is None:
                    continue
                if key in self._reduced:
                    gradient_guard.mark(gradient, self._reduced[key], self.peers)
                elif type(gradient) is not PartlyReduced or gradient_guard.was_changed(gradient):
                    gradient_guard.unmark(gradient)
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

    def gradient_shares(self, gradients: Iterable[Tensor | None]) -> list[Tensor | None]:
        """Return this rank's share of the mean of each."""
        reduced = not self._accumulating
        with compat.without_subclass_hooks():
            return [
                g.share
                if reduced and type(g) is PartlyReduced and version(g) == g.known_version
                else self._checked_share(g)
                for g in gradients
            ]

    def _checked_share(self, gradient: Tensor | None) -> Tensor | None:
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
        """Go back to allreduced gradients, with no overlap. A collective."""
        self.attached = False
        self.land_weights()
        for gatherer in self._gatherers:
            gatherer.overlap, gatherer.encoding = False, RAW
            gatherer.forget_views()
        gradient_guard.complete(parameter.grad for parameter in self._parameters.values())
        self.channel.close()
