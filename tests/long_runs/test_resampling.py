"""The one way to thin a series, on seeded random series against sums that are written out."""

import numpy as np
import pytest
from made_up import recording

from uplift_nb._core.resampling import merge_neighbours, resample
from uplift_nb._recorder.devices import MOST_SAMPLES, DeviceLog, Reading
from uplift_nb._views.charts import MOST_POINTS, charts

seeds = pytest.mark.parametrize("seed", range(10))


def random_series(random, count):
    """Spans and values, with spikes and with unknown values."""
    values = random.exponential(1, count) ** 4
    return random.uniform(0.1, 2, count), np.where(random.random(count) < 0.3, np.nan, values)


def weighted_mean(values, weights):
    known = ~np.isnan(values) & (weights > 0)
    return np.average(values[known], weights=weights[known]) if known.any() else np.nan


@seeds
def test_each_interval_gets_the_mean_of_what_overlaps_it(seed):
    random = np.random.default_rng(seed)
    spans, values = random_series(random, 50)
    sample_ends = np.cumsum(spans + random.choice([0, 0, 3], 50))
    starts = random.uniform(-10, sample_ends[-1] + 10, 200)
    ends = starts + random.exponential(3, 200)
    expected = [
        weighted_mean(values, np.minimum(sample_ends, end) - np.maximum(sample_ends - spans, start))
        for start, end in zip(starts, ends, strict=True)
    ]
    assert 0 < np.isnan(expected).sum() < 200
    found = resample(sample_ends, spans, np.stack([values, 2 * values]), starts, ends)
    np.testing.assert_allclose(found, [expected, 2 * np.array(expected)], atol=1e-8)


@seeds
def test_merged_neighbours_have_their_weighted_mean(seed):
    random = np.random.default_rng(seed)
    weights, values = random_series(random, 100)
    firsts = np.unique([0, *random.integers(0, 100, 40)])
    expected = [weighted_mean(values[g], weights[g]) for g in np.split(np.arange(100), firsts[1:])]
    np.testing.assert_allclose(merge_neighbours(values, weights, firsts), expected, atol=1e-8)


@seeds
def test_a_device_history_is_bounded_and_keeps_its_totals_and_peaks(seed):
    random = np.random.default_rng(seed)
    count = random.integers(1, 6 * MOST_SAMPLES)
    spans, values = random.uniform(0.1, 2, count), random.exponential(1, count) ** 4
    log = DeviceLog()
    for time, span, value in zip(np.cumsum(spans), spans, values, strict=True):
        readings = {"read_bytes_per_s": value, "memory_bytes": value}
        log.add(time, span, [Reading("process", "process", readings)])
    [process] = log.series(0, np.inf)
    assert len(process.time_s) <= MOST_SAMPLES and (np.diff(process.time_s) > 0).all()
    assert process["read_bytes_per_s"] @ process.span_s == pytest.approx(values @ spans)
    assert process["memory_bytes"].max() == values.max()
    assert process.latest("read_bytes_per_s") == values[-1]
    assert np.isnan(process["utilization"]).all()


@seeds
def test_a_spike_keeps_its_weight_in_the_chart_of_step_times(seed):
    random = np.random.default_rng(seed)
    [run] = recording(random.integers(1, 20) * MOST_POINTS + 1)._runs
    steady = np.flatnonzero(~run.steps.warmup)
    run.steps.compute_s[random.choice(steady)] = 50
    compute = charts(run, None, None)[1].series[0].values
    assert len(compute) == MOST_POINTS
    assert compute.mean() == pytest.approx(1e3 * run.steps.compute_s[steady].mean())
