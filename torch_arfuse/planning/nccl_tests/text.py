"""Finding nccl-tests' tables among whatever else a job's log holds."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import takewhile
from statistics import mode

from . import options
from .run import Device, Row, Run

_LONGEST_LINE = 1000
_CONTINUED = re.compile(r"\\[ \t]{0,80}\r?\n(?:> )?")  # a shell command, on its next line
_COLOUR = re.compile(r"\x1b\[[\d;]{0,12}m")
# Perhaps a time stamp, then host:pid:thread [device], and for a warning its source line.
_NCCL_LOG = re.compile(r"(?<!\S)(\S*?)(?:\[[\d\-:. T]+\] \S+)?:\d+:\d+ \[\d+\] (?:\S+ )?NCCL ")
_HIDDEN = "?"
"""Stands for a cell whose digits run on into a host's name."""

_PROGRAM = re.compile(r"Collective test starting: (\w+)")
_SETTINGS = re.compile(r"nThread \d+ nGpus \d+")
_SETTING = re.compile(r"\b(agg iters|unalign): (\d{1,9})")
_LETTERS = {"agg iters": "m", "unalign": "u"}
_BLOCKING = re.compile(r"Blocking Enabled: wait(?:.*(and barrier after each coll)|.*(no barrier))?")
_DEVICE = re.compile(r"Rank (\d{1,7}) (?:Group (\d+) )?Pid \d+ on (\S+) device \d+ \[\S*\] ?(.*)")
_HEADER = re.compile(
    r"size count type (?:redop )?(?:root )?((?:cpu)?time algbw .*?) (?:cpu)?time algbw"
)
_FOOTER = re.compile(r"Out of bounds values ?: (\d+)")

_NUMBER = r"-?(?:\d+(?:\.\d+)?(?:e[+-]?\d+)?|inf|nan)"
_CELL = re.compile(rf"{_NUMBER}|N/A|\?")
_ROW = re.compile(
    r"(?<![\d.])(?P<size>\d{1,30}) (?P<count>\d{1,30}) "
    r"(?P<type>u?int\d+|half|b?float\d*|double|fp?8\w+)"
    r"(?: (?P<operator>sum|prod|max|min|avg|mulsum|none))?"
    r"(?: (?P<root>-1|\?|\d{1,3}))?(?P<cells> .*|$)"  # a time below 1,000 has decimals
)
_REST_OF_ROW = re.compile(rf"(?<![\w.]){_NUMBER} \d+\.\d+ \d+\.\d+ .*")
_PLAIN_WIDTH = 4  # time, algbw, busbw and #wrong


@dataclass
class _Cells:
    """A row as text. It is printed in parts, so other output can split it over several lines."""

    start: re.Match[str]
    cells: list[str]
    is_joined: bool = False

    @property
    def numbers(self) -> int:
        return len(list(takewhile(_CELL.fullmatch, self.cells)))

    def join(self, rest: list[str], width: int) -> None:
        if width == _PLAIN_WIDTH:  # any words are then those of the message that split it
            if self.numbers >= 2 * width - 1:
                return
            del self.cells[width if self.numbers >= width - 1 else 0 :]
        self.cells += rest
        self.is_joined = True


@dataclass
class _Table:
    """A run whose rows are still text."""

    run: Run = field(default_factory=Run)
    rows: list[_Cells] = field(default_factory=list)
    width: int = 0
    """The number of out-of-place columns, if a header gives it."""
    command: options.Options | None = None
    """The options of the last command above its first row."""


def read_log(text: str) -> list[Run]:
    """Return each run that has a complete row."""
    return [run for run in map(_with_rows, _tables(text)) if run.rows]


def _tables(text: str) -> list[_Table]:
    tables = [_Table()]
    command = None

    def current(start_another: object) -> _Table:
        if start_another or tables[-1].rows:
            tables.append(_Table())
        return tables[-1]

    for line in _lines(text):
        last = tables[-1]
        if found := _ROW.search(line):
            if not last.rows:
                last.command = command
            last.rows.append(_Cells(found, found["cells"].split()))
        elif (given := options.of_command(line)) is not None:
            command = given
        elif found := _PROGRAM.search(line):
            current(True).run.program = found[1]
        elif _SETTINGS.search(line):
            shown = {_LETTERS[name]: int(value) for name, value in _SETTING.findall(line)}
            current(last.run.devices).run.options = shown | {"z": 0}
        elif found := _BLOCKING.search(line):
            current(False).run.options["z"] = found.lastindex or 3
        elif found := _DEVICE.search(line):
            rank, device = int(found[1]), Device(int(found[2] or 0), found[3], found[4])
            current(rank in last.run.devices).run.devices[rank] = device
        elif found := _HEADER.search(line):
            table = current(False)
            table.width = len(found[1].split())
            table.run.has_header, table.run.options["C"] = True, int("cputime" in found[1])
        elif found := _FOOTER.search(line):
            last.run.failed = int(found[1]) > 0
            current(True)
        elif last.rows and (found := _REST_OF_ROW.search(line)):
            last.rows[-1].join(found[0].split(), last.width)
    for table in tables:  # a command below counts if nothing above says how the run was made
        if table.command is None and "z" not in table.run.options:
            table.command = command
    return tables


def _lines(text: str) -> Iterator[str]:
    """Yield the lines with single spaces, and without NCCL's log.

    A row is printed in parts, so a message can follow a cell with no space between them. The row
    then goes on in a later line.
    """
    for raw in _CONTINUED.sub(" ", _COLOUR.sub("", text)).splitlines():
        # mpirun's own arguments can fill a long line before the command starts.
        start = max(0, raw.rfind("reduce_perf ") - 100) if len(raw) > _LONGEST_LINE else 0
        line = " ".join(raw[start : start + _LONGEST_LINE].split())
        if "NCCL " in line and (log := _NCCL_LOG.search(line)):
            cell = re.match(r"(-1|N/A|sum)|\d", log[1])
            line = (line[: log.start()] + ((cell[1] or _HIDDEN) if cell else "")).rstrip()
        yield line


def _with_rows(table: _Table) -> Run:
    """Read the in-place columns, which follow as many out-of-place ones."""
    if not table.rows:
        return table.run
    width = table.width or max(_PLAIN_WIDTH, mode(each.numbers for each in table.rows) // 2)
    given = options.refused(table.run.options, table.command or {})
    run = replace(table.run, rows=[], options=given)
    for each in table.rows:
        out_of_place, in_place = each.cells[:_PLAIN_WIDTH], each.cells[width:][:_PLAIN_WIDTH]
        if len(in_place) == _PLAIN_WIDTH and int(each.start["size"]):
            row = _row(each.start, out_of_place, in_place)
            # Another command's numbers can look like the rest of a row that was cut short.
            if not each.is_joined or "C" in given or _time_fits_rate(row):
                run.rows.append(row)
    if table.width != _PLAIN_WIDTH and run.is_allreduce and not given:
        for row in run.rows:
            _check_columns(row)
    return run


def _row(start: re.Match[str], out_of_place: list[str], in_place: list[str]) -> Row:
    time_us, algorithm_gb_s, bus_gb_s, wrong = map(_number, in_place)
    wrong_out_of_place = _number(out_of_place[-1])
    return Row(
        size_bytes=int(start["size"]),
        elements=int(start["count"]),
        dtype=start["type"],
        operator=start["operator"] or "none",
        has_root=(start["root"] or "").isdigit(),
        time_s=time_us / 1e6,
        algorithm_gb_s=algorithm_gb_s,
        bus_gb_s=bus_gb_s,
        wrong=wrong >= 1 or wrong_out_of_place >= 1,  # old versions print the rounding error
        only_out_of_place=in_place[-1] == "N/A" and not math.isnan(wrong_out_of_place),
    )


def _number(cell: str) -> float:
    return float(cell) if re.fullmatch(_NUMBER, cell) else math.nan


def _time_fits_rate(row: Row) -> bool:
    rate_gb_s = row.size_bytes / row.time_s / 1e9 if row.time_s else math.inf
    return math.isclose(rate_gb_s, row.algorithm_gb_s, rel_tol=0.06, abs_tol=0.011)


def _check_columns(row: Row) -> None:
    """Raise ValueError if the cell that we took for the time is not the one behind the rate."""
    if not _time_fits_rate(row):
        raise ValueError(
            f"for {row.size_bytes} bytes, the time of {row.time_s * 1e6:g} us does not fit the "
            f"algbw of {row.algorithm_gb_s:g} GB/s; include the table's header, and run "
            "all_reduce_perf without -C"
        )
