"""The trees path: reduce up a tree and broadcast down it, by batched point-to-point sends.

A large message is sliced across all trees, and a small one takes the first. Each round is one
batch, in which every chunk under way moves one level on.
"""

from collections import defaultdict
from dataclasses import astuple, dataclass

from torch import Tensor

from ...topology import MOST_GPUS_IN_TREES, Topology, Tree, trees_of
from ..groups import Lease
from ..pipeline import Hops
from ..wire import Messages, Wire
from .path import Path, chunks_of

_SLICED_FROM_BYTES = 2**18


@dataclass(frozen=True)
class _Move:
    """One message of this rank, for one chunk."""

    round: int
    peer: int
    sends: bool
    upward: bool


class Trees(Path):
    takes_whole_tensors = True

    @staticmethod
    def obstacle(topology: Topology) -> str:
        if 1 < len(topology) <= MOST_GPUS_IN_TREES:
            return ""
        return f"it is for 2 to {MOST_GPUS_IN_TREES} ranks"

    @staticmethod
    def is_promising(topology: Topology) -> bool:
        """Only a machine whose NVLinks are uneven gives trees something to exploit."""
        counts = {topology.nvlinks(a, b) for a in range(len(topology)) for b in range(a)}
        return len(topology.hosts) == 1 and len(counts) > 1

    def __init__(self, topology: Topology, lease: Lease) -> None:
        assert lease.everyone is not None, "no path but flat is opened without it"
        self._everyone = lease.everyone
        # Rank 0's, because another version of networkx may find other trees.
        found = lease.peers.broadcast(list(map(astuple, trees_of(topology))))
        trees = [Tree(root, tuple(map(tuple, edges))) for root, edges in found]
        self._moves = [_moves(tree, lease.peers.rank) for tree in trees]

    def sum(self, values: Tensor, tag: int, messages: Messages) -> Hops:
        wire = Wire(self._everyone, tag, messages)
        trees = self._moves if values.nbytes >= _SLICED_FROM_BYTES else self._moves[:1]
        rounds: dict[int, list[tuple[_Move, Tensor]]] = defaultdict(list)
        for delay, chunk in enumerate(chunks_of(values, len(trees))):
            for moves, piece in zip(trees, chunk.tensor_split(len(trees)), strict=True):
                for move in moves:
                    rounds[delay + move.round].append((move, piece))
        for _, batch in sorted(rounds.items()):
            # Between two ranks, both sides must list the messages in one order.
            batch.sort(key=lambda pair: not pair[0].upward)
            sends = [(move.peer, piece) for move, piece in batch if move.sends]
            adds = [(m.peer, piece) for m, piece in batch if not m.sends and m.upward]
            replaces = [(m.peer, piece) for m, piece in batch if not (m.sends or m.upward)]
            for wait in wire.exchange(sends, adds, replaces, are_sums=True):
                wait()  # here, because the rounds are too many to have a thread each
        yield from ()


def _moves(tree: Tree, rank: int) -> list[_Move]:
    depths = tree.depths()
    height = max(depths.values())
    return [
        _Move(at, child if rank == parent else parent, sends=(rank == child) == up, upward=up)
        for parent, child in tree.edges
        if rank in (parent, child)
        for at, up in ((height - depths[child], True), (height + depths[child] - 1, False))
    ]
