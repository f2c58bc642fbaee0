"""Finds the steps of a custom loop.

A cycle begins with a fetch and lasts until the next. It is a step if it computes gradients; a run
begins with the first cycle that updates a trainable variable. Other cycles are validation while a
run is open, and are forgotten otherwise. A loop with no fetch is cut where its step is called
again, or at the user's `step()` marks.

Cycles that only may train are held back, and become steps if the same loop then updates.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import nan

from uplift_nb._core.source import Stack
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
    UnseenFeed,
    Unwrap,
)
from uplift_nb._recorder.log import END, WIDTH, WORK_END
from uplift_nb._recorder.tracker import NO_GRAPH_FETCH, Cycle, Follow, LoopBegan, Tracker, Validated

# Fetches from two iterators that follow each other this closely belong together, as with `zip`.
ZIPPED_S = 1e-3
# A GAN's critic may train several times on a batch. Beyond this, the batch is not what loops.
MOST_CALLS_PER_BATCH = 10
# After a pause this long, the next step may belong to another loop.
PAUSE_S = 0.05
# Until a run has this many steps, a step from another line is taken for part of the same loop.
YOUNG_RUN_STEPS = 4
# Gradients are seldom accumulated over more batches than this.
MOST_HELD = 128
# A gradient that nothing follows for this long was a trial, apart from the loop.
LONGEST_HOLD_S = 1.0


class _Cycle(Cycle):
    may_train = False
    has_gradient = False  # that no compiled function has applied
    compiles: tuple[Compiled, ...] = ()  # that wait until it is known what the cycle is
    end = 0.0  # of one that is held


class LoopTracker(Tracker):
    cycle: _Cycle | None

    def __init__(self) -> None:
        super().__init__()
        self._held: tuple[_Cycle, ...] = ()
        self._evaluated: Evaluated | None = None  # the latest, if it had no fetch
        self._begins_pass = False  # that one
        self._told: frozenset[Stack] = frozenset()  # the callers that the open run knows
        self._is_told = False  # whether the latest is among them
        self.sites: frozenset[Stack] = frozenset()  # the lines that make up the open run's loop
        self._caller: Stack = ()
        self._last_work_end = 0.0
        self._newest_feed = -1
        self._created: tuple[float, float] | None = None
        self._eager_since: float | None = None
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

    def _begin_failed_run(self, cycle: _Cycle) -> None:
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
            cycle = self._next_cycle(event.start)
        if level:
            cycle.calls += (event.key,)
            cycle.has_gradient = level == GRADIENT
            if not cycle.examples > 0:
                cycle.examples = event.examples
        cycle.may_train |= event.may_train
        self._add_work(cycle, level, event.start, event.end)

    def _trains(self, cycle: _Cycle, event: EagerWork) -> bool:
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

    def _end_evaluation(self, next_start: float | None = None) -> None:
        """What follows the last call of a pass is no longer validation."""
        event, self._evaluated = self._evaluated, None
        if event is None:
            return
        cycle = _Cycle(event.start)
        self._add_work(cycle, FORWARD, event.start, event.end)
        cycle.feeds, cycle.examples = (UnseenFeed(event.site),), event.examples
        cycle.last_launch = event.end
        cycle.compiles = (Compiled(event.compile),) if event.compile else ()
        if self._begins_pass and next_start:
            # Loading the first batch took about as long as loading the second.
            loading_s = min(next_start - event.end, event.start - self._last_work_end)
            cycle.created = (event.start - loading_s, event.start)
        self._validate(cycle, next_start or event.end)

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
    def _begins_step(cycle: _Cycle, call: Call) -> bool:
        if cycle.feeds:
            return cycle.calls.count(call.key) >= MOST_CALLS_PER_BATCH
        is_another_loop = call.may_train and cycle.level and call.start - cycle.work_end > PAUSE_S
        return bool(call.key in cycle.calls or is_another_loop)

    def _next_cycle(self, start: float) -> _Cycle:
        self._end_cycle(start)
        self.cycle = _Cycle(start)
        return self.cycle

    def _cycle_for(self, feed: Feed, start: float) -> _Cycle:
        cycle = self.cycle
        if cycle is None or not (self._mark or self._continues(cycle, feed, start)):
            cycle = self._next_cycle(start)
            cycle.created, self._created = self._created, None
        if feed not in cycle.feeds:
            cycle.feeds += (feed,)
        return cycle

    def _continues(self, cycle: _Cycle, feed: Feed, start: float) -> bool:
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

    def _add_work(self, cycle: _Cycle, level: int, start: float, end: float) -> None:
        if self._eager_since:
            start, self._eager_since = self._eager_since, end
        if not cycle.work_end:
            cycle.work_start = start
        cycle.work_s += end - start
        cycle.work_end = end
        if level:
            cycle.last_launch = end
        if level > cycle.level:
            cycle.level = level
            if cycle.feeds:
                goes_on = cycle.feeds == self.feeds and not cycle.created
            else:
                is_prompt = cycle.start - self._last_work_end <= PAUSE_S
                goes_on = is_prompt and self._is_told and self.calls >= YOUNG_RUN_STEPS
                goes_on = goes_on and not (self._held or self.feeds)
            is_new_epoch = self.is_open and cycle.feeds and cycle.feeds[0].site in self.sites
            if (level == UPDATE or is_new_epoch) and not goes_on:
                self._place(cycle)

    def _place(self, cycle: _Cycle) -> None:
        """Puts a training cycle in the open run, or in a new one if it is from another loop."""
        feed = cycle.feeds[0] if cycle.feeds else None
        held = self._take_held(cycle) if self._held else []
        paused = (held[0] if held else cycle).start - self._last_work_end > PAUSE_S
        young = self.calls < YOUNG_RUN_STEPS
        is_new = feed is not None and feed.serial > self._newest_feed
        if not self.is_open or is_new or (feed is None and (paused or young)):
            site = feed.site if feed else self._caller
            if not self.is_open or (site not in self.sites and (paused or not young)):
                self.updates.append(LoopBegan(site, cycle.batches))
                self.is_open, self.calls, self.epoch, self._python_clock = True, 0, 0, 0.0
                self.sites, self._told, self.feeds = frozenset(), frozenset(), ()
            elif feed:
                self.epoch += 1
            self.sites |= {site}
        if not self.sites.isdisjoint(each.site for each in cycle.feeds):
            self.sites |= {each.site for each in cycle.feeds}
        if feed:
            self._newest_feed = max(self._newest_feed, feed.serial)
        if cycle.created and self.calls:
            start, end = cycle.created
            self.updates.append(HostTime(start, end - start, "restart", None))
        if self._caller not in self._told:
            self._told |= {self._caller}
            self.updates.append(Caller(self._caller))
        self._is_told = True
        self._follow(cycle)
        for earlier in held:
            self.updates += earlier.compiles
            self._commit(earlier, earlier.end)
        self.updates += cycle.compiles
        cycle.created, cycle.compiles = None, ()

    def _take_held(self, cycle: _Cycle) -> list[_Cycle]:
        """Those that led up to this cycle in the same loop."""
        taken, held, self._held = [cycle], self._held, ()
        for earlier in reversed(held):
            is_alike = cycle.feeds or not set(earlier.calls).isdisjoint(cycle.calls)
            is_recent = taken[0].start - earlier.work_end < LONGEST_HOLD_S
            if not (earlier.feeds == cycle.feeds and is_alike and is_recent):
                break
            taken.insert(0, earlier)
        return taken[:-1]

    def _is_in_doubt(self, cycle: _Cycle) -> bool:
        is_placed = self.is_open and cycle.feeds and cycle.feeds[0] in self.feeds
        return cycle.may_train and cycle.level == GRADIENT and not is_placed

    def _is_known_to_train(self, cycle: _Cycle) -> bool:
        """One with a batch of other data may be validation, or begin the next epoch."""
        has_other_data = cycle.feeds and cycle.feeds[0] not in self.feeds
        return self.is_open and not (has_other_data or self._is_in_doubt(cycle))

    def _end_cycle(self, end: float) -> None:
        cycle, self.cycle, self._eager_since = self.cycle, None, None
        if not cycle:
            self._end_evaluation()
        elif cycle.level != UPDATE and self._is_in_doubt(cycle):
            cycle.end = end
            self._held = (*self._held, cycle)[-MOST_HELD:]
        elif self.is_open:
            ours = not cycle.feeds or cycle.feeds[0] in self.feeds
            if cycle.level == UPDATE or (cycle.level and ours):
                if cycle.marked_examples is not None:
                    cycle.examples = cycle.marked_examples
                self._last_work_end = cycle.work_end
                self.updates += cycle.compiles
                self._commit(cycle, end)
            elif not ours:
                self._validate(cycle, end)

    def _validate(self, cycle: _Cycle, end: float) -> None:
        start = cycle.created[0] if cycle.created else cycle.start
        if not cycle.work_end:  # it called no compiled function
            cycle.work_start = cycle.work_end = cycle.fetch_end
        row, in_graph = self._make_row(cycle, end), cycle.graph_fetch is not None
        self.updates.append(Validated(start, row, cycle.feeds[0], in_graph))
        self.updates += [replace(each, in_validation=True) for each in cycle.compiles]
