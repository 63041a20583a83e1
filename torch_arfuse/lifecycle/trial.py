"""The trial: a plan against stock DDP, on pairs of real steps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import TypeVar

from .estimate import Difference

TURN_STEPS = 4
"""Each side runs this many steps in a row. The first is on new buckets, and does not count."""
ROUND = (True,) * TURN_STEPS + (False,) * TURN_STEPS
"""Which steps run the plan."""
MOST_STEPS = 3 * len(ROUND)

# In standard errors: enough to keep a plan at the end, and enough to stop early either way.
_CLEAR = 2.0
_DECISIVE = 5.0

_T = TypeVar("_T")


def counted(steps: Sequence[_T], on_plan: bool) -> list[_T]:
    """Return one side's steps, from those of whole rounds."""
    return [s for i, s in enumerate(steps) if ROUND[i % len(ROUND)] == on_plan and i % TURN_STEPS]


@dataclass(frozen=True)
class Trial:
    steps: int
    saved_s: float
    """What the plan saves of a step; negative if it is slower."""
    error_s: float
    ddp_step_s: float
    """A whole step of stock DDP."""

    @classmethod
    def of(cls, backward_s: Sequence[float], outside_s: float) -> "Trial":
        """Judge the steps of whole rounds. ``outside_s`` is the rest of a step."""
        ddp_s = counted(backward_s, on_plan=False)
        saved = Difference.of(ddp_s, counted(backward_s, on_plan=True))
        return cls(len(backward_s), saved.mean_s, saved.error_s, outside_s + median(ddp_s))

    @property
    def decisive(self) -> bool:
        return abs(self.saved_s) > _DECISIVE * self.error_s

    @property
    def is_clear(self) -> bool:
        """Whether the difference is more than the noise."""
        return abs(self.saved_s) > _CLEAR * self.error_s

    @property
    def plan_wins(self) -> bool:
        return self.is_clear and self.saved_s > 0

    def beats(self, other: "Trial") -> bool:
        """Say whether this plan has won, and beyond the noise saves more than another that has."""
        error_s = math.hypot(self.error_s, other.error_s)
        return self.plan_wins and (
            not other.plan_wins or self.saved_s - other.saved_s > _CLEAR * error_s
        )

    def __str__(self) -> str:
        verb = "saved" if self.saved_s >= 0 else "lost"
        return (
            f"in a trial of {self.steps} steps against DDP's layout the plan {verb} "
            f"{abs(self.saved_s) * 1e3:.2f} +/- {self.error_s * 1e3:.2f} ms a step"
            + ("" if self.is_clear else ", which is within the noise")
        )
