"""The results of experiments."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any

from uplift_nb._core import units
from uplift_nb._core.edits import Fix
from uplift_nb._core.outcome import Outcome, Tone, Trial, WholeGain
from uplift_nb._core.risks import Question
from uplift_nb._views import html, text
from uplift_nb._views.view import (
    BLUE,
    GREY,
    VERMILLION,
    Card,
    Goal,
    Interval,
    IntervalChart,
    Result,
    Table,
)

if TYPE_CHECKING:
    import pandas as pd

_NOT_COLUMNS = ("name", "is_reference", "without_callback", "extras")
_COLUMNS = [item.name for item in fields(Outcome) if item.name not in _NOT_COLUMNS]
_COLOURS = {"faster": BLUE, "slower": VERMILLION}
# The columns that only some experiments have, with their headings.
_EXTRAS: dict[str, tuple[str, Callable[[float], str]]] = {
    "batch_size": ("Batch", units.number),
    "buffer_bytes": ("Buffer", units.size),
    "cache_bytes": ("Cache", units.size),
    "cost_s": ("Cost a step", units.seconds),
    "records_per_s": ("Records/s", units.number),
    "bytes_per_s": ("Read a second", units.size),
    "device_peak_bytes": ("Device peak", units.size),
}


class Comparison:
    """What `experiment` and `compare` return: each arm against the baseline. It never changes."""

    def __init__(
        self,
        _tone: Tone,
        _headline: Card,
        _outcomes: Sequence[Outcome],
        _notes: Sequence[str],
        _changes: Table | None = None,
        _goals: Sequence[Goal] = (),
        _question: Question | None = None,
        _whole_gain: WholeGain | None = None,
    ) -> None:
        self._whole_gain = _whole_gain  # of the arm that is recommended
        self._question = _question
        self._changes = _changes
        self._goals = tuple(_goals)
        self._tone = _tone
        self._headline = _headline
        self._outcomes = tuple(_outcomes)
        self._notes = tuple(_notes)
        self._labels: dict[str, str] = {}

    def to_frame(self) -> "pd.DataFrame":
        """One row for each arm, the baseline first. NaN means "not measured"."""
        import pandas as pd  # slow to import

        rows = [
            {column: getattr(outcome, column) for column in _COLUMNS} | dict(outcome.extras)
            for outcome in self._outcomes
        ]
        return pd.DataFrame(rows, index=pd.Index([o.name for o in self._outcomes], name="arm"))

    def _result(self, fix: Fix | None = None) -> Result:
        intervals = tuple(
            Interval(
                self._label(o),
                o.speedup,
                o.low,
                o.high,
                _COLOURS.get(o.verdict, GREY),
                _in_words(o),
            )
            for o in self._outcomes
        )
        is_of_runs = any(outcome.name == "before" for outcome in self._outcomes[:1])
        baseline = "the run before" if is_of_runs else "your set-up"
        chart = IntervalChart(f"Speed against {baseline}", "a line is its 95% interval", intervals)
        headline = self._headline
        if asked := self._question:
            headline = replace(headline, summary=f"{headline.summary} {asked.text} {asked.how}")
        return Result(
            self._tone,
            headline,
            chart,
            self._table(),
            self._all_notes(),
            self._goals,
            self._changes,
            fix or Fix(),
        )

    def _between(self, before: str, after: str) -> "Comparison":
        """A comparison of two recordings that shows them by these names."""
        named = copy(self)
        named._labels = {"before": f"{before} (before)", "after": f"{after} (after)"}
        named._headline = replace(self._headline, badge=f"{after} against {before}")
        if changes := self._changes:
            named._changes = replace(changes, header=(changes.header[0], before, after))
        return named

    def _label(self, outcome: Outcome) -> str:
        return self._labels.get(outcome.name, outcome.name)

    def _all_notes(self) -> tuple[str, ...]:
        names: dict[str, list[str]] = {}
        for outcome in self._outcomes:
            if outcome.note:
                names.setdefault(outcome.note, []).append(f"`{outcome.name}`")
        return (*(f"{', '.join(arms)}: {note}" for note, arms in names.items()), *self._notes)

    def _table(self) -> Table:
        outcomes = self._outcomes
        extras = [key for key in _EXTRAS if any(key in o.extras for o in outcomes)]
        has_gpu = any(o.utilization >= 0 for o in outcomes)
        header: tuple[str, ...] = (
            "Set-up",
            "Step",
            "95% under",
            "Examples/s",
            "GPU use" if has_gpu else "CPU use",
            "Peak RAM",
        )
        header += tuple(_EXTRAS[key][0] for key in extras)
        rows = tuple(
            (
                self._label(o),
                units.seconds(o.step_s),
                units.seconds(o.p95_s),
                units.number(o.examples_per_s),
                units.percent(o.utilization if has_gpu else o.cpu_utilization),
                units.size(o.peak_memory_bytes, digits=3),
                *(_EXTRAS[key][1](o.extras[key]) if key in o.extras else "" for key in extras),
            )
            for o in outcomes
        )
        return Table(header, rows)

    def __repr__(self) -> str:
        return text.result(self._result())

    def _repr_html_(self) -> str:
        return html.result(self._result())


def result_of_trial(trial: Trial) -> Result:
    """An experiment as it is saved with its run."""
    gains = [arm for arm in trial.arms if arm.verdict == "faster"]
    summary = "No change was measured to be faster."
    if best := max(gains, key=lambda arm: arm.speedup, default=None):
        summary = f"With `{best.name}`, steps are {best.pace}."
    headline = Card(f"Experiment: {trial.experiment}", summary)
    return Comparison("gain" if best else "unknown", headline, trial.arms, ())._result()


def _in_words(outcome: Outcome) -> str:
    return {"baseline": "for reference", "failed": "failed"}.get(outcome.verdict, outcome.pace)


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Tuning:
    """What `tune` returns. If nothing was measured to be faster, `dataset` is the original."""

    dataset: Any
    code: str
    comparison: Comparison
    _fix: Fix = field(default_factory=Fix)

    @property
    def diff(self) -> str | None:
        """The change to your own cell or file, as a unified diff. None if none could be made."""
        return self._fix.diff

    def _result(self) -> Result:
        return self.comparison._result(self._fix)

    def __repr__(self) -> str:
        return text.result(self._result())

    def _repr_html_(self) -> str:
        return html.result(self._result())
