"""Finds when a run turned slow, and which part of its steps grew."""

from dataclasses import dataclass, replace

import numpy as np

from uplift_nb._core import units
from uplift_nb._core.findings import Finding
from uplift_nb._core.measurements import Floats, Ints, Run, StepBins
from uplift_nb._core.past import whole
from uplift_nb._core.summary import known_mean, ratio
from uplift_nb._core.windows import stages_between
from uplift_nb._diagnosis.evidence import at, at_stage, named
from uplift_nb._diagnosis.kinds import make_finding
from uplift_nb._diagnosis.rare import busiest_function, place_of

# Steps are taken in blocks, since a parallel stage or a checkpoint delays them in bursts.
MOST_BLOCKS, SHORTEST_BLOCK = 48, 4
FEWEST_QUICK_STEPS, FEWEST_SLOW_STEPS, SHORTEST_S = 16, 10, 0.5
FACTOR, PROBLEM_SHARE = 1.5, 0.15
PAUSE_FACTOR = 4.0  # of a step that is a pause, over the mean one
# A machine's speed swings by itself, so longer compute that no rule explains has to stand out more.
COMPUTE_FACTOR = 2.0
# From this long on, a smaller change counts too, however long the run was before it.
LASTING_S, LASTING_FACTOR = 60.0, 1.25

_PARTS = {
    "input_wait_s": ("input", "the wait for input", ("input", "memory", "contention")),
    "host_s": ("host", "the time between steps", ("host", "retracing", "contention")),
    "compute_s": (
        "compute",
        "the step itself",
        ("retracing", "eager", "throttling", "contention", "interconnect"),
    ),
}
_FIXES = {
    "input": "Look at what the pipeline met then: other files, larger examples, or slower storage.",
    "host": "Look for a callback or code in the loop that began then, or whose work grows.",
    "compute": "Look for what changed then: larger inputs, layers that began to train, a "
    "recurrent state that keeps its history, numbers that became denormal or NaN, or other work "
    "on the machine.",
}


@dataclass(frozen=True)
class Slowdown:
    first: int
    stop: int
    start_s: float
    has_ended: bool
    quick_s: float  # the mean step before it
    slow_s: float
    lost_share: float  # of the whole run
    part: str | None  # the column that grew most; None where steps are not split
    part_s: tuple[float, float]

    @property
    def seconds(self) -> float:
        return self.slow_s * (self.stop - self.first)

    @property
    def causes(self) -> tuple[str, ...]:
        """Those that would make that part grow."""
        return _PARTS[self.part or "compute_s"][2]

    def sentence(self, run: Run) -> str:
        elapsed = units.duration(self.start_s - float(whole(run).means.start_s[0]))
        until = f", until step {self.stop:,}" if self.has_ended else ""
        about = "about " if self.first < run.first_step else ""
        return (
            f"The run turned slow at {about}step {self.first:,}, after {elapsed}{until}: "
            f"steps went from {units.seconds(self.quick_s)} to {units.seconds(self.slow_s)}."
        )

    def dated(self, finding: Finding, run: Run) -> Finding:
        summary = f"{self.sentence(run)} {finding.summary}"
        return replace(finding, summary=summary, since_step=self.first, since_s=self.start_s)


def find(run: Run) -> Slowdown | None:
    rows = _steady(whole(run))
    is_brief = rows.total(rows.means.duration_s) < SHORTEST_S
    if is_brief or rows.count.sum() < FEWEST_QUICK_STEPS + FEWEST_SLOW_STEPS:
        return None
    span = _slow_span(rows)
    if span is None:
        return None
    start, stop = span
    quick, slow = slice(0, start), slice(start, stop)

    def mean(name: str, among: slice) -> float:
        values, count = getattr(rows.means, name)[among], rows.count[among]
        return ratio(known_mean(values * count), count.mean())

    quick_s, slow_s = mean("duration_s", quick), mean("duration_s", slow)
    lost_s = (slow_s - quick_s) * rows.count[slow].sum()
    # Pauses that come at their usual distance from the start, as after each epoch, are no turn.
    pauses = rows.longest_s[slow][rows.longest_s[slow] > PAUSE_FACTOR * slow_s]
    is_due = rows.count[quick].sum() * len(pauses) < 2 * rows.count[slow].sum()
    if pauses.sum() > lost_s / 2 and is_due:
        return None
    growth = {name: mean(name, slow) - mean(name, quick) for name in _PARTS}
    part = max((name for name in growth if growth[name] > 0), key=growth.__getitem__, default=None)
    found = Slowdown(
        int(rows.first[start]),
        int(rows.first[stop]) if stop < len(rows.count) else run.step_count,
        float(rows.means.start_s[start]),
        stop < len(rows.count),
        quick_s,
        slow_s,
        ratio(lost_s, rows.total(rows.means.duration_s)),
        part,
        (mean(part, quick), mean(part, slow)) if part else (quick_s, slow_s),
    )
    # Larger batches take longer, and that is no loss.
    factor = ratio(slow_s, quick_s) / np.fmax(mean("examples", slow) / mean("examples", quick), 1)
    if rows.count[quick].sum() < FEWEST_QUICK_STEPS or rows.count[slow].sum() < FEWEST_SLOW_STEPS:
        return None
    if found.seconds >= LASTING_S and factor >= LASTING_FACTOR:
        return found
    is_felt = found.seconds >= SHORTEST_S and found.lost_share >= PROBLEM_SHARE
    return found if is_felt and factor >= FACTOR else None


def _steady(rows: StepBins) -> StepBins:
    kept = ~rows.means.warmup
    columns = rows.first[kept], rows.count[kept], rows.longest_s[kept], rows.waiting_count[kept]
    return StepBins(rows.means.where(kept), *columns, rows.host_functions)


def _blocks(count: Ints, seconds: Floats) -> Ints:
    """Their first rows, and the end. They are short in steps or in time, whichever is shorter."""
    steps, time = (np.append(0, np.cumsum(column)) for column in (count, seconds))
    shares = np.linspace(0, 1, MOST_BLOCKS + 1)[1:-1]
    wanted = np.union1d(*(np.searchsorted(axis, shares * axis[-1]) for axis in (steps, time)))
    edges = [0]
    for row in wanted.tolist():
        if min(steps[row] - steps[edges[-1]], steps[-1] - steps[row]) >= SHORTEST_BLOCK:
            edges.append(row)
    return np.array([*edges, len(count)], dtype=np.int64)


def _slow_span(rows: StepBins) -> tuple[int, int] | None:
    """The rows that stand out most from all the others, if they clearly do."""
    seconds = rows.means.duration_s * rows.count
    edges = _blocks(rows.count, seconds)
    each_s = np.add.reduceat(seconds, edges[:-1]) / np.add.reduceat(rows.count, edges[:-1])
    levels, blocks = np.log(np.maximum(each_s, 1e-9)), len(each_s)
    if blocks < 6:
        return None
    sums = np.append(0, np.cumsum(levels - levels.mean()))
    starts, stops = np.triu_indices(blocks + 1, 2)
    starts, stops = starts[starts >= 2], stops[starts >= 2]
    lengths = stops - starts
    best = np.argmax((sums[stops] - sums[starts]) / np.sqrt(lengths * (blocks - lengths)))
    start, stop = int(starts[best]), int(stops[best])
    before, during = np.sort(each_s[:start]), np.sort(each_s[start:stop])
    if not during[len(during) // 4] > 1.1 * before[-1 - len(before) // 5]:
        return None
    if np.median(each_s[stop:] if blocks - stop >= 2 else np.inf) > np.sqrt(
        np.median(before) * np.median(during)
    ):
        stop = blocks

    # Within the blocks at each end: where steps begin and cease to be nearer the slow level.
    middle_s = (np.median(before) + np.median(during)) / 2
    excess = np.append(0, np.cumsum(seconds - middle_s * rows.count))
    first = edges[start - 1] + excess[edges[start - 1] : edges[start + 1]].argmin()
    if stop == blocks:
        return int(first), len(seconds)
    return int(first), int(
        edges[stop - 1] + 1 + excess[edges[stop - 1] + 1 : edges[stop + 1]].argmax()
    )


def unexplained(run: Run, slow: Slowdown) -> Finding | None:
    """For one that is over, or that no rule accounts for."""
    cause, part, _ = _PARTS[slow.part or "compute_s"]
    is_clear = slow.slow_s >= COMPUTE_FACTOR * slow.quick_s or slow.seconds >= LASTING_S
    if cause == "compute" and not is_clear:
        return None
    why = f"What grew is {part}, from {' to '.join(map(units.seconds, slow.part_s))}."
    place = at(replace(run.source, function=None))
    if cause == "input" and (index := _grown_stage(run, slow)) is not None:
        why, place = (
            f"{why} The stage that grew is {named(run.stages[index])}.",
            at_stage(run, index),
        )
    elif cause == "host":
        rows = whole(run)
        during = (rows.first >= slow.first) & (rows.first < slow.stop)
        function = busiest_function(rows, np.nan_to_num(rows.means.host_s) * during)
        why, place = why + f" It went to `{function}`." * bool(function), place_of(run, function)
    is_problem = cause != "compute" and (slow.lost_share >= PROBLEM_SHARE or not slow.has_ended)
    finding = make_finding(
        "turned-slow",
        cause=cause,
        severity="problem" if is_problem else "advice",
        summary=why
        if slow.part
        else "The parts of a step were not timed, so it is not known which one grew.",
        fix=_FIXES[cause],
        estimated_saving_s=slow.seconds * (1 - slow.quick_s / slow.slow_s),
        **place,
    )
    return slow.dated(finding, run)


def _grown_stage(run: Run, slow: Slowdown) -> int | None:
    before, during = stages_between(run, 0, slow.first), stages_between(run, slow.first, slow.stop)
    if not (before and during):
        return None
    growth = np.nan_to_num(
        [
            np.fmax(
                new.per_batch_s - old.per_batch_s, new.python_per_batch_s - old.python_per_batch_s
            )
            for old, new in zip(before, during, strict=True)
        ]
    )
    return int(growth.argmax()) if growth.max() >= 0.3 * np.diff(slow.part_s)[0] else None
