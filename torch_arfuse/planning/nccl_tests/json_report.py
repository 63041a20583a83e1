"""Reading the JSON that nccl-tests writes with ``-J``."""

import math
import re
from typing import Annotated, Any

import msgspec

from ... import stored
from . import options
from .run import Device, Row, Run

_Count = Annotated[int, msgspec.Meta(ge=1, le=128)]
_NCCL_LOG = re.compile(
    r"(?:\[[\d\-:. T]{1,40}\] )?(?<![\w.-])[\w.-]+:\d+:\d+ \[\d+\] (?:\S+ )?NCCL .*"
)


class _Device(msgspec.Struct):
    rank: int
    hostname: str
    device_info: str
    group: int = 0


class _Config(msgspec.Struct):
    nthreads: _Count = 1
    ngpus: _Count = 1
    aggregated_iterations: int = 1
    blocking_collectives: bool | int = False
    unalign: int = 0
    devices: list[_Device] = []


class _Timing(msgspec.Struct):
    alg_bw: float
    bus_bw: float
    time: float = math.nan
    cpu_time: float | None = None
    nwrong: float | None = None


class _Result(msgspec.Struct):
    size: int
    count: int
    type: str
    redop: str
    root: str | int = -1
    out_of_place: _Timing | None = None
    in_place: _Timing | None = None
    """Absent if the run was interrupted here."""


class _Report(msgspec.Struct):
    results: list[_Result]
    config: _Config = msgspec.field(default_factory=_Config)
    args: list[str] = []


def is_report(data: dict[str, Any]) -> bool:
    return "results" in data and "format" not in data and bool({"args", "config"} & {*data})


def read_reports(text: str) -> list[Run]:
    """Return the run of each report in the text that has a complete row."""
    # A report is one long line, so any line break in it is a terminal's or a log's.
    text = re.sub(r"[\r\n]", "", _NCCL_LOG.sub("", text) if "NCCL " in text else text)
    runs = (_run(data) for data in stored.json_objects(text) if is_report(data))
    return [run for run in runs if run.rows]


def _run(data: dict[str, Any]) -> Run:
    report = msgspec.convert(data, _Report, strict=False)  # NaN is written as a string
    timed = [(result, result.in_place) for result in report.results if result.in_place]
    config = report.config
    shown = {
        "C": int(any(timing.cpu_time is not None for _, timing in timed)),
        "m": config.aggregated_iterations,
        "z": int(config.blocking_collectives),
        "u": config.unalign,
    }
    command = " ".join(["all_reduce_perf", *report.args[1:]])
    return Run(
        program=re.findall(r"\w*", re.split(r"[/\\]", "".join(report.args[:1]))[-1])[0],
        devices=_devices(config),
        rows=[_row(result, timing) for result, timing in timed if result.size],
        has_header=True,
        options=options.refused(shown, options.of_command(command) or {}),
    )


def _devices(config: _Config) -> dict[int, Device]:
    """Return every rank's device. The report lists only the first of each process."""
    per_process = config.nthreads * config.ngpus
    return {
        first.rank + index: Device(first.group, first.hostname, first.device_info)
        for first in config.devices
        if first.rank % per_process == 0
        for index in range(per_process)
    }


def _row(result: _Result, in_place: _Timing) -> Row:
    wrong_out_of_place = result.out_of_place.nwrong if result.out_of_place else None
    return Row(
        size_bytes=result.size,
        elements=result.count,
        dtype=result.type,
        operator=result.redop or "none",
        has_root=str(result.root).strip().isdigit(),
        time_s=in_place.time / 1e6,
        algorithm_gb_s=in_place.alg_bw,
        bus_gb_s=in_place.bus_bw,
        wrong=bool(in_place.nwrong or wrong_out_of_place),
        only_out_of_place=in_place.nwrong is None and wrong_out_of_place is not None,
    )
