"""What an experiment measured."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import isnan, nan
from typing import Literal

from uplift_nb._core import units

Tone = Literal["problem", "healthy", "unknown", "gain"]
Verdict = Literal["baseline", "faster", "slower", "same", "inconclusive", "failed"]

# Where an interval's ends are further apart than this factor, its middle says nothing.
WIDEST_INTERVAL = 3.0
# How the note of an arm begins that is measured although it may change the data.
UNSAFE = "not shown to be safe"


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
        """For a column of speedups. A sentence takes `pace`."""
        if self._is_vague:
            return f"at least {units.speedup(self.low)}" if self.low > 1 else self.pace
        if isnan(self.low):
            return units.speedup(self.speedup)
        low, high = (units.speedup(bound).removesuffix("x") for bound in (self.low, self.high))
        return f"{units.speedup(self.speedup)} ({low} to {high})"

    @property
    def pace(self) -> str:
        """The words that follow "training is", such as "15% slower"."""
        if self.verdict == "faster" and self._is_vague:
            return f"at least {units.speedup(self.low)} as fast"
        if self.verdict == "faster":
            likely = f" (likely {units.speedup(self.low)} to {units.speedup(self.high)})"
            return f"{units.speedup(self.speedup)} as fast{'' if isnan(self.low) else likely}"
        if self.verdict == "slower" and self._is_vague:
            return f"at least {_slower(self.high)}"
        if self.verdict == "slower":
            return _slower(self.speedup)
        return "about as fast" if self.verdict == "same" else "not clearly faster or slower"

    @property
    def _is_vague(self) -> bool:
        return self.high > WIDEST_INTERVAL * self.low


def _slower(speedup: float) -> str:
    if speedup > 0.5:
        return f"{units.percent(1 - speedup)} slower"
    return f"{units.number(1 / speedup)} times slower"


@dataclass(frozen=True)
class WholeGain:
    """What the recorded run would gain from an arm. No arm validates, or runs the loop."""

    arm: str
    speedup: float
    saving_s: float
    # The speedup if the parts that no arm runs gained as well, where they may, and those parts.
    most: float = nan
    untested: tuple[str, ...] = ()

    @property
    def pace(self) -> str:
        """The words that follow "the whole run is"."""
        saved = f" (saves {units.duration(self.saving_s)})" * (self.saving_s > 0)
        pace = f"about {units.speedup(self.speedup)} as fast{saved}"
        if not self.untested:
            return pace
        gain = f"{units.listed(self.untested)} {'gain' if self.untested[1:] else 'gains'}"
        return f"{pace}, and up to {units.speedup(self.most)} if {gain} too"


@dataclass(frozen=True)
class Trial:
    """An experiment on a recorded run, whose baseline reproduced that run."""

    experiment: str
    arms: tuple[Outcome, ...]  # without the baseline
    is_complete: bool  # false if the user chose the settings, which may have missed the good one
