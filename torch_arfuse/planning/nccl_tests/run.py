"""One run of an nccl-tests program, as its table and its JSON both describe it."""

import re
from collections import Counter
from dataclasses import dataclass, field

from .options import Options, check

_ELEMENT_BYTES = {"float": 4, "bfloat16": 2, "half": 2, "double": 8}
"""The types of gradients, starting with the one whose rows are preferred."""

_LEAST_RATE_GB_S = 0.1  # below this, two decimals say little of the ratio of two rates


@dataclass(frozen=True)
class Device:
    group: int
    host: str
    name: str


@dataclass(frozen=True)
class Row:
    """The in-place figures of one message size."""

    size_bytes: int
    elements: int
    dtype: str
    operator: str
    has_root: bool
    time_s: float
    algorithm_gb_s: float
    bus_gb_s: float
    wrong: bool
    """Whether nccl-tests found wrong values."""
    only_out_of_place: bool
    """Whether it checked those values alone, as it does for a send or an all-to-all."""

    @property
    def is_allreduce(self) -> bool:
        """Whether it can be an allreduce, which sends the whole buffer at least once."""
        scattered = self.size_bytes > self.elements * _ELEMENT_BYTES.get(self.dtype, 8)
        sends_less = self.has_ratio and 0 < self.bus_gb_s < 0.9 * self.algorithm_gb_s
        moves_only = self.operator == "none" or self.only_out_of_place
        return not (moves_only or self.has_root or scattered or sends_less)

    @property
    def has_ratio(self) -> bool:
        """Whether busbw / algbw has enough digits to mean something."""
        return self.algorithm_gb_s >= _LEAST_RATE_GB_S


@dataclass
class Run:
    program: str = ""
    devices: dict[int, Device] = field(default_factory=dict)
    """By rank."""
    rows: list[Row] = field(default_factory=list)
    has_header: bool = False
    """If not, its rows may be those of several runs."""
    options: Options = field(default_factory=dict)
    """Those that the file shows, in a header or in the command."""
    failed: bool = False

    @property
    def is_allreduce(self) -> bool:
        return not self.other_program and all(row.is_allreduce for row in self.rows)

    @property
    def other_program(self) -> str:
        """The program's name, if that says that it times another collective."""
        is_other = "_perf" in self.program and not re.search("all_?reduce", self.program)
        return self.program if is_other else ""

    def check(self) -> None:
        """Raise ValueError unless the times are those of single, correct allreduces."""
        check(self.options)
        if self.failed or any(row.wrong for row in self.rows):
            raise ValueError("the run failed its own check: the allreduce returned wrong values")

    def members(self) -> list[Device]:
        """Return the devices of one allreduce: all, or under NCCL_TESTS_SPLIT the first group."""
        devices = [self.devices.get(rank) for rank in range(len(self.devices))]
        if None in devices:
            raise ValueError(
                f'its "Using devices" lines leave out rank {devices.index(None)}; include them all'
            )
        if len(set(Counter(device.group for device in self.devices.values()).values())) > 1:
            raise ValueError("NCCL_TESTS_SPLIT made groups of different sizes, and it mixes them")
        return [device for device in devices if device and device.group == self.devices[0].group]

    def sweeps(self) -> list[dict[int, float]]:
        """Return the time of each size, for each pass over the sizes.

        Of several types and operators, only the pair that is most like DDP's counts.
        """
        dtypes = [*_ELEMENT_BYTES, *dict.fromkeys(row.dtype for row in self.rows)]
        best = min(self.rows, key=lambda row: (row.operator != "sum", dtypes.index(row.dtype)))
        sweeps: list[dict[int, float]] = []
        last_bytes = 0
        for row in self.rows:
            if (row.dtype, row.operator) == (best.dtype, best.operator):
                if not sweeps or row.size_bytes <= last_bytes:
                    sweeps.append({})
                sweeps[-1][row.size_bytes] = row.time_s
                last_bytes = row.size_bytes
        return sweeps
