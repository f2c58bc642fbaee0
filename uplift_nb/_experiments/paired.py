"""Paired intervals that stay valid although we stop as soon as the answer is clear.

The rounds are looked at only after set numbers of them, and once more at the end. Each look gets
its own slice of the error rate, and the slices add up to less than 5%.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import exp, nan, sqrt

import numpy as np

from uplift_nb._core.outcome import Verdict

LOOKS = (4, 6, 9, 13, 19, 28, 40, 60)
MOST_ROUNDS = 90
LOOK_ERROR, LAST_ERROR = 0.003, 0.01
SAME_WITHIN = 0.05
WIDEST_MARGIN = 0.5  # as a logarithm, so a factor of 1.65 each way
# A few rounds can agree by chance more closely than any machine repeats itself.
LEAST_SPREAD = 0.01


@dataclass(frozen=True)
class Estimate:
    speedup: float = nan
    low: float = nan
    high: float = nan

    @property
    def verdict(self) -> Verdict:
        if self.low >= 1 - SAME_WITHIN and self.high <= 1 + SAME_WITHIN:
            return "same"
        return "faster" if self.low > 1 else "slower" if self.high < 1 else "inconclusive"

    @property
    def is_clear(self) -> bool:
        """An interval that barely leaves 1 out gives a direction, and no useful size."""
        if self.verdict in ("same", "inconclusive"):
            return self.verdict == "same"
        effect, margin = abs(np.log(self.speedup)), np.log(self.high / self.speedup)
        return bool(margin <= max(SAME_WITHIN, min(effect / 2, WIDEST_MARGIN)))


def estimate(log_ratios: Sequence[float], error: float) -> Estimate:
    from scipy import stats  # slow to import

    rounds = len(log_ratios)
    if not rounds:
        return Estimate()
    mean = float(np.mean(log_ratios))
    if rounds < 3:
        return Estimate(exp(mean))
    spread = max(float(np.std(log_ratios, ddof=1)), LEAST_SPREAD)
    low, high = stats.t.interval(1 - error, rounds - 1, mean, spread / sqrt(rounds))
    return Estimate(exp(mean), exp(low), exp(high))


def look(log_ratios: Sequence[float]) -> Estimate | None:
    """The answer, if this is one of the rounds to look at and it is clear."""
    if len(log_ratios) not in LOOKS:
        return None
    found = estimate(log_ratios, LOOK_ERROR)
    return found if found.is_clear else None


def last_look(log_ratios: Sequence[float]) -> Estimate:
    return estimate(log_ratios, LAST_ERROR)
