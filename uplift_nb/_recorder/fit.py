"""Finds the steps of a `fit`, which announces them itself."""

from collections.abc import Sequence
from math import nan

from uplift_nb._recorder.events import (
    Call,
    EpochEnded,
    Event,
    Fetch,
    FirstUse,
    HostTime,
    StepBegan,
    StepEnded,
    StepsEnded,
    Unwrap,
)
from uplift_nb._recorder.log import WIDTH
from uplift_nb._recorder.tracker import NO_GRAPH_FETCH, Cycle, Follow, Tracker


class FitTracker(Tracker):
    def __init__(
        self,
        epoch_length: int | None = None,
        batches_per_call: int = 1,
        batch_size: float = nan,
        *,
        has_own_loader: bool = False,
    ) -> None:
        """With `has_own_loader`, an iterator's fetch is only a part of one that has no feed."""
        super().__init__()
        self.is_open = True
        self.fetches_in_graph = False
        self._epoch_length = epoch_length
        self._batches_per_call = batches_per_call
        self._batch_size = batch_size
        self._has_own_loader = has_own_loader

    def take(self, event: Event) -> None:
        cycle = self.cycle
        match event:
            case Fetch() if event.examples is not None and (cycle or event.feed in self.feeds):
                # Where no callback comes before it, a step need not be announced.
                cycle = cycle or self._begin_step(event.start, event.start, 0)
                self._add_fetch(cycle, event, event.examples)
            case Unwrap() if cycle and cycle.fetch_end:
                cycle.add_fetch(cycle.fetch_end, event.time, event.examples)
            case StepEnded() if cycle:
                self._end_step(cycle, event)
            case StepBegan():
                self._begin_step(event.start, event.end, event.batch)
            case Call() if cycle and event.fetch:
                self.fetches_in_graph, feed = True, event.fetch.feed
                cycle.graph_fetch, cycle.graph_end, cycle.feeds = event.fetch, event.end, (feed,)
                size = self._batch_size if self._batch_size > 0 else feed.batch_size
                cycle.examples = size * cycle.batches
                self._follow(cycle)
            case FirstUse() if cycle:
                self.updates.append(Follow(event.feed, event.in_graph))
            case StepsEnded():
                self.cycle = None  # an epoch of unknown length ends with a step that finds no batch
                self.updates.append(event)
            case EpochEnded():
                self.epoch += 1
                self.updates.append(event)
            case HostTime():
                self.updates.append(event)
            case _:
                super().take(event)

    def take_plain_steps(self, events: Sequence[Event], first: int) -> int:
        if self.cycle or len(self.feeds) != 1 or self._batches_per_call > 1 or self._has_own_loader:
            return first
        feed, epoch, values = self.feeds[0], self.epoch, list[float]()
        for position in range(first, len(events) - 1, 2):
            fetch, ended = events[position], events[position + 1]
            if type(fetch) is not Fetch or type(ended) is not StepEnded:
                break
            if fetch.feed is not feed or fetch.overhead_s or (examples := fetch.examples) is None:
                break
            start, fed, done = fetch.start, fetch.end, ended.result_at
            values += start, ended.end, fed - start, fed, fed, done, done - fed
            values += examples if examples > 0 else nan, 1, epoch, nan, ended.returned_at
            values += NO_GRAPH_FETCH
        self._commit_plain(values)
        return first + len(values) // WIDTH * 2

    def _begin_step(self, start: float, work_start: float, batch: int) -> Cycle:
        self.cycle = cycle = Cycle(start)
        cycle.work_start = work_start
        if (most := self._batches_per_call) > 1:
            left = self._epoch_length - batch if self._epoch_length else most
            cycle.batches = max(1, min(most, left))
        return cycle

    def _add_fetch(self, cycle: Cycle, event: Fetch, examples: float) -> None:
        if not (event.feed and self._has_own_loader):
            cycle.add_fetch(event.start, event.end, examples if examples > 0 else 0.0)
            cycle.work_in_fetch_s += event.overhead_s
        if event.feed and not cycle.feeds:
            cycle.feeds = (event.feed,)
            if cycle.feeds != self.feeds:
                self._follow(cycle)

    def _end_step(self, cycle: Cycle, event: StepEnded) -> None:
        self.cycle = None
        if cycle.fetch_end:
            cycle.work_start = cycle.fetch_end = cycle.work_start + cycle.fetch_s
        cycle.work_end, cycle.last_launch = event.result_at, event.returned_at
        cycle.work_s = cycle.work_end - cycle.work_start
        cycle.examples = cycle.examples or nan
        self._commit(cycle, event.end)
