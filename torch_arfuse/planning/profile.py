"""A link profile: a cost model, and the job that it was measured on. See docs/command-line.md."""

import json
import os
from dataclasses import asdict, dataclass, replace

import msgspec

from .. import stored
from . import nccl_tests
from .cost import FLAT, CostModel
from .link import Link
from .unmeasured import assumed_cost

FORMAT = "torch_arfuse.links"
VERSION = 1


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
        if not 1 <= self.hosts <= self.ranks:
            raise ValueError(f"{self.ranks} rank(s) cannot be on {self.hosts} host(s)")


@dataclass(frozen=True)
class Profile:
    cost: CostModel
    ranks: int
    hosts: int
    device: str
    """``"cpu"``, or the name of the GPU."""

    def save(self, path: str | os.PathLike[str]) -> None:
        fields = asdict(self.cost) | vars(self)
        data = {"format": FORMAT, "version": VERSION}
        data |= {name: fields[name] for name in _File.__struct_fields__}
        stored.write_text(path, json.dumps(data, indent=2))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Profile":
        """Read a saved profile, or the output of nccl-tests' ``all_reduce_perf``."""
        with stored.reading(path, "links", ProfileError) as text:
            if text.lstrip().startswith("{"):
                data = stored.parse_versioned(text, "link profile", FORMAT, VERSION)
                file = msgspec.convert(data, _File)
                cost = CostModel(file.links, file.launch_s, file.pack_s_per_byte, file.slowdown)
                return cls(cost, file.ranks, file.hosts, file.device)
            run = nccl_tests.parse(text)
            cost = replace(assumed_cost("cuda", None), links={FLAT: run.link}, forced=None)
            return cls(cost, run.ranks, run.hosts, run.device)
