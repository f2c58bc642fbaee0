"""Times a DataLoader's worker from inside its process, forked or spawned.

The dataset and the loader stay as they are. A report travels with the number of a batch, and
unpickling it in the training process gives back the bare number. So nothing there has to unwrap
it, and workers that outlive the recording go on as ever.

A spawned worker imports this module, so it imports little.
"""

import os
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from time import perf_counter, sleep, thread_time
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from uplift_nb._core.source import GIL_WAIT_S, AnyFrame, read_stack
from uplift_nb._frameworks.torch.part_timer import PartTimer
from uplift_nb._recorder.line_timer import LineTimer
from uplift_nb._recorder.scheduler import read_core_wait
from uplift_nb._recorder.tracing import Timings, barred

REPORT_INTERVAL_S = 0.05
# Samples come quickly in a young worker, which may live for one short epoch, and then slow down.
FIRST_SAMPLE_S, LAST_SAMPLE_S = 0.007, 0.1
_FETCH_FILE = os.path.join("_utils", "fetch.py")
_PARTS = {"_worker_loop": "start-up", "_next_index": "sampler"}

# Inside compiled code, Dynamo would compile the trace function too.
barred.add("_TorchDynamoContext.__call__")


class Place(NamedTuple):
    """A frame, in a form that can be pickled."""

    file: str
    first_line: int
    function: str
    line: int
    module: str


class Loading(NamedTuple):
    """What a sample found a loader doing."""

    part: str  # "start-up", "sampler", "dataset" or "collate"
    calls: tuple[Place, ...]  # outermost first
    # It waited for the GIL, and got it early from a call that let go. Other lines had held it.
    is_handed_over: bool


class Report(NamedTuple):
    """Of the time since a worker's previous report."""

    batches: int
    wall_s: float
    cpu_s: float
    parts: dict[str, float]  # see `PartTimer`
    samples: dict[Loading, float]  # the seconds that each stands for
    ready_at: float | None  # in a worker's first report: when it was ready to load
    traced: dict[Loading, float]  # the lines of a usual fetch, if it has just learnt more of them


class Inbox(deque[Report]):
    """Can be referred to weakly."""


inboxes: "WeakValueDictionary[int, Inbox]" = WeakValueDictionary()  # by a worker's process id
forked_loop: Callable[..., None] | None = None  # PyTorch's own, which a forked worker inherits


def read_loading(stack: Iterable[AnyFrame], late_s: float = 0.0) -> Loading | None:
    """`stack` is innermost first. None if it is not inside a loader."""
    calls: list[Place] = []
    is_handed_over = GIL_WAIT_S <= late_s < sys.getswitchinterval()
    for frame in stack:
        code, line = frame.f_code, frame.f_lineno or 0
        if code.co_name == "fetch" and code.co_filename.endswith(_FETCH_FILE):
            # Its last line is the one that collates.
            is_last = line == max(number or 0 for *_, number in code.co_lines())
            return Loading("collate" if is_last else "dataset", tuple(calls[::-1]), is_handed_over)
        if code.co_name in _PARTS and "torch" in code.co_filename:
            return Loading(_PARTS[code.co_name], tuple(calls[::-1]), is_handed_over)
        name, module = getattr(code, "co_qualname", code.co_name), frame.f_globals.get("__name__")
        calls.append(Place(code.co_filename, code.co_firstlineno, name, line, str(module)))
    return None


def read_traced(timings: Timings) -> dict[Loading, float]:
    found = ((read_loading(stack), seconds) for stack, seconds in timings.items())
    return {loading: seconds for loading, seconds in found if loading}


def run_timed(
    traces: bool,
    kind: Any,
    dataset: Any,
    indices: Any,
    batches: Any,
    done: Any,
    is_batched: Any,
    collate: Any,
    *rest: Any,
) -> None:
    """Stands in for PyTorch's `_worker_loop`."""
    from torch.utils.data._utils import worker

    loop = worker._worker_loop = forked_loop or worker._worker_loop
    timer = _Timer(LineTimer() if traces else None)
    with suppress(RuntimeError):  # no thread is to be had, so there are no samples
        threading.Thread(target=timer.sample, name="uplift-worker", daemon=True).start()
    queues = _Indices(indices, timer), _Batches(batches, timer)
    loop(kind, dataset, *queues, done, is_batched, timer.parts.wrap("collate", collate), *rest)


class _Timer:
    def __init__(self, lines: LineTimer | None) -> None:
        self.parts = PartTimer()
        self._lines = lines
        self._reported: Timings = {}
        self._thread = threading.get_ident()
        self._began: tuple[float, float] | None = None  # the batch at hand, by wall and CPU clock
        self._is_starting = True
        self._ready_at: float | None = None
        self._batches, self._wall_s, self._cpu_s = 0, 0.0, 0.0
        self._samples: deque[tuple[Loading, float]] = deque(maxlen=4096)
        self._report_due = 0.0

    def wait(self) -> None:
        if self._began:  # that task was no batch
            self._time_lines(LineTimer.cancel)
        self._began = None
        if self._is_starting:
            self._is_starting, self._ready_at = False, perf_counter()

    def begin(self) -> None:
        self._began = perf_counter(), thread_time()
        self._time_lines(LineTimer.begin)

    def end(self) -> Report | None:
        began, self._began, now = self._began, None, perf_counter()
        if began:
            wall_s, cpu_s = now - began[0], thread_time() - began[1]
            self._batches += 1
            self._wall_s += wall_s
            self._cpu_s += cpu_s
            self._time_lines(LineTimer.end, wall_s, cpu_s)
        if now < self._report_due:
            return None
        samples = defaultdict[Loading, float](float)
        for _ in range(len(self._samples)):
            found, seconds = self._samples.popleft()
            samples[found] += seconds
        parts = self.parts.take() | {"fetch": self._wall_s}
        traced = self._time_lines(self._read_new_lines) or {}
        report = Report(
            self._batches, self._wall_s, self._cpu_s, parts, dict(samples), self._ready_at, traced
        )
        self._batches, self._wall_s, self._cpu_s, self._ready_at = 0, 0.0, 0.0, None
        self._report_due = now + REPORT_INTERVAL_S
        return report

    def _time_lines(self, action: Callable[..., Any], *arguments: float) -> Any:
        try:
            return self._lines and action(self._lines, *arguments)
        except Exception:  # the batches are still timed and sampled
            self._lines = None
            return None

    def _read_new_lines(self, lines: LineTimer) -> dict[Loading, float]:
        before, self._reported = self._reported, lines.usual
        return {} if lines.usual is before else read_traced(lines.usual)

    def sample(self) -> None:
        born = latest = perf_counter()
        with suppress(Exception):  # the batches are still timed
            while True:
                core_wait_s = read_core_wait()
                sleep(pause_s := min(LAST_SAMPLE_S, FIRST_SAMPLE_S * (1 + (latest - born) / 2)))
                since, latest = latest, perf_counter()
                if self._began or self._is_starting:
                    pause_s += read_core_wait() - core_wait_s
                    found = read_loading(read_stack(self._thread), latest - since - pause_s)
                    if found and (found.part != "start-up" or self._is_starting):
                        self._samples.append((found, latest - since))


class _Queue:
    def __init__(self, queue: Any, timer: _Timer) -> None:
        self._queue, self._timer = queue, timer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._queue, name)


class _Indices(_Queue):
    def get(self, *args: Any, **kwargs: Any) -> Any:
        self._timer.wait()
        task = self._queue.get(*args, **kwargs)
        self._timer.begin()
        return task


class _Batches(_Queue):
    def put(self, result: Any, *args: Any, **kwargs: Any) -> None:
        number, batch = result
        is_batch = type(number) is int and not type(batch).__name__.endswith("StopIteration")
        if is_batch and (report := self._timer.end()):
            result = _Reporting(number, report), batch
        self._queue.put(result, *args, **kwargs)


class _Reporting:
    def __init__(self, number: int, report: Report) -> None:
        self._arguments = os.getpid(), report, number

    def __reduce__(self) -> tuple[Any, ...]:
        return deliver, self._arguments


def deliver(pid: int, report: Report, number: int) -> int:
    if (inbox := inboxes.get(pid)) is not None:
        inbox.append(report)
    return number
