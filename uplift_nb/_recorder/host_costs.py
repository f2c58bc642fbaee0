"""Shares out the time between steps among the callbacks and functions that took it."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from uplift_nb._core.measurements import Flags, Floats, HostCost, Ints
from uplift_nb._core.source import Source
from uplift_nb._recorder.events import HostKind
from uplift_nb._recorder.line_timer import EXPLAINED
from uplift_nb._recorder.log import RunLog, table

# One or two stack samples can land anywhere.
FEWEST_SAMPLES = 3
# A gap that is this many times longer than a usual one holds other work too.
UNUSUAL_FACTOR = 2.0


class Attribution(NamedTuple):
    costs: tuple[HostCost, ...]
    main_cost: Ints  # for each row, an index into `costs` or -1
    loader_s: Floats  # host time that really went into loading the next batch
    model_s: Floats  # host time that really went into calling a model
    computing: frozenset[Source] = frozenset()  # the costs that tracing has seen to take CPU time


class _Sightings(NamedTuple):
    """The timed calls, and then the stack samples."""

    rows: Ints
    owners: Ints  # indices into the log's `owners`
    seconds: Floats
    is_timed: Flags


class _Gaps(NamedTuple):
    """What is known of the host time of each row."""

    sightings: _Sightings
    shares: Floats  # each owner's, of a traced gap
    traced_s: Floats  # what is like a traced gap
    untimed_s: Floats  # what is left for the samples to explain


def attribute(
    log: RunLog, start: Floats, host_s: Floats, steady: Flags, ignored: Floats, last: int | None
) -> Attribution:
    """`ignored` holds the sorted (start, end) spans in which a stack sample is not host time."""
    if not (log.host_times or log.host_samples or log.traced_owners):
        return Attribution((), np.full(len(start), -1, dtype=np.int64), 0 * host_s, 0 * host_s)
    timings = table(log.host_times, 3, last and 4 * last)
    samples = table(log.host_samples, 3, last)
    timings = timings[timings[:, 0] >= start[0]]
    samples = samples[(samples[:, 0] >= start[0]) & ~inside(samples[:, 0], ignored)]
    return _add_up(log, _explain(log, start, host_s, steady, timings, samples), steady)


def _explain(
    log: RunLog, start: Floats, host_s: Floats, steady: Flags, timings: Floats, samples: Floats
) -> _Gaps:
    """Timed calls count first, then the trace. The samples are scaled to what these leave."""
    timed_rows = np.searchsorted(start, timings[:, 0], side="right") - 1
    sample_rows = np.searchsorted(start, samples[:, 0], side="right") - 1

    # A callback that ran while the device was still busy cost less than it took.
    timed = np.bincount(timed_rows, timings[:, 2], len(start))
    timings[:, 2] *= np.minimum(host_s / np.maximum(timed, 1e-12), 1)[timed_rows]
    untimed = np.maximum(host_s - timed, 0)

    shares, traced_s = _explain_by_trace(log, untimed)
    if shares.any():
        untimed = untimed - traced_s
        is_kept = untimed[sample_rows] > 0
        samples, sample_rows = samples[is_kept], sample_rows[is_kept]

    weight = samples[steady[sample_rows], 2]
    if len(weight) < FEWEST_SAMPLES:
        samples, sample_rows = samples[:0], sample_rows[:0]
    else:
        samples[:, 2] *= untimed[steady].sum() / weight.sum()

    rows, both = np.concatenate([timed_rows, sample_rows]), np.concatenate([timings, samples])
    is_timed = np.arange(len(rows)) < len(timed_rows)
    sightings = _Sightings(rows, both[:, 1].astype(int), both[:, 2], is_timed)
    return _Gaps(sightings, shares, traced_s, untimed)


def _add_up(log: RunLog, gaps: _Gaps, steady: Flags) -> Attribution:
    """Gives one cost for each function, at its busiest line."""
    (rows, owners, seconds, is_timed), shares, traced_s, untimed = gaps
    costs: list[HostCost] = []
    computing: set[Source] = set()
    numbers = np.full(len(shares), -1)
    is_steady, scale = steady[rows], untimed / max(untimed[steady].sum(), 1e-12)
    seen_s = np.bincount(owners[is_steady], seconds[is_steady], len(shares))
    total_s = seen_s + shares * traced_s[steady].sum()
    moved = {"loader": 0 * untimed, "model": 0 * untimed}
    for (kind, _), members in _by_function(log.owners[: len(numbers)]).items():
        mine, share = np.isin(owners, members) & is_steady, shares[members].sum()
        if kind in moved:
            # What was timed stays in its step, and what was sampled is spread over all.
            exact_s = np.bincount(rows, seconds * mine * is_timed, len(steady))
            spread_s = scale * seconds[mine & ~is_timed].sum()
            moved[kind] = moved[kind] + exact_s + spread_s + traced_s * share
        if kind != "model" and (share or mine.any()):
            source = log.owners[members[total_s[members].argmax()]][1]
            numbers[members] = -1 if kind == "loader" else len(costs)
            if share * traced_s[steady].sum() > seen_s[members].sum():
                computing.add(source)
            steps = int(steady.sum()) if share else len(np.unique(rows[mine]))
            costs.append(HostCost(source, kind, float(total_s[members].sum()), steps))
    main_cost = _find_main_costs(gaps, numbers)
    return Attribution(
        tuple(costs), main_cost, moved["loader"], moved["model"], frozenset(computing)
    )


def _find_main_costs(gaps: _Gaps, numbers: Ints) -> Ints:
    """For each row. `numbers` holds each owner's index into the costs."""
    (rows, owners, seconds, _), shares, traced_s, _ = gaps
    usual = numbers[shares.argmax()] if shares.any() else -1
    main_cost = np.full(len(traced_s), usual, dtype=np.int64)
    order = np.argsort(seconds)  # the largest is written last
    order = order[seconds[order] >= traced_s[rows[order]]]
    main_cost[rows[order]] = numbers[owners[order]]
    return main_cost


def _explain_by_trace(log: RunLog, gap_s: Floats) -> tuple[Floats, Floats]:
    """Each owner's share of a traced step's gap, and how much of each gap is like that one."""
    traced, usual_s = log.traced_owners, float(np.median(gap_s))
    seconds = np.zeros(len(log.owners))
    seconds[[*traced]] = [*traced.values()]
    if not seconds.sum() > EXPLAINED * usual_s:
        return 0 * seconds, 0 * gap_s
    usual_s = max(usual_s, seconds.sum())  # it may have grown
    return seconds / seconds.sum(), np.where(gap_s > UNUSUAL_FACTOR * usual_s, usual_s, gap_s)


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
