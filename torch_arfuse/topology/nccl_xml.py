"""The XML that NCCL writes to ``NCCL_TOPO_DUMP_FILE``."""

import re
from collections import Counter
from dataclasses import dataclass
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from .matrix import MOST_GPUS_IN_A_FILE, Gpu, Topology, TopologyError

_SWITCH_CLASS = "0x068000"
_HIDDEN_SWITCH = "fffffff:ff:ff.0"
_TAG = re.compile(r"(?s)<!--.*?(?:-->|$)|(</?(?:system|cpu|pci|gpu|nvlink)(?![\w-])[^<>]*>?)")


@dataclass(frozen=True)
class _Found:
    element: Element
    cpu: Element
    bridges: tuple[Element, ...]
    """From its own PCI device upwards."""

    @property
    def host(self) -> str:
        return self.cpu.get("host_hash", "")

    @property
    def bus(self) -> str:
        return self.bridges[0].get("busid", "").lower()

    def nvlinks(self) -> Counter[str]:
        """Count the NVLinks by the bus id at their far end, or under ``switch``."""
        counts: Counter[str] = Counter()
        for link in self.element.iter("nvlink"):
            target = link.get("target", "").lower()
            switched = link.get("tclass") == _SWITCH_CLASS or target == _HIDDEN_SWITCH
            counts["switch" if switched else target] += _number(link, "count")
        return counts


def parse(text: str) -> list[Topology]:
    """Return each dump. Only its tags are read, as a log's prefixes and lines may lie between."""
    pieces = "".join(_TAG.findall(text)).split("<system")[1:]
    dumps = ("<system" + "".join(piece.partition("</system>")[:2]) for piece in pieces)
    return [_topology(dump) for dump in dict.fromkeys(dumps) if "<gpu " in dump]


def _topology(dump: str) -> Topology:
    try:
        root = ElementTree.fromstring(dump)
    except ElementTree.ParseError as error:
        raise TopologyError(f"its XML is damaged or cut short ({error})") from None
    elements = list(root.iter("gpu"))
    if len(elements) > MOST_GPUS_IN_A_FILE:
        raise TopologyError(f"it has more than the limit of {MOST_GPUS_IN_A_FILE} GPUs")
    parents = {child: parent for parent in root.iter() for child in parent}
    found = [_locate(element, parents) for element in elements]
    hosts = list(dict.fromkeys(gpu.host for gpu in found))
    found.sort(key=lambda gpu: (hosts.index(gpu.host), _number(gpu.element, "dev")))

    gpus = []
    for gpu in found:
        nvlinks = gpu.nvlinks()
        links = {
            b: f"NV{nvlinks[other.bus]}" if nvlinks[other.bus] else _pcie(gpu, other)
            for b, other in enumerate(found)
            if other is not gpu and other.host == gpu.host
        }
        numa = _number(gpu.cpu, "numaid")
        # NCCL puts several hosts in one dump only if they share an NVLink domain.
        fabric = "switch" if nvlinks["switch"] > 0 else ""
        host = hosts.index(gpu.host)
        gpus.append(Gpu(host, numa if numa >= 0 else None, links, fabric, nvlinks["switch"]))
    return Topology(tuple(gpus))


def _locate(element: Element, parents: dict[Element, Element]) -> _Found:
    bridges, above = [], parents[element]
    while above.tag == "pci":
        bridges.append(above)
        above = parents[above]
    if above.tag != "cpu" or not bridges:
        raise TopologyError(f"GPU{_number(element, 'dev')} is not inside a <pci> inside a <cpu>")
    return _Found(element, above, tuple(bridges))


def _pcie(a: _Found, b: _Found) -> str:
    if a.cpu is not b.cpu:
        return "SYS"
    if a.bridges[-1] is not b.bridges[-1]:
        return "PHB"
    return "PIX" if a.bridges[1:2] == b.bridges[1:2] else "PXB"


def _number(element: Element, name: str) -> int:
    try:
        return int(element.get(name, ""))
    except ValueError:
        raise TopologyError(f"a <{element.tag}> has no whole number as its {name}") from None
