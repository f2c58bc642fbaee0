"""What `fit` and custom loops share: collecting one step's timestamps, and logging them."""

from collections.abc import Callable
from dataclasses import replace
from math import nan
from time import perf_counter
from typing import Protocol

from uplift_nb._core.hardware import OutOfMemory
from uplift_nb._recorder.completion import Completions
from uplift_nb._recorder.faults import Faults
from uplift_nb._recorder.log import Feed, RunLog
from uplift_nb._recorder.probes import AsyncDevice, Site
from uplift_nb._recorder.sampling import Sampler

# How far a piece of work goes toward training.
FORWARD, GRADIENT, UPDATE = range(3)
# Closing an iterator usually takes a few milliseconds, which are plain host time.
SHORTEST_CLOSING_S = 0.02
ALLOCATOR_BUDGET = 0.001


class Cycle:
    """The step in progress."""

    # The defaults live on the class so that starting a step costs next to nothing.
    fetch_s = nan
    fetch_end = 0.0
    work_start = 0.0
    work_end = 0.0
    work_s = 0.0
    examples = nan
    batches = 1
    level = FORWARD
    feeds: tuple[Feed, ...] = ()
    graph: tuple[float, float] | None = None  # the span of a graph that fetches by itself
    model_s = 0.0
    sync_s = nan
    hides_sync = False  # it has a collective that was not timed, so `sync_s` is only a part
    # What counts as work, though it passed during a fetch, or outside both fetch and work.
    work_in_fetch_s = 0.0
    work_in_host_s = 0.0

    def __init__(self, start: float) -> None:
        self.start = start

    def add_fetch(self, start: float, end: float, examples: float | None) -> None:
        self.fetch_s = end - start + (self.fetch_s if self.fetch_end else 0.0)
        self.fetch_end = end
        if examples is not None:
            self.examples = self.examples + examples if self.examples > 0 else examples

    def add_sync(self, seconds: float, *, is_host: bool) -> None:
        """Time in collectives is compute wherever it passes, and never this worker's own wait."""
        self.sync_s = self.sync_s + seconds if self.sync_s > 0 else seconds
        if is_host:
            self.work_in_host_s += seconds


class RunHost(Protocol):
    """What a tracker needs of the hub."""

    faults: Faults
    heartbeat: Callable[[], None] | None

    def open_run(self, log: RunLog, tracker: "Tracker") -> None: ...
    def close_run(self, log: RunLog) -> None: ...
    def async_device(self) -> AsyncDevice | None: ...
    def usual_site(self) -> Site | None: ...
    def read_out_of_memory(
        self, error: BaseException | None, on_cpu: bool
    ) -> OutOfMemory | None: ...


class Tracker:
    """Receives one thread's events from the hooks. Times are `perf_counter` readings."""

    def __init__(self, hub: RunHost) -> None:
        self.hub = hub
        self.log: RunLog | None = None
        self.cycle: Cycle | None = None
        self.epoch = 0
        self.feeds: tuple[Feed, ...] = ()  # those of the latest step
        self.is_unlocated = False  # a run is open, and nobody has looked where its model is
        self._site: Site | None = None
        self._completions: Completions | None = None
        self._python_clock = 0.0

    @property
    def working(self) -> bool:
        """Whether the thread is inside the step itself."""
        return self.cycle is not None

    def fetching(self, feed: Feed, *, in_graph: bool) -> None:
        """An iterator is about to be used for the first time.

        Stages that run out while they fill a buffer for the first batch can only be timed now.
        """

    def fetched(self, feed: Feed, start: float, end: float, examples: float | None) -> None:
        """`examples` is None if the iterator had run out."""

    def unwrapped(self, start: float, examples: float) -> None:
        """An optional batch was opened, which ends its fetch."""

    def called(
        self, key: int, level: int, start: float, end: float, feed: Feed | None, graph_start: float
    ) -> None:
        """A graph function ran. `feed` is an iterator that it was given to fetch from."""

    def iterator_created(self, start: float, end: float) -> None: ...
    def tape_opened(self, time: float) -> None: ...
    def eager_work(self, level: int, start: float, end: float) -> None: ...

    def iterator_closed(self, start: float, end: float) -> None:
        if self.log and not self.working and end - start >= SHORTEST_CLOSING_S:
            self.log.closings.fromlist([start, end])

    def locate(self, find: Callable[[], Site | None]) -> None:
        self.is_unlocated = False
        self._site = site = self.hub.faults.guard("placement", find)
        if site and self.log and self.log.sampling:
            self.log.placement = site.placement
            if site.allocators:
                sampler = Sampler(
                    "allocator sampling", site.allocators, ALLOCATOR_BUDGET, overdraws=True
                )
                self.log.sampling.poll(sampler)

    def site(self) -> Site | None:
        """Where the model is, for a run that failed before anything showed it."""
        return self.hub.usual_site()

    def _async_device(self) -> AsyncDevice | None:
        return self.hub.async_device()

    def _open(self, log: RunLog) -> None:
        self.log = log
        self.is_unlocated, self._site = True, None
        self.epoch = 0
        self.feeds = ()
        self._python_clock = 0.0
        self.hub.open_run(log, self)
        device = self._async_device()
        self._completions = Completions(log, device, self.hub.faults) if device else None

    def _follow(self, log: RunLog, cycle: Cycle) -> None:
        for feed in cycle.feeds:
            if feed not in self.feeds:
                self._attach(log, feed, log.batches, in_graph=cycle.graph is not None)
        self.feeds = cycle.feeds

    def _attach(self, log: RunLog, feed: Feed, fetches: int, *, in_graph: bool) -> None:
        if log.pipelines:
            self.hub.faults.guard("stage timing", log.pipelines.attach, feed, fetches, in_graph)

    def _launched(self, log: RunLog) -> None:
        if self._completions:
            self.hub.faults.guard("device timing", self._completions.launched, log.calls)

    def _commit(self, log: RunLog, cycle: Cycle, end: float) -> None:
        in_graph: tuple[float, ...] = (nan, nan, nan, nan, nan, nan)
        if cycle.graph:
            clock = log.pipelines.python_clock() if log.pipelines else 0.0
            in_graph = (
                cycle.feeds[0].serial,
                *cycle.graph,
                log.batches,
                clock - self._python_clock,
                cycle.model_s,
            )
            self._python_clock = clock
        before_s, after_s = cycle.work_in_fetch_s, cycle.work_in_host_s
        log.append(
            [
                cycle.start,
                end,
                cycle.fetch_s - before_s,
                cycle.fetch_end - before_s,
                cycle.work_start - before_s,
                cycle.work_end + after_s,
                cycle.work_s + before_s + after_s,
                cycle.examples,
                cycle.batches,
                self.epoch,
                nan if cycle.hides_sync else cycle.sync_s,
                *in_graph,
            ]
        )
        if self.hub.heartbeat:
            self.hub.heartbeat()

    def _close(self, error: BaseException | None = None) -> None:
        if self.is_unlocated and self.hub.read_out_of_memory(error, False):
            self.locate(self.site)
        log, self.log, self.feeds, self.is_unlocated = self.log, None, (), False
        if log:
            log.ended_by = None if error is None else type(error).__name__
            self.hub.close_run(log)
            if error and self.hub.read_out_of_memory(error, False):
                self.hub.faults.guard(
                    "reading the error", self._ran_out_of_memory, log, error, log.batches
                )
        completions, self._completions = self._completions, None
        if completions:
            completions.stop(drain=error is None)

    def _ran_out_of_memory(self, log: RunLog, error: BaseException, steps: int) -> None:
        on_cpu = log.placement is not None and log.placement.kind == "cpu"
        found = self.hub.read_out_of_memory(error, on_cpu)
        log.out_of_memory = found and replace(found, steps=steps)
        if self._site and self._site.allocators:
            log.devices.add(perf_counter(), 0.0, self._site.allocators())  # for their peaks
