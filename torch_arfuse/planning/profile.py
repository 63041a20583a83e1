"""A link profile: a cost model, and the job that it was measured on. See docs/command-line.md."""

import json
import os
from dataclasses import asdict, dataclass, replace
from typing import Any

from . import nccl_tests, stored
from .cost import FLAT, CostModel
from .link import Link
from .stored import NUMBER, field, items, mapping
from .unmeasured import assumed_cost

FORMAT = "torch_arfuse.links"
VERSION = 1
MAX_BYTES = 64 * 2**20


class ProfileError(ValueError):
    """A link profile is unreadable, or for another job."""


@dataclass(frozen=True)
class Profile:
    cost: CostModel
    ranks: int
    hosts: int
    device: str
    """``"cpu"``, or the name of the GPU."""

    def save(self, path: str | os.PathLike[str]) -> None:
        data = {"format": FORMAT, "version": VERSION, **asdict(self)}
        data |= data.pop("cost")  # type: ignore[call-overload]
        del data["wire_dtype"], data["forced"], data["encodings"], data["encoding"]
        stored.write_text(path, json.dumps(data, indent=2))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Profile":
        """Read a saved profile, or the output of nccl-tests' ``all_reduce_perf``."""
        try:
            content = stored.read_bytes(path, MAX_BYTES)
            text = content.decode(json.detect_encoding(content), errors="replace")
            if text.lstrip().startswith("{"):
                return cls._from_json(stored.parsed(text))
            run = nccl_tests.parse(text)
            cost = replace(assumed_cost("cuda", None), links={FLAT: run.link}, forced=None)
            return cls(cost, run.ranks, run.hosts, run.device)
        except (ValueError, OverflowError) as error:
            raise ProfileError(f"cannot load the links {os.fspath(path)}: {error}") from None

    @classmethod
    def _from_json(cls, value: object) -> "Profile":
        data: dict[str, Any] = stored.versioned(value, "link profile", FORMAT, VERSION)
        links = {
            route: Link(items(link, "sizes_bytes", *NUMBER), items(link, "times_s", *NUMBER))
            for route, link in mapping(data, "links", dict).items()
        }
        if FLAT not in links:
            raise ValueError(f'"links" must hold {FLAT!r}')
        terms = (field(data, key, *NUMBER) for key in ("launch_s", "pack_s_per_byte", "slowdown"))
        ranks, hosts = field(data, "ranks", int), field(data, "hosts", int)
        if not 1 <= hosts <= ranks:
            raise ValueError(f"{ranks} rank(s) cannot be on {hosts} host(s)")
        return cls(CostModel(links, *terms), ranks, hosts, field(data, "device", str))
