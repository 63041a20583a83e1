"""The output of ``nvidia-smi topo -m``.

It is read as a stream of words, because pasting loses tabs, wraps and joins lines, runs cells
together, and adds prompts, quote marks and table rules. nvidia-smi's other tables have the same
row names, so each table is known by its cells.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from .matrix import MOST_GPUS_IN_A_FILE, Topology, TopologyError

_NOISE = re.compile(r"(?:\x1b|\^\[|\\x1b|\\033)?\[\d{1,2}m|\\[tn]|[|>*`]")
_LINK = r"NV\d{1,3}|PIX|PXB|PHB|NODE|SYS|SOC"
_P2P_STATUS = r"OK|[CGT]?NS|DR|U"
_CELL = rf"X|{_LINK}"
_ANY_CELL = rf"\s*(?:{_CELL}|{_P2P_STATUS})"
# A sentence can have "GPU0 Xid" or "GPU1 SYS" too, so a row starts with X or with two cells.
_ROW = re.compile(rf"GPU(\d{{1,4}})(?=(?:\s*X|(?:{_ANY_CELL}){{2,64}})(?![A-Za-z]))")
_P2P_ROW = re.compile(rf"(?:\s*X)?\s*(?:{_P2P_STATUS})(?![A-Za-z])")
_CELLS = re.compile(rf"\s*({_CELL})")
_NAMES = re.compile(r"GPU0(?:(?:\s*GPU[1-9]\d{0,3})+|(?=\s*(?:CPU Aff|NIC\d|mlx\d_)))")
_AFTER_THE_GPUS = re.compile(rf"Legend|(?:NIC|mlx\d_)\w{{1,12}}\s+(?:{_CELL})")
_COMMAND = re.compile(r"topo\s+(-mp?|--matrix(?:_pci)?)\b")
_MOST_ROWS = 64 * MOST_GPUS_IN_A_FILE  # a job's log may hold one matrix for each of its hosts

_Rows = list[tuple[int, str]]
"""Each row's GPU, and the text from there to the next row."""


def parse(text: str) -> list[Topology]:
    """Return each matrix of links between GPUs."""
    return [_matrix(above, rows) for above, rows in _tables(text) if _is_matrix(above, rows)]


def other_table(text: str) -> str:
    """Return ``-p2p`` or ``-mp`` if the text has that table of ``nvidia-smi topo``."""
    for above, rows in _tables(text):
        if _is_p2p(rows) or _is_pcie_only(above):
            return "-p2p" if _is_p2p(rows) else "-mp"
    return ""


def _tables(text: str) -> Iterator[tuple[str, _Rows]]:
    """Yield each table's rows, with the text between them and the table before."""
    above, *parts = _ROW.split(_NOISE.sub(" ", text), _MOST_ROWS + 1)
    rows = list(zip(map(int, parts[::2]), parts[1::2], strict=True))
    if len(rows) > _MOST_ROWS:
        raise TopologyError(f"it has more than the limit of {_MOST_ROWS} rows")
    starts = [i for i, (number, _) in enumerate(rows) if i == 0 or number == 0]
    for start, end in pairwise((*starts, len(rows))):
        yield rows[start - 1][1] if start else above, rows[start:end]


def _is_p2p(rows: _Rows) -> bool:
    return all(_P2P_ROW.match(body) for _, body in rows)


def _is_pcie_only(above: str) -> bool:
    """Only the command tells the table of ``-mp``, which leaves out NVLink, from the matrix."""
    return set(_COMMAND.findall(above)) in ({"-mp"}, {"--matrix_pci"})


def _is_matrix(above: str, rows: _Rows) -> bool:
    """A table with no X lists the links to other devices, such as drives."""
    has_diagonal = any("X" in _cells(body)[0] for _, body in rows)
    return has_diagonal and not _is_p2p(rows) and not _is_pcie_only(above)


def _matrix(above: str, rows: _Rows) -> Topology:
    names = max(_NAMES.finditer(above), key=re.Match.start, default=None)
    if names and names[0].count("GPU") <= rows[-1][0]:  # a sentence, and not these rows' header
        names = None
    count = names[0].count("GPU") if names else _count_with_no_header(rows)
    has_numa_column = "NUMA" in above[names.end() :] if names else False
    if count > MOST_GPUS_IN_A_FILE:
        raise TopologyError(f"it has more than the limit of {MOST_GPUS_IN_A_FILE} GPUs")
    matrix, numas = [], []
    for index in range(count):
        if index >= len(rows) or rows[index][0] != index:
            raise TopologyError(f"row GPU{index} is missing, of {count} GPUs")
        cells, rest = _cells(rows[index][1])
        if len(cells) < count:
            found = f"then {rest[0][:20]!r}" if rest else "then nothing"
            raise TopologyError(
                f"row GPU{index} is cut short: it has {len(cells)} of {count} cells, {found}"
            )
        if [column for column in range(count) if cells[column] == "X"] != [index]:
            raise TopologyError(f"row GPU{index} must have X in column GPU{index}, and only there")
        matrix.append(cells[:count])
        has_numa = has_numa_column and len(rest) > 1 and re.fullmatch(r"\d{1,4}", rest[1])
        numas.append(int(rest[1]) if has_numa else None)
    if len(rows) > count:
        raise TopologyError(f"row GPU{rows[count][0]} is repeated: the header names {count} GPUs")
    gpus = Topology.of_matrix(matrix).gpus
    return Topology(tuple(replace(g, numa=numa) for g, numa in zip(gpus, numas, strict=True)))


def _count_with_no_header(rows: _Rows) -> int:
    if len(_cells(rows[0][1])[0]) > len(rows) and not _AFTER_THE_GPUS.search(rows[-1][1]):
        raise TopologyError(
            f"with no header line, row GPU{len(rows)} may be missing or the last columns may be "
            "network cards; include the header"
        )
    return len(rows)


def _cells(body: str) -> tuple[list[str], list[str]]:
    """Return a row's links, and the two words after them: its CPU and NUMA affinity."""
    cells: list[str] = []
    at = 0
    while len(cells) < 4 * MOST_GPUS_IN_A_FILE and (cell := _CELLS.match(body, at)):
        cells.append("SYS" if cell[1] == "SOC" else cell[1])
        at = cell.end()
    return cells, body[at:].split(maxsplit=2)[:2]
