"""Sorts the cycles of a custom loop into steps of a run, and validation.

A cycle is a step if it computes gradients; a run begins with the first cycle that updates a
trainable variable. Other cycles are validation while a run is open, and are forgotten otherwise.
Cycles that only may train are held back, and become steps if the same loop then updates.
"""

from dataclasses import replace
from typing import NamedTuple

from uplift_nb._core.source import Stack
from uplift_nb._recorder.events import (
    FORWARD,
    GRADIENT,
    UPDATE,
    Caller,
    Compiled,
    Evaluated,
    HostTime,
    UnseenFeed,
)
from uplift_nb._recorder.tracker import Cycle, LoopBegan, Tracker, Validated

# After a pause this long, the next step may belong to another loop.
PAUSE_S = 0.05
# Until a run has this many steps, a step from another line is taken for part of the same loop.
YOUNG_RUN_STEPS = 4
# Gradients are seldom accumulated over more batches than this.
MOST_HELD = 128
# A gradient that nothing follows for this long was a trial, apart from the loop.
LONGEST_HOLD_S = 1.0


class Repeat(NamedTuple):
    """A call that a cycle has made before, and the cycle's work until then."""

    key: int
    start: float
    worked_until: float
    worked_s: float


class LoopCycle(Cycle):
    repeats: tuple[Repeat, ...] = ()  # since it first updated
    may_train = False
    has_gradient = False  # that no compiled function has applied
    compiles: tuple[Compiled, ...] = ()  # that wait until it is known what the cycle is
    end = 0.0  # of one that is held


class CycleSorter(Tracker):
    cycle: LoopCycle | None

    def __init__(self) -> None:
        super().__init__()
        self._held: tuple[LoopCycle, ...] = ()
        self._evaluated: Evaluated | None = None  # the latest, if it had no fetch
        self._begins_pass = False  # that one
        self._told: frozenset[Stack] = frozenset()  # the callers that the open run knows
        self._is_told = False  # whether the latest is among them
        self.sites: frozenset[Stack] = frozenset()  # the lines that make up the open run's loop
        self._caller: Stack = ()
        self._last_work_end = 0.0
        self._newest_feed = -1
        self._eager_since: float | None = None

    def _add_work(self, cycle: LoopCycle, level: int, start: float, end: float) -> None:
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

    def _place(self, cycle: LoopCycle) -> None:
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

    def _take_held(self, cycle: LoopCycle) -> list[LoopCycle]:
        """Those that led up to this cycle in the same loop."""
        taken, held, self._held = [cycle], self._held, ()
        for earlier in reversed(held):
            is_alike = cycle.feeds or not set(earlier.calls).isdisjoint(cycle.calls)
            is_recent = taken[0].start - earlier.work_end < LONGEST_HOLD_S
            if not (earlier.feeds == cycle.feeds and is_alike and is_recent):
                break
            taken.insert(0, earlier)
        return taken[:-1]

    def _is_in_doubt(self, cycle: LoopCycle) -> bool:
        is_placed = self.is_open and cycle.feeds and cycle.feeds[0] in self.feeds
        return cycle.may_train and cycle.level == GRADIENT and not is_placed

    def _is_known_to_train(self, cycle: LoopCycle) -> bool:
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

    def _end_evaluation(self, next_start: float | None = None) -> None:
        """What follows the last call of a pass is no longer validation."""
        event, self._evaluated = self._evaluated, None
        if event is None:
            return
        cycle = LoopCycle(event.start)
        self._add_work(cycle, FORWARD, event.start, event.end)
        cycle.feeds, cycle.examples = (UnseenFeed(event.site),), event.examples
        cycle.last_launch = event.end
        cycle.compiles = (Compiled(event.compile),) if event.compile else ()
        if self._begins_pass and next_start:
            # Loading the first batch took about as long as loading the second.
            loading_s = min(next_start - event.end, event.start - self._last_work_end)
            cycle.created = (event.start - loading_s, event.start)
        self._validate(cycle, next_start or event.end)

    def _validate(self, cycle: LoopCycle, end: float) -> None:
        start = cycle.created[0] if cycle.created else cycle.start
        if not cycle.work_end:  # it called no compiled function
            cycle.work_start = cycle.work_end = cycle.fetch_end
        row, in_graph = self._make_row(cycle, end), cycle.graph_fetch is not None
        self.updates.append(Validated(start, row, cycle.feeds[0], in_graph))
        self.updates += [replace(each, in_validation=True) for each in cycle.compiles]
