"""What one call of a deployed model did."""

from collections import Counter
from dataclasses import dataclass

from .part import Range

_LISTED = 40


@dataclass(frozen=True)
class Collective:
    """One of forward's. Backward has its mirror image."""

    kind: str
    operator: str
    size_bytes: int


@dataclass(frozen=True)
class DeployInfo:
    devices: tuple[str, ...]
    """By rank."""
    cut: str | None = None
    """``"batch"``, ``"height"``, or ``"none"`` if nothing could be cut. None before any call."""
    input_shapes: tuple[tuple[int, ...], ...] = ()
    slices: tuple[Range, ...] = ()
    """Each rank's samples, or rows, of the first input that is large enough."""
    collectives: tuple[Collective, ...] = ()
    cut_share: float = 0.0
    """Of the estimated compute. Every rank repeats the rest."""
    training: bool = False

    def __str__(self) -> str:
        lines = ["not called yet: the cut is made for each shape of input"]
        if self.cut:
            lines = [
                f"cut: {self.cut}, for {'training' if self.training else 'inference'} on "
                f"{', '.join(map(str, map(list, self.input_shapes)))}; "
                f"{self.cut_share:.0%} of the compute is shared out"
            ]
        unit = "rows" if self.cut == "height" else "samples"
        for rank, device in enumerate(self.devices):
            own = ", {} {}:{}".format(unit, *self.slices[rank]) if self.slices else ""
            lines.append(f"rank {rank}: {device}{own}")
        if counts := Counter(collective.kind for collective in self.collectives):
            lines.append(f"collectives: {', '.join(f'{n} x {kind}' for kind, n in counts.items())}")
        lines += [
            f"  {c.kind} for {c.operator}, {c.size_bytes} bytes" for c in self.collectives[:_LISTED]
        ]
        if len(self.collectives) > _LISTED:
            lines.append(f"  and {len(self.collectives) - _LISTED} more")
        return "\n".join(lines)
