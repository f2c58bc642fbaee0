"""What the user wants of a run, and whether it got there."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from numbers import Real
from typing import Literal

from uplift_nb._core.errors import UpliftError
from uplift_nb._core.measurements import Run
from uplift_nb._core.outcome import Outcome
from uplift_nb._core.summary import ratio, summarise_runs
from uplift_nb._core.usage import accelerator_use, accelerators, in_use
from uplift_nb._render import html, units
from uplift_nb._render.view import Card, Goal


@dataclass(frozen=True)
class _Kind:
    label: str
    is_ceiling: bool
    show: Callable[[float], str]
    is_fraction: bool = False


_KINDS = {
    "median_s": _Kind("median step", True, units.seconds),
    "p95_s": _Kind("p95 step", True, units.seconds),
    "examples_per_s": _Kind("examples/s", False, units.number),
    "speedup": _Kind("speedup", False, units.speedup),
    "variation": _Kind("variation", True, units.percent),
    "input_wait_fraction": _Kind("input wait", True, units.percent, is_fraction=True),
    "utilization": _Kind("GPU use", False, units.percent, is_fraction=True),
}


@dataclass(frozen=True, kw_only=True, repr=False)
class Targets:
    """What a run should reach, in seconds and fractions. Each is optional.

    `examples_per_s`, `speedup` and `utilization` are the least that will do; the others, the most.
    `speedup` is in examples per second over an earlier run.
    """

    median_s: float | None = None
    p95_s: float | None = None
    examples_per_s: float | None = None
    speedup: float | None = None
    variation: float | None = None
    input_wait_fraction: float | None = None
    utilization: float | None = None

    def __post_init__(self) -> None:
        for name, value in self._set():
            if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= value < math.inf:
                raise UpliftError(f"The target {name} must be a number from 0 up, not {value!r}.")
            if _KINDS[name].is_fraction and value > 1:
                raise UpliftError(
                    f"The target {name} is a fraction from 0 to 1, such as 0.8 for 80%, "
                    f"not {value!r}."
                )
            object.__setattr__(self, name, float(value))

    def _set(self) -> list[tuple[str, float]]:
        values = [(item.name, getattr(self, item.name)) for item in fields(self)]
        return [(name, value) for name, value in values if value is not None]

    def __repr__(self) -> str:
        return f"Targets({', '.join(f'{name}={value!r}' for name, value in self._set())})"

    def _repr_html_(self) -> str:
        wishes = [f"{_KINDS[name].label} {_bound(name, value)}" for name, value in self._set()]
        return html.finding(Card("Targets", "; ".join(wishes) or "None is set."))


def parse(settings: Sequence[str]) -> Targets | None:
    """From the NAME=VALUE words of a command line."""
    values = {}
    for setting in settings:
        name, _, value = setting.partition("=")
        if name not in _KINDS:
            raise UpliftError(f"There is no target {name!r}. The names are: {', '.join(_KINDS)}.")
        try:
            values[name] = float(value)
        except ValueError:
            raise UpliftError(f"--target needs {name}=NUMBER, not {setting!r}.") from None
    return Targets(**values) if values else None


@dataclass(frozen=True)
class Aim:
    """Targets, with the examples per second of the run before, if there was one."""

    targets: Targets | None = None
    baseline_per_s: float = math.nan


@dataclass(frozen=True)
class Check:
    name: str
    target: float
    value: float | None
    status: Literal["met", "missed", "unknown"]
    reason: str | None  # why it is unknown

    def goal(self) -> Goal:
        kind = _KINDS[self.name]
        value = units.MISSING if self.value is None else kind.show(self.value)
        text = f"{kind.label} {value} ({_bound(self.name, self.target)})"
        return Goal(f"{text}: {self.reason}" if self.reason else text, self.status)


def _bound(name: str, value: float) -> str:
    kind = _KINDS[name]
    return f"{'at most' if kind.is_ceiling else 'at least'} {kind.show(value)}"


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
    is_met = value <= target if _KINDS[name].is_ceiling else value >= target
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
