"""Turns a thread's events into steps. Nothing here reads a clock or touches a run."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import isnan, nan
from typing import TypeVar

from uplift_nb._core.source import Stack
from uplift_nb._recorder.events import (
    FORWARD,
    Batches,
    Caller,
    Collective,
    Compiled,
    EpochEnded,
    Event,
    Feed,
    GraphFetch,
    HostTime,
    IteratorClosed,
    ModelCalled,
    StepsEnded,
)
from uplift_nb._recorder.log import WIDTH

# Closing an iterator usually takes a few milliseconds, which are plain host time.
SHORTEST_CLOSING_S = 0.02
NO_GRAPH_FETCH = (nan,) * 6


@dataclass(slots=True)
class LoopBegan:
    """A new run begins, which ends the one before."""

    site: Stack
    batches_per_call: int = 1


@dataclass(slots=True)
class Follow:
    """The run takes its next batches from this iterator."""

    feed: Feed
    in_graph: bool


Row = list[float]  # one call of the step in the columns of `log.Rows`, or several end to end


@dataclass(slots=True)
class Validated:
    """A loop took a batch of other data, and computed no gradient."""

    start: float  # of that batch, or of making its iterator
    row: Row
    feed: Feed
    in_graph: bool


# What a run has to take in. Some events pass through as they are.
Update = (
    Row
    | LoopBegan
    | Follow
    | Caller
    | HostTime
    | ModelCalled
    | Compiled
    | IteratorClosed
    | StepsEnded
    | Validated
    | EpochEnded
)


class Cycle:
    """The step in progress."""

    # The defaults live on the class, so that starting a step costs next to nothing.
    fetch_s = nan
    fetch_end = 0.0
    work_start = 0.0
    work_end = 0.0
    work_s = 0.0
    last_launch = nan
    examples = nan
    batches = 1
    counted_batches = 0
    level = FORWARD
    feeds: tuple[Feed, ...] = ()
    graph_fetch: GraphFetch | None = None
    graph_end = nan
    sync_s = nan
    hides_sync = False  # it has a collective that was not timed, so `sync_s` is only a part
    # What counts as work, though it passed during a fetch, or outside both fetch and work.
    work_in_fetch_s = 0.0
    work_in_host_s = 0.0
    # The rest is for loops.
    calls: tuple[int, ...] = ()
    marked_examples: float | None = None
    created: tuple[float, float] | None = None  # when its iterator was made, if just before

    def __init__(self, start: float) -> None:
        self.start = start

    def add_fetch(self, start: float, end: float, examples: float | None) -> None:
        self.fetch_s = end - start + (self.fetch_s if self.fetch_end else 0.0)
        self.fetch_end = end
        if examples is not None:
            self.examples = self.examples + examples if self.examples > 0 else examples


class Tracker:
    """All that has to be remembered between two events. A subclass finds where steps begin."""

    def __init__(self) -> None:
        self.is_open = False  # a run is going on
        self.calls = 0  # of the step, in that run
        self.epoch = 0
        self.cycle: Cycle | None = None
        self.feeds: tuple[Feed, ...] = ()  # those of the latest step
        self.updates: list[Update] = []
        self._python_clock = 0.0

    @property
    def is_in_step(self) -> bool:
        """Whether the thread is inside the step itself."""
        return self.cycle is not None

    def take(self, event: Event) -> None:
        """The events that mean the same in any run."""
        cycle = self.cycle
        match event:
            case Batches() if cycle:
                cycle.batches = cycle.counted_batches = cycle.counted_batches + event.count
                cycle.examples = (
                    event.examples + (cycle.examples if cycle.examples > 0 else 0) or nan
                )
            case Collective() if cycle:
                self._add_collective(cycle, event)
            case ModelCalled():
                self.updates.append(event)
            case Compiled() if self.is_open:
                self.updates.append(event)
            case IteratorClosed() if self.is_open and not self.is_in_step:
                if event.end - event.start >= SHORTEST_CLOSING_S:
                    self.updates.append(event)

    def take_plain_steps(self, events: Sequence[Event], first: int) -> int:
        """Does what `take` would for a stretch of plain steps, in a fifth of the time.

        A plain step is one fetch from Python, if any, and one call. It gives the position of the
        first event that it has left to `take`.
        """
        return first

    def _commit_plain(self, values: list[float]) -> None:
        if values:
            self.calls += len(values) // WIDTH
            self.updates.append(values)

    def _add_collective(self, cycle: Cycle, event: Collective) -> None:
        """Time in collectives is compute wherever it passes, and never this worker's own wait."""
        if isnan(event.seconds):
            cycle.hides_sync = True
            return
        cycle.sync_s = event.seconds + (cycle.sync_s if cycle.sync_s > 0 else 0.0)
        is_in_work = self.is_in_step or cycle.work_end == event.call_end
        if not (event.in_fetch or is_in_work):
            cycle.work_in_host_s += event.seconds

    def _follow(self, cycle: Cycle) -> None:
        new = [feed for feed in cycle.feeds if feed not in self.feeds]
        self.updates += [Follow(feed, cycle.graph_fetch is not None) for feed in new]
        self.feeds = cycle.feeds

    def _commit(self, cycle: Cycle, end: float) -> None:
        self.calls += 1
        self.updates.append(self._make_row(cycle, end))

    def _make_row(self, cycle: Cycle, end: float) -> Row:
        in_graph: tuple[float, ...] = NO_GRAPH_FETCH
        if fetch := cycle.graph_fetch:
            python_s, self._python_clock = (
                fetch.python_clock - self._python_clock,
                fetch.python_clock,
            )
            in_graph = (
                fetch.feed.serial,
                fetch.start,
                cycle.graph_end,
                nan,
                python_s,
                fetch.model_s,
            )
        before_s, after_s = cycle.work_in_fetch_s, cycle.work_in_host_s
        return [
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
            cycle.last_launch,
            *in_graph,
        ]


T = TypeVar("T", bound=Tracker)
Part = TypeVar("Part", bound=Tracker | Cycle)


def _copy(original: Part) -> Part:
    """`copy.copy` takes several times as long, and a young run does this for every event."""
    twin = object.__new__(type(original))
    vars(twin).update(vars(original))
    return twin


def build_steps(before: T, events: Sequence[Event]) -> tuple[T, list[Update]]:
    """A pure function: gives the state after these events, and what they add to the run."""
    after = _copy(before)
    after.cycle, after.updates = before.cycle and _copy(before.cycle), []
    position = 0
    while (position := after.take_plain_steps(events, position)) < len(events):
        after.take(events[position])
        position += 1
    return after, after.updates
