"""What is shown, as plain values. Live widgets, static HTML and text all draw from these.

In any sentence, `backticks` mark code, and lines indented by four spaces are a block of code.
"""

from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from uplift_nb._core import units
from uplift_nb._core.edits import Fix
from uplift_nb._core.outcome import Tone

# From Okabe and Ito's colour-blind-safe palette; each is legible on white and on black.
BLUE = "#2b83c4"
ORANGE = "#e69f00"
VERMILLION = "#d55e00"
PINK = "#cc79a7"
GREEN = "#009e73"
SKY = "#56b4e9"
GREY = "#999999"

TRAINING, VALIDATION = "Training", "Validation"


@dataclass(frozen=True)
class Series:
    label: str
    colour: str
    values: NDArray[np.float64]


@dataclass(frozen=True)
class Bar:
    label: str
    value: float
    colour: str
    meaning: str = ""  # shown when the pointer rests on its label


@dataclass(frozen=True)
class Plot:
    """Lines, or stacked columns, over equal stretches. With nothing to say, it has no series."""

    title: str
    series: tuple[Series, ...] = ()
    y_max: float = 1.0
    x_ticks: tuple[tuple[float, str], ...] = ()  # places from 0 to 1, and their labels
    stacked: bool = False
    levels: tuple[Bar, ...] = ()  # targets, drawn as dashed lines
    adds_to_timeline: bool = False  # otherwise a timeline shows the same

    def legend(self) -> tuple[tuple[str, str], ...]:
        """Stacked columns have the colours of the bar above them."""
        return () if self.stacked else tuple((line.colour, line.label) for line in self.series)

    def level_legend(self) -> tuple[tuple[str, str], ...]:
        return tuple((level.colour, level.label) for level in self.levels)


@dataclass(frozen=True)
class BarChart:
    title: str
    bars: tuple[Bar, ...]


@dataclass(frozen=True)
class Interval:
    label: str
    value: float
    low: float
    high: float
    colour: str
    remark: str


@dataclass(frozen=True)
class IntervalChart:
    """Factors around 1."""

    title: str
    remark: str
    intervals: tuple[Interval, ...]


@dataclass(frozen=True)
class Lane:
    """One row of a timeline. Values are parts of its height, one for each equal stretch of time."""

    label: str
    figure: str
    series: tuple[Series, ...] = ()  # stacked
    bands: NDArray[np.float64] | None = None  # in their place: rows that are shaded
    marks: NDArray[np.bool_] | None = None
    warning: str = ""  # what the marks mean
    gaps: NDArray[np.bool_] | None = None  # stretches with no samples, which are not idle ones
    height_px: int = 18


@dataclass(frozen=True)
class Timeline:
    start_s: float
    end_s: float
    lanes: tuple[Lane, ...]


@dataclass(frozen=True)
class Goal:
    text: str
    status: Literal["met", "missed", "unknown"]

    @property
    def is_met(self) -> bool:
        return self.status == "met"


@dataclass(frozen=True)
class Table:
    header: tuple[str, ...]
    rows: tuple[tuple[str, ...], ...]


@dataclass(frozen=True)
class StageRow:
    label: str
    code: str  # its function, and where that stands
    figures: str
    share: float  # of the pipeline's time
    colour: str


@dataclass(frozen=True)
class SourceLine:
    place: str
    code: str


@dataclass(frozen=True)
class Card:
    """One finding."""

    title: str
    summary: str
    fix: str = ""
    evidence: tuple[str, ...] = ()
    proof: str = ""  # what an experiment found
    action: str = ""  # what to do next
    line: SourceLine | None = None  # the one at fault
    badge: str = ""


@dataclass(frozen=True)
class Measurements:
    split: tuple[Bar, ...] = ()  # the parts of a step, as fractions
    figures: tuple[str, ...] = ()
    charts: tuple[Plot | BarChart, ...] = ()
    stages: tuple[StageRow, ...] | None = None
    notes: tuple[str, ...] = ()
    goals: tuple[Goal, ...] = ()
    timeline: Timeline | None = None
    subject: str = TRAINING  # whose steps and stages these are

    @property
    def static_charts(self) -> list[Plot]:
        """Those that say something which the timeline and the stages' rows do not."""
        plots = (chart for chart in self.charts if isinstance(chart, Plot) and chart.series)
        return [plot for plot in plots if plot.adds_to_timeline or not self.timeline]


class Section(Protocol):
    """A part that only some pages have. It stands under the headline, and draws itself."""

    def html(self) -> str: ...
    def text(self) -> str: ...


@dataclass(frozen=True)
class Page:
    tone: Tone
    headline: Card
    others: tuple[Card, ...]
    measurements: Measurements
    sections: tuple[Section, ...] = ()
    elapsed: tuple[Bar, ...] = ()  # the parts of the whole run, in seconds
    trials: Table | None = None  # the runs of a search
    results: tuple["Result", ...] = ()  # of the experiments on this run
    is_folded: bool = False  # all that follows the headline and the sections

    @property
    def split(self) -> tuple[Bar, ...]:
        """The bar of the whole run already shows the parts of the training steps."""
        measured = self.measurements
        return () if self.elapsed and measured.subject != VALIDATION else measured.split

    @property
    def contents(self) -> list[str]:
        """What is in the fold."""
        measured = self.measurements
        parts = {
            units.count(len(self.others), "more finding"): self.others,
            units.count(len(self.results), "experiment"): self.results,
            "evidence": self.headline.evidence,
            "trials": self.trials,
            "step times": measured.figures,
            "timeline": measured.timeline,
            "input stages": measured.stages,
        }
        return [name for name, part in parts.items() if part]


@dataclass(frozen=True)
class Result:
    """An experiment's page."""

    tone: Tone
    headline: Card
    chart: IntervalChart
    table: Table
    notes: tuple[str, ...]
    goals: tuple[Goal, ...] = ()
    changes: Table | None = None  # between two separate runs
    fix: Fix = field(default_factory=Fix)
