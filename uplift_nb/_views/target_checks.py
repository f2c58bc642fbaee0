"""Whether a run met its targets."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from uplift_nb._core import units
from uplift_nb._core.measurements import Run
from uplift_nb._core.outcome import Outcome
from uplift_nb._core.summary import ratio, summarise_runs
from uplift_nb._core.targets import KINDS, Aim, Targets, spell_bound
from uplift_nb._core.usage import accelerator_use, accelerators, in_use
from uplift_nb._views.view import Goal


@dataclass(frozen=True)
class Check:
    name: str
    target: float
    value: float | None
    status: Literal["met", "missed", "unknown"]
    reason: str | None  # why it is unknown

    def goal(self) -> Goal:
        kind = KINDS[self.name]
        value = units.MISSING if self.value is None else kind.show(self.value)
        text = f"{kind.label} {value} ({spell_bound(self.name, self.target)})"
        return Goal(f"{text}: {self.reason}" if self.reason else text, self.status)


def check(aim: Aim, runs: Sequence[Run]) -> Iterator[Check]:
    if aim.targets is None:
        return
    summary = summarise_runs(runs)
    for name, target in aim.targets._set():
        if not summary.count:
            value, reason = math.nan, "no step ended after warm-up"
        elif name == "speedup":
            value, reason = _speedup(aim, runs), "there is no earlier run of a known rate"
        elif name == "utilization":
            value, reason = _utilization(runs), runs[-1].unavailable.get("gpu", "no sample yet")
        else:
            value, reason = getattr(summary, name), "the batch size was not seen"
            if name == "input_wait_fraction":
                reason = runs[-1].unavailable.get("input_wait", "it was not measured")
        yield _checked(name, target, value, reason)


def check_outcome(targets: Targets | None, outcome: Outcome | None) -> tuple[Goal, ...]:
    """Holds one arm of an experiment against those targets that it has a figure for."""
    wanted = targets._set() if targets else []
    values = [getattr(outcome, name, math.nan) for name, _ in wanted]
    return tuple(
        _checked(*wish, value, "it was not measured").goal()
        for wish, value in zip(wanted, values, strict=True)
    )


def _checked(name: str, target: float, value: float, why_unknown: str) -> Check:
    if math.isnan(value):
        return Check(name, target, None, "unknown", why_unknown)
    is_met = value <= target if KINDS[name].is_ceiling else value >= target
    return Check(name, target, value, "met" if is_met else "missed", None)


def _speedup(aim: Aim, runs: Sequence[Run]) -> float:
    """Of the last run over the first, or of the only one over the run before the recording."""
    before = summarise_runs(runs[:1]).examples_per_s if len(runs) > 1 else aim.baseline_per_s
    return ratio(summarise_runs(runs[-1:]).examples_per_s, before)


def _utilization(runs: Sequence[Run]) -> float:
    known = [
        (use, summarise_runs([run]).total_s)
        for run in runs
        if (use := accelerator_use(run, in_use(run) or accelerators(run))) >= 0
    ]
    return ratio(sum(use * seconds for use, seconds in known), sum(s for _, s in known))
