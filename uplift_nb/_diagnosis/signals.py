"""Tests of whether a device's readings move with the steps, or with time."""

from math import nan, sqrt
from typing import NamedTuple

import numpy as np

from uplift_nb._core import usage
from uplift_nb._core.hardware import Device, Floats
from uplift_nb._core.measurements import Flags
from uplift_nb._core.resampling import resample
from uplift_nb._diagnosis.evidence import Evidence

FEWEST_SAMPLES = 8
# Neighbouring samples are not independent, so this asks far more than the usual t of 2.
STRONG, SMALLEST_T = 0.6, 4.0
SMALLEST_SLOWDOWN = 1.1


def correlates(first: Floats, second: Floats) -> bool:
    known = ~np.isnan(first + second)
    first, second = first[known], second[known]
    if len(first) < FEWEST_SAMPLES or not (np.ptp(first) and np.ptp(second)):
        return False
    with np.errstate(invalid="ignore", divide="ignore"):
        r = float(np.corrcoef(first, second)[0, 1])
    return r >= STRONG and r * sqrt(len(first) - 2) >= SMALLEST_T * sqrt(max(1 - r * r, 0))


def at_samples(evidence: Evidence, device: Device, per_step: Floats) -> Floats:
    """What the steps were like during each sample. NaN for one that is not among them."""
    steps = evidence.steps
    spans = device.time_s - device.span_s, device.time_s
    values = resample(steps.start_s + steps.duration_s, steps.duration_s, per_step, *spans)
    return np.where(usage.weights(evidence.run, device) > 0.8 * device.span_s, values, nan)


def lines_up(evidence: Evidence, device: Device, values: Floats, stall_s: Floats) -> bool:
    """Whether the readings are high when steps stall, and low when they do not."""
    share = stall_s / np.maximum(evidence.steps.duration_s, 1e-9)
    return correlates(values, at_samples(evidence, device, share))


def slowdown(evidence: Evidence, device: Device, when: Flags) -> float:
    """How many times longer steps compute during these samples. NaN if that is not clear."""
    seconds = at_samples(evidence, device, evidence.steps.compute_s)
    if not correlates(when.astype(float), seconds):
        return nan
    factor = float(np.nanmean(seconds[when]) / np.nanmean(seconds[~when]))
    return factor if factor >= SMALLEST_SLOWDOWN else nan


def lasts(evidence: Evidence, device: Device, when: Flags) -> float:
    """The part of the time after warm-up. One sample may be a blip, and counts for nothing."""
    if (when & (usage.weights(evidence.run, device) > 0)).sum() < 2:
        return 0.0
    return usage.mean(evidence.run, device, when)


class Rise(NamedTuple):
    bytes_per_s: float
    grown_bytes: float


def rising_floor(times: Floats, held: Floats) -> Rise | None:
    """Peaks come and go, but a leak lifts the low point of every quarter of the time."""
    if len(times) < FEWEST_SAMPLES:
        return None
    # Samples are not evenly spaced: a young run gets more, and an old one's are merged.
    edges = np.searchsorted(times, np.linspace(times[0], times[-1], 5)[1:-1])
    quarters = np.split(np.arange(len(held)), edges)
    if not all(map(len, quarters)):
        return None
    lows = [part[held[part].argmin()] for part in quarters]
    rises = np.diff(held[lows])
    if not rises.min() >= 0.15 * rises.sum() > 0:
        return None
    rate = rises.sum() / (times[lows[-1]] - times[lows[0]])
    return Rise(rate, min(rate * (times[-1] - times[0]), held[-1] - held[0]))
