"""Watching the torch operations that some code runs, and the messages that it sends."""

import contextlib
from unittest import mock

from torch.utils._python_dispatch import TorchDispatchMode

from torch_arfuse.comm.groups import Communicator


class Operations(TorchDispatchMode):
    """Lists the operations of this thread that write a tensor, with the values that each writes."""

    def __init__(self):
        super().__init__()
        self.names, self.counts = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        name = operator.overloadpacket.__name__
        if hasattr(result, "numel") and not operator.is_view and "empty" not in name:
            self.names.append(name)
            self.counts.append(result.numel())
        return result


@contextlib.contextmanager
def bytes_sent():
    """List the size of each message from this rank to another, except in an allreduce."""
    sent = []

    def counting(name, sizes):
        def call(self, *arguments):
            sent.extend(sizes(self, *arguments))
            return original(self, *arguments)

        original = getattr(Communicator, name)
        return mock.patch.object(Communicator, name, call)

    def to_each(self, rows, *_):
        return [rows[0].nbytes] * (self.size - 1)

    with (
        counting("exchange", lambda self, sends, *_: [message.nbytes for _, message in sends]),
        counting("all_to_all", to_each),
        counting("all_gather_rows", to_each),
    ):
        yield sent
