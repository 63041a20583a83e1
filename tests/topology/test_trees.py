import random
from collections import Counter
from itertools import combinations

import numpy as np
import pytest

from machines import CUBE_MESH, machine, pairs, switched
from torch_arfuse.topology import Topology, TopologyError, trees_of
from torch_arfuse.topology.trees import bisect, weights_of


def cut(weights, half):
    return sum(weights[a, b] for a in half for b in range(len(weights)) if b not in half)


def assert_trees_span(topology):
    trees, size = trees_of(topology), len(topology)
    assert [tree.root for tree in trees] == list(range(size))
    for tree in trees:
        assert len(tree.edges) == size - 1 and sorted(tree.depths()) == list(range(size))
        if len(topology.islands) == 1:
            assert all(topology.nvlinks(*edge) for edge in tree.edges)
    return trees


@pytest.mark.parametrize(
    ("rows", "half"),
    [
        ("012324 101421 210321 343043 222402 411320", {0, 2, 5}),
        ("01001100 10001100 00010111 00100011 11000100 11101000 00110001 00110010", {0, 1, 4, 5}),
    ],
)
def test_mxnets_bisections(rows, half):
    weights = np.array([list(row) for row in rows.split()], float)
    assert cut(weights, bisect(weights, range(len(weights)))[0]) <= cut(weights, half)


def test_bisection_against_brute_force():
    generator, excess = np.random.default_rng(0), []
    for _ in range(150):
        size = int(generator.integers(2, 11))
        weights = np.triu(generator.integers(0, 4, (size, size)), 1).astype(float)
        weights += weights.T
        first, second = bisect(weights, range(size))
        assert sorted(first + second) == list(range(size)) and len(first) == size // 2
        best = min(cut(weights, half) for half in combinations(range(size), size // 2))
        excess.append(cut(weights, first) - best)
    assert min(excess) == 0 and max(excess) <= 1 and np.mean(excess) < 0.03


def test_weights():
    assert weights_of(CUBE_MESH)[0].tolist() == [0, 2, 2, 3, 3, 0, 0, 0]
    assert weights_of(pairs(4))[0].tolist() == [0, 5, 0.25, 0.25]


def test_every_subset_of_a_cube_mesh():
    for size in range(1, 9):
        for chosen in combinations(range(8), size):
            assert_trees_span(CUBE_MESH.subset(chosen))


def test_the_penalty_spreads_shallow_trees_over_every_link():
    trees = trees_of(CUBE_MESH)
    uses = Counter(frozenset(edge) for tree in trees for edge in tree.edges)
    assert len(uses) == 16 and max(uses.values()) <= 6
    assert all(max(tree.depths().values()) <= 3 for tree in trees)


@pytest.mark.parametrize("seed", range(20))
def test_random_machines(seed):
    generator = random.Random(seed)
    size, density = generator.randint(1, 16), generator.choice([0.15, 0.25, 0.6])
    cells = {
        pair: f"NV{generator.randint(1, 4)}" if generator.random() < density else "SYS"
        for pair in combinations(range(size), 2)
    }
    assert_trees_span(machine(size, lambda a, b: cells[a, b]))


def test_the_largest_machines():
    assert_trees_span(switched(16))
    assert_trees_span(machine(16, lambda a, b: "NV1" if b == a + 1 else "SYS"))
    assert_trees_span(machine(16, lambda a, b: "NV1" if a == 0 else "SYS"))
    for tree in assert_trees_span(Topology.of_hosts([range(8), range(8, 16)])):
        assert sum(a // 8 != b // 8 for a, b in tree.edges) == 1
    with pytest.raises(TopologyError, match="up to 16"):
        trees_of(switched(17))
