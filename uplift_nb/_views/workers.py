"""Compares a cluster's workers side by side, slowest first.

The slowest get a row each. Beyond those, a worker is one thin column of a drawing, so that hundreds
still fit a screen.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from uplift_nb._core import units
from uplift_nb._core.workers import WorkerRow, slowest_first
from uplift_nb._views import html, text
from uplift_nb._views.view import BLUE, GREY, ORANGE, PINK, Lane, Series, Table

MOST_ROWS = 8
_MOST_REMARKS, _MOST_NAMES, _MOST_COLUMNS, _MOST_GPUS = 6, 8, 400, 16
_LONGEST_NAME = 32


@dataclass(frozen=True)
class WorkerTable:
    """A section of a page. The rows may come in any order."""

    rows: tuple[WorkerRow, ...]
    notes: tuple[str, ...] = ()

    def html(self) -> str:
        rows = slowest_first(self.rows)
        shown, rest = rows[:MOST_ROWS], rows[MOST_ROWS:]
        longest_s = max((row.step_s for row in rows if row.step_s > 0), default=math.nan)
        shown += _typical(rest)
        has_drawing = rest and longest_s > 0
        return html.render(
            "workers",
            "section",
            self,
            title=_title(rows),
            legend={label: colour for row in rows for label, colour, _ in _parts(row)},
            lines=[_table_line(row, longest_s) for row in shown],
            extras=_extras(shown),
            lanes=_lanes(rows, longest_s) if has_drawing else (),
            remarks=_remarks(rest),
        )

    def text(self) -> str:
        rows = slowest_first(self.rows)
        rest = rows[MOST_ROWS:]
        shown = [*rows[:MOST_ROWS], *_typical(rest)]
        columns = {
            "Worker": [_short(row.name) for row in shown],
            "On": [_short(row.host) for row in shown],
            **{
                heading: [units.seconds(getattr(row, name)) for row in shown]
                for heading, name in (
                    ("Step", "step_s"),
                    ("Input", "input_wait_s"),
                    ("Compute", "compute_s"),
                    ("Host", "host_s"),
                    ("For others", "sync_s"),
                )
            },
            "GPUs": [_gpu_range(row.gpus) for row in shown],
            **_extras(shown),
            "": [_remark(row) for row in shown],
        }
        filled = {heading: cells for heading, cells in columns.items() if any(cells)}
        lines = [_title(rows)]
        if rows:
            lines.append(text.table(Table(tuple(filled), (*zip(*filled.values(), strict=True),))))
        lines += [text.wrapped(line, "") for line in (*_remarks(rest), *self.notes)]
        return text.printable("\n".join(lines))


def _title(rows: Sequence[WorkerRow]) -> str:
    return units.count(len(rows), "worker") + (", slowest first" if len(rows) > 1 else "")


def _short(name: str) -> str:
    """Machines' names tend to differ at either end."""
    name, half = " ".join(name.split()), _LONGEST_NAME // 2
    return name if len(name) <= _LONGEST_NAME else f"{name[:half]}…{name[1 - half :]}"


def _remark(row: WorkerRow) -> str:
    return row.remark or ("straggler" if row.is_straggler else "")


def _parts(row: WorkerRow) -> list[tuple[str, str, float]]:
    """Own work first, so that its ends can be compared."""
    is_split = row.sync_s >= 0
    parts = [
        ("Input wait", ORANGE, row.input_wait_s),
        ("Host code", PINK, row.host_s),
        ("Own compute" if is_split else "Compute, with any wait for others", BLUE, row.compute_s),
        ("Waiting for the others", GREY, row.sync_s),
    ]
    return [part for part in parts if part[2] >= 0]


def _typical(rest: Sequence[WorkerRow]) -> list[WorkerRow]:
    """One row that stands for those that have none of their own."""
    timed = [row for row in rest if row.local_s >= 0]
    if not timed:
        return []
    middle = timed[len(timed) // 2]
    figures = (middle.step_s, middle.input_wait_s, middle.compute_s, middle.host_s, middle.sync_s)
    name = f"median of {len(timed):,} more"
    return [WorkerRow(name, "", *figures, middle.gpus, extras=middle.extras)]


def _remarks(rest: Sequence[WorkerRow]) -> list[str]:
    """What is wrong with a worker is said even if it has no row."""
    names: dict[str, list[str]] = {}
    for row in rest:
        if remark := _remark(row):
            names.setdefault(remark, []).append(_short(row.name))
    groups = list(names.items())
    if len(groups) > _MOST_REMARKS:
        others = [name for _, group in groups[_MOST_REMARKS:] for name in group]
        groups[_MOST_REMARKS:] = [("other remarks", others)]
    return [f"{units.listed(group, _MOST_NAMES)}: {remark}." for remark, group in groups]


def _extras(rows: Sequence[WorkerRow]) -> dict[str, list[str]]:
    headings = dict.fromkeys(heading for row in rows for heading in row.extras)
    return {h: [row.extras.get(h, units.MISSING) for row in rows] for h in headings}


def _gpu_range(uses: Sequence[float]) -> str:
    known = [use for use in uses if use >= 0]
    if not known:
        return units.MISSING if uses else ""
    low, high = units.percent(min(known)), units.percent(max(known))
    return low if low == high else f"{low[:-1]}-{high}"


def _table_line(row: WorkerRow, longest_s: float) -> dict[str, object]:
    """What the HTML table shows of a worker."""
    return {
        "name": _short(row.name),
        "remark": _remark(row),
        "host": _short(row.host),
        "segments": [
            (min(seconds / longest_s, 1), colour, f"{label} {units.seconds(seconds)}")
            for label, colour, seconds in _parts(row)
            if longest_s > 0
        ],
        "local_s": row.local_s,
        "step_s": row.step_s,
        "gpus": row.gpus[:_MOST_GPUS],
        "gpu_range": _gpu_range(row.gpus),
    }


def _lanes(rows: Sequence[WorkerRow], longest_s: float) -> list[Lane]:
    """A column for each worker: its step, and under it a shaded cell for each of its GPUs."""
    title = "Every worker"
    if len(rows) > _MOST_COLUMNS:
        title = f"{_MOST_COLUMNS} of {len(rows):,} workers"
        rows = [rows[i] for i in np.linspace(0, len(rows) - 1, _MOST_COLUMNS).round().astype(int)]
    seconds = [{colour: part_s for _, colour, part_s in _parts(row)} for row in rows]
    series = tuple(
        Series("", colour, np.array([each.get(colour, 0) for each in seconds]) / longest_s)
        for colour in (ORANGE, PINK, BLUE, GREY)
    )
    marks = np.array([bool(_remark(row)) for row in rows])
    figure = f"slowest first; a step takes up to {units.seconds(longest_s)}"
    lanes = [Lane(title, figure, series, marks=marks, height_px=60)]
    if gpus := min(max(len(row.gpus) for row in rows), _MOST_GPUS):
        uses = np.array([[*row.gpus, *[math.nan] * gpus][:gpus] for row in rows]).T
        lanes.append(
            Lane("Their GPUs", "a stronger colour is busier", bands=uses, height_px=6 + 4 * gpus)
        )
    return lanes
