"""The dense payload: the whole bucket, as DDP sends it."""

from collections.abc import Callable

from torch import Tensor

from ..comm import Route
from .payload import Payload, Stages


class Dense(Payload):
    def __init__(self, route: Route) -> None:
        self._route = route

    def send(self, bucket: Callable[[], Tensor], factor: float) -> Stages:
        yield (transfer := self._route.sum(bucket(), factor))
        transfer.collect(bucket())
