"""What every encoding offers."""

import math
from abc import ABC, abstractmethod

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

    def factors(self, factor: float) -> tuple[float, float]:
        """Split the factor that makes a sum a mean into one before the sum and one after it."""
        return factor, 1.0

    def obstacle(self, device: torch.device) -> str:
        """Say why the encoding cannot run on this device, or return nothing."""
        return ""

    def version(self, device: torch.device) -> int:
        """Return the version of its messages. Ranks whose versions differ do without it."""
        return 1


class Code(Encoding, ABC):
    """An encoding that rewrites each message. Every hop then decodes, sums and encodes again.

    The values are flat and contiguous, a message is a tensor of bytes on their device, and the
    work goes on the current stream.
    """

    dtypes: frozenset[torch.dtype]
    """Those that it takes. Any other is sent as it is."""

    @property
    def code(self) -> "Code":
        return self

    def factors(self, factor: float) -> tuple[float, float]:
        """Scale first by a power of two only: that stops an overflow, and fills no mantissa."""
        before = 2.0 ** math.floor(math.log2(factor))
        return before, factor / before

    @abstractmethod
    def most_bytes(self, values: Tensor) -> int:
        """Return the size of the longest message for so many values of this dtype."""

    @abstractmethod
    def encode(self, values: Tensor, message: Tensor) -> int | Tensor:
        """Write as much as fits, and return the size in bytes of the whole message.

        On a GPU the size may be a tensor there, so that the host need not wait for it.
        """

    @abstractmethod
    def decode(self, message: Tensor, values: Tensor, add: bool) -> Tensor | None:
        """Write the message's values to ``values``, or add them. ``message`` may be too long.

        If it is too short or damaged, raise; or on a GPU return a tensor there that is not zero.
        """
