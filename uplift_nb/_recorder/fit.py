"""Follows one call of Keras's `fit`, which announces its own steps."""

from collections.abc import Callable

from uplift_nb._recorder.log import Feed, RunLog
from uplift_nb._recorder.tracker import Cycle, RunHost, Tracker


class FitTracker(Tracker):
    def __init__(self, hub: RunHost, count_examples: Callable[[], float | None]) -> None:
        super().__init__(hub)
        self.validating_since: float | None = None
        self._count_examples = count_examples
        self._epoch_length: int | None = None
        self._epoch_first_row = 0
        self._feed_first_batch = 0
        self._in_graph = False
        self._unopened_since: float | None = None

    def begin(self, log: RunLog, epoch_length: int | None) -> None:
        self._epoch_length = epoch_length
        self._open(log)

    def step_began(self, batch: int, start: float, end: float) -> None:
        """`start` to `end` is the time that the step's opening callbacks took."""
        self.cycle = cycle = Cycle(start)
        cycle.work_start = end
        if self.log and self.log.batches_per_call > 1:
            left = self._epoch_length - batch if self._epoch_length else self.log.batches_per_call
            cycle.batches = max(1, min(self.log.batches_per_call, left))

    def fetching(self, feed: Feed, *, in_graph: bool) -> None:
        if self.cycle and self.log:
            self._attach(self.log, feed, self.log.batches, in_graph=in_graph)

    def fetched(self, feed: Feed, start: float, end: float, examples: float | None) -> None:
        cycle = self.cycle
        if cycle and self.log and examples is not None:
            cycle.add_fetch(start, end, examples if examples > 0 else 0.0)
            self._unopened_since = end
            if not cycle.feeds:
                cycle.feeds = (feed,)
                if cycle.feeds != self.feeds:
                    self._follow(self.log, cycle)

    def unwrapped(self, start: float, examples: float) -> None:
        if self.cycle and self._unopened_since:
            self.cycle.add_fetch(self._unopened_since, start, examples)
            self._unopened_since = None

    def called(
        self, key: int, level: int, start: float, end: float, feed: Feed | None, graph_start: float
    ) -> None:
        if feed and self.cycle and self.log:
            self._in_graph = True
            self.cycle.graph = (graph_start, end)
            self.cycle.feeds = (feed,)
            size = self.log.batch_size if self.log.batch_size > 0 else feed.batch_size
            self.cycle.examples = size * self.cycle.batches
            if feed not in self.feeds:
                self._feed_first_batch = self.log.batches
            self._follow(self.log, self.cycle)

    def step_launched(self) -> None:
        """Only needed where nothing on this thread waits for the step's result."""
        if self._completions and self.log:
            self._launched(self.log)

    def step_ended(self, result_at: float, end: float) -> None:
        cycle, self.cycle = self.cycle, None
        if cycle and self.log:
            if cycle.fetch_end:
                cycle.work_start = cycle.fetch_end = cycle.work_start + cycle.fetch_s
            cycle.work_end = result_at
            cycle.work_s = result_at - cycle.work_start
            cycle.examples = cycle.examples or Cycle.examples
            self._commit(self.log, cycle, end)

    def steps_ended(self) -> None:
        """The epoch's training is over. Its iterator and metrics are still there, but not long."""
        self.cycle = None  # an epoch of unknown length ends with a step that finds no batch
        log = self.log
        if not log or self._epoch_first_row == log.calls:
            return
        if self._in_graph and self.feeds:
            if log.pipelines:
                self.hub.faults.guard("stage timing", log.pipelines.poll)
            taken = self.feeds[0].taken() if log.batches_per_call > 1 else None
            surplus = 0 if taken is None else log.batches - self._feed_first_batch - taken
            log.correct_epoch(self._epoch_first_row, surplus, self._count_examples())
        self._epoch_first_row = log.calls

    def epoch_ended(self, end: float) -> None:
        self.epoch += 1
        if self.log:
            self.log.extend_last(end)

    def validation_ended(self, end: float) -> None:
        if self.log and self.validating_since:
            self.log.validations.fromlist([self.validating_since, end])
            self.log.extend_last(end)
        self.validating_since = None

    def finish(self, error: BaseException | None) -> None:
        if self._in_graph and self.log and self.log.pipelines:
            self.hub.faults.guard("stage timing", self.log.pipelines.poll)
        self._close(error)

    def abandon(self, log: RunLog) -> None:
        """After a fault in `finish`, so that nothing goes on sampling."""
        if self._completions:
            self._completions.stop(drain=False)
        self.hub.close_run(log)
