"""Reading a topology file of either kind."""

import os

from ..stored import reading
from . import nccl_xml, smi
from .matrix import Topology, TopologyError

_LIMIT_MB = 10


def load(path: str | os.PathLike[str]) -> Topology:
    """Read the output of ``nvidia-smi topo -m``, or NCCL's ``NCCL_TOPO_DUMP_FILE``."""
    with reading(path, "topology", TopologyError, _LIMIT_MB) as text:
        return nccl_xml.parse(text) if "<system" in text else smi.parse(text)
