"""Thins a series by weighted means, so that it keeps its total and a spike keeps its weight."""

from collections.abc import Sequence
from math import nan

import numpy as np

from uplift_nb._core.hardware import Floats
from uplift_nb._core.measurements import Ints

# Of these metrics, merged samples keep the highest value instead of the mean.
PEAK_METRICS = ("memory_bytes", "peak_bytes", "temperature_c")
# The weight of a sample that covers no time.
SHORTEST_SPAN_S = 1e-6


def resample(
    sample_ends: Floats, spans: Floats, values: Floats, starts: Floats, ends: Floats
) -> Floats:
    """The mean of a series from each of `starts` to each of `ends`, or NaN where it is unknown.

    A value holds for its span, up to its sample's end. The axis may count seconds or steps.
    `values` may have a row for each of several series.
    """
    if not len(sample_ends):
        return np.full((*values.shape[:-1], len(starts)), nan)
    is_known = ~np.isnan(values)
    amounts = np.array([np.where(is_known, values, 0), is_known])
    totals = np.cumsum(amounts * spans, axis=-1)

    def integrate(until: Floats) -> Floats:
        sample = np.minimum(np.searchsorted(sample_ends, until), len(sample_ends) - 1)
        ahead = np.clip(sample_ends[sample] - until, 0, spans[sample])
        return np.asarray(totals[..., sample] - amounts[..., sample] * ahead)

    total, known = integrate(ends) - integrate(starts)
    return np.asarray(total / np.where(known > 1e-6 * (ends - starts), known, nan))


def merge_neighbours(values: Floats, weights: Floats | Ints, firsts: Ints) -> Floats:
    """The weighted mean of each group of neighbours. `firsts` are the indices where they begin."""
    spans = weights.astype(float)
    bounds = np.append(0, np.cumsum(spans))
    edges = np.append(bounds[firsts], bounds[-1])
    return resample(bounds[1:], spans, values, edges[:-1], edges[1:])


def thin_samples(rows: Floats, metrics: Sequence[str], most: int) -> Floats:
    """Merges samples into at most `most` equal intervals. A row is a time, a span, the metrics."""
    time, span, values = rows[:, 0], rows[:, 1], rows[:, 2:]
    firsts = np.unique(np.searchsorted(time, np.linspace(time[0], time[-1], most, endpoint=False)))
    means = merge_neighbours(values.T, np.maximum(span, SHORTEST_SPAN_S), firsts).T
    is_peak = np.array([metric in PEAK_METRICS for metric in metrics], dtype=bool)
    merged = np.where(is_peak, np.fmax.reduceat(values, firsts), means)
    return np.column_stack(
        [np.maximum.reduceat(time, firsts), np.add.reduceat(span, firsts), merged]
    )
