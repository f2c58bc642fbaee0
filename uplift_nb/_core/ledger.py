"""Accounts for all the time from the start of the first run to the end of the last."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from math import isnan

import numpy as np

from uplift_nb._core import usage
from uplift_nb._core.compiles import StepTimes, steps_of, take_compiling
from uplift_nb._core.measurements import Compile, Run
from uplift_nb._core.observations import StepPart
from uplift_nb._core.past import whole
from uplift_nb._core.source import Source
from uplift_nb._core.summary import known_mean
from uplift_nb._core.windows import gap_s, span

# A Python function in the step that is on a core for less of its time than this mostly waits.
ON_CPU = 0.5
_STALLED_IN = {"input": "input_wait_s", "step": "compute_s", "validation": "validation_s"}


@dataclass(frozen=True)
class Ledger:
    """Seconds that do not overlap."""

    startup_s: float = 0.0
    compute_s: float = 0.0
    input_wait_s: float = 0.0
    host_s: float = 0.0
    setup_s: float = 0.0  # of calls, outside their steps. It is shown as host time
    unsplit_s: float = 0.0  # steps whose parts are not known
    recompile_s: float = 0.0
    validation_s: float = 0.0
    between_runs_s: float = 0.0

    @property
    def total_s(self) -> float:
        return float(sum(vars(self).values()))

    @property
    def running_s(self) -> float:
        """What a gain is measured on, since a longer run pays for its start only once."""
        return self.total_s - self.startup_s

    def plus(self, part: str, seconds: float) -> "Ledger":
        return replace(self, **{part: getattr(self, part) + float(seconds)})

    def move(self, seconds: float, source: str, target: str) -> "Ledger":
        """No more than `source` holds."""
        seconds = min(seconds, getattr(self, source))
        return self.plus(source, -seconds).plus(target, seconds)


def add_up(entries: Iterable[Ledger]) -> Ledger:
    return Ledger(*map(sum, zip(*(vars(each).values() for each in entries), strict=True)))


def ledger_of(runs: Sequence[Run]) -> Ledger:
    return add_up(entries_of(runs))


def entries_of(runs: Sequence[Run]) -> list[Ledger]:
    """One for each run, with the time since the run before."""
    entries, seen = [], set[object]()
    for number, run in enumerate(runs):
        entry = _entry(run, seen, is_first=not (number or run.is_partial))
        entry = entry.plus("between_runs_s", number and gap_s(runs[number - 1], run))
        calls = (each for each in run.profile_before.calls if each.method == "evaluate")
        entries.append(entry.move(sum(c.seconds for c in calls), "between_runs_s", "validation_s"))
    return entries


def time_closing(runs: Iterable[Run | None]) -> float:
    """Their pauses to close an iterator, without those of their validation."""
    return sum(rows.total(rows.means.closing_s) for rows in map(whole, filter(None, runs)))


def time_all_closing(runs: Sequence[Run]) -> float:
    return time_closing(runs) + time_closing(run.validation for run in runs)


def add_closing(saving_s: float, running_s: float, closing_s: float) -> float:
    """A pause to close an iterator grows with that iterator's life, so a fix shortens it too."""
    return saving_s * running_s / (running_s - closing_s) if closing_s < running_s else saving_s


def time_python(run: Run, part: StepPart) -> float:
    """What it adds to each step, if it is Python that uses the CPU.

    That is at most the time for which the accelerator idles meanwhile.
    """
    if not (part.kind == "python" and part.cpu_s >= ON_CPU * part.wall_s > 0):
        return 0.0
    steps = run.steps.where(~run.steps.warmup)
    idle_s = known_mean(steps.compute_s - usage.accelerator_use(run) * steps.duration_s)
    return max(float(np.fmin(part.wall_s, idle_s)), 0.0)


def time_all_python(run: Run) -> float:
    """What all the Python in its step adds to each."""
    return sum(time_python(run, part) for part in run.step_parts)


def _split_compiles(run: Run, seen: set[object]) -> tuple[list[Compile], list[Compile]]:
    """Those that are their function's first, and the later ones. It adds to `seen`."""
    first: list[Compile] = []
    later: list[Compile] = []
    own = set[Source]()  # XLA may compile several programs for one function in one run
    for event in run.compiles:
        key = run.trains, event.source
        is_new = key not in seen or (run.pooled == 1 and event.source in own)
        if event.cause == "first" and is_new:
            own.add(event.source)
            first.append(event)
        else:
            later.append(event)
        seen.add(key)
    return first, later


def _entry(run: Run, seen: set[object], *, is_first: bool) -> Ledger:
    first, later = _split_compiles(run, seen)
    entry = _of_steps(run, first, later, is_first=is_first)
    start_s, end_s = span(run)
    if isnan(start_s):
        return entry
    entry = entry.plus("between_runs_s", run.between_s)
    if run.is_partial:
        rest_s = max(end_s - start_s - entry.total_s, 0)
        return entry.plus("validation_s" if run.validation_steps else "setup_s", rest_s)
    entry = add_up([entry, _of_validation(run, seen)])
    rest_s = max(end_s - start_s - entry.total_s, 0)
    if run.stall:
        stalled_s = min(run.stall.seconds, rest_s)
        entry = entry.plus(_STALLED_IN.get(run.stall.activity, "host_s"), stalled_s)
        rest_s -= stalled_s
    # Before its first step, a call builds what that step then compiles.
    lead_s = min(whole(run).means.start_s.min(initial=end_s) - start_s, rest_s)
    opening = [event for event in run.compiles[:1] if event.cause == "first"]
    if is_first or (opening and first):
        return entry.plus("startup_s", lead_s).plus("setup_s", rest_s - lead_s)
    lead_s *= bool(opening)
    return entry.plus("recompile_s", lead_s).plus("setup_s", rest_s - lead_s)


def _of_steps(run: Run, first: list[Compile], later: list[Compile], *, is_first: bool) -> Ledger:
    rows = whole(run)
    means, old = rows.means, len(rows.count) - len(run.steps)
    if not len(means):
        return Ledger()
    wait = np.fmax(means.input_wait_s, 0)
    host = np.fmax(means.host_s, 0) * ~np.isnan(means.compute_s)
    work = np.maximum(means.duration_s - wait - host, 0)

    is_startup = (rows.first < run.batches_per_call) & is_first
    for row in steps_of([event for event in first if event.trains], run.steps.start_s):
        is_startup[old + row : old + row + run.batches_per_call] = True
    # The first step's host time is start-up as far as no later step has as much.
    opening = np.maximum(host - host[~is_startup].max(initial=0), 0)
    opening *= not is_startup.all()
    startup = (wait + work) * is_startup + opening
    whole_s = StepTimes(work * ~is_startup, host - opening, wait * ~is_startup)
    running_s = take_compiling(run, [event for event in first if not event.trains], whole_s)
    work, host, wait = left_s = take_compiling(run, later, running_s)

    python = np.minimum(sum(time_python(run, part) for part in run.step_parts), work)
    is_unsplit = np.isnan(means.compute_s)
    return Ledger(
        startup_s=rows.total(startup + (whole_s.total - running_s.total)),
        compute_s=rows.total((work - python) * ~is_unsplit),
        input_wait_s=rows.total(wait),
        host_s=rows.total(host + python + means.closing_s),
        unsplit_s=rows.total((work - python) * is_unsplit),
        recompile_s=rows.total(running_s.total - left_s.total),
    )


def _of_validation(run: Run, seen: set[object]) -> Ledger:
    entry, inner = Ledger(validation_s=run.validation_s), run.validation
    if inner is None:
        return entry
    for part, events in zip(
        ("startup_s", "recompile_s"), _split_compiles(inner, seen), strict=True
    ):
        entry = entry.move(sum(event.call_s for event in events), "validation_s", part)
    return entry
