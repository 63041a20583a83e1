"""The trial: a plan against DDP's own layout, on pairs of real steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle

from .estimate import Difference

ROUND = (True, True, False, False) * 2
"""Which steps run the plan. A first step on new buckets is slower, so it is paired with one."""
MAX_ROUNDS = 3

# In standard errors: enough to drop a plan at the end, and enough to stop early either way.
_SLOWER = 1.0
_DECISIVE = 5.0


@dataclass(frozen=True)
class Trial:
    steps: int
    saved_s: float
    """What the plan saves of a step; negative if it is slower."""
    error_s: float

    @classmethod
    def of(cls, backward_s: Sequence[float]) -> "Trial":
        """From the steps of whole rounds."""
        steps = list(zip(backward_s, cycle(ROUND)))
        saved = Difference.of(
            (time_s for time_s, on_plan in steps if not on_plan),
            (time_s for time_s, on_plan in steps if on_plan),
        )
        return cls(len(steps), saved.mean_s, saved.error_s)

    @property
    def decisive(self) -> bool:
        return abs(self.saved_s) > _DECISIVE * self.error_s

    @property
    def plan_is_slower(self) -> bool:
        return self.saved_s < -_SLOWER * self.error_s

    def __str__(self) -> str:
        verb = "saved" if self.saved_s >= 0 else "lost"
        return (
            f"in a trial of {self.steps} steps the planned layout {verb} "
            f"{abs(self.saved_s) * 1e3:.2f} +/- {self.error_s * 1e3:.2f} ms a step"
        )
