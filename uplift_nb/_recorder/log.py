"""The raw timestamps of one run. The training thread appends; any thread may read."""

from array import array
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from math import nan
from threading import get_ident
from time import perf_counter, time
from typing import Literal, NamedTuple, Protocol

import numpy as np

from uplift_nb._core import cluster
from uplift_nb._core.cluster import Worker
from uplift_nb._core.hardware import OutOfMemory, Placement
from uplift_nb._core.measurements import (
    Compile,
    Eager,
    Floats,
    Past,
    Stage,
    StageMark,
    Work,
)
from uplift_nb._core.outcome import Trial
from uplift_nb._core.reasons import Reasons
from uplift_nb._core.source import Source, Stack
from uplift_nb._recorder.devices import DeviceLog
from uplift_nb._recorder.probes import InputProbe
from uplift_nb._recorder.sampling import Sampling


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
    # The rest describe a graph that fetches by itself; `iterator` is NaN for any other.
    iterator: Floats
    graph_start: Floats
    graph_end: Floats
    first_fetch: Floats  # the number of the row's first step; the log fills it in for every row
    python_s: Floats  # time that the pipeline's Python functions took during the call
    model_s: Floats  # the same for the model's, which need not wait for the fetch


WIDTH = len(Rows._fields)
_START, _END, _EXAMPLES, _BATCHES, _FIRST = map(
    Rows._fields.index, ("start", "end", "examples", "batches", "first_fetch")
)
# A step on an asynchronous device can be timed only beside those that were queued before it.
CONTEXT_ROWS, CONTEXT_STEPS = 64, 4096
AGEING_STEPS = 256
GIL_SAMPLES = 200
# Each stage mark that is kept is at least this many times as old as the next.
MARK_SPACING, MOST_MARKS = 1.2, 160

ChargeKind = Literal["callback", "restart", "code", "predict", "loader", "model"]


class Feed(Protocol):
    """One iterator over a dataset."""

    serial: int
    site: Stack  # where it was first used
    batch_size: float  # of a full batch

    def taken(self) -> int | None:
        """How many batches it has given since we first saw it."""


def table(values: "array[float]", width: int, last: int | None = None) -> Floats:
    """Copies the last rows. Slicing is atomic, so no lock is needed beside a writer."""
    copy = values[-last * width :] if last else values[:]
    return np.frombuffer(copy, dtype=np.float64).reshape(-1, width)


class _Held(NamedTuple):
    """Replaced as a whole when old rows go, so that a reader needs no lock."""

    first_row: int
    values: "array[float]"
    past: Past | None  # it overlaps the first rows, which are only their followers' context


class RunLog:
    def __init__(self, kind: Literal["fit", "loop"], source: Source) -> None:
        self.kind = kind
        self.source = source
        self.step_source = source
        self.framework = ""
        self.is_distributed = False
        self.calls = 0
        self.batches = 0
        self.batches_per_call = 1
        self.open = True
        self.ended_by: str | None = None
        self.unavailable: Reasons = {}
        self.splittable = True  # false where we cannot see inside the framework's step

        self.thread = get_ident()
        self.unix_s = time() - perf_counter()
        self.summarised_steps = 0
        self.age: Callable[[RunLog], object] = lambda log: None  # called now and then
        self._ages_at = AGEING_STEPS
        self._held = _Held(0, array("d"), None)
        self.stage_marks: list[StageMark] = []
        self.completions = array("d")  # (row, time at which the device had finished it)
        self.validations = array("d")  # (start, end)
        self.validation_steps = 0
        self.closings = array("d")  # (start, end) of each long pause to close an iterator
        self.charges = array("d")  # (time, owner, seconds): host time that was timed
        self.samples = array("d")  # (time, owner, weight): host time that was sampled
        self.owners: list[tuple[ChargeKind, Source]] = []
        self._owner_numbers: dict[Hashable, int] = {}

        self.trials: list[Trial] = []
        self.compiles: list[Compile] = []
        self.work: list[Callable[[float], Work | None]] = []  # for each call of the first step
        self.eager: Eager | None = None
        self.loader: Stage | None = None  # what `fit` was given, if not a tf.data dataset
        self.batch_size = nan  # where `fit` was told it
        self.pipelines: InputProbe | None = None
        self.devices = DeviceLog()
        self.sampling: Sampling | None = None
        self.placement: Placement | None = None
        self.worker: Worker | None = cluster.this_worker()
        self.out_of_memory: OutOfMemory | None = None
        self.gil_waits: deque[float] = deque(maxlen=GIL_SAMPLES)
        self.on_close: list[Callable[[], None]] = []

    def append(self, row: list[float]) -> None:
        row[_FIRST] = self.batches
        self._held.values.fromlist(row)
        self.calls += 1
        self.batches += int(row[_BATCHES])
        if self.batches >= self._ages_at:
            self._ages_at = self.batches + AGEING_STEPS
            self.age(self)

    def extend_last(self, end: float) -> None:
        if self.calls:
            self._held.values[_END - WIDTH] = end

    def rows(
        self, last: int | None = None, until: int | None = None
    ) -> tuple[int, Rows, Past | None]:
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

    def forget(self, row: int, past: Past) -> None:
        """`past` takes the place of the rows before this one."""
        offset, values, _ = self._held
        # What goes with the rows goes one turn later, since another thread may be reading them.
        since, step = values[_START], self.step_of(offset)
        self.summarised_steps = self.step_of(row)
        first_row = max(row - CONTEXT_ROWS, self.row_of(self.summarised_steps - CONTEXT_STEPS))
        self._held = _Held(first_row, values[(first_row - offset) * WIDTH :], past)

        for numbers, width, bound in (
            (self.charges, 3, since),
            (self.samples, 3, since),
            (self.closings, 2, since),
            (self.completions, 2, offset),
        ):
            del numbers[: width * int((table(numbers, width)[:, 0] < bound).sum())]
        del self.compiles[: sum(event.time_s < since for event in self.compiles)]
        spans = table(self.validations, 2)
        if len(old := spans[spans[:, 1] < since]):  # they become one span, before any step
            self.validations[: old.size] = array("d", [-np.diff(old).sum(), 0.0])
        if self.pipelines:
            self.pipelines.forget_gaps(step)

    def mark_stages(self) -> None:
        """Marks get sparser with age, so that any recent part of the run can be told apart."""
        step, marks = self.batches, self.stage_marks
        if not self.pipelines or step <= (marks[-1].step if marks else 0):
            return
        marks.append(stage_mark(step, self.pipelines.stages(step)))
        if len(marks) > MOST_MARKS:
            kept = marks[:1]
            for mark in marks[1:]:
                if (step - mark.step) * MARK_SPACING <= step - kept[-1].step:
                    kept.append(mark)
            self.stage_marks = kept

    def owner(self, kind: ChargeKind, source: Source) -> int:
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
