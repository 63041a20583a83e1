"""What the user may choose."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from .comm import PATHS
from .payloads import PAYLOADS
from .planning import PLANNERS, RAW, Plan, Planner
from .topology import Topology, TopologyError, load
from .trace import dtype_name

_WIRE_DTYPES = {
    name: dtype
    for dtype, names in {
        torch.bfloat16: ("bfloat16", "bf16"),
        torch.float16: ("float16", "fp16", "half"),
        torch.float32: ("float32", "fp32", "float"),
        torch.float64: ("float64", "fp64", "double"),
    }.items()
    for name in names
}


def _are_islands(value: object) -> bool:
    return isinstance(value, Sequence) and all(
        isinstance(ranks, Sequence) and all(type(rank) is int for rank in ranks) for ranks in value
    )


class ConfigError(ValueError):
    """A Config is invalid, or differs between ranks."""


@dataclass(frozen=True, kw_only=True)
class Config:
    """Settings for ``FusedDDP`` and ``attach``. Every rank must pass the same ones."""

    planner: str | Planner = "optimal"
    """A name or a planner object. Only the default one goes on trial against DDP's layout."""
    plan: str | os.PathLike[str] | Plan | None = None
    """A saved plan, to run as it is, with no measuring."""
    wire_dtype: str | torch.dtype | None = None
    """Send wider gradients in this dtype. Lossy. A name such as ``"bf16"`` becomes the dtype."""
    route: str = "auto"
    """``"auto"`` lets the planner choose; a route's name forces it wherever it applies."""
    # jsonargparse tries these types in order, and would make a path of a list.
    topology: str | Sequence[Sequence[int]] | os.PathLike[str] | Topology | None = None
    """In place of discovery: a file that ``arfuse topo`` reads, or the ranks of each island."""
    links: str | os.PathLike[str] | None = None
    """In place of the probe: a profile from ``arfuse probe``, or nccl-tests' output."""
    packing: bool | None = None
    """Send gradients in fewer bytes, with no loss. None lets the planner choose for each group."""
    bucket_views: bool = False
    """As DDP's ``gradient_as_bucket_view=True``, for a DDP that a trainer has built."""
    same_backward: bool = False
    """A promise that every rank's backward runs the same operators in the same order.

    On NCCL, a group may then be launched at any point, and not only where DDP would launch."""

    def __post_init__(self) -> None:
        self._require(
            "planner",
            isinstance(self.planner, Planner) or self.planner in tuple(PLANNERS),
            f"one of {', '.join(map(repr, PLANNERS))}, or an object such as arfuse.ByIndex([3, 9])",
        )
        self._require(
            "plan", isinstance(self.plan, str | os.PathLike | Plan | None), "a path or a Plan"
        )
        self._require(
            "wire_dtype",
            self.wire_dtype is None or self.wire_dtype_object is not None,
            f"None or one of {', '.join(map(repr, _WIRE_DTYPES))}, or such a torch.dtype",
        )
        object.__setattr__(self, "wire_dtype", self.wire_dtype_object)
        routes = ("auto", *PATHS, *PAYLOADS)
        self._require("route", self.route in routes, f"one of {', '.join(map(repr, routes))}")
        self._require("links", isinstance(self.links, str | os.PathLike | None), "a path")
        self._require("packing", isinstance(self.packing, bool | None), "True, False or None")
        for flag in ("bucket_views", "same_backward"):
            self._require(flag, isinstance(getattr(self, flag), bool), "True or False")
        if not isinstance(self.topology, str | os.PathLike | Topology | None):
            rule = "a path, a Topology, or the ranks of each island such as [[0, 1], [2, 3]]"
            self._require("topology", _are_islands(self.topology), rule)
            object.__setattr__(self, "topology", tuple(map(tuple, self.topology)))
            try:
                self.given_topology()
            except TopologyError as error:
                raise ConfigError(f"Config: topology {error}") from None
        if self.plan is not None and self.planner_object != PLANNERS["optimal"]:
            raise ConfigError(
                "Config: a saved plan runs as it is, so give plan or planner, not both"
            )

    @property
    def planner_object(self) -> Planner:
        return PLANNERS[self.planner] if isinstance(self.planner, str) else self.planner

    @property
    def forced_encoding(self) -> str:
        """The encoding of every group that can take it. With the raw one, the planner chooses."""
        return "packed" if self.packing else RAW

    @property
    def forbidden_encodings(self) -> set[str]:
        return {"packed"} if self.packing is False else set()

    @property
    def wire_dtype_object(self) -> torch.dtype | None:
        return _WIRE_DTYPES.get(str(self.wire_dtype).lower().removeprefix("torch."))

    @property
    def wire_dtype_name(self) -> str | None:
        return None if (dtype := self.wire_dtype_object) is None else dtype_name(dtype)

    def given_topology(self) -> Topology | None:
        if isinstance(self.topology, str | os.PathLike):
            return load(self.topology)
        if isinstance(self.topology, Topology | None):
            return self.topology
        return Topology.of_hosts(self.topology)

    def _require(self, field: str, valid: bool, rule: str) -> None:
        if not valid:
            raise ConfigError(f"Config: {field} must be {rule}, not {getattr(self, field)!r}")
