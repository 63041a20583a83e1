"""What every payload offers."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from ..comm import Routes, Transfer
from ..comm.groups import Lease
from ..planning import BackwardGraph, Group
from ..planning.stages import Offer

LAST = sys.maxsize
"""In place of a bucket's number: at the end of backward. Only such a stage may wait."""

Stages = Iterator[Transfer | None]


@dataclass(frozen=True)
class Turn:
    """The moment when one stage starts. Every rank runs the stages in the order of their turns."""

    bucket: int
    """It starts when DDP hands over this bucket."""
    label: str = ""
    """The name of a stage that goes ahead of that bucket's own."""
    is_ready: Callable[[], bool] = lambda: False
    """Whether it can start sooner."""


class Payload(ABC):
    """Sends one group, step after step."""

    def turns(self, bucket: int) -> Sequence[Turn]:
        """Return a turn for each stage. ``bucket`` is the group's own."""
        return [Turn(bucket)]

    @abstractmethod
    def send(self, bucket: Callable[[], Tensor], factor: float) -> Stages:
        """Run one step: yield after each stage the transfer that it has started, if any.

        What follows the last ``yield`` runs at the end of backward. It leaves in the bucket
        ``factor`` times the sum over the ranks. ``bucket()`` is valid from the group's own turn.
        """


@dataclass(frozen=True)
class Wrapped:
    """What payloads may know of the model and its job."""

    parameters: Mapping[str, Tensor]
    lease: Lease
    routes: Routes
    on_ready: Callable[[], None]
    """To be called when a turn's ``is_ready`` has become true."""


class PayloadKind(ABC):
    """One kind of payload for one model: it finds gradients that it could send, and sends them."""

    def __init__(self, model: Wrapped) -> None:
        self.model = model

    @staticmethod
    def obstacle(parameters: Sequence[Tensor]) -> str:
        """Say why a saved plan cannot send this group so, or return nothing."""
        return ""

    @abstractmethod
    def payload(self, group: Group) -> Payload | None:
        """Return what sends the group, or None if it is not of this kind."""

    def reset(self) -> None:  # noqa: B027
        """Forget the payloads made so far."""

    def after_forward(self, output: object) -> None:  # noqa: B027
        """Look at the graph of a forward whose backward DDP will reduce."""

    def before_send(self, names: Sequence[str]) -> None:  # noqa: B027
        """Look at gradients that are complete on this rank."""

    def survey(self, graph: BackwardGraph) -> None:  # noqa: B027
        """Find the gradients that it could send. A collective."""

    def rehearse(self, mark_ready: Callable[[str], None]) -> None:  # noqa: B027
        """Watch the coming steps. ``mark_ready(gradient)`` times a stage that could go ahead."""

    def offers(self, graph: BackwardGraph, ready_s: Mapping[str, float] | None) -> list[Offer]:
        """Describe to the planner what it could send. A collective.

        ``ready_s`` has the times that were marked, and is None if there was no rehearsal.
        """
        return []
