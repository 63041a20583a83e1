"""One weight that a sharded optimizer updates, with the views of it that every step needs."""

from torch import Tensor

from ..comm.peers import Peers
from ..compat import weight_guard
from ..payloads import shares


class Weight:
    """The views are kept from step to step, because making them costs more than a small update.

    They are aliases through ``.data``, so a change to them leaves the weight's version as it is.
    """

    def __init__(self, name: str, parameter: Tensor, peers: Peers, whole: bool) -> None:
        self.name, self.parameter, self._peers = name, parameter, peers
        self.whole = whole
        """Whether it is no longer shared out. Its state is flat all the same."""
        self.stand_in = parameter.new_empty(0).requires_grad_()
        """The inner optimizer's parameter: this rank's share of the weight."""
        self.cut()

    def cut(self) -> None:
        """Make the views afresh, as when the parameter has been given other memory."""
        self.values = values = self.parameter.data
        self._address, self._stride = values.data_ptr(), values.stride()
        self.is_contiguous = values.is_contiguous()
        self.rows = shares.rows_of(values, self._peers.rank, self._peers.size)
        """Where a gather writes the shares, if it can write them in place."""
        self.load()
        views = 1 + (self.rows is not None) + 2 * self.is_contiguous
        self.memory = weight_guard.Memory(values, views)
        if not self.is_contiguous:
            self._drop_copy()

    def has_moved(self) -> bool:
        parameter = self.parameter
        return parameter.data_ptr() != self._address or parameter.stride() != self._stride

    def load(self) -> None:
        """Give the stand-in the weight's present values. It is a copy unless ``is_contiguous``."""
        place = (0, 1) if self.whole else (self._peers.rank, self._peers.size)
        self.stand_in.data = self._own = shares.share_of(self.values, *place).data
        self.own_address = self._own.data_ptr()

    def take_back(self) -> None:
        """Put the update in place, if the optimizer has assigned it to the stand-in's ``.data``."""
        self.stand_in.data = self._own.copy_(self.stand_in)

    def unload(self) -> None:
        """End the update of a weight that is not contiguous."""
        if self.whole:
            self.values.copy_(self._own.view(self.values.shape))
        self._drop_copy()

    def _drop_copy(self) -> None:
        self.stand_in.data = self._own = self._own.new_empty(0)
