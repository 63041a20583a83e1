"""Reading a topology file of either kind."""

import json
import os

from . import nccl_xml, smi
from .matrix import Topology, TopologyError

MAX_BYTES = 10**7


def load(path: str | os.PathLike[str]) -> Topology:
    """Read the output of ``nvidia-smi topo -m``, or NCCL's ``NCCL_TOPO_DUMP_FILE``."""
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise TopologyError(f"it is larger than the limit of {MAX_BYTES // 10**6} MB")
        text = content.decode(json.detect_encoding(content), errors="replace")
        return nccl_xml.parse(text) if "<system" in text else smi.parse(text)
    except TopologyError as error:
        cause = str(error)
    except OSError as error:
        cause = error.strerror or str(error)
    raise TopologyError(f"cannot load the topology {os.fspath(path)}: {cause}")
