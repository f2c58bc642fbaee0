"""A run while it goes on: takes in its steps, and samples the machine, the input and the stacks."""

from collections.abc import Callable, Mapping, Set
from dataclasses import replace
from math import inf
from time import perf_counter
from types import CodeType, FrameType
from typing import TypeVar

from uplift_nb._core.hardware import OutOfMemory
from uplift_nb._core.source import Source, innermost, read_other_threads
from uplift_nb._recorder import stacks
from uplift_nb._recorder.ageing import MOST_NUMBERS, age
from uplift_nb._recorder.completion import Fence
from uplift_nb._recorder.events import (
    Caller,
    Compiled,
    EpochEnded,
    HostKind,
    HostTime,
    IteratorClosed,
    ModelCalled,
    StepsEnded,
    UnseenFeed,
)
from uplift_nb._recorder.faults import Faults
from uplift_nb._recorder.input_lines import InputLines
from uplift_nb._recorder.log import END, EPOCH, WIDTH, RunLog
from uplift_nb._recorder.probes import AsyncDevice, ModelLocation, Probes
from uplift_nb._recorder.sampling import Opener, Sampler, Sampling
from uplift_nb._recorder.ticker import slowing
from uplift_nb._recorder.tracker import Follow, Update, Validated

T = TypeVar("T")

POLL_INTERVAL_S = 0.2
STAGE_SNAPSHOT_INTERVAL_S = 2.0
# A settled run's stages are polled this seldom, unless its input wait is read from them.
SETTLED_INPUT_INTERVAL_S, LONG_EPOCH_S = 1.0, 5.0
SHORTEST_STALL_S = 2.0
# After this many steps a run has evidence enough, however young it is, and is polled at leisure.
SETTLED_STEPS = 300
# Starting the samplers takes a few milliseconds, which a run this brief would feel.
BRIEF_RUN_S = 0.1
ALLOCATOR_BUDGET = 0.001


def ask(frameworks: Mapping[str, Probes], question: Callable[[Probes], T | None]) -> T | None:
    return next(filter(None, map(question, list(frameworks.values()))), None)


def read_out_of_memory(
    frameworks: Mapping[str, Probes], error: BaseException | None, *, on_cpu: bool = False
) -> OutOfMemory | None:
    if isinstance(error, MemoryError):
        return OutOfMemory(0, on_host=True)
    return ask(frameworks, lambda each: each.read_out_of_memory(error, on_cpu)) if error else None


class ActiveRun:
    def __init__(self, log: RunLog, faults: Faults, frameworks: Mapping[str, Probes]) -> None:
        self.log = log
        self.facts = log.facts
        self.fence: Fence | None = None
        self.is_located = False
        self.began = perf_counter()
        self.on_close: list[Callable[[], None]] = []
        # An adapter's first look at a loop's stack. It returns True if that was inside a step.
        self.sample_step: Callable[[list[FrameType], float], bool] | None = None
        self.validation: ActiveRun | None = None
        self._training: ActiveRun | None = None  # the run that this one validates
        self._pass: tuple[float, float] | None = None  # the latest one's start and end so far
        self._passes = 0
        self._has_validated = False  # since its latest step
        self._faults = faults
        self._frameworks = frameworks
        self._has_feeds_probe = False
        self._input_interval_s = POLL_INTERVAL_S
        self.input_lines = InputLines()
        self._samples_validation = False  # since nothing else times its input
        self._sampled_at, self._followed_at = self.began, -inf
        self._unopened: dict[str, Opener] = {}
        self._location: ModelLocation | None = None
        self._epoch_first_row = self._feed_first_batch = 0
        self._poll_pace = slowing(0.04, POLL_INTERVAL_S)
        self._snapshot_pace = slowing(0.1, STAGE_SNAPSHOT_INTERVAL_S)
        self._poll_due = self._input_due = self._snapshot_due = 0.0
        self._progress = (0, perf_counter())  # the steps of either kind so far, and since when

    def start(
        self, openers: Mapping[str, Opener], device: AsyncDevice | None, *, is_likely_brief: bool
    ) -> None:
        """The samplers of a run that is likely to be brief start only once it proves not to be."""
        log, guard = self.log, self._faults.guard
        log.age = lambda log: guard("summarising old steps", age, log)
        log.input_probe = log.input_probe or guard(
            "stage timing", ask, self._frameworks, lambda each: each.input_probe(log.facts.loader)
        )
        log.sampling = Sampling(log.devices, log.facts.unavailable, self._faults)
        self._unopened = dict(openers)
        if not is_likely_brief:
            self._open_samplers()
        self.use_device(device)

    def use_device(self, device: AsyncDevice | None) -> None:
        """For an adapter that knows better than the session where the run's steps go."""
        if self.fence:
            self.fence.stop(drain=False)
        self.fence = Fence(self.log.completions, device, self._faults) if device else None

    def _open_samplers(self) -> None:
        while self._unopened and (sampling := self.log.sampling):
            sampling.open(*self._unopened.popitem())

    def locate(self, find: Callable[[], ModelLocation | None]) -> None:
        """Looks where the model is, once in a run."""
        if self.is_located:
            return
        self.is_located = True
        self._location = location = self._faults.guard("placement", find)
        if location and self.log.sampling:
            self.facts.placement = location.placement
            if location.allocators:
                self.log.sampling.poll(
                    Sampler(
                        "allocator sampling", location.allocators, ALLOCATOR_BUDGET, overdraws=True
                    )
                )

    def apply(self, update: Update) -> None:
        log = self.log
        match update:
            case list():
                log.append(update)
                if self._training:
                    self.extend_pass(update[END - WIDTH])
                elif self._has_validated and log.input_probe:
                    self._has_validated = False
                    self._faults.guard("stage timing", log.input_probe.resume)
            case ModelCalled():
                log.profiler.add_call(update.call)
            case HostTime():
                owner = log.owner(update.kind, update.source or log.source)
                log.host_times.fromlist([update.start, owner, update.seconds])
            case Follow():
                self._feed_first_batch, self._input_due = log.batches, 0.0
                log.sole_loader, self.input_lines.has_fetches = None, True
                # An iterator's last timings go with it, so short epochs need frequent polls.
                is_lasting = (
                    not update.in_graph and perf_counter() - self._followed_at > LONG_EPOCH_S
                )
                self._input_interval_s = SETTLED_INPUT_INTERVAL_S if is_lasting else POLL_INTERVAL_S
                self._followed_at = perf_counter()
                self._faults.guard("stage timing", self._follow, update)
            case Caller():
                log.sole_loader = self._faults.guard(
                    "stack sampling", self.input_lines.add, update.stack
                )
            case Compiled() if update.in_validation and self.validation:
                self.validation.log.compiles.append(update.compile)
            case Compiled():
                log.compiles[len(log.compiles) - update.replaces_latest :] = [update.compile]
            case IteratorClosed():
                log.closings.fromlist([update.start, update.end])
            case Validated():
                self._validate_in_loop(update)
            case EpochEnded():
                log.extend_last(update.time)
            case StepsEnded() if self._epoch_first_row < log.calls:
                counted = log.batches - self._feed_first_batch
                surplus = 0 if update.batches is None else counted - update.batches
                log.correct_epoch(self._epoch_first_row, surplus, update.examples)
                self._epoch_first_row = log.calls

    def _follow(self, update: Follow) -> None:
        log, make_probe = self.log, getattr(update.feed, "make_probe", None)
        if make_probe and not self._has_feeds_probe:
            if log.input_probe:
                log.input_probe.close()
            log.input_probe, self._has_feeds_probe = make_probe(log.facts.loader), True
        if log.input_probe and bool(make_probe) == self._has_feeds_probe:
            log.input_probe.attach(update.feed, log.batches, update.in_graph)

    def begin_validation(
        self, log: RunLog, start: float, device: AsyncDevice | None
    ) -> "ActiveRun":
        """Begins a pass. `log` and `device` count only for the first."""
        if self.validation is None:
            inner = ActiveRun(log, self._faults, self._frameworks)
            inner._training, inner.is_located = self, True
            inner.start({}, device, is_likely_brief=False)
            self.validation, self.log.validation = inner, log
        inner, self._has_validated = self.validation, True
        if inner._pass:
            inner.log.set_apart(inner._pass[1], start)
        inner._pass, inner._passes = (start, start), inner._passes + 1
        if inner.log.input_probe:
            self._faults.guard("stage timing", inner.log.input_probe.resume)
        return inner

    def extend_pass(self, end: float) -> None:
        if self._training and self._pass:
            self._pass = (self._pass[0], end)
            self._training.log.set_apart(*self._pass)
            self.log.extend_last(end)

    def _validate_in_loop(self, step: Validated) -> None:
        inner = self.validation
        if not (inner and self._has_validated and inner._pass and step.start <= inner._pass[1]):
            log = inner.log if inner else RunLog("evaluate", innermost(step.feed.site))
            log.is_loop = True
            if self.fence:
                log.completions = self.fence.validation_completions
            inner = self.begin_validation(log, step.start, None)
            if isinstance(step.feed, UnseenFeed):
                self._samples_validation = True
                self._faults.guard("stack sampling", self.input_lines.add, step.feed.site)
            else:
                inner.apply(Follow(step.feed, step.in_graph))
                inner.poll_input()
        step.row[EPOCH] = inner._passes - 1
        inner.apply(step.row)

    def poll_input(self) -> None:
        if self.log.input_probe:
            self._faults.guard("stage timing", self.log.input_probe.poll)

    def sample(self, late_s: float) -> float:
        """Does what is due, and returns the seconds until something is again."""
        now, log = perf_counter(), self.log
        if now - self.began > BRIEF_RUN_S:
            self._open_samplers()
        self._faults.guard("stage timing", self._sample_input, now - self._sampled_at)
        self._sampled_at = now
        if now >= self._poll_due:
            self._poll_due = now + self._poll_pace()
            if now >= self._input_due:
                self._input_due = now + self._input_interval_s if log.calls > SETTLED_STEPS else now
                self.poll_input()
                if self.validation and self._has_validated:
                    self.validation.poll_input()
            self._faults.guard("stack sampling", self._sample_all_stacks, now, late_s)
            if now >= self._snapshot_due:
                self._snapshot_due = now + self._snapshot_pace()
                self._faults.guard("stage timing", log.mark_stages)
        return self._poll_due - now

    def _sample_input(self, weight_s: float) -> None:
        for log in filter(None, (self.log, self.log.validation)):
            if (probe := log.input_probe) and probe.wants_stack:
                probe.sample(read_other_threads().get(self.log.thread, []), weight_s)

    def _sample_all_stacks(self, now: float, late_s: float) -> None:
        log, frames = self.log, read_other_threads()
        log.profiler.sample(frames.values(), late_s)
        if (steps := log.calls + (log.validation.calls if log.validation else 0)) != self._progress[
            0
        ]:
            self._progress = (steps, now)
        seconds = now - self._progress[1]
        is_stalled = seconds >= SHORTEST_STALL_S
        stall = (seconds, frames, log.thread, self._frameworks)
        log.stall = stacks.describe_stall(*stall) if is_stalled else None

    def sample_host(self, loop: Set[CodeType], weight: float) -> None:
        """Call while a loop is between its steps."""
        log, threads = self.log, read_other_threads()
        stack = threads.pop(log.thread, None)
        if stack is None or len(log.host_samples) >= 2 * MOST_NUMBERS:
            return
        if self.sample_step and self.sample_step(stack, weight):
            return
        loop = loop | self.input_lines.codes
        if loader := self.input_lines.find_loader(stack, loop, threads.values()):
            owner: tuple[HostKind, Source] | None = "loader", loader
        else:
            is_blind = log.sole_loader and self.input_lines.is_at_step(stack)
            owner = None if is_blind else stacks.find_host_owner(stack, loop, self._frameworks)
        # Each log goes on to ignore the samples that fall in the other's time.
        for each in (log, log.validation if self._samples_validation else None):
            if each and owner and len(each.host_samples) < 2 * MOST_NUMBERS:
                each.host_samples.fromlist([perf_counter(), each.owner(*owner), weight])

    def close(self, error: BaseException | None) -> None:
        log = self.log
        log.ended_by = None if error is None else type(error).__name__
        is_out_of_memory = self._faults.guard(
            "reading the error", read_out_of_memory, self._frameworks, error
        )
        if is_out_of_memory:
            self.locate(lambda: ask(self._frameworks, lambda each: each.locate_default()))
        if log.stall and isinstance(error, KeyboardInterrupt):
            log.end = perf_counter()
            log.stall = replace(log.stall, seconds=log.end - self._progress[1])
        else:
            log.stall = None
        log.open = False
        if self.validation:
            self.validation.close(None if error is None else InterruptedError())
            self.validation = None  # which refers back to this run
        sampling, log.sampling = log.sampling, None
        if sampling:
            sampling.stop()
        if self.fence:
            self.fence.stop(drain=error is None)
        while self.on_close:
            self.on_close.pop()()
        if log.input_probe:
            log.input_probe.close()
        self.facts.unavailable.update(self._faults.off)
        if error and is_out_of_memory:
            self._faults.guard("reading the error", self.note_failure, error, log.batches)

    def note_failure(self, error: BaseException, steps: int) -> None:
        """Keeps what the error says, if it says that memory ran out after that many steps."""
        on_cpu = self.facts.placement is not None and self.facts.placement.kind == "cpu"
        if found := read_out_of_memory(self._frameworks, error, on_cpu=on_cpu):
            self.log.out_of_memory = replace(found, steps=steps)
            if self._location and self._location.allocators:
                self.log.devices.add(
                    perf_counter(), 0.0, self._location.allocators()
                )  # their peaks
