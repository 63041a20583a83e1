"""The output of ``nvidia-smi topo -m``.

It is read as a stream of words, because pasting loses tabs, wraps and joins lines, runs cells
together, and adds prompts, quote marks and table rules.
"""

import re
from dataclasses import replace
from itertools import islice, pairwise

from .matrix import MOST_GPUS_IN_A_FILE, Topology, TopologyError

_NOISE = re.compile(r"(?:\x1b|\^\[|\\x1b|\\033)?\[\d{1,2}m|\\[tn]|[|>*`]")
_CELL = r"X|NV\d{1,3}|PIX|PXB|PHB|NODE|SYS|SOC"
_ROW = re.compile(rf"GPU(\d{{1,4}})(?=\s*(?:{_CELL}))")
_CELLS = re.compile(rf"\s*({_CELL})")
_NAMES = re.compile(r"(?:GPU\d{1,4}\s*)+")
_AFTER_THE_GPUS = re.compile(rf"Legend|(?:NIC|mlx\d_)\w{{1,12}}\s+(?:{_CELL})")
_MOST_ROWS = 64 * MOST_GPUS_IN_A_FILE  # a job's log may hold one matrix for each of its hosts


def parse(text: str) -> Topology:
    text = _NOISE.sub(" ", text)
    rows = list(islice(_ROW.finditer(text), _MOST_ROWS + 1))
    if not rows:
        raise TopologyError(
            "row GPU0 is missing: expected the output of `nvidia-smi topo -m`, or NCCL's XML dump"
        )
    if len(rows) > _MOST_ROWS:
        raise TopologyError(f"it has more than the limit of {_MOST_ROWS} rows")
    header = text[: rows[0].start()]
    ends = [*(row.start() for row in rows[1:]), len(text)]
    bodies = [(int(row[1]), text[row.end() : end]) for row, end in zip(rows, ends, strict=True)]
    starts = [i for i, (number, _) in enumerate(bodies) if i == 0 or number == 0]
    first, *others = (_matrix(header, bodies[a:b]) for a, b in pairwise((*starts, len(bodies))))
    if any(other != first for other in others):
        raise TopologyError("it holds several matrices that differ; keep one")
    return first


def _matrix(header: str, rows: list[tuple[int, str]]) -> Topology:
    count = _gpu_count(header, rows)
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
        has_numa = "NUMA" in header and len(rest) > 1 and re.fullmatch(r"\d{1,4}", rest[1])
        numas.append(int(rest[1]) if has_numa else None)
    if len(rows) > count:
        raise TopologyError(f"row GPU{rows[count][0]} is extra: the header names {count} GPUs")
    gpus = Topology.of_matrix(matrix).gpus
    return Topology(tuple(replace(g, numa=numa) for g, numa in zip(gpus, numas, strict=True)))


def _gpu_count(header: str, rows: list[tuple[int, str]]) -> int:
    if names := _NAMES.findall(header):
        return max(str(run).count("GPU") for run in names)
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
