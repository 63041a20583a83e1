"""The options of nccl-tests with which it does not time the allreduce that a training job runs."""

import re
from collections.abc import Container, Mapping
from typing import NamedTuple

Options = dict[str, int]
"""The value of each option, by its letter."""


class _Refusal(NamedTuple):
    long_name: str
    harmless: Container[int]
    effect: str


_REFUSALS = {
    "C": _Refusal("report_cputime", {0}, "its times are the CPU's for launching, not the links'"),
    "m": _Refusal("agg_iters", {0, 1}, "that many allreduces share one latency"),
    "z": _Refusal("blocking", {0}, "each time includes a blocking wait or a barrier on the CPU"),
    "a": _Refusal("average", {0, 1, 3}, "its times are those of the fastest rank"),
    "D": _Refusal("device_implementation", {0}, "it times its own kernel, and not NCCL's"),
    "H": _Refusal("host_rma_implementation", {0}, "it times its own transfers, and not NCCL's"),
    "u": _Refusal("unalign", {0}, "its buffers were misaligned"),
}

_COMMAND = re.compile(r"all_?reduce_perf[\w-]{0,40}(?:\.exe)?((?: [-$]\S*(?: [^-\s]\S*)?)+)")
_OPTION = re.compile(r" (?:-([A-Za-z]) ?|--(\w+)[= ])(\d{1,9})")


def of_command(line: str) -> Options | None:
    """Return the options of the all_reduce_perf commands in the line, or None if it has none."""
    if "reduce_perf" not in line:
        return None
    found = []
    for command in re.split(r"[;|&]", " ".join(re.sub(r"""['",`]""", " ", line).split())):
        # An earlier mention is an argument of the launcher, such as the job's name.
        if mentions := _COMMAND.findall(command):
            pairs = _OPTION.findall(mentions[-1])
            found.append({short or _letter(name): int(value) for short, name, value in pairs})
    return refused(*found) if found else None


def _letter(name: str) -> str:
    """getopt takes the start of a long name too."""
    return next((key for key, each in _REFUSALS.items() if each.long_name.startswith(name)), "")


def refused(*sources: Mapping[str, int]) -> Options:
    """Return the options that any source shows with a harmful value. The last one's is kept."""
    return {
        letter: value
        for source in sources
        for letter, value in source.items()
        if letter in _REFUSALS and value not in _REFUSALS[letter].harmless
    }


def check(options: Options) -> None:
    """Raise ValueError, with the cause, if any option is refused."""
    if found := refused(options):
        given = " ".join(f"-{letter} {value}" for letter, value in found.items())
        effects = "; ".join(_REFUSALS[letter].effect for letter in found)
        raise ValueError(
            f"it was made with {given}, so {effects}; run all_reduce_perf without "
            + " or ".join(f"-{letter}" for letter in found)
        )
