"""The difference between two kinds of step, from noisy pairs."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Difference:
    mean_s: float
    error_s: float

    @classmethod
    def of(cls, first_s: Iterable[float], second_s: Iterable[float]) -> "Difference":
        """First minus second, as a trimmed mean with Yuen's standard error.

        One stalled step therefore decides nothing. A step that nobody could time is infinite.
        """
        differences_s = [a - b for a, b in zip(first_s, second_s, strict=True)]
        sorted_s = np.sort([value for value in differences_s if math.isfinite(value)])
        count, cut = len(sorted_s), len(sorted_s) // 6
        if count < 2:
            return cls(0.0, math.inf)
        kept_s = sorted_s[cut : count - cut]
        spread_s = np.clip(sorted_s, kept_s[0], kept_s[-1]).std(ddof=1)
        return cls(float(kept_s.mean()), float(spread_s * math.sqrt(count) / len(kept_s)))
