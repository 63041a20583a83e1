"""Checking that the ranks of a deployed model do the same thing, on the same values.

The ranks compare notes before each collective of forward. So a rank that takes another branch, or
raises, becomes an error on all of them, and never leaves one waiting.
"""

import contextlib
import hashlib
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ..comm.peers import Peers
from ..log import one_line

_FAILED = "forward failed on some rank"
_SAME_OPERATORS = (
    "every rank must run the same operators with the same numbers. Give Python's and numpy's "
    "generators one seed on all ranks, and keep code that reads a tensor out of `if rank == 0`"
)


class DeployError(RuntimeError):
    """A model cannot be deployed, or would not equal one process. Raised on every rank."""


class Agreement:
    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self.restart()

    def restart(self) -> None:
        self._forget_operators()
        self._broken = False

    def _forget_operators(self) -> None:
        self._operators, self._count, self._latest = hashlib.sha256(), 0, "none"

    def note(self, operator: str) -> None:
        """Add an operator to those that the next check compares."""
        self._operators.update(operator.encode())
        self._count += 1
        self._latest = operator

    def check(self, facts: dict[str, str] | None = None) -> None:
        """Raise unless the ranks have equal facts. Each fact's key is the rule that it breaks."""
        if difference := self.difference(facts or {}):
            raise DeployError(difference)

    def refuse(self, reason: str) -> None:
        """Raise if any rank has a reason."""
        self.check({reason: "here" if reason else ""})
        if reason:
            self._broken = True
            raise DeployError(reason)

    def report(self, error: Exception) -> None:
        """Let the ranks that are waiting at a check know of this rank's error."""
        if not self._broken:
            self.difference({_FAILED: one_line(error)})

    def difference(self, facts: dict[str, str]) -> str:
        """Describe the first fact in which the ranks differ. The text is the same on each."""
        operators = (
            f"{self._count} operators (checksum {self._operators.hexdigest()[:8]}), "
            f"the latest of them {self._latest}"
        )
        facts = {_FAILED: "", _SAME_OPERATORS: operators, **facts}
        digest = int.from_bytes(hashlib.sha256(repr(facts).encode()).digest()[:6], "big")
        self._broken = True
        highest, lowest = self._peers.max([digest, -digest])
        if highest == -lowest:
            self._broken = False
            return ""
        everyone = self._peers.gather(facts)
        self._forget_operators()
        for rule in dict.fromkeys(rule for theirs in everyone for rule in theirs):
            first, *others = (theirs.get(rule) or "nothing" for theirs in everyone)
            for rank, other in enumerate(others, start=1):
                if other != first:
                    return f"{rule}. Rank 0: {first}. Rank {rank}: {other}."
        return f"{_SAME_OPERATORS}."


class Checksum:
    """Sums up the bits of tensors, on their own device."""

    def __init__(self, tensors: Sequence[Tensor] = ()) -> None:
        self._sums: dict[torch.device, Tensor] = {}
        for tensor in tensors:
            self.add(tensor)

    def add(self, tensor: Tensor) -> None:
        if tensor.layout != torch.strided or tensor.is_meta or not tensor.numel():
            return
        flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1)
        flat = flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)
        words = flat.view(torch.int32 if flat.itemsize >= 4 else torch.uint8)
        # Each place has its own odd factor, so that a change of order shows too.
        total = torch.arange(1, 2 * len(words), 2, device=words.device).mul_(words).sum()
        self._sums[words.device] = total + 3 * self._sums.get(words.device, 0)

    def __str__(self) -> str:
        return f"checksum {sum(map(int, self._sums.values())) % 2**64:x}"


def generators(device: torch.device) -> list[torch.Generator]:
    on_gpu = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *on_gpu]


@contextlib.contextmanager
def rank_0s_randomness(peers: Peers) -> Iterator[None]:
    """Draw from rank 0's generators, which move on as one process's would.

    The generators of the other ranks are left as they were.
    """
    own = {generator: generator.get_state() for generator in generators(peers.device)}
    message = torch.cat(list(own.values())).to(peers.device)
    dist.broadcast(message, group=peers.group, group_src=0)
    states = message.cpu().split([len(state) for state in own.values()])
    for generator, state in zip(own, states, strict=True):
        generator.set_state(state.clone())
    try:
        yield
    finally:
        for generator, state in own.items() if peers.rank else ():
            generator.set_state(state)
