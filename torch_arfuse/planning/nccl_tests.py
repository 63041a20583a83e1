"""The output of nccl-tests' ``all_reduce_perf``, among whatever else a job's log holds."""

import re
from collections import defaultdict
from dataclasses import dataclass
from statistics import median

from .link import Link

_COLOUR = re.compile(r"\x1b\[[\d;]{0,12}m")
_REAL = r"\d{1,12}(?:\.\d{1,6})?(?:e[+-]\d\d)?"
# size, count, type, operator, perhaps a root; out of place: 4 columns; in place: time, 2 rates
_ROW = re.compile(
    rf"(?<![\d.])(\d{{1,15}}) \d{{1,15}} [a-z]\w{{2,9}} (sum|prod|max|min|avg|mulsum|none) "
    rf"(?:(-?\d{{1,6}}) )?(?:{_REAL}|N/A) (?:\d{{1,6}}\.\d{{1,6}} |N/A ){{2}}\S{{1,12}} "
    rf"({_REAL}) ({_REAL}) ({_REAL})"
)
_RANK = re.compile(r"Rank (\d{1,6}) (?:Group \d+ )?Pid \d+ on (\S+) device \d+ \[\S*\] ?(.*)")
_TEST = re.compile(r"Collective test starting: (\w+)")

_SMALL_BYTES = 2**16
_ASSUMED_LATENCY_S = 30e-6


@dataclass(frozen=True)
class Run:
    link: Link
    ranks: int
    hosts: int
    device: str


def parse(text: str) -> Run:
    """Read the in-place columns. A size that comes several times counts with its median."""
    times_s: dict[int, list[float]] = defaultdict(list)
    runs: list[dict[int, tuple[str, str]]] = [{}]
    rates = (0.0, 0.0)
    for raw in _COLOUR.sub("", text).splitlines():
        line = " ".join(raw[:1000].split())
        if (test := _TEST.search(line)) and "all_reduce" not in test[1]:
            raise ValueError(f"it is from {test[1]}, and planning needs all_reduce_perf")
        if rank := _RANK.search(line):
            if int(rank[1]) in runs[-1]:
                runs.append({})
            runs[-1][int(rank[1])] = rank[2], rank[3]
        elif (row := _ROW.search(line)) and int(row[1]) and float(row[4]):
            if row[2] == "none" or row[3] not in (None, "-1"):
                raise ValueError("it is from another collective than all_reduce_perf")
            times_s[int(row[1])].append(float(row[4]) / 1e6)
            rates = max(rates, (float(row[5]), float(row[6])))
    if not times_s:
        raise ValueError(
            "it has no complete row of nccl-tests' all_reduce_perf, and is not from `arfuse probe`"
        )
    if len({max(run, default=0) for run in runs}) > 1:
        raise ValueError("it holds runs on different numbers of GPUs; keep one")
    if min(times_s) > _SMALL_BYTES:  # or a small message would cost as much as the first
        times_s[1024] = [min(_ASSUMED_LATENCY_S, *times_s[min(times_s)])]
    sizes = sorted(times_s)
    link = Link.fitted(sizes, [median(times_s[size]) for size in sizes])
    if not (listed := runs[0]):
        ranks = _ranks_from(*rates)
        return Run(link, ranks, -(-ranks // 8), "")
    return Run(
        link, max(listed) + 1, len({host for host, _ in listed.values()}), listed[min(listed)][1]
    )


def _ranks_from(algorithm_rate: float, bus_rate: float) -> int:
    """Infer n ranks: an allreduce's bus rate is 2 (n - 1) / n times its algorithm rate."""
    if not 0 <= bus_rate < 2 * algorithm_rate:
        raise ValueError('the number of GPUs is unknown: include the "Using devices" lines')
    return round(2 / (2 - bus_rate / algorithm_rate))
