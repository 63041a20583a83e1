"""The trees route: reduce up a tree and broadcast down it, by batched point-to-point sends.

A large message is sliced across all trees, and a small one takes the first. Each round is one
batch, in which every chunk under way moves one level on.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ...planning import TREES
from ...topology import MOST_GPUS_IN_TREES, Topology, Tree, trees_of
from ..groups import Kind, Lease
from .route import Pending, chunks_of

_SLICED_FROM_BYTES = 2**18


@dataclass(frozen=True)
class _Move:
    """One message of this rank, for one chunk."""

    round: int
    peer: int
    sends: bool
    upward: bool


class TreesRoute:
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
        """A collective."""
        # On the CPU a lane's thread sends, whose order among the model's collectives is unknown.
        self._all = lease.everyone(TREES, Kind.SEPARATE)
        self._moves = [_moves(tree, lease.peers.rank) for tree in trees_of(topology)]

    def launch(self, tensor: Tensor) -> Pending:
        lane = self._all.lane(0)
        lane.follow_caller()
        return Pending(lane.submit(partial(self._run, tensor)), tensor)

    def _run(self, tensor: Tensor) -> None:
        trees = self._moves if tensor.nbytes >= _SLICED_FROM_BYTES else self._moves[:1]
        rounds: dict[int, list[tuple[_Move, Tensor]]] = defaultdict(list)
        for delay, chunk in enumerate(chunks_of(tensor, len(trees))):
            for moves, piece in zip(trees, chunk.tensor_split(len(trees)), strict=True):
                for move in moves:
                    rounds[delay + move.round].append((move, piece))
        for number in sorted(rounds):
            sends = [(move.peer, piece) for move, piece in rounds[number] if move.sends]
            arrivals = [
                (move, piece, torch.empty_like(piece) if move.upward else piece)
                for move, piece in rounds[number]
                if not move.sends
            ]
            self._all.exchange(sends, [(move.peer, place) for move, _, place in arrivals])()
            for move, piece, place in arrivals:
                if move.upward:
                    piece.add_(place)


def _moves(tree: Tree, rank: int) -> list[_Move]:
    depths = tree.depths()
    height = max(depths.values())
    return [
        _Move(at, child if rank == parent else parent, sends=(rank == child) == up, upward=up)
        for parent, child in tree.edges
        if rank in (parent, child)
        for at, up in ((height - depths[child], True), (height + depths[child] - 1, False))
    ]
