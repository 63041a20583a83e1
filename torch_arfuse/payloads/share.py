"""The share payload: each rank gets only the part of the sum that its optimizer updates."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from ..comm import Route
from ..planning import BackwardGraph, Group
from ..planning.stages import Offer, Stage
from . import shares
from .payload import Model, Payload, PayloadKind, Stages


def share_offer(gradient: str, paths: frozenset[str] | None = None) -> Offer:
    """Describe a reduce-scatter, which is half of an allreduce."""
    return Offer(gradient, "share", (Stage(0.5),), alone=False, paths=paths, required=True)


class Shares(PayloadKind):
    """Sends every group that is wholly of sharded parameters. No plan needs to name it."""

    def __init__(self, model: Model, sharded: Mapping[int, Tensor], reduced: dict[int, Tensor]):
        """Both are by the parameter's id. ``reduced`` gets this rank's share of each sum."""
        super().__init__(model)
        self._sharded, self._reduced = sharded, reduced

    def payload(self, group: Group) -> Payload | None:
        parameters = [self.model.parameters[name] for name in group.params]
        if not self._covers(parameters):
            return None
        route = self.model.routes.new(group.path, group.encoding)
        return _Share(parameters, route, self.model, self._reduced)

    def offers(self, graph: BackwardGraph, ready_s: Mapping[str, float] | None) -> list[Offer]:
        paths = frozenset(name for name, path in self.model.routes.open.items() if path.scatters)
        return [
            share_offer(n, paths) for n, p in self.model.parameters.items() if self._covers([p])
        ]

    def _covers(self, parameters: Iterable[Tensor]) -> bool:
        return all(id(parameter) in self._sharded for parameter in parameters)


class _Share(Payload):
    """Leaves the bucket as it is."""

    def __init__(
        self, parameters: Sequence[Tensor], route: Route, model: Model, reduced: dict[int, Tensor]
    ) -> None:
        self._parameters, self._route, self._reduced = parameters, route, reduced
        self._rank, self._ranks = model.lease.peers.rank, model.lease.peers.size
        self._sizes = [parameter.numel() for parameter in parameters]
        # A bucket holds each gradient in its parameter's memory format.
        self._likes = [torch.empty_like(parameter, device="meta") for parameter in parameters]

    def send(self, bucket: Callable[[], Tensor], factor: float) -> Stages:
        gradients = [
            flat if like.is_contiguous() else flat.as_strided(like.shape, like.stride())
            for flat, like in zip(bucket().split_with_sizes(self._sizes), self._likes, strict=True)
        ]
        message = shares.pack(gradients, self._ranks)
        width = message.shape[1]
        transfer = self._route.scatter(message, factor)
        del message
        yield transfer
        transfer.collect(total := bucket().new_empty(width), self._rank)
        own = shares.unpack_row(total, gradients, self._rank, self._ranks)
        self._reduced.update(zip(map(id, self._parameters), own, strict=True))
