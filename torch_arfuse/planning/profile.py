"""A link profile: a cost model, and the job that it was measured on. See docs/links.md."""

import json
import os
import re
from dataclasses import asdict, dataclass, replace
from typing import Any

import msgspec

from .. import stored
from . import nccl_tests
from .cost import FLAT, CostModel
from .link import LONGEST_LATENCY_S, MOST_S_PER_BYTE, Link, check_timing
from .unmeasured import assumed_cost

FORMAT = "torch_arfuse.links"
VERSION = 1

_MOST_RANKS = 10**7


class ProfileError(ValueError):
    """A link profile is unreadable, or for another job."""


class _File(msgspec.Struct):
    """The fields of a saved profile."""

    ranks: int
    hosts: int
    device: str
    links: dict[str, Link]
    launch_s: float
    pack_s_per_byte: float
    slowdown: float

    def __post_init__(self) -> None:
        if FLAT not in self.links:
            raise ValueError(f'"links" must hold {FLAT!r}')
        for link in self.links.values():
            for size_bytes, time_s in zip(link.sizes_bytes, link.times_s, strict=True):
                check_timing(size_bytes, time_s)
        stored.check_range("launch_s", self.launch_s, 0, LONGEST_LATENCY_S)
        stored.check_range("pack_s_per_byte", self.pack_s_per_byte, 0, MOST_S_PER_BYTE)
        stored.check_range("ranks", self.ranks, 1, _MOST_RANKS)
        if not 1 <= self.hosts <= self.ranks:
            raise ValueError(f"{self.ranks} rank(s) cannot be on {self.hosts} host(s)")


@dataclass(frozen=True)
class Profile:
    cost: CostModel
    ranks: int
    hosts: int
    device: str
    """``"cpu"``, or the GPU's name as the file gives it. Empty for GPUs that it does not name."""

    def save(self, path: str | os.PathLike[str]) -> None:
        fields = asdict(self.cost) | vars(self)
        data = {"format": FORMAT, "version": VERSION}
        data |= {name: fields[name] for name in _File.__struct_fields__}
        stored.write_text(path, json.dumps(data, indent=2))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Profile":
        """Read a saved profile, or the output of nccl-tests' ``all_reduce_perf``."""
        with stored.reading(path, "links", ProfileError) as text:
            runs = nccl_tests.read_log(text) + nccl_tests.read_reports(text)
            if runs and any(data.get("format") == FORMAT for data in stored.json_objects(text)):
                raise ValueError("it holds a link profile and nccl-tests' output too; keep one")
            is_json = not runs and (FORMAT in text or re.search(r"^\s?\{", text, re.MULTILINE))
            if is_json and not nccl_tests.is_report(data := stored.parse_json(text)):
                return cls._saved(data)
            found = nccl_tests.measurement(runs)
            cost = replace(assumed_cost("cuda", None), links={FLAT: found.link}, forced=None)
            return cls(cost, found.ranks, found.hosts, found.device)

    @classmethod
    def _saved(cls, data: Any) -> "Profile":
        file = msgspec.convert(stored.versioned(data, "link profile", FORMAT, VERSION), _File)
        cost = CostModel(file.links, file.launch_s, file.pack_s_per_byte, file.slowdown)
        return cls(cost, file.ranks, file.hosts, file.device)
