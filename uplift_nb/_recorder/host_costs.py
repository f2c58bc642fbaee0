"""Shares out the time between steps among the callbacks and functions that took it."""

from collections import Counter, defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from uplift_nb._core.measurements import Flags, Floats, HostCost, Ints
from uplift_nb._core.source import Source
from uplift_nb._recorder.events import HostKind
from uplift_nb._recorder.log import RunLog, table

# One or two stack samples can land anywhere.
FEWEST_SAMPLES = 3
# No sample can land in Python code that holds the GIL for less than the longer of these. In the
# shorter one, a loop only goes round.
UNSAMPLED_GAPS_S = (2e-4, 6e-3)


class Attribution(NamedTuple):
    costs: tuple[HostCost, ...]
    main_cost: Ints  # for each row, an index into `costs` or -1
    loader_s: Floats  # host time that really went into loading the next batch
    model_s: Floats  # host time that really went into calling a model


def attribute(
    log: RunLog, start: Floats, host_s: Floats, steady: Flags, ignored: Floats, last: int | None
) -> Attribution:
    """`ignored` holds the sorted (start, end) spans in which a stack sample is not host time."""
    if not (log.host_times or log.host_samples or log.sole_loader):
        return Attribution((), np.full(len(start), -1, dtype=np.int64), 0 * host_s, 0 * host_s)
    timings = table(log.host_times, 3, last and 4 * last)
    samples = table(log.host_samples, 3, last)
    timings = timings[timings[:, 0] >= start[0]]
    samples = samples[(samples[:, 0] >= start[0]) & ~inside(samples[:, 0], ignored)]
    timed_rows = np.searchsorted(start, timings[:, 0], side="right") - 1
    sample_rows = np.searchsorted(start, samples[:, 0], side="right") - 1

    # A callback that ran while the device was still busy cost less than it took.
    timed = np.bincount(timed_rows, timings[:, 2], len(start))
    timings[:, 2] *= np.minimum(host_s / np.maximum(timed, 1e-12), 1)[timed_rows]
    untimed = np.maximum(host_s - timed, 0)

    is_brief = steady & (untimed > UNSAMPLED_GAPS_S[0]) & (untimed < UNSAMPLED_GAPS_S[1])
    is_unseen = is_brief.mean() > 0.5 and is_brief[sample_rows].sum() < FEWEST_SAMPLES
    is_loading = is_brief & bool(is_unseen and log.sole_loader)
    unseen_s, untimed = untimed * is_loading, untimed * ~is_loading

    weight = samples[steady[sample_rows], 2]
    if len(weight) < FEWEST_SAMPLES:
        samples, sample_rows = samples[:0], sample_rows[:0]
    else:
        samples[:, 2] *= untimed[steady].sum() / weight.sum()

    rows = np.concatenate([timed_rows, sample_rows])
    owners = np.concatenate([timings[:, 1], samples[:, 1]]).astype(int)
    seconds = np.concatenate([timings[:, 2], samples[:, 2]])

    costs: list[HostCost] = []
    numbers = np.full(len(log.owners), -1)
    moved: dict[str, float] = defaultdict(float)
    for (kind, _), members in _by_function(log.owners[: len(numbers)]).items():
        mine = np.isin(owners, members) & steady[rows]
        moved[kind] += seconds[mine].sum()
        if kind != "model" and mine.any():
            busiest = Counter(owners[mine].tolist()).most_common(1)[0][0]
            numbers[members] = -1 if kind == "loader" else len(costs)
            total, steps = float(seconds[mine].sum()), len(np.unique(rows[mine]))
            costs.append(HostCost(log.owners[busiest][1], kind, total, steps))

    main_cost = np.full(len(start), -1, dtype=np.int64)
    order = np.argsort(seconds)  # the largest is written last
    main_cost[rows[order]] = numbers[owners[order]]
    scale = untimed / max(untimed[steady].sum(), 1e-12)
    if log.sole_loader and unseen_s.any():
        costs.append(
            HostCost(log.sole_loader, "loader", float(unseen_s.sum()), int(is_loading.sum()))
        )
    loader_s = scale * moved["loader"] + unseen_s
    return Attribution(tuple(costs), main_cost, loader_s, scale * moved["model"])


def _by_function(
    owners: list[tuple[HostKind, Source]],
) -> dict[tuple[HostKind, Source], list[int]]:
    groups = defaultdict(list)
    for number, (kind, source) in enumerate(owners):
        groups[kind, replace(source, line=None)].append(number)
    return groups


def inside(times: Floats, spans: Floats) -> Flags:
    if not len(spans):
        return np.zeros(len(times), dtype=bool)
    latest = np.searchsorted(spans[:, 0], times, side="right") - 1
    return np.asarray((latest >= 0) & (times < np.maximum.accumulate(spans[:, 1])[latest]))
