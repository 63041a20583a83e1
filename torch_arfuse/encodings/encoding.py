"""What every encoding offers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Encoding:
    @property
    def code(self) -> "Code | None":
        """How each message is written. With None, the backend's own collectives sum the values."""
        return None

    def wire_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Return the dtype in which values of ``dtype`` are summed."""
        return dtype

    def obstacle(self, device: torch.device) -> str:
        """Say why the encoding cannot run on this device, or return nothing."""
        return ""

    def version(self, device: torch.device) -> int:
        """Return the version of its messages. Ranks whose versions differ do without it."""
        return 1


class Chunk(NamedTuple):
    """Values that travel as one message for each slice, and what a code needs to work on them."""

    values: Tensor
    """A matrix whose rows are the slices; or flat values, which the code shares out as it likes."""
    slices: int
    before: float
    """The factor for these values, on their way into a message or a sum."""
    after: float
    """The factor for the results. Each product is rounded to the values' dtype."""
    counters: Tensor
    """Two int32 and one for each slice, which are zero before and after each launch."""
    outcome: Tensor


class Outcome(NamedTuple):
    """The floats that a collective's last launch leaves in a tensor. Every rank gets the same."""

    terms_share: float
    """The largest message of a rank's own values, as a share of ``most_bytes``."""
    sums_share: float
    """The same for the messages of sums, or zero if there were none."""
    overflowed: float
    """Not zero if some message did not fit its room. No value has then been written."""
    damaged: float
    """Is set, and never cleared, if a message could not be read. Only its readers may know."""
    overflowed_here: float
    """A copy of ``overflowed``, for a path that combines the outcomes of several process groups."""


class DamagedMessageError(RuntimeError):
    """A message is cut short, malformed, or for other values."""

    def __init__(self) -> None:
        super().__init__("a packed message is cut short or damaged, or holds other values")


class Code(Encoding, ABC):
    """An encoding that rewrites each message, so that the ranks must decode it to add.

    An inbox or outbox is a matrix of bytes with a message in each row. ``encode``, ``reduce`` and
    ``decode`` are one launch each on the current stream, and never make the host wait.

    Each message starts with a header that tells what became of all messages that were written with
    it, or were read to make it. So the last launch of a collective knows the whole ``Outcome``.
    """

    dtypes: frozenset[torch.dtype]
    """Those that it takes. Any other is sent as it is."""
    header_bytes: int
    """The least room for a message, and enough to know its size."""

    @property
    def code(self) -> "Code":
        return self

    @abstractmethod
    def most_bytes(self, values: Tensor, slices: int) -> int:
        """Return the room that the longest message of one slice takes."""

    @abstractmethod
    def sizes(self, messages: Sequence[Tensor]) -> list[int]:
        """Read the size in bytes of each message from its header. The host waits for that."""

    @abstractmethod
    def encode(self, chunk: Chunk, outbox: Tensor, skip: int = -1) -> None:
        """Write each slice to its message. That of slice ``skip`` is only a header."""

    @abstractmethod
    def reduce(self, chunk: Chunk, index: int, inbox: Tensor, place: int, into: Tensor) -> None:
        """Add the messages and slice ``index``. Encode the sum, if ``into`` is a message.

        The terms are added in their order, in fp32, and the sum is rounded once. The slice's term
        replaces the message at ``place``, or follows the last one if there is none there.
        """

    @abstractmethod
    def decode(self, chunk: Chunk, inbox: Tensor, skip: int = -1) -> None:
        """Write each message to its slice, except for that of slice ``skip``."""
