"""Looks at a run a few times a second: at its stacks, its input stages and its progress."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Set
from math import exp, inf
from time import perf_counter
from types import CodeType

from uplift_nb._core.source import GIL_WAIT_S, Frames, Source, read_other_stacks, read_stack
from uplift_nb._recorder import stacks
from uplift_nb._recorder.active import ActiveRun
from uplift_nb._recorder.ageing import MOST_NUMBERS
from uplift_nb._recorder.events import HostKind
from uplift_nb._recorder.faults import Faults
from uplift_nb._recorder.gap_timer import GapTimer
from uplift_nb._recorder.probes import Probes, StepSampler
from uplift_nb._recorder.rival_threads import RivalThreads
from uplift_nb._recorder.scheduler import read_core_wait
from uplift_nb._recorder.ticker import slowing
from uplift_nb._recorder.tracing import Timings

# Each pair holds the seconds between two looks in a young run, and in an old one.
POLL_INTERVALS_S = (0.04, 0.2)
HOST_INTERVALS_S = (0.011, 0.1)  # at what a loop does between its steps
SNAPSHOT_INTERVALS_S = (0.1, 2.0)
GOLDEN_RATIO = (1 + 5**0.5) / 2  # whose multiples spread most evenly
SHORTEST_STALL_S = 2.0
# Samples explain waits, and time between steps. A run is calm while those are less than this share
# of about this many of its latest seconds.
CALM_SHARE, CALM_SPAN_S = 0.08, 5.0
GOING_ROUND_S = 1e-4  # between two steps. No sample would find more than the loop itself in it
# Each pause is then longer than the one before by this factor, up to this many seconds.
CALM_GROWTH, CALM_INTERVAL_S = 2.5, 0.5
# Its stages are polled whenever their iterator's age has doubled, or this many seconds have passed.
CALM_INPUT_INTERVAL_S = 1.0
# Waits that the input's own counters explain need no samples, once its iterator has proved to last.
# The pause is then at most this share of the iterator's age.
WAITING_AGE_SHARE = 0.6

Owner = tuple[HostKind, Source] | None
# In a validation whose fetches are timed, the rest of a step stays host time, a model's ops too.
_UNNAMED: tuple[HostKind, Source] = ("code", Source())


class Watch:
    """Call `look` on the run's own thread."""

    def __init__(
        self, run: ActiveRun, gaps: GapTimer, faults: Faults, frameworks: Mapping[str, Probes]
    ) -> None:
        self._run = run
        self._gaps = gaps
        self._traced: Timings = {}  # as last read
        self._traced_inside: Timings = {}
        self._faults = faults
        self._frameworks = frameworks
        self._poll_pace = slowing(*POLL_INTERVALS_S)
        self._host_pace = slowing(*HOST_INTERVALS_S)
        self._snapshot_pace = slowing(*SNAPSHOT_INTERVALS_S)
        self._poll_due = self._snapshot_due = 0.0
        self._polled_at = -inf  # the input
        self._looked_at, self._pause_s = run.began, HOST_INTERVALS_S[0]
        self._phase = self._core_wait_s = 0.0
        self._steps = 0  # of either kind
        self._stack: Frames = ()  # of the training thread, read once for each look, if at all
        self._is_calm = False
        self._gil = stacks.GilHolder[tuple[HostKind, Source]]()
        self._plain: tuple[float, float] | None = None  # a time, and the plain seconds by then
        self._recent_s = self._other_s = 0.0
        self._rivals = RivalThreads(run.log.thread)
        run.facts.step_parts.append(self._rivals.parts)

    def note_waking(self) -> float:
        """Call first. Gives how long this look has waited for the GIL."""
        late_s = perf_counter() - self._looked_at - self._pause_s
        if late_s >= GIL_WAIT_S:
            queued_s = min(max(read_core_wait() - self._core_wait_s, 0.0), late_s)
            late_s, self._pause_s = late_s - queued_s, self._pause_s + queued_s
        if late_s >= 0 and self._poll_due:
            self._run.log.gil_waits.append(min(late_s, sys.getswitchinterval()))
        return max(late_s, 0.0)

    def look(self, late_s: float, loop: Set[CodeType], *, is_between_steps: bool) -> float:
        """Gives the seconds until the next. `loop` is the code that holds a custom loop."""
        run, now, guard = self._run, perf_counter(), self._faults.guard
        self._is_calm = bool(guard("stack sampling", self._judge_calm, now))
        is_due = now >= self._poll_due
        if run.step_sampler and run.is_in_step():
            guard("stack sampling", self._sample_step, run.step_sampler, late_s)
        elif is_between_steps:
            guard("stack sampling", self._sample_host, loop, late_s)
        if not self._is_calm:
            guard("line timing", self._trace_gaps, loop)
        if run.step_sampler:
            guard("line timing", self._trace_step, run.step_sampler)
        guard("stage timing", self._sample_input, now - self._looked_at, late_s)
        if run.log.calls:
            guard("stack sampling", self._rivals.note_look, now, late_s)
        if is_due:
            guard("stack sampling", self._sample_all_stacks, now, late_s)
        self._stack = ()
        if is_due:
            self._poll_due = now + self._poll_pace()
            self._poll_input(now)
        run.open_samplers_unless_brief()
        pause_s = self._poll_due - now
        if run.log.kind == "loop":
            # A look that waits for the GIL ends at the same point of each step, so after an even
            # pause the next would begin at one too.
            self._phase = (self._phase + GOLDEN_RATIO) % 1
            pause_s = self._host_pace() * (0.5 + self._phase)
        if self._is_calm:
            longest_s = CALM_INTERVAL_S
            if run.log.waited_s > CALM_SHARE * run.log.plain_s:
                longest_s = min(longest_s, WAITING_AGE_SHARE * (now - run.followed_at))
            pause_s = max(pause_s, min(self._pause_s * CALM_GROWTH, longest_s))
        self._core_wait_s = read_core_wait()
        self._looked_at, self._pause_s = perf_counter(), pause_s
        return pause_s

    def _judge_calm(self, now: float) -> bool:
        run = self._run
        logs = [log for log in (run.log, run.log.validation) if log]
        plain_s = sum(log.plain_s + GOING_ROUND_S * log.calls for log in logs)
        if run.log.waited_s and run.log.input_probe and run.log.input_probe.explains_waits:
            plain_s += run.log.waited_s
        if run.log.calls:  # the step in progress is taken for a usual one
            plain_s += min(max(now - run.log.stepped_at, 0), plain_s / run.log.calls)
        before, self._plain = self._plain, (now, plain_s) if run.log.calls > 1 else None
        if not before:
            return False
        kept = exp(-(passed_s := now - before[0]) / CALM_SPAN_S)
        self._recent_s = kept * self._recent_s + passed_s
        other_s = passed_s - (plain_s - before[1])
        if run.fence and run.fence.is_device_busy(now):  # which hides whatever the host does
            other_s = min(other_s, 0.0)
        self._other_s = kept * self._other_s + other_s
        return self._other_s < CALM_SHARE * self._recent_s and not (
            run.fetches_in_graph
            or (run.step_sampler and run.step_sampler.has_found)
            or any(log.input_probe and log.input_probe.needs_samples for log in logs)
        )

    def _poll_input(self, now: float) -> None:
        run, log = self._run, self._run.log
        interval_s = min(self._polled_at - run.followed_at, CALM_INPUT_INTERVAL_S)
        if self._is_calm and now - self._polled_at < interval_s:
            return
        self._polled_at = now
        run.poll_input()
        if run.validation and run.has_validated:
            run.validation.poll_input()
        if now >= self._snapshot_due:
            self._snapshot_due = now + self._snapshot_pace()
            self._faults.guard("stage timing", log.mark_stages)

    def _read_stack(self) -> Frames:
        self._stack = self._stack or read_stack(self._run.log.thread)
        return self._stack

    def _sample_input(self, weight_s: float, late_s: float) -> None:
        own = self._run.log
        for log in filter(None, (own, own.validation)):
            if (probe := log.input_probe) and probe.wants_stack:
                probe.sample(self._read_stack(), weight_s, late_s)

    def _sample_all_stacks(self, now: float, late_s: float) -> None:
        run, log = self._run, self._run.log
        stack, others = self._read_stack(), list(read_other_stacks(log.thread))
        log.profiler.sample([stack, *others], late_s)
        steps = log.calls + (log.validation.calls if log.validation else 0)
        if steps != self._steps:
            self._steps, run.progressed_at = steps, now
        seconds = now - run.progressed_at
        stall = (seconds, stack, others, self._frameworks)
        log.stall = stacks.describe_stall(*stall) if seconds >= SHORTEST_STALL_S else None

    def _sample_step(self, sampler: StepSampler, late_s: float) -> None:
        if self._run.log.calls and (stack := self._read_stack()):
            sampler.take(stack, self._pause_s, late_s)

    def _sample_host(self, loop: Set[CodeType], late_s: float) -> None:
        run, log, stack = self._run, self._run.log, self._read_stack()
        if not stack or len(log.host_samples) >= 2 * MOST_NUMBERS:
            return
        others = read_other_stacks(log.thread)
        owner = self._gil.blame(self._find_owner(stack, loop, others), late_s)
        if owner is None:
            return
        # Each log goes on to ignore the samples that fall in the other's time.
        is_as_is = owner[0] == "code" or bool(run.validation_sites)
        for each, found in ((log, owner), (log.validation, owner if is_as_is else _UNNAMED)):
            if each and len(each.host_samples) < 2 * MOST_NUMBERS:
                each.host_samples.fromlist([perf_counter(), each.owner(*found), self._pause_s])

    def _trace_gaps(self, loop: Set[CodeType]) -> None:
        log, traced = self._run.log, self._gaps.usual
        if traced and traced is not self._traced:
            self._traced, owners = traced, defaultdict[int, float](float)
            if log.is_loop:
                for stack, seconds in traced.items():
                    if stack and (owner := self._find_owner(stack, loop, ())):
                        owners[log.owner(*owner)] += seconds
            log.traced_owners = dict(owners)
            log.traced_gap = {
                stack: seconds
                for stack, seconds in traced.items()
                if stack and (log.is_loop or stacks.is_in_callback(stack))
            }
        self._gaps.start_if_needed()

    def _trace_step(self, sampler: StepSampler) -> None:
        if sampler.needs_trace:
            self._gaps.start_inside(self._run.is_in_step)
        if (timer := self._gaps.inside) and timer.usual is not self._traced_inside:
            self._traced_inside = timer.usual
            sampler.take_trace(timer.usual)

    def _find_owner(self, stack: Frames, loop: Set[CodeType], others: Iterable[Frames]) -> Owner:
        lines = self._run.input_lines
        loop = loop | lines.codes
        if loader := lines.find_loader(stack, loop, others):
            return "loader", loader
        owner = stacks.find_host_owner(stack, loop, self._frameworks)
        places = ((frame.f_code, frame.f_lineno) for frame in stack)
        if (
            owner
            and owner[0] == "code"
            and (lines.feeds_step(places) or lines.is_at_input_line(stack, loop))
        ):
            return "preparing", owner[1]
        return owner
