"""Reading a topology file of either kind."""

import os
from dataclasses import replace

from ..stored import reading
from . import nccl_xml, smi
from .matrix import Topology, TopologyError

_LIMIT_MB = 10


def load(path: str | os.PathLike[str]) -> Topology:
    """Read the output of ``nvidia-smi topo -m``, or NCCL's ``NCCL_TOPO_DUMP_FILE``."""
    with reading(path, "topology", TopologyError, _LIMIT_MB) as text:
        matrix, dump = _one(smi.parse(text), "matrices"), _one(nccl_xml.parse(text), "XML dumps")
        # NCCL names the PCIe levels differently, so the two forms of one machine are not equal.
        if matrix and dump and matrix.islands != dump.islands:
            raise TopologyError("its matrix and its XML dump have different islands; keep one")
        if topology := matrix or dump:
            return topology
        raise TopologyError(_why_none(text))


def _one(found: list[Topology], plural: str) -> Topology | None:
    """Return the topology that all describe. A matrix with no header lacks the NUMA nodes."""
    if not found:
        return None
    fullest = max(found, key=lambda each: sum(gpu.numa is not None for gpu in each.gpus))
    bare = Topology(tuple(replace(gpu, numa=None) for gpu in fullest.gpus))
    if any(each not in (fullest, bare) for each in found):
        raise TopologyError(
            f"it holds several {plural} that differ, as from different machines; keep one"
        )
    return fullest


def _why_none(text: str) -> str:
    if option := smi.other_table(text):
        return (
            f"it has only the table of `nvidia-smi topo {option}`, which does not name every link; "
            "give the output of `nvidia-smi topo -m`"
        )
    if "<system" in text:
        return "its XML has no <gpu>: it is cut short, or is not from NCCL_TOPO_DUMP_FILE"
    return "row GPU0 is missing: expected the output of `nvidia-smi topo -m`, or NCCL's XML dump"
