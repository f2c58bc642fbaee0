"""The raw timestamps of one run. The training thread appends; any thread may read."""

from array import array
from collections.abc import Callable, Hashable
from math import nan
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from uplift_nb._core import cluster
from uplift_nb._core.hardware import OutOfMemory, Placement
from uplift_nb._core.measurements import Compile, Eager, Floats, Stage, Work, Worker
from uplift_nb._core.outcome import Trial
from uplift_nb._core.source import Source, Stack
from uplift_nb._recorder.devices import DeviceLog, Reading
from uplift_nb._recorder.interference import PromptSteps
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
    first_fetch: Floats  # the position of the row's first batch among the run's fetches
    python_s: Floats  # time that the pipeline's Python functions took during the call
    model_s: Floats  # the same for the model's, which need not wait for the fetch


WIDTH = len(Rows._fields)
_END, _EXAMPLES, _BATCHES = map(Rows._fields.index, ("end", "examples", "batches"))

ChargeKind = Literal["callback", "restart", "code", "predict", "loader", "model"]


class Site(NamedTuple):
    """Where the model is, and how to read the framework's allocators there."""

    placement: Placement
    allocators: Callable[[], list[Reading]] | None = None


class Feed(Protocol):
    """One iterator over a dataset."""

    serial: int
    site: Stack  # where it was first used
    batch_size: float  # of a full batch

    def taken(self) -> int | None:
        """How many batches it has given since we first saw it."""


class Pipelines(Protocol):
    """The input side of a run."""

    unavailable: dict[str, str]

    @property
    def overlaps(self) -> bool:
        """Whether anything prepares batches ahead of the step."""

    def attach(self, feed: Any, fetches: int, in_graph: bool) -> None:
        """Starts to follow an iterator whose first batch is the run's `fetches`-th."""

    def python_clock(self) -> float:
        """Seconds spent so far in the pipeline's Python functions."""

    def runs_much_python(self) -> bool: ...
    def poll(self) -> None: ...
    def stages(self, fetches: int) -> list[Stage]: ...
    def buffered_bytes(self) -> tuple[Floats, Floats] | None: ...
    def gaps(self, first: int, stop: int) -> Floats: ...
    def close(self) -> None: ...


def table(values: "array[float]", width: int, last: int | None = None) -> Floats:
    """Copies the last rows. Slicing is atomic, so no lock is needed beside a writer."""
    copy = values[-last * width :] if last else values[:]
    return np.frombuffer(copy, dtype=np.float64).reshape(-1, width)


class RunLog:
    def __init__(self, kind: Literal["fit", "loop"], source: Source) -> None:
        self.kind = kind
        self.source = source
        self.step_source = source
        self.calls = 0
        self.batches = 0
        self.batches_per_call = 1
        self.open = True
        self.ended_by: str | None = None
        self.unavailable: dict[str, str] = {}
        self.splittable = True  # false where we cannot see inside the framework's step

        self._rows = array("d")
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
        self.pipelines: Pipelines | None = None
        self.devices = DeviceLog()
        self.sampling: Sampling | None = None
        self.placement: Placement | None = None
        self.worker: Worker | None = cluster.this_worker()
        self.out_of_memory: OutOfMemory | None = None
        self.prompt_steps = PromptSteps()
        self.on_close: list[Callable[[], None]] = [self.prompt_steps.restore]

    def append(self, row: list[float]) -> None:
        self._rows.fromlist(row)
        self.calls += 1
        self.batches += int(row[_BATCHES])

    def extend_last(self, end: float) -> None:
        if self.calls:
            self._rows[(self.calls - 1) * WIDTH + _END] = end

    def rows(self, last: int | None = None) -> tuple[int, Rows]:
        """Returns the number of the first row, and the columns."""
        stop = self.calls
        first = max(stop - last, 0) if last else 0
        return first, Rows(*table(self._rows[first * WIDTH : stop * WIDTH], WIDTH).T)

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
        _, rows = self.rows(self.calls - first_row)
        last = (self.calls - 1) * WIDTH
        if 0 < excess < rows.batches[-1]:
            rows.examples[-1] *= 1 - excess / rows.batches[-1]
            rows.batches[-1] -= excess
            self.batches -= excess
            self._rows[last + _BATCHES] = rows.batches[-1]
            self._rows[last + _EXAMPLES] = rows.examples[-1]
        if not examples:
            return
        remainder = examples - rows.examples[:-1].sum()
        if 0 < remainder <= rows.examples[-1]:
            self._rows[last + _EXAMPLES] = remainder
            return
        spread = examples * rows.batches / rows.batches.sum()
        self._rows[first_row * WIDTH + _EXAMPLES :: WIDTH] = array("d", spread)
