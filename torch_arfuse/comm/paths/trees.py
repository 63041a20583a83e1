"""The trees path: reduce up a tree and broadcast down it, by batched point-to-point sends.

A large message is sliced across all trees, and a small one takes the first.
"""

from dataclasses import astuple

from torch import Tensor

from ...topology import MOST_GPUS_IN_TREES, Topology, Tree, trees_of
from ..collectives.plain import Collectives, Move
from ..groups import Lease
from ..pipeline import Hops, Slot, chunks_of
from .path import Path

_SLICED_FROM_BYTES = 2**18


class Trees(Path):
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

    def chunks(self, values: Tensor, ranks: int, is_packed: bool) -> list[Tensor]:
        return chunks_of(values, ranks) if is_packed else [values]  # plain rounds cut it themselves

    def sum(self, values: Tensor, over: Collectives, slot: Slot) -> Hops:
        trees = self._moves if values.nbytes >= _SLICED_FROM_BYTES else self._moves[:1]
        return over.all_reduce_on_trees(self._everyone, values, trees, slot)


def _moves(tree: Tree, rank: int) -> list[Move]:
    depths = tree.depths()
    height = max(depths.values())
    return [
        Move(at, child if rank == parent else parent, sends=(rank == child) == up, upward=up)
        for parent, child in tree.edges
        if rank in (parent, child)
        for at, up in ((height - depths[child], True), (height + depths[child] - 1, False))
    ]
