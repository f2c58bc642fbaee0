"""What an experiment measured."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import isnan, nan
from typing import Literal

from uplift_nb._core import units

Tone = Literal["problem", "healthy", "unknown", "gain"]
Verdict = Literal["baseline", "faster", "slower", "same", "inconclusive", "failed"]


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """One arm. `speedup`, from `low` to `high`, is in examples per second over the baseline."""

    name: str
    is_reference: bool = False  # it is only for comparison, and tries no finding's fix
    without_callback: str = ""  # the name of the one callback that it leaves out
    step_s: float = nan
    p95_s: float = nan
    variation: float = nan
    utilization: float = nan
    examples_per_s: float = nan
    speedup: float = nan
    low: float = nan
    high: float = nan
    verdict: Verdict
    rounds: int = 0
    cpu_utilization: float = nan
    peak_memory_bytes: float = nan
    note: str = ""
    extras: Mapping[str, float] = field(default_factory=dict)

    @property
    def gain(self) -> str:
        if isnan(self.low):
            return units.speedup(self.speedup)
        low, high = (units.speedup(bound).removesuffix("x") for bound in (self.low, self.high))
        return f"{units.speedup(self.speedup)} ({low} to {high})"


@dataclass(frozen=True)
class Trial:
    """An experiment on a recorded run, whose baseline reproduced that run."""

    experiment: str
    arms: tuple[Outcome, ...]  # without the baseline
    is_complete: bool  # false if the user chose the settings, which may have missed the good one
