"""One group of weights on its way from the ranks that updated their shares."""

import contextlib
from collections.abc import Sequence
from functools import partial

import torch

from .. import compat
from ..comm.peers import Peers
from ..comm.pipeline import Wait, wait_for
from ..compat import weight_guard
from ..compat.weight_guard import Guard, Memory
from ..encodings import Code
from ..payloads import shares
from .channel import Channel
from .weight import Weight

_ALONE_BYTES = 2**18  # of a share, from which one more message takes less time than a copy


class Arrival:
    """Gathers its weights in every step. Late ones land in a buffer, so none is half written."""

    def __init__(
        self, weights: Sequence[Weight], guard: Guard | None, peers: Peers, channel: Channel
    ) -> None:
        """Without a ``guard``, the weights may not arrive late."""
        self._guard, self._device = guard, peers.device
        self._memories = [weight.memory for weight in weights]
        alone = [[weight] for weight in weights if _goes_alone(weight, peers, channel)]
        joined = [weight for weight in weights if not _goes_alone(weight, peers, channel)]
        self._messages = [_Message(part, peers, channel) for part in (*alone, joined) if part]
        self._waits: list[Wait] = []
        self._is_late = False
        self._stream: torch.cuda.Stream | None = None

    def start(self, code: Code | None, overlap: bool) -> None:
        """Start to send this rank's shares. A collective. Call ``guard_or_land`` next."""
        self._is_late = overlap and self._can_guard()  # now, because sending makes aliases
        self._waits = [message.send(code, self._is_late) for message in self._messages]
        if self._device.type == "cuda":
            self._stream = torch.cuda.current_stream(self._device)

    def guard_or_land(self) -> None:
        if self._guard and self._is_late:
            self._guard.put_up(self.land)
        else:
            self.land()

    def land(self) -> None:
        """Wait for the weights, if they are on their way. Local."""
        with weight_guard.lock:
            if not self._waits:
                return
            stream = self._stream
            with (
                compat.unobserved(),
                compat.label("wait for weights"),
                stream or contextlib.nullcontext(),
            ):
                wait_for(self._waits)
            if stream and stream != torch.cuda.current_stream(stream.device):
                stream.synchronize()  # other streams may have been ordered after step() long ago
            self._waits = []
            if self._guard:
                self._guard.lift()

    def _can_guard(self) -> bool:
        possible = self._guard is not None and self._guard.is_possible()
        return possible and not any(map(Memory.has_alias, self._memories))


def _goes_alone(weight: Weight, peers: Peers, channel: Channel) -> bool:
    """By its size alone, so that the ranks agree whatever their memory formats."""
    return channel.is_direct and weight.values.nbytes >= _ALONE_BYTES * peers.size


class _Message:
    """The shares of some weights, which travel as one piece from each rank."""

    def __init__(self, weights: Sequence[Weight], peers: Peers, channel: Channel) -> None:
        self._rank, self._ranks, self._channel = peers.rank, peers.size, channel
        self._values, self._rows = [w.values for w in weights], [w.rows for w in weights]
        self._form = shares.Form(self._values, peers.rank, peers.size)
        self._own = self._form.padded([weight.stand_in for weight in weights])
        self._is_in_place = _goes_alone(weights[0], peers, channel) and self._rows[0] is not None

    def send(self, code: Code | None, is_late: bool) -> Wait:
        """Return what waits for the other ranks' shares, and puts them in the weights."""
        if self._is_in_place and not is_late:
            return self._channel.all_gather(self._values[0].view(self._ranks, -1), code)
        message = self._values[0].new_empty(self._ranks, self._form.width)
        torch.cat(self._own, out=message[self._rank])
        arrive = self._channel.all_gather(message, code)
        unpack = partial(self._form.unpack, message, self._values, self._rows)
        return partial(wait_for, [arrive, unpack])
