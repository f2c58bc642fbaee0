"""Finds the steps of a custom loop.

A cycle begins with a fetch and lasts until the next. It is a step if it computes gradients; a run
begins with the first cycle that updates a trainable variable. Other cycles are validation while a
run is open, and are forgotten otherwise. A loop with no fetch is cut where its step is called
again, or at the user's `step()` marks.
"""

from uplift_nb._core.source import Source, Stack, innermost, user_stack
from uplift_nb._recorder.log import Feed, RunLog
from uplift_nb._recorder.tracker import FORWARD, GRADIENT, UPDATE, Cycle, RunHost, Tracker

# Fetches from two iterators that follow each other this closely belong together, as with `zip`.
ZIPPED_S = 1e-3
# A GAN's critic may train several times on a batch. Beyond this, the batch is not what loops.
MOST_CALLS_PER_BATCH = 10
# After a pause this long, the next step may belong to another loop.
PAUSE_S = 0.05
# Until a run has this many steps, a step from another line is taken for part of the same loop.
YOUNG_RUN_STEPS = 4


class _LoopCycle(Cycle):
    calls: tuple[int, ...] = ()
    marked_examples: float | None = None
    created: tuple[float, float] | None = None  # when its iterator was made, if just before


class LoopTracker(Tracker):
    cycle: _LoopCycle | None

    def __init__(self, hub: RunHost) -> None:
        super().__init__(hub)
        self.sites: set[Stack] = set()
        self._last_work_end = 0.0
        self._newest_feed = -1
        self._created: tuple[float, float] | None = None
        self._eager_since: float | None = None
        self._mark: tuple[float, float] | None = None  # its start, and the fetch time before it
        self._marks_are_opaque = True
        self._batches_per_call = (-1, 1)  # for the iterator with this serial

    @property
    def working(self) -> bool:
        return bool(self._eager_since or (self._mark and self._marks_are_opaque))

    def iterator_created(self, start: float, end: float) -> None:
        if self.cycle and self.cycle.level and not self._mark:
            self._end_cycle(start)
        just_before = self._created and start - self._created[1] < ZIPPED_S
        self._created = (self._created[0] if self._created and just_before else start, end)

    def fetching(self, feed: Feed, *, in_graph: bool) -> None:
        # Whether a graph fetches, and how many batches came before, is only known after its call.
        if self.log and not in_graph and feed.site in self.sites:
            self._attach(self.log, feed, self.log.batches, in_graph=False)

    def fetched(self, feed: Feed, start: float, end: float, examples: float | None) -> None:
        if examples is None:
            if not self._mark:
                self._end_cycle(start)
            return
        cycle = self._cycle_for(feed, start)
        cycle.add_fetch(start, end, examples if feed is cycle.feeds[0] else None)

    def unwrapped(self, start: float, examples: float) -> None:
        if self.cycle and self.cycle.fetch_end and not self.cycle.work_end:
            self.cycle.add_fetch(self.cycle.fetch_end, start, examples)

    def called(
        self, key: int, level: int, start: float, end: float, feed: Feed | None, graph_start: float
    ) -> None:
        cycle = self.cycle
        if feed:
            cycle = self._cycle_for(feed, start)
            cycle.graph = (graph_start, end)
            if self._batches_per_call[0] != feed.serial:
                self._batches_per_call = (feed.serial, feed.taken() or 1)
            cycle.batches = self._batches_per_call[1]
            cycle.examples = feed.batch_size * cycle.batches
        elif level == FORWARD and (cycle is None or cycle.level == UPDATE):
            return  # a summary or a metric: work between steps
        elif cycle is None or (level and not self._mark and self._calls_again(cycle, key)):
            self._end_cycle(start)
            cycle = self.cycle = _LoopCycle(start)
        if level:
            cycle.calls += (key,)
        self._work(cycle, level, start, end)

    def tape_opened(self, time: float) -> None:
        cycle = self.cycle
        if cycle is None or (cycle.level == UPDATE and not cycle.feeds and not self._mark):
            self._end_cycle(time)
            self.cycle = _LoopCycle(time)
        self._eager_since = self._eager_since or time

    def eager_work(self, level: int, start: float, end: float) -> None:
        # An update with no gradient before it only sets weights.
        if self.cycle and (level == GRADIENT or self.cycle.level):
            self._work(self.cycle, level, start, end)
            self._eager_since = end if level == GRADIENT else None

    def mark_began(self, time: float, examples: int | None) -> bool:
        if self._mark:
            return False
        if self.cycle is None or self.cycle.level:
            self._end_cycle(time)
            self.cycle = _LoopCycle(time)
        self.cycle.marked_examples = examples
        self._mark = (time, self.cycle.fetch_s if self.cycle.fetch_end else 0.0)
        return True

    def mark_ended(self, time: float, failed: bool) -> None:
        mark, cycle, self._mark = self._mark, self.cycle, None
        if not mark or not cycle:
            return
        self._marks_are_opaque = not cycle.level
        if failed and self._marks_are_opaque:
            self.cycle = None
        elif self._marks_are_opaque:
            fetch_inside_s = cycle.fetch_s - mark[1] if cycle.fetch_end else 0.0
            start = mark[0] + fetch_inside_s
            cycle.fetch_end = min(cycle.fetch_end, start)
            cycle.work_s = cycle.work_end = 0.0
            self._eager_since = None
            self._work(cycle, UPDATE, start, time)
        elif cycle.level != UPDATE:
            self._work(cycle, UPDATE, cycle.work_end, cycle.work_end)

    def close(self, error: BaseException | None = None) -> None:
        began = self.cycle.feeds if self.cycle else ()
        try:
            if self.cycle:
                self._end_cycle(max(self.cycle.work_end, self.cycle.fetch_end))
            if began and self.log is None and self.hub.read_out_of_memory(error, False):
                self._open(RunLog("loop", innermost(began[0].site)))  # its first step failed
        finally:
            self.cycle = self._mark = self._created = self._eager_since = None
            self._close(error)

    @staticmethod
    def _calls_again(cycle: _LoopCycle, key: int) -> bool:
        return cycle.calls.count(key) >= (MOST_CALLS_PER_BATCH if cycle.feeds else 1)

    def _cycle_for(self, feed: Feed, start: float) -> _LoopCycle:
        cycle = self.cycle
        if cycle is None or not (
            self._mark or (not cycle.level and self._continues(cycle, feed, start))
        ):
            self._end_cycle(start)
            cycle = self.cycle = _LoopCycle(start)
            cycle.created, self._created = self._created, None
        if feed not in cycle.feeds:
            cycle.feeds += (feed,)
        return cycle

    def _continues(self, cycle: _LoopCycle, feed: Feed, start: float) -> bool:
        """Whether this fetch is a further one for the same step."""
        if not cycle.feeds or cycle.graph:
            return False
        if feed in self.feeds and cycle.feeds[0] in self.feeds:
            return True
        return feed not in cycle.feeds and start - cycle.fetch_end < ZIPPED_S

    def _work(self, cycle: _LoopCycle, level: int, start: float, end: float) -> None:
        if self._eager_since:
            start, self._eager_since = self._eager_since, end
        if not cycle.work_end:
            cycle.work_start = start
        cycle.work_s += end - start
        cycle.work_end = end
        if level > cycle.level:
            cycle.level = level
            goes_on = cycle.feeds and cycle.feeds == self.feeds and not cycle.created
            if level == UPDATE and not goes_on:
                self._place(cycle)
        if level and self._completions and self.log:
            self._launched(self.log)

    def _place(self, cycle: _LoopCycle) -> None:
        """Puts a training cycle in the open run, or in a new one if it is from another loop."""
        log = self.log
        feed = cycle.feeds[0] if cycle.feeds else None
        paused = cycle.start - self._last_work_end > PAUSE_S
        young = log is not None and log.calls < YOUNG_RUN_STEPS
        is_new = feed is not None and feed.serial > self._newest_feed
        if log is None or is_new or (feed is None and (paused or young)):
            site = feed.site if feed else user_stack()
            if log is None or (site not in self.sites and (paused or not young)):
                self._close()
                self.sites = set()
                log = RunLog("loop", innermost(site))
                log.step_source = Source()
                log.batches_per_call = cycle.batches
                self._open(log)
            elif feed:
                self.epoch += 1
            self.sites.add(site)
        if feed:
            self._newest_feed = max(self._newest_feed, feed.serial)
        if cycle.created and log.calls:
            owner = log.owner("restart", log.source)
            log.charges.fromlist([cycle.created[0], owner, cycle.created[1] - cycle.created[0]])
        self._follow(log, cycle)

    def _end_cycle(self, end: float) -> None:
        cycle, log = self.cycle, self.log
        self.cycle = self._eager_since = None
        if not cycle or not log:
            return
        ours = not cycle.feeds or cycle.feeds[0] in self.feeds
        if cycle.level == UPDATE or (cycle.level and ours):
            if cycle.marked_examples is not None:
                cycle.examples = cycle.marked_examples
            self._last_work_end = cycle.work_end
            self._commit(log, cycle, end)
        elif not ours:
            start = cycle.created[0] if cycle.created else cycle.start
            log.validation_steps += cycle.batches
            if log.validations and start <= log.validations[-1]:
                log.validations[-1] = end
            else:
                log.validations.fromlist([start, end])
