"""Cuts the events of a custom loop into cycles.

A cycle begins with a fetch and lasts until the next. A loop with no fetch is cut where its step is
called again, or at the user's `step()` marks.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import nan

from uplift_nb._recorder.events import (
    FORWARD,
    GRADIENT,
    UPDATE,
    Call,
    Caller,
    Compiled,
    Continued,
    EagerBegan,
    EagerWork,
    Evaluated,
    Event,
    Feed,
    Fetch,
    FirstUse,
    HelperCall,
    HostTime,
    IteratorCreated,
    LoopEnded,
    MarkBegan,
    MarkEnded,
    Unwrap,
)
from uplift_nb._recorder.log import END, WIDTH, WORK_END
from uplift_nb._recorder.loop_cycles import (
    MOST_HELD,
    PAUSE_S,
    YOUNG_RUN_STEPS,
    CycleSorter,
    LoopCycle,
    Repeat,
)
from uplift_nb._recorder.tracker import NO_GRAPH_FETCH, Follow, LoopBegan

# Fetches from two iterators that follow each other this closely belong together, as with `zip`.
ZIPPED_S = 1e-3
# A GAN's critic may train several times on a batch. Beyond this, the batch is not what loops.
MOST_CALLS_PER_BATCH = 10
# Before its update, a batch may be split into this many parts, each with a backward pass.
MOST_CHUNKS = 1024


class LoopTracker(CycleSorter):
    def __init__(self) -> None:
        super().__init__()
        self._created: tuple[float, float] | None = None
        self.has_marks = False
        self._mark: tuple[float, float] | None = None  # its start, and the fetch time before it
        self.marks_are_opaque = True  # no work has been seen inside them

    @property
    def is_in_step(self) -> bool:
        return bool(self._eager_since or (self._mark and self.marks_are_opaque))

    def take(self, event: Event) -> None:
        cycle = self.cycle
        match event:
            case Fetch():
                self._add_fetch(event)
            case Call():
                self._add_call(event)
            case Continued() if cycle and cycle.level:
                self._add_work(cycle, FORWARD, event.start, event.end)
                cycle.last_launch = event.end
            case Evaluated():
                self._add_evaluation(event)
            case HelperCall():
                self._add_helper_call(event)
            case Compiled() if (call := self._evaluated) and event.compile.time_s <= call.end:
                self._evaluated = replace(call, compile=call.compile or event.compile)
            case Compiled() if cycle and not self._is_known_to_train(cycle):
                cycle.compiles = (*cycle.compiles, event)[-MOST_HELD:]
            case EagerWork() if cycle and self._trains(cycle, event):
                self._add_work(cycle, event.level, event.start, event.end)
                self._eager_since = event.end if event.level == GRADIENT else None
                cycle.has_gradient = True
            case EagerBegan():
                if cycle is None or (cycle.level == UPDATE and not cycle.feeds and not self._mark):
                    self._next_cycle(event.time)
                self._eager_since = self._eager_since or event.time
            case MarkBegan():
                self._begin_mark(event)
            case MarkEnded():
                self._end_mark(event)
            case Unwrap() if cycle and cycle.fetch_end and not cycle.work_end:
                cycle.add_fetch(cycle.fetch_end, event.time, event.examples)
            case Caller():
                self._caller, self._is_told = event.stack, event.stack in self._told
            case IteratorCreated():
                self._note_iterator(event)
            case FirstUse() if self.is_open and event.feed.site in self.sites:
                # Whether a graph fetches, and how many batches, is only known after its call.
                if not event.in_graph:
                    self.updates.append(Follow(event.feed, in_graph=False))
            case HostTime() if self.is_open and not self.is_in_step:
                self.updates.append(event)
            case LoopEnded():
                self._end_cycle(max(cycle.work_end, cycle.fetch_end) if cycle else 0.0)
                if event.is_out_of_memory and not self.is_open and cycle:
                    self._begin_failed_run(cycle)
            case _:
                super().take(event)

    def take_plain_steps(self, events: Sequence[Event], first: int) -> int:
        """A step lasts until the next begins, so the last of them is left to `take`."""
        cycle, feeds = self.cycle, self.feeds
        if not (cycle and cycle.level == UPDATE and cycle.feeds == feeds and self.is_open):
            return first
        if self._mark or self._held or self._created or self._evaluated or len(feeds) > 1:
            return first
        if not (feeds or (self._is_told and self.calls >= YOUNG_RUN_STEPS)):
            return first
        length, epoch, values = len(feeds) + 1, self.epoch, list[float]()
        keys, done = cycle.calls, cycle.work_end
        for position in range(first, len(events) - length + 1, length):
            fetch, call = events[position], events[position + length - 1]
            if type(call) is not Call or call.level != UPDATE or call.fetch:
                break
            if not feeds and call.key in keys and call.start - done <= PAUSE_S:
                start, fetch_s, fed, examples, keys = call.start, nan, 0.0, nan, (call.key,)
            elif type(fetch) is Fetch and fetch.feed is feeds[0] and not fetch.overhead_s:
                if fetch.examples is None:
                    break
                start, fed, examples = fetch.start, fetch.end, fetch.examples
                fetch_s = fed - start
            else:
                break
            if values:
                values[END - WIDTH] = start
            done = call.end
            values += start, nan, fetch_s, fed, call.start, done, done - call.start
            values += examples if examples > 0 else call.examples, 1, epoch, nan, done
            values += NO_GRAPH_FETCH
        if len(values) <= WIDTH:
            return first
        self._end_cycle(values[0])
        del values[-WIDTH:]
        self._last_work_end = values[WORK_END - WIDTH]
        self._commit_plain(values)
        return first + len(values) // WIDTH * length

    def _begin_failed_run(self, cycle: LoopCycle) -> None:
        if cycle.feeds or cycle.may_train:
            self.updates.append(LoopBegan(cycle.feeds[0].site if cycle.feeds else self._caller))

    def _note_iterator(self, event: IteratorCreated) -> None:
        if self.cycle and self.cycle.level and not self._mark:
            self._end_cycle(event.start)
        before = self._created
        is_zipped = before and event.start - before[1] < ZIPPED_S
        self._created = (before[0] if before and is_zipped else event.start, event.end)

    def _add_fetch(self, event: Fetch) -> None:
        if event.examples is None or event.feed is None:
            if not self._mark:
                self._end_cycle(event.start)
            return
        cycle = self._cycle_for(event.feed, event.start)
        is_first = event.feed is cycle.feeds[0]
        cycle.add_fetch(event.start, event.end, event.examples if is_first else None)
        cycle.work_in_fetch_s += event.overhead_s

    def _add_call(self, event: Call) -> None:
        cycle, level = self.cycle, event.level
        if fetch := event.fetch:
            cycle = self._cycle_for(fetch.feed, event.start)
            cycle.graph_fetch, cycle.graph_end, cycle.batches = fetch, event.end, fetch.batches
            cycle.examples = fetch.feed.batch_size * fetch.batches
        elif level == FORWARD and (cycle is None or cycle.level == UPDATE):
            if not event.may_train:
                return  # a summary or a metric: work between steps
            cycle = self._next_cycle(event.start)
        elif cycle is None or (level and not self._mark and self._begins_step(cycle, event)):
            if cycle and cycle.feeds:
                self._take_apart(cycle, event.key)
            cycle = self._next_cycle(event.start)
        elif cycle.level == UPDATE and event.key in cycle.calls and not self._mark:
            cycle.repeats += (Repeat(event.key, event.start, cycle.work_end, cycle.work_s),)
        if level:
            cycle.calls += (event.key,)
            cycle.has_gradient = level == GRADIENT
            if not cycle.examples > 0:
                cycle.examples = event.examples
        cycle.may_train |= event.may_train
        self._add_work(cycle, level, event.start, event.end)

    def _take_apart(self, cycle: LoopCycle, key: int) -> None:
        """Each call with that key has proved to be a step. The last is left as the cycle."""
        end, work_s, done_s, part = cycle.work_end, cycle.work_s, 0.0, cycle
        for repeat in (each for each in cycle.repeats if each.key == key):
            part.work_end = part.last_launch = repeat.worked_until
            part.work_s, done_s = repeat.worked_s - done_s, repeat.worked_s
            part = self._next_cycle(repeat.start)
            part.level, part.work_start = UPDATE, repeat.start
            part.work_end = part.last_launch = end
            part.work_s = work_s - done_s

    def _trains(self, cycle: LoopCycle, event: EagerWork) -> bool:
        """An update with no gradient to apply only sets weights, as of a target network."""
        is_applying = cycle.has_gradient or (cycle.level and self._eager_since)
        return event.level == GRADIENT or bool(is_applying)

    def _add_helper_call(self, event: HelperCall) -> None:
        cycle, start, end = self.cycle, event.start, event.end
        is_working = cycle and cycle.work_end and cycle.level != UPDATE
        if cycle and (self._mark or is_working or not self._is_known_to_train(cycle)):
            self._add_call(Call(start, end, FORWARD, 0))
        else:
            self.take(HostTime(start, end - start, event.kind, event.source))

    def _add_evaluation(self, event: Evaluated) -> None:
        cycle = self.cycle
        if cycle and (self._mark or (cycle.feeds and not cycle.level)):
            self._add_work(cycle, FORWARD, event.start, event.end)
            cycle.last_launch = event.end
            if event.compile:
                cycle.compiles += (Compiled(event.compile),)
        elif event.goes_on and self._evaluated:
            self._evaluated = replace(self._evaluated, end=event.end)
        elif self.is_open:
            is_first = self._evaluated is None
            self._end_evaluation(event.start)
            self._begins_pass = is_first
            self._end_cycle(cycle.work_end if cycle and cycle.work_end else event.start)
            self._evaluated = event

    def _begin_mark(self, event: MarkBegan) -> None:
        cycle = self.cycle
        if cycle is None or cycle.level:
            cycle = self._next_cycle(event.time)
        cycle.marked_examples = event.examples
        self._mark = (event.time, cycle.fetch_s if cycle.fetch_end else 0.0)

    def _end_mark(self, event: MarkEnded) -> None:
        mark, cycle, self._mark = self._mark, self.cycle, None
        if not mark or not cycle:
            return
        self.has_marks, self.marks_are_opaque = True, not cycle.level
        if event.has_failed and self.marks_are_opaque:
            self.cycle = None
        elif self.marks_are_opaque:
            fetch_inside_s = cycle.fetch_s - mark[1] if cycle.fetch_end else 0.0
            start = mark[0] + fetch_inside_s
            cycle.fetch_end = min(cycle.fetch_end, start)
            cycle.work_s = cycle.work_end = 0.0
            self._eager_since = None
            self._add_work(cycle, UPDATE, start, event.end)
        elif cycle.level != UPDATE:
            self._add_work(cycle, UPDATE, cycle.work_end, cycle.work_end)
        cycle.last_launch = event.end

    @staticmethod
    def _begins_step(cycle: LoopCycle, call: Call) -> bool:
        if cycle.feeds:
            most = MOST_CALLS_PER_BATCH if cycle.level == UPDATE else MOST_CHUNKS
            return cycle.calls.count(call.key) >= most
        is_another_loop = call.may_train and cycle.level and call.start - cycle.work_end > PAUSE_S
        return bool(call.key in cycle.calls or is_another_loop)

    def _next_cycle(self, start: float) -> LoopCycle:
        self._end_cycle(start)
        self.cycle = LoopCycle(start)
        return self.cycle

    def _cycle_for(self, feed: Feed, start: float) -> LoopCycle:
        cycle = self.cycle
        if cycle is None or not (self._mark or self._continues(cycle, feed, start)):
            cycle = self._next_cycle(start)
            cycle.created, self._created = self._created, None
        if feed not in cycle.feeds:
            cycle.feeds += (feed,)
        return cycle

    def _continues(self, cycle: LoopCycle, feed: Feed, start: float) -> bool:
        """Whether this fetch is a further one for the same step."""
        if cycle.may_train and cycle.level != UPDATE and feed not in cycle.feeds:
            return True  # the step has begun, and takes a batch from each loader in turn
        if cycle.level or not cycle.feeds or cycle.graph_fetch:
            return False
        if feed in self.feeds and cycle.feeds[0] in self.feeds:
            return True
        if feed in cycle.feeds and not cycle.work_end and start - cycle.fetch_end < PAUSE_S:
            # A trainer that accumulates gradients may fetch several batches first.
            return not self.is_open or feed.site in self.sites
        return feed not in cycle.feeds and start - cycle.fetch_end < ZIPPED_S
