"""The results of experiments."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any

from uplift_nb._core import units
from uplift_nb._core.outcome import Outcome, Tone
from uplift_nb._core.risks import Question
from uplift_nb._views import html, text
from uplift_nb._views.view import (
    BLUE,
    GREY,
    VERMILLION,
    Card,
    ChangedCell,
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
        _whole_gain: float | None = None,
    ) -> None:
        self._whole_gain = _whole_gain  # what the recorded run would gain from the best arm
        self._question = _question
        self._changes = _changes
        self._goals = tuple(_goals)
        self._tone = _tone
        self._headline = _headline
        self._outcomes = tuple(_outcomes)
        self._notes = tuple(_notes)

    def to_frame(self) -> "pd.DataFrame":
        """One row for each arm, the baseline first. NaN means "not measured"."""
        import pandas as pd  # slow to import

        rows = [
            {column: getattr(outcome, column) for column in _COLUMNS} | dict(outcome.extras)
            for outcome in self._outcomes
        ]
        return pd.DataFrame(rows, index=pd.Index([o.name for o in self._outcomes], name="arm"))

    def _result(self, code: str = "") -> Result:
        intervals = tuple(
            Interval(o.name, o.speedup, o.low, o.high, _COLOURS.get(o.verdict, GREY), o.verdict)
            for o in self._outcomes
        )
        baseline = "the run before" if self._outcomes[0].name == "before" else "your set-up"
        chart = IntervalChart(f"Speed against {baseline}, with 95% intervals", intervals)
        headline = self._headline
        if asked := self._question:
            headline = replace(headline, summary=f"{headline.summary} {asked.text} {asked.how}")
        return Result(
            self._tone,
            headline,
            code,
            chart,
            self._table(),
            self._all_notes(),
            self._goals,
            self._changes,
        )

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
            "Arm",
            "Step",
            "p95",
            "Examples/s",
            "GPU" if has_gpu else "CPU",
            "Peak RAM",
        )
        header += (*(_EXTRAS[key][0] for key in extras), "Speedup", "Verdict")
        rows = tuple(
            (
                o.name,
                units.seconds(o.step_s),
                units.seconds(o.p95_s),
                units.number(o.examples_per_s),
                units.percent(o.utilization if has_gpu else o.cpu_utilization),
                units.size(o.peak_memory_bytes, digits=3),
                *(_EXTRAS[key][1](o.extras[key]) if key in o.extras else "" for key in extras),
                "" if o.verdict == "baseline" else o.gain,
                o.verdict,
            )
            for o in outcomes
        )
        return Table(header, rows)

    def __repr__(self) -> str:
        return text.result(self._result())

    def _repr_html_(self) -> str:
        return html.result(self._result())


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Tuning:
    """What `tune` returns. If nothing was measured to be faster, `dataset` is the original.

    `diff` is the change to the user's own source as a unified diff, or None.
    """

    dataset: Any
    code: str
    comparison: Comparison
    diff: str | None = None
    _cell: ChangedCell | None = None  # where the diff is of a notebook's cell
    _by_hand: str | None = None  # what to change at which line, where no diff could be made

    def _result(self) -> Result:
        """`code` is shown only where the change cannot be given in the user's own source."""
        view = self.comparison._result("" if self.diff or self._by_hand else self.code)
        if self.diff:
            return replace(view, diff=self.diff, cell=self._cell)
        return replace(view, headline=replace(view.headline, fix=self._by_hand or ""))

    def __repr__(self) -> str:
        return text.result(self._result())

    def _repr_html_(self) -> str:
        return html.result(self._result())
