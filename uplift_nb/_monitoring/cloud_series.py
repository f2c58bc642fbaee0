"""Turns Cloud Monitoring's series into devices, in our units and on a run's time axis."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from uplift_nb._core.hardware import ACCELERATORS, CLOUD, About, Device, Floats
from uplift_nb._core.measurements import Flags
from uplift_nb._monitoring.cloud_client import TimeSeries
from uplift_nb._monitoring.cloud_metrics import PERIOD_S, Metric

_PART_LABELS = ("accelerator_id", "gpu_number", "device_name", "device")
# A delta begins a millisecond after the one before it ended.
_SAME_MOMENT_S = 0.01


class Points(NamedTuple):
    """Each covers the time from its start to its end, by the wall clock."""

    start_s: Floats
    end_s: Floats
    values: Floats


# By device and column: the series that make up one figure.
Figures = dict[str, dict[str, list[Points]]]


def add(
    figures: Figures, metric: Metric, found: Sequence[TimeSeries], unit: str, scale: float
) -> None:
    is_counted = metric.is_rate and not unit.endswith("/s")
    for series, part in zip(found, _parts(metric, found), strict=True):
        points = _points(series, is_counted)
        if len(points.values):
            name = ":".join(filter(None, (CLOUD, metric.device, part)))
            scaled = points._replace(values=points.values * scale)
            figures.setdefault(name, {}).setdefault(metric.column, []).append(scaled)


def _parts(metric: Metric, found: Sequence[TimeSeries]) -> list[str]:
    """Which chip or disk each series is of. A chip's ID is its machine's, a dash, and a number."""
    if metric.device not in (*ACCELERATORS, "disk"):
        return [""] * len(found)
    names = [next((s.labels[k] for k in _PART_LABELS if k in s.labels), "") for s in found]
    numbers = [name.rpartition("-")[2] for name in names]
    are_numbers = all(map(str.isdecimal, numbers)) and len(set(numbers)) == len(set(names))
    return numbers if are_numbers and metric.device in ACCELERATORS else names


def _points(series: TimeSeries, is_counted: bool) -> Points:
    rows = [(start, end, value) for end, (start, value) in sorted(series.points.items())]
    start, end, values = np.array(rows, dtype=float).reshape(-1, 3).T
    before = np.concatenate([[-np.inf], end])[:-1]
    if series.kind == "cumulative":
        goes_on = start < before  # a counter that was reset has a new start
        values = np.where(goes_on, values - np.roll(values, 1), values)
        is_new = end - start <= 2 * PERIOD_S
        values = np.where(goes_on | is_new, values, np.nan)
    elif series.kind == "gauge" or not (start > 0).all():
        start = end - PERIOD_S
    start = np.where(start < before + _SAME_MOMENT_S, before, start)
    is_valid = (end > start) & np.isfinite(values) & (values >= 0)
    start, end, values = start[is_valid], end[is_valid], values[is_valid]
    return Points(start, end, values / (end - start) if is_counted else values)


def devices(figures: Figures, zero_s: float, first_s: float, last_s: float) -> Iterator[Device]:
    """What overlaps the time from `first_s` to `last_s`. Times count from `zero_s`."""
    for name in sorted(figures, key=lambda name: (name.split(":")[1], len(name), name)):
        columns = figures[name]
        starts, ends = _stretches([points for parts in columns.values() for points in parts])
        overlaps = (ends > first_s) & (starts < last_s)
        starts, ends = starts[overlaps], ends[overlaps]
        metrics = {c: _combined(c, parts, starts, ends) for c, parts in columns.items()}
        is_known = np.asarray(~np.isnan([*metrics.values()]).all(axis=0))
        if is_known.any():
            yield _device(name, ends - zero_s, ends - starts, metrics, is_known)


def _device(
    name: str, time_s: Floats, span_s: Floats, metrics: Mapping[str, Floats], kept: Flags
) -> Device:
    known = {column: values[kept] for column, values in metrics.items()}
    return Device(name, CLOUD, time_s[kept], span_s[kept], known, About("Cloud Monitoring"))


def _stretches(parts: Sequence[Points]) -> tuple[Floats, Floats]:
    """A device's metrics need not be sampled at the same moments, so time is cut at all of them."""
    edges = np.unique(np.concatenate([times for p in parts for times in (p.start_s, p.end_s)]))
    edges = edges[np.append(np.diff(edges) > _SAME_MOMENT_S, True)]
    return edges[:-1], edges[1:]


def _combined(column: str, parts: Sequence[Points], starts: Floats, ends: Floats) -> Floats:
    """Bytes add up, as over a machine's interfaces. Other figures are averaged, as over cores."""
    middles = (starts + ends) / 2
    rows = []
    for points in parts:
        at = np.minimum(np.searchsorted(points.end_s, middles), len(points.end_s) - 1)
        is_inside = (points.start_s[at] <= middles) & (middles <= points.end_s[at])
        rows.append(np.where(is_inside, points.values[at], np.nan))
    count = (~np.isnan(rows)).sum(axis=0)
    divisor = np.where(count, 1 if "bytes" in column else count, np.nan)
    return np.asarray(np.nansum(rows, axis=0) / divisor)
