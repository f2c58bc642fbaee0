"""The raw timestamps of one run. One thread at a time writes; any may read."""

from array import array
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from math import nan
from struct import pack
from threading import get_ident
from time import perf_counter, time
from typing import NamedTuple

import numpy as np

from uplift_nb._core import cluster
from uplift_nb._core.cluster import Worker
from uplift_nb._core.hardware import OutOfMemory, Placement
from uplift_nb._core.measurements import (
    Compile,
    Eager,
    Floats,
    OldSteps,
    RunKind,
    Stage,
    StageMark,
    Work,
)
from uplift_nb._core.observations import Stall, StepPart
from uplift_nb._core.outcome import Trial
from uplift_nb._core.reasons import Reasons
from uplift_nb._core.source import Source
from uplift_nb._recorder.devices import DeviceLog
from uplift_nb._recorder.events import HostKind
from uplift_nb._recorder.probes import InputProbe
from uplift_nb._recorder.sampling import Sampling
from uplift_nb._recorder.stacks import Profiler
from uplift_nb._recorder.tracing import Timings


class Rows(NamedTuple):
    """The columns of the log. A row is one call of the step, which may train on several batches."""

    start: Floats
    end: Floats  # matters only for the last row; the others end where the next one starts
    fetch_s: Floats  # NaN where no fetch was seen from Python
    fetch_end: Floats
    work_start: Floats
    work_end: Floats
    work_s: Floats  # less than the span where the user's code runs between two calls
    examples: Floats
    batches: Floats
    epoch: Floats
    sync_s: Floats  # from the call's first collective to its end; NaN if none was timed
    last_launch: Floats  # when the last of its work was handed to the device
    # The rest describe a graph that fetches by itself; `iterator` is NaN for any other.
    iterator: Floats
    graph_start: Floats
    graph_end: Floats
    first_fetch: Floats  # the number of the row's first step; the log fills it in for every row
    python_s: Floats  # time that the pipeline's Python functions took during the call
    model_s: Floats  # the same for the model's, which need not wait for the fetch


WIDTH = len(Rows._fields)
_START, END, _FETCH_S, WORK_END, _WORK_S = map(
    Rows._fields.index, ("start", "end", "fetch_s", "work_end", "work_s")
)
_EXAMPLES, _BATCHES, EPOCH, _FIRST = map(
    Rows._fields.index, ("examples", "batches", "epoch", "first_fetch")
)
# A step on an asynchronous device can be timed only beside those that were queued before it.
CONTEXT_ROWS, CONTEXT_STEPS = 64, 4096
AGEING_STEPS = 256
GIL_SAMPLES = 200
QUICK_FETCH_S = 1e-3
# Each stage mark that is kept is at least this many times as old as the next.
MARK_SPACING, MOST_MARKS = 1.2, 160


def table(values: "array[float]", width: int, last: int | None = None) -> Floats:
    """Copies the last rows. Slicing is atomic, so no lock is needed beside a writer."""
    copy = values[-last * width :] if last else values[:]
    return np.frombuffer(copy, dtype=np.float64).reshape(-1, width)


class _Held(NamedTuple):
    """Replaced as a whole when old rows go, so that a reader needs no lock."""

    first_row: int
    values: "array[float]"
    past: OldSteps | None  # it overlaps the first rows, which are only their followers' context


@dataclass
class RunFacts:
    """What the adapters find out about a run, most of it in the first steps."""

    step_source: Source
    framework: str = ""
    batches_per_call: int = 1
    loader: Stage | None = None  # what `fit` was given, if not a pipeline of the framework's
    batch_size: float = nan  # where `fit` was told it
    placement: Placement | None = None
    worker: Worker | None = field(default_factory=cluster.this_worker)
    is_distributed: bool = False
    is_splittable: bool = True  # false where we cannot see inside the framework's step
    eager: Eager | None = None
    # For each call of the first step: its arithmetic, given the batch size.
    work: list[Callable[[float], Work | None]] = field(default_factory=list)
    # Each gives what it has found in the step, given the steps so far.
    step_parts: list[Callable[[int], Iterable[StepPart]]] = field(default_factory=list)
    phases: Callable[[], dict[str, float]] = dict
    options: tuple[str, ...] = ()
    is_step_opaque: bool = False
    compiled_at: Source = field(default_factory=Source)
    unavailable: Reasons = field(default_factory=dict)
    turned_off: dict[str, str] = field(default_factory=dict)  # probes, after faults of ours


class RunLog:
    def __init__(self, kind: RunKind, source: Source) -> None:
        self.kind = kind
        self.is_loop = kind == "loop"  # or a loop's validation
        self.source = source
        self.facts = RunFacts(source)
        self.start = self.end = nan  # of the call that it stands for, if there is one
        self.calls = 0
        self.batches = 0
        self.plain_s = 0.0  # in work, and in fetches that found their batch ready
        self.waited_s = 0.0  # in the other fetches
        self.open = True
        self.ended_by: str | None = None
        self.replaced_job: object = None  # the job before, until this run has a step of its own

        self.thread = get_ident()
        self.unix_s = time() - perf_counter()
        self.summarised_steps = 0
        self.age: Callable[[RunLog], object] = lambda log: None  # called now and then
        self._ages_at = AGEING_STEPS
        self._held = _Held(0, array("d"), None)
        self.stage_marks: list[StageMark] = []
        self.completions = array("d")  # (time of a launch, time at which it was finished)
        self.validations = array("d")  # (start, end)
        self.validation: RunLog | None = None  # its own `validations` are the training between
        self.closings = array("d")  # (start, end) of each long pause to close an iterator
        self.host_times = array("d")  # (time, owner, seconds): host time that was timed
        self.host_samples = array("d")  # (time, owner, weight): host time that was sampled
        # What a usual step's gap computes: by stack, and by owner. Each is replaced, never changed.
        self.traced_gap: Timings = {}
        self.traced_owners: dict[int, float] = {}
        self.owners: list[tuple[HostKind, Source]] = []
        self._owner_numbers: dict[Hashable, int] = {}

        self.trials: list[Trial] = []
        self.compiles: list[Compile] = []
        self.input_probe: InputProbe | None = None
        self.devices = DeviceLog()
        self.sampling: Sampling | None = None
        self.out_of_memory: OutOfMemory | None = None
        self.gil_waits: deque[float] = deque(maxlen=GIL_SAMPLES)
        self.stall: Stall | None = None
        self.profiler, self.profiler_before = Profiler(), Profiler()

    @property
    def stepped_at(self) -> float:
        """The end of its latest row."""
        return self._held.values[END - WIDTH] if self.calls else nan

    def append(self, rows: list[float]) -> None:
        """Takes one row, or several end to end."""
        *rows[_FIRST::WIDTH], batches = accumulate(rows[_BATCHES::WIDTH], initial=self.batches)
        self._held.values.frombytes(pack(f"{len(rows)}d", *rows))  # quicker than `fromlist`
        self.calls += len(rows) // WIDTH
        fetches = rows[_FETCH_S::WIDTH]
        self.plain_s += sum(rows[_WORK_S::WIDTH]) + sum(filter(QUICK_FETCH_S.__gt__, fetches))
        self.waited_s += sum(filter(QUICK_FETCH_S.__le__, fetches))
        self.replaced_job = None
        self.batches = int(batches)
        if self.batches >= self._ages_at:
            self._ages_at = self.batches + AGEING_STEPS
            self.age(self)

    def extend_last(self, end: float) -> None:
        if self.calls:
            self._held.values[END - WIDTH] = end

    def set_apart(self, start: float, end: float) -> None:
        """Notes time between two of its steps that belongs to the other kind of step."""
        if self.validations and start <= self.validations[-1]:
            self.validations[-1] = end
        else:
            self.validations.fromlist([start, end])
        if self.kind != "loop":
            self.extend_last(end)

    def rows(
        self, last: int | None = None, until: int | None = None
    ) -> tuple[int, Rows, OldSteps | None]:
        """Returns the number of the first row, the columns, and what came before them."""
        offset, values, past = self._held
        stop = len(values) // WIDTH if until is None else until - offset
        first = max(stop - last, 0) if last else 0
        columns = np.frombuffer(values[first * WIDTH : stop * WIDTH]).reshape(-1, WIDTH).T
        return offset + first, Rows(*columns), past

    def step_of(self, row: int) -> int:
        return int(self._held.values[(row - self._held.first_row) * WIDTH + _FIRST])

    def row_of(self, step: int) -> int:
        rows = range(self._held.first_row, self.calls)
        return rows.start + max(bisect_right(rows, step, key=self.step_of) - 1, 0)

    def forget(self, row: int, past: OldSteps) -> None:
        """`past` takes the place of the rows before this one."""
        offset, values, _ = self._held
        # Another thread may still be reading the rows that go now. So their host times, compiles
        # and the like stay until the next call, and only those from before them are dropped.
        since, step = values[_START], self.step_of(offset)
        self.summarised_steps = self.step_of(row)
        first_row = max(row - CONTEXT_ROWS, self.row_of(self.summarised_steps - CONTEXT_STEPS))
        self._held = _Held(first_row, values[(first_row - offset) * WIDTH :], past)

        timed = (
            (self.host_times, 3),
            (self.host_samples, 3),
            (self.closings, 2),
            (self.completions, 2),
        )
        for numbers, width in timed:
            del numbers[: width * int((table(numbers, width)[:, 0] < since).sum())]
        del self.compiles[: sum(event.time_s < since for event in self.compiles)]
        spans = table(self.validations, 2)
        if len(old := spans[spans[:, 1] < since]):  # they become one span, before any step
            self.validations[: old.size] = array("d", [-np.diff(old).sum(), 0.0])
        if self.input_probe:
            self.input_probe.forget_gaps(step)

    def mark_stages(self) -> None:
        """Marks get sparser with age, so that any recent part of the run can be told apart."""
        step, marks = self.batches, self.stage_marks
        if not self.input_probe or step <= (marks[-1].step if marks else 0):
            return
        marks.append(stage_mark(step, self.input_probe.stages(step)))
        if len(marks) > MOST_MARKS:
            kept = marks[:1]
            for mark in marks[1:]:
                if (step - mark.step) * MARK_SPACING <= step - kept[-1].step:
                    kept.append(mark)
            self.stage_marks = kept

    def owner(self, kind: HostKind, source: Source) -> int:
        key = (kind, source)
        if key not in self._owner_numbers:
            self.owners.append(key)
            self._owner_numbers[key] = self.owners.index(key)
        return self._owner_numbers[key]

    def correct_epoch(self, first_row: int, excess: int, examples: float | None) -> None:
        """Corrects rows that had to assume full calls and full batches.

        The last call had `excess` batches fewer, and the epoch had `examples` in all.
        """
        first, rows, _ = self.rows(self.calls - first_row)
        values = self._held.values
        if 0 < excess < rows.batches[-1]:
            rows.examples[-1] *= 1 - excess / rows.batches[-1]
            rows.batches[-1] -= excess
            self.batches -= excess
            values[_BATCHES - WIDTH] = rows.batches[-1]
            values[_EXAMPLES - WIDTH] = rows.examples[-1]
        if not examples or first > first_row:
            return
        remainder = examples - rows.examples[:-1].sum()
        if 0 < remainder <= rows.examples[-1]:
            values[_EXAMPLES - WIDTH] = remainder
            return
        spread = examples * rows.batches / rows.batches.sum()
        values[_EXAMPLES - len(spread) * WIDTH :: WIDTH] = array("d", spread)


def stage_mark(step: int, stages: Sequence[Stage]) -> StageMark:
    each = [(s.per_batch_s, s.python_per_batch_s, s.python_cpu_per_batch_s) for s in stages]
    return StageMark(step, step * np.array(each, dtype=float).ravel())
