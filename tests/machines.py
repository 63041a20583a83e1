"""Topologies for the tests."""

from pathlib import Path

from torch_arfuse.topology import Topology, load

MACHINES = Path(__file__).parents[1] / "benchmarks" / "machines"
CUBE_MESH = load(MACHINES / "cube-mesh.txt")


def machine(size, cell):
    rows = [["X" if a == b else cell(*sorted((a, b))) for b in range(size)] for a in range(size)]
    return Topology.of_matrix(rows)


def switched(size):
    return machine(size, lambda a, b: "NV18")


def pairs(size):
    return machine(size, lambda a, b: "NV4" if a // 2 == b // 2 else "SYS")


def matrix(topology):
    return [[topology.link(a, b) for b in range(len(topology))] for a in range(len(topology))]
