"""Turns what PyTorch's hooks see on one thread into events."""

from collections.abc import Callable
from dataclasses import replace
from math import inf, nan

import torch

from uplift_nb._core.measurements import Compile
from uplift_nb._core.source import Stack
from uplift_nb._frameworks.torch.gradients import ManualUpdates
from uplift_nb._frameworks.torch.loader_stages import LoaderFeed
from uplift_nb._frameworks.torch.steadiness import Steadiness
from uplift_nb._frameworks.torch.step_samples import StepSamples
from uplift_nb._frameworks.torch.teachers import Teachers
from uplift_nb._frameworks.torch.timeline import Timeline
from uplift_nb._recorder.active import ActiveRun
from uplift_nb._recorder.events import FORWARD, UPDATE, Call, Collective, Compiled, Evaluated, Fetch
from uplift_nb._recorder.loop import MOST_CALLS_PER_BATCH, ZIPPED_S
from uplift_nb._recorder.loop_cycles import PAUSE_S
from uplift_nb._recorder.stream import Events

# The parts of one step in this long are timed. On a GPU, that also shows when steps are done. On a
# CPU it shows nothing else, so there the pause grows to half of the run's age, or a second.
PROBE_INTERVAL_S, LONGEST_PROBE_INTERVAL_S = 0.1, 1.0
MOST_LOADERS = 32  # that feed one step
MOST_FETCHED_AHEAD = 2  # of data that is not trained on


class Step:
    """What one thread is doing, as far as PyTorch goes."""

    def __init__(self, events: Events, arm: Callable[[], None]) -> None:
        """`arm` has the next call of a model reported."""
        self._arm = arm
        self.events = events
        self.run: ActiveRun | None = None  # the open run, if PyTorch trains in it
        self.is_distributed = False
        self.manual = ManualUpdates()
        self.samples = StepSamples()
        self.teachers = Teachers()

        # The input.
        self.feed: LoaderFeed | None = None  # of the latest fetch
        self.trained_on: LoaderFeed | None = None  # of the latest backward pass
        self.is_fed = False  # no backward pass has followed the latest fetch
        self.is_batch_used = False  # a model has been called on it
        # The loaders that gave one batch each since the latest backward pass. None in validation.
        self.fed_by: list[LoaderFeed] | None = []
        self.batches = 0  # that wait for a backward pass
        self.reuses = 0  # updates that were begun on the latest batch, after its first
        self.chunks = 0  # backward passes on it since the latest update
        self.ran_out_at = 0.0
        self.examples = nan  # that the model was called on, where no loader says so

        # The work. A time is 0 while there is none.
        self.began = 0.0  # the latest step
        self.since = 0.0  # the forward pass at hand, if its start was seen
        self.updating_since = 0.0
        self.idle_since = 0.0  # the end of the latest fetch or work
        # A call without gradients moves `idle_since` on. This is the step's host time before that.
        self.earlier_gaps_s = 0.0
        self.sees_forward = False  # in this run
        self.is_forward_open = False  # a forward pass has begun, or may have, unseen
        self.is_in_call = False  # of a model without gradients, which is timed whole
        self.is_training = False  # that one has gradients, and its model is in training mode
        self.backward_passes = 0  # since the latest update
        self.updated_at = 0.0
        self.updated_by = 0  # the optimizer's id, until the next backward pass
        self.compiled: Compile | None = None  # and not yet reported
        self._compiled_in = -1  # the number of that step

        # How closely it is watched.
        self.steadiness = Steadiness()
        self.is_resting = False  # most hooks are off
        self.probe_due = 0.0
        self.timeline: Timeline | None = None  # the run's, in a step whose parts are timed
        self._timeline: Timeline | None = None

    @property
    def is_in_step(self) -> bool:
        may_be_unseen = (self.is_resting or not self.sees_forward) and (
            self.is_fed or not self.feed
        )
        is_working = self.since or self.updating_since or self.is_in_call
        return bool(is_working or may_be_unseen or self.awaits_update)

    @property
    def awaits_update(self) -> bool:
        """After a backward pass, in a loop whose every step updates."""
        return self.backward_passes == 1 and self.steadiness.is_alike and not self.is_fed

    def take_batch(self, feed: LoaderFeed, end: float) -> None:
        self.feed, self.idle_since, self.ran_out_at = feed, end, 0.0
        self.is_fed, self.is_batch_used, self.earlier_gaps_s = True, False, 0.0
        self.batches += 1
        self.fed_by = [feed, *(self.fed_by or ())] if self._takes_turn(feed) else None
        if self.run:
            self.is_forward_open = not self.sees_forward
            self._arm()
            if self.timeline:
                self.timeline.mark()

    def _takes_turn(self, feed: LoaderFeed) -> bool:
        if self.fed_by is None or len(self.fed_by) >= MOST_LOADERS:
            return False
        # All passes over a loader share one weak reference to it, which outlives it.
        return all(each.loader is not feed.loader for each in self.fed_by)

    def run_out(self, feed: LoaderFeed, start: float, end: float) -> None:
        if self.is_forward_open:
            self.end_forward(start)
        is_other_data = self.trained_on and self.trained_on.loader is not feed.loader
        is_unused = is_other_data and self.batches >= feed.batches > MOST_FETCHED_AHEAD
        # A trainer that fetches ahead has yet to train on the batches that it holds.
        if is_unused or not (self.run and self.is_fed and not self.is_batch_used):
            self.events.emit(Fetch(start, end, feed, None))
            self.is_fed, self.batches, self.ran_out_at = False, 0, end
        self.idle_since = end
        if self.run:  # for a validation with no loader
            self._arm()

    def pause_forward(self, feed: LoaderFeed, end: float) -> None:
        """For a fetch in a forward pass. A step may take a batch from each loader in turn."""
        if self.since and self.is_training and self._takes_turn(feed):
            self.report_part(self.since, end)
        else:
            self.end_forward(end)

    @property
    def has_side_batch(self) -> bool:
        """Its latest is from a second loader, which gives one batch for each step."""
        feed = self.feed
        return bool(self.fed_by and feed and feed.batches > 1 and feed is not self.trained_on)

    def report_part(self, start: float, end: float) -> None:
        """Of a step's forward pass, which goes on with a batch from another loader."""
        self.events.emit(Call(start, end, FORWARD, 0, may_train=True))
        self.since, self.batches, self.is_forward_open, self.is_batch_used = 0.0, 0, False, True
        self.steadiness.note_other_pattern()

    def end_forward(self, end: float) -> None:
        """For a forward pass that no backward pass has followed."""
        start, self.is_forward_open = self.since or self.idle_since, False
        if self.is_fed and (self.since or end - start > ZIPPED_S):
            self.report_forward(start, end)
        self.since = 0.0

    def report_forward(self, start: float, end: float) -> None:
        """Of the latest batch, with no gradient: for validation, or by a teacher."""
        self.since, self.is_batch_used, self.batches = 0.0, True, 0
        if self.feed is self.trained_on:
            self.events.emit(Call(start, end, FORWARD, 0))
        else:
            self.report_validation(start, end, (), nan)

    def report_validation(self, start: float, end: float, site: Stack, examples: float) -> None:
        compiled, self.compiled, self.timeline = self.compiled, None, None
        self.fed_by = None
        self.steadiness.note_other_pattern()
        self.events.emit(Evaluated(start, end, site, examples, compiled))
        self._mark_validation(end)

    def mark_call(self) -> None:
        """A model is about to queue its work."""
        if self.timeline:
            self.timeline.mark("copy" if self.is_fed and not self.is_batch_used else "")
        elif self.fed_by is None:
            # Only a mark that finds the GPU idle ties its clock closely to ours.
            self._mark_validation(None)

    def _mark_validation(self, launch: float | None) -> None:
        if (timeline := self._timeline) and timeline.is_cuda and timeline.read():
            timeline.mark("validation", launch)

    def report_work(self, start: float, end: float, level: int, key: int) -> None:
        events = self.events
        if level == UPDATE and self.timeline:
            self.timeline.mark("optimizer", end)
            self.timeline = None
        if self.ran_out_at:
            if self.feed and start - self.ran_out_at < PAUSE_S:  # its last batch was fetched ahead
                events.emit(Fetch(start, start, self.feed, nan))
            else:
                self.feed = None
            self.ran_out_at = 0.0
        events.emit_work(Call(start, end, level, key, None, self.examples, True))
        self.since, self.idle_since, self.earlier_gaps_s, self.fed_by = 0.0, end, 0.0, []
        self.is_fed = self.is_forward_open = self.is_in_call = False
        if self.compiled:
            events.emit(Compiled(self.compiled))
            self.compiled = None
        if self.is_distributed and (timeline := self._timeline):
            timeline.read()
            events.emit(Collective(timeline.sync_s, end))
            timeline.sync_s = 0.0

    def add_compile(self, event: Compile) -> None:
        """All that one step compiles is one event. A recompile says more than a first one."""
        events = self.events
        events.catch_up()
        calls = events.tracker.calls if events.run else 0
        if not calls:  # code that the model reaches by several ways is compiled for each
            event = replace(event, cause="first", change="its first call", argument=None)
        if events.fit and calls != self._compiled_in:
            self.compiled = None
        if earlier := self.compiled:
            seconds = earlier.call_s + event.call_s
            is_telling = event.gave_up or earlier.cause == "first" != event.cause
            kept = event if is_telling else earlier
            event = replace(kept, time_s=event.time_s, call_s=seconds, trace_s=seconds)
        self.compiled, self._compiled_in = event, calls
        if events.fit:  # whose steps these hooks do not see ending
            events.emit(Compiled(event, replaces_latest=earlier is not None))

    def wake(self, now: float) -> None:
        """The hooks are back on. A step may have begun unseen."""
        self.is_resting, steadiness = False, self.steadiness
        if self.is_fed or not self.feed:
            # With no fetch to tell, a long pause is taken to lie between two steps.
            earliest = 0.0 if self.feed else now - steadiness.usual_s
            self.since = min(max(self.idle_since + steadiness.usual_gap_s, earliest), now)
            self.is_forward_open, self.is_training, self.backward_passes = True, False, 1

    def may_rest(self, end: float, *, has_rested: bool) -> bool:
        """Call after `end_update`."""
        seconds, self.updated_at = end - self.updated_at, end
        if self.reuses >= MOST_CALLS_PER_BATCH:  # the batches no longer come from that loader
            self.feed, self.reuses = None, 0
        is_plain = self.backward_passes == 1 and not (
            self.batches or self.reuses or self.is_distributed
        )
        self.backward_passes = 0
        work_s = nan if has_rested else end - self.began - self.steadiness.gap_s
        allows = self.steadiness.allows_rest(end, seconds, work_s, is_plain=is_plain)
        is_sampled = self.feed and self.feed.is_slow
        is_timed = self.timeline or (self._timeline and self._timeline.unread_since < inf)
        return allows and not (is_timed or is_sampled or self.events.is_learning)

    def end_update(self, end: float) -> None:
        """Decides whether the next step's parts are timed."""
        timeline, is_due = self._timeline, end >= self.probe_due
        if timeline and (is_due or self.is_distributed or timeline.unread_since < inf):
            has_room = timeline.read()
            # While the GPU is a whole step behind, the host has time to spare.
            if has_room and (is_due or self.is_distributed or timeline.unread_since < self.began):
                self.timeline = timeline
                timeline.mark()
        if is_due:
            age_s = end - self.run.began if self.run and timeline and not timeline.is_cuda else 0
            self.probe_due = end + min(max(age_s / 2, PROBE_INTERVAL_S), LONGEST_PROBE_INTERVAL_S)
        if self.run:
            self.run.facts.is_step_opaque = not self.sees_forward

    def adopt(self, run: ActiveRun, device: torch.device) -> None:
        self.run, self.sees_forward, self.probe_due = run, False, 0.0
        self.steadiness, self.teachers = Steadiness(), Teachers()
        self.feed = None if self.feed and self.feed.is_over else self.feed
        self._timeline = timeline = Timeline(device, run.log)
        self.samples = samples = StepSamples(
            lambda: self.fed_by is None, is_queued=timeline.is_cuda
        )
        run.use_device(None)
        run.step_sampler, run.is_in_step = samples, lambda: self.is_in_step
        run.facts.framework, run.facts.phases = "PyTorch", timeline.phases
        run.facts.step_parts.append(samples.parts)

    def release(self) -> None:
        """Its run has ended."""
        timeline, self.manual = self._timeline, ManualUpdates()
        self.run = self.timeline = self._timeline = None
        self.earlier_gaps_s = 0.0
        self.since, self.is_forward_open, self.is_distributed = 0.0, False, False
        self.is_in_call = False
        if timeline:
            timeline.read()
