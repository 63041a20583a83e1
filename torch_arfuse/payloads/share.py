"""The share payload: each rank gets only the part of the sum that its optimizer updates."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from ..comm import Route
from ..planning import BackwardGraph, Group
from ..planning.stages import Offer, Stage
from . import shares
from .payload import Payload, PayloadKind, Stages, Wrapped


def share_offer(gradient: str, paths: frozenset[str] | None = None) -> Offer:
    """Describe a reduce-scatter, which is half of an allreduce."""
    return Offer(gradient, "share", (Stage(0.5),), alone=False, paths=paths, required=True)


class Shares(PayloadKind):
    """Sends every group that is wholly of sharded parameters. No plan needs to name it."""

    def __init__(self, model: Wrapped, sharded: Mapping[int, Tensor], reduced: dict[int, Tensor]):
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
        self, parameters: Sequence[Tensor], route: Route, model: Wrapped, reduced: dict[int, Tensor]
    ) -> None:
        self._keys, self._route, self._reduced = list(map(id, parameters)), route, reduced
        self._rank = model.lease.peers.rank
        self._form = shares.Form(parameters, self._rank, model.lease.peers.size)
        self._sizes = [parameter.numel() for parameter in parameters]
        # A bucket holds each gradient in its parameter's memory format.
        likes = [torch.empty_like(parameter, device="meta") for parameter in parameters]
        self._permuted = [(i, like) for i, like in enumerate(likes) if not like.is_contiguous()]

    def send(self, bucket: Callable[[], Tensor], factor: float) -> Stages:
        transfer = self._route.scatter(self._message(bucket()), factor)
        yield transfer
        transfer.collect(total := bucket().new_empty(self._form.width), self._rank)
        self._reduced.update(zip(self._keys, self._form.shares_in(total), strict=True))

    def _message(self, bucket: Tensor) -> Tensor:
        flats = list(bucket.split_with_sizes(self._sizes))
        for index, like in self._permuted:
            flats[index] = flats[index].as_strided(like.shape, like.stride()).reshape(-1)
        return self._form.pack(flats)
