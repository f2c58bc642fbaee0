"""Connects hooks, recorders and background threads. There is one hub in a process."""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from time import perf_counter
from typing import Any, Protocol, TypeVar

from uplift_nb._core.errors import UpliftError
from uplift_nb._core.hardware import OutOfMemory
from uplift_nb._recorder.ageing import MOST_NUMBERS, age
from uplift_nb._recorder.faults import Faults
from uplift_nb._recorder.log import RunLog
from uplift_nb._recorder.loop import LoopTracker
from uplift_nb._recorder.probes import AsyncDevice, InputProbe, Probes, Site
from uplift_nb._recorder.sampling import Opener, Sampling
from uplift_nb._recorder.stacks import activity
from uplift_nb._recorder.ticker import Ticker, slowing
from uplift_nb._recorder.tracker import Tracker

T = TypeVar("T")

POLL_INTERVAL_S = 0.2
STACK_INTERVAL_S = 0.1
MARK_INTERVAL_S = 2.0


class Watch:
    """What the hooks know about one thread."""

    __slots__ = ("batch", "busy", "feed", "graph", "loop", "optional", "trace_s", "tracker")

    def __init__(self, hub: "Hub") -> None:
        self.busy = False  # inside a hooked call, so the calls that it makes are not events
        self.loop = LoopTracker(hub)
        self.tracker: Tracker = self.loop
        # What one hook leaves for another about the call in progress.
        self.optional: Any = None
        self.batch: Any = None  # a loop's latest, to tell whether its step is called on it
        self.feed: Any = None
        self.graph: Any = None
        self.trace_s: float | None = None  # None outside a graph call, and while tracing


class Listener(Protocol):
    def add_run(self, log: RunLog) -> None: ...


class Hub:
    def __init__(self, openers: Mapping[str, Opener]) -> None:
        self.faults = Faults()
        self.recorders: list[Listener] = []
        self.watches: dict[int, Watch] = {}
        self.heartbeat: Callable[[], None] | None = None  # called on the training thread each step
        self.subject: Any = None  # what the latest run trained, for experiments
        self.frameworks: dict[str, Probes] = {}  # those that are hooked, by module
        self._openers = openers
        self._tickers: dict[RunLog, list[Ticker]] = {}

    def watch(self) -> Watch:
        thread = threading.get_ident()
        return self.watches.get(thread) or self.watches.setdefault(thread, Watch(self))

    def add(self, recorder: Listener) -> None:
        self.watch().loop.close()
        self.recorders = [*self.recorders, recorder]

    def remove(self, recorder: Listener, error: BaseException | None) -> None:
        """A custom loop gives no sign that it is over, so it ends with its recorder."""
        last = self.recorders == [recorder]
        for watch in list(self.watches.values()) if last else [self.watch()]:
            watch.batch = None
            try:
                watch.loop.close(error)
            except Exception as fault:
                self.faults.turn_off("step timing", fault)
        self.recorders = [other for other in self.recorders if other is not recorder]

    def reset(self) -> None:
        for log in list(self._tickers):
            self.close_run(log)
        self.watches.clear()
        self.frameworks.clear()
        self.faults.off.clear()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Nothing that this thread does meanwhile is recorded."""
        watch = self.watch()
        if watch.tracker is watch.loop and not watch.busy:
            watch.loop.close()
        if self._tickers or watch.busy:
            raise UpliftError(
                "Training or another experiment is going on. An experiment borrows the model, so "
                "run it when that has ended."
            )
        watch.busy = True
        try:
            yield
        finally:
            watch.busy = False

    def async_device(self) -> AsyncDevice | None:
        return self.faults.guard("device timing", self._ask, lambda each: each.device_fence())

    def usual_site(self) -> Site | None:
        return self._ask(lambda each: each.usual_site())

    def read_out_of_memory(self, error: BaseException | None, on_cpu: bool) -> OutOfMemory | None:
        if isinstance(error, MemoryError):
            return OutOfMemory(0, on_host=True)
        return self._ask(lambda each: each.read_out_of_memory(error, on_cpu)) if error else None

    def _ask(self, question: Callable[[Probes], T | None]) -> T | None:
        return next(filter(None, map(question, list(self.frameworks.values()))), None)

    def open_run(self, log: RunLog, tracker: Tracker) -> None:
        self.subject = None
        log.age = partial(self.faults.guard, "summarising old steps", age)
        if log.pipelines is None:
            log.pipelines = self.faults.guard(
                "stage timing", self._ask, lambda each: each.input_probe(log.loader)
            )
        tickers = self._tickers[log] = []
        for recorder in self.recorders:
            recorder.add_run(log)
        log.sampling = Sampling(log.devices, log.unavailable, self.faults)
        for name, opener in self._openers.items():
            log.sampling.open(name, opener)
        if log.pipelines:
            tick = self._stage_tick(log, log.pipelines)
            tickers.append(Ticker("stages", tick, faults=self.faults))
        if isinstance(tracker, LoopTracker):
            tickers.append(Ticker("stacks", self._stack_tick(log, tracker), faults=self.faults))

    def close_run(self, log: RunLog) -> None:
        if not log.open:
            return
        log.open = False
        for ticker in self._tickers.pop(log, []):
            ticker.stop()
        sampling, log.sampling = log.sampling, None
        if sampling:
            sampling.stop()
        while log.on_close:
            log.on_close.pop()()
        if log.pipelines:
            log.pipelines.close()
        log.unavailable.update(self.faults.off)

    def _stage_tick(self, log: RunLog, pipelines: InputProbe) -> Callable[[], float]:
        pace, mark_pace = slowing(0.04, POLL_INTERVAL_S), slowing(0.1, MARK_INTERVAL_S)
        mark_due = wake_due = 0.0

        def tick() -> float:
            nonlocal mark_due, wake_due
            if wake_due:  # a thread that wakes late had to wait for the GIL
                log.gil_waits.append(min(perf_counter() - wake_due, sys.getswitchinterval()))
            self.faults.guard("stage timing", pipelines.poll)
            if perf_counter() >= mark_due:
                mark_due = perf_counter() + mark_pace()
                self.faults.guard("stage timing", log.mark_stages)
            pause_s = pace()
            wake_due = perf_counter() + pause_s
            return pause_s

        return tick

    def _stack_tick(self, log: RunLog, tracker: LoopTracker) -> Callable[[], float]:
        pace = slowing(0.011, STACK_INTERVAL_S)
        thread, watch = threading.get_ident(), self.watch()

        def sample(weight: float) -> None:
            frame = sys._current_frames().get(thread)
            if frame is not None and len(log.samples) < 2 * MOST_NUMBERS:
                found = activity(frame, {code for site in list(tracker.sites) for code, _ in site})
                if found:
                    log.samples.fromlist([perf_counter(), log.owner(*found), weight])

        def tick() -> float:
            interval = pace()
            if log.calls and not (watch.busy or tracker.working):
                self.faults.guard("stack sampling", sample, interval)
            return interval

        return tick
