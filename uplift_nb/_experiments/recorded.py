"""What a recorded run expects of an experiment's baseline."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from uplift_nb._core import units
from uplift_nb._core.ledger import add_closing, ledger_of, time_all_closing
from uplift_nb._core.measurements import Run, Steps
from uplift_nb._core.outcome import Outcome
from uplift_nb._core.past import whole
from uplift_nb._core.summary import ratio
from uplift_nb._experiments.arms import TIMED_STEPS

# The same job on the same machine differs this much from one minute to the next.
TOLERANCE, TOLERANCE_S = 1.5, 2e-3
FEWEST_STEPS = 5
# From this share of the time on, the waits at the starts of epochs have to be timed too.
STARTING_SHARE = 0.1


def _steady(run: Run) -> Steps:
    return run.steps.where(~run.steps.warmup)


def steps_to_time(run: Run | None) -> int:
    """Where rare slow steps take much of the time, a turn has to be long enough to meet some."""
    steps = _steady(run) if run else None
    if steps is None or len(steps) < FEWEST_STEPS:
        return TIMED_STEPS
    seconds = steps.duration_s - np.nan_to_num(steps.host_s)
    seconds = seconds[np.append(True, np.diff(steps.epoch) == 0)]
    slow = seconds > 2 * np.median(seconds)
    if slow.sum() < 2 or seconds.mean() < 1.25 * np.median(seconds):
        return TIMED_STEPS
    return max(TIMED_STEPS, round(3 * len(seconds) / slow.sum()))


def batches_in_epoch(run: Run | None) -> int | None:
    """Only where it had several. Those of a loop over a generator are not recorded."""
    if run is None:
        return None
    # The beginning of the earliest one may have been summarised.
    starts = np.flatnonzero(np.diff(run.steps.epoch, prepend=np.nan if run.past else -1) > 0)
    return int(starts[-1] - starts[-2]) if len(starts) > 1 else None


def has_slow_starts(run: Run | None) -> bool:
    """Whether epochs begin with waits that matter. Where none is known, any long wait counts."""
    if run is None or len(steps := _steady(run)) < FEWEST_STEPS:
        return False
    is_start = np.diff(steps.epoch, prepend=steps.epoch[0]) > 0
    is_long = steps.input_wait_s > 2 * np.median(steps.duration_s)
    waits_s = steps.input_wait_s[is_start if is_start.any() else is_long & (is_long.sum() > 1)]
    return bool(np.nansum(waits_s) >= STARTING_SHARE * steps.duration_s.sum())


def mismatch(run: Run, baseline: Outcome, *, with_warmup: bool = False) -> str | None:
    """A sentence if the baseline is not the run that was recorded.

    Callbacks and the loop's own code are not run again, so their time may or may not be in it.
    """
    steps = _steady(run)
    if len(steps) < FEWEST_STEPS or not baseline.step_s > 0:
        return None
    bare_s = steps.duration_s - np.nan_to_num(steps.host_s)
    latest_s = bare_s[-max(len(steps) // 3, FEWEST_STEPS) :]  # a cache may have filled meanwhile
    least_s = min(bare_s.mean(), latest_s.mean())
    # One stall, or the starts of short epochs, are not what a turn is meant to meet.
    is_inner = np.append(True, np.diff(steps.epoch) == 0)
    least_s = min(least_s, np.sort(bare_s[is_inner])[:-1].mean() if is_inner.sum() > 1 else least_s)
    most_s = max(
        np.median(steps.duration_s), (run.steps if with_warmup else steps).duration_s.mean()
    )
    if least_s / TOLERANCE - TOLERANCE_S <= baseline.step_s <= most_s * TOLERANCE + TOLERANCE_S:
        return None
    why = (
        "Files that are now in memory, or shapes that are now compiled, can do that."
        if baseline.step_s < least_s
        else "Other work on the machine, or a change since that run, can do that."
    )
    return (
        "The baseline does not reproduce the recorded run, so nothing is concluded: with no "
        f"change, a step now takes {units.seconds(baseline.step_s)}, and in that run it took "
        f"{units.seconds(steps.duration_s.mean())}. {why} Train again, and then repeat this."
    )


class FirstPass(NamedTuple):
    """The one that fills a new cache."""

    speedup: float
    batches: int | None  # None if it is taken to be the first epoch
    is_shared: bool  # all runs read one dataset, and so only the first of them fills it


def in_whole_run(
    runs: Sequence[Run], speedup: float, *, with_host: bool, first: FirstPass | None = None
) -> tuple[float, float]:
    """The gain, and the seconds saved, if the last run's steps were this much faster.

    An experiment runs no callbacks and no validation, so those stay as they were recorded.
    """
    saving_s, before = 0.0, 0
    for run in (run for run in runs if run.source == runs[-1].source):
        rows = whole(run)
        steps = rows.means
        host_s = np.nan_to_num(steps.host_s)
        # A callback that follows a later step that compiled, as at an epoch's end, is no start-up.
        seconds = (steps.duration_s - host_s) * ~steps.warmup
        seconds += host_s * with_host * (~steps.warmup | (rows.first >= run.batches_per_call))
        factor = np.full(len(steps), speedup)
        if first:
            batches = first.batches or rows.count[steps.epoch == 0].sum()
            factor[rows.first + before < batches] = first.speedup
            before += run.step_count * first.is_shared
        saving_s += rows.total(seconds * (1 - 1 / factor))
    running_s = ledger_of(runs).running_s
    saving_s = add_closing(saving_s, running_s, time_all_closing(runs))
    return ratio(running_s, running_s - saving_s), saving_s


def time_between_steps(runs: Sequence[Run]) -> float:
    """The host time that comes with each step. What follows an epoch's last is left out."""
    seconds = 0.0
    for rows in (whole(run) for run in runs if run.source == runs[-1].source):
        is_inner = np.append(np.diff(rows.means.epoch) == 0, False) & ~rows.means.warmup
        seconds += rows.total(np.nan_to_num(rows.means.host_s) * is_inner)
    return seconds
