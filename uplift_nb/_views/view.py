"""What is shown, as plain values. Live widgets, static HTML and text all draw from these.

In any sentence, `backticks` mark code, and lines indented by four spaces are a block of code.
"""

from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from uplift_nb._core.outcome import Tone

# From Okabe and Ito's colour-blind-safe palette; each is legible on white and on black.
BLUE = "#2b83c4"
ORANGE = "#e69f00"
VERMILLION = "#d55e00"
PINK = "#cc79a7"
GREEN = "#009e73"
SKY = "#56b4e9"
GREY = "#999999"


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


@dataclass(frozen=True)
class Plot:
    """Lines, or stacked columns. With no series, `note` says why."""

    title: str
    x_label: str
    y_label: str
    x: NDArray[np.float64]
    series: tuple[Series, ...]
    y_max: float
    stacked: bool = False
    note: str = ""
    levels: tuple[Bar, ...] = ()  # targets, drawn as dashed lines


@dataclass(frozen=True)
class BarChart:
    title: str
    x_label: str
    bars: tuple[Bar, ...]
    note: str = ""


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


@dataclass(frozen=True)
class Timeline:
    start_s: float
    end_s: float
    lanes: tuple[Lane, ...]


@dataclass(frozen=True)
class Goal:
    text: str
    status: Literal["met", "missed", "unknown"]


@dataclass(frozen=True)
class Table:
    header: tuple[str, ...]
    rows: tuple[tuple[str, ...], ...]


@dataclass(frozen=True)
class Card:
    """One finding."""

    title: str
    summary: str
    fix: str = ""
    evidence: tuple[str, ...] = ()
    proof: str = ""  # what an experiment found, or which one to run


@dataclass(frozen=True)
class Measurements:
    split: tuple[Bar, ...] = ()  # the parts of a step, as fractions
    figures: tuple[str, ...] = ()
    charts: tuple[Plot | BarChart, ...] = ()
    stages: Table | None = None
    notes: tuple[str, ...] = ()
    goals: tuple[Goal, ...] = ()
    timeline: Timeline | None = None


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
    is_simulated: bool = False
    trials: Table | None = None  # the runs of a search


@dataclass(frozen=True)
class ChangedCell:
    number: int  # the execution count of the user's cell
    text: str  # all of that cell, with the change made


@dataclass(frozen=True)
class Result:
    """An experiment's page."""

    tone: Tone
    headline: Card
    code: str
    chart: IntervalChart
    table: Table
    notes: tuple[str, ...]
    goals: tuple[Goal, ...] = ()
    changes: Table | None = None  # between two separate runs
    diff: str = ""
    cell: ChangedCell | None = None


@dataclass(frozen=True)
class Screen:
    """One of the wizard's."""

    place: str
    question: Card
    history: tuple[Page | Result, ...]
    ending: tuple[Page | Result, ...]  # the verdict and its proof, once it is reached
    notes: tuple[str, ...]
    trouble: Card | None
