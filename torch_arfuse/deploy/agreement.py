"""Checking that the ranks of a deployed model do the same thing, on the same values.

The ranks compare notes before each collective of forward. So a rank that takes another branch, or
raises, becomes an error on all of them, and never leaves one waiting.
"""

import hashlib
from collections.abc import Iterable

import torch
import torch.distributed as dist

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
        self.diverged = False
        """Whether a check has found a difference since the restart."""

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

    def refuse(self, reason: str, facts: dict[str, str]) -> None:
        """Raise if any rank has a reason, or if their facts differ."""
        self.check({reason: "here" if reason else "", **facts})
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
        self.diverged = True
        self._forget_operators()
        for rule in dict.fromkeys(rule for theirs in everyone for rule in theirs):
            first, *others = (theirs.get(rule) or "nothing" for theirs in everyone)
            for rank, other in enumerate(others, start=1):
                if other != first:
                    return f"{rule}. Rank 0: {first}. Rank {rank}: {other}."
        return f"{_SAME_OPERATORS}."


def take_rank_0s(tensors: Iterable[torch.Tensor], peers: Peers) -> None:
    for tensor in tensors:
        value = tensor.detach().contiguous()
        dist.broadcast(value, group=peers.group, group_src=0)
        tensor.data.copy_(value)


def generators(device: torch.device) -> list[torch.Generator]:
    on_gpu = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *on_gpu]


def take_rank_0s_generators(peers: Peers) -> None:
    """Put every rank's generators in the state of rank 0's. From there all advance alike."""
    own = {generator: generator.get_state() for generator in generators(peers.device)}
    message = torch.cat(list(own.values())).to(peers.device)
    dist.broadcast(message, group=peers.group, group_src=0)
    states = message.cpu().split([len(state) for state in own.values()])
    for generator, state in zip(own, states, strict=True):
        generator.set_state(state.clone())
