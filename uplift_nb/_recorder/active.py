"""A run while it goes on: takes in its steps, and holds its samplers and probes."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from time import perf_counter
from typing import TypeVar

from uplift_nb._core.hardware import OutOfMemory
from uplift_nb._core.source import Stack, innermost
from uplift_nb._recorder.ageing import age
from uplift_nb._recorder.completion import Fence
from uplift_nb._recorder.events import (
    Caller,
    Compiled,
    EpochEnded,
    HostTime,
    IteratorClosed,
    ModelCalled,
    StepsEnded,
    UnseenFeed,
)
from uplift_nb._recorder.faults import Faults
from uplift_nb._recorder.input_lines import InputLines
from uplift_nb._recorder.log import END, EPOCH, WIDTH, RunLog
from uplift_nb._recorder.probes import AsyncDevice, ModelLocation, Probes, StepSampler
from uplift_nb._recorder.sampling import Opener, Sampler, Sampling
from uplift_nb._recorder.tracker import Follow, Update, Validated

T = TypeVar("T")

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
        self.facts.turned_off = faults.off  # for a live verdict; closing makes a copy
        self.fence: Fence | None = None
        self.is_located = False
        self.began = perf_counter()
        self.on_close: list[Callable[[], None]] = []
        self.step_sampler: StepSampler | None = None
        # Whether the training thread is in a part of its step that no hook surrounds.
        self.is_in_step: Callable[[], bool] = bool
        self.validation: ActiveRun | None = None
        self._training: ActiveRun | None = None  # the run that this one validates
        self._pass: tuple[float, float] | None = None  # the latest one's start and end so far
        self._passes = 0
        self.has_validated = False  # since its latest step
        self._faults = faults
        self._frameworks = frameworks
        self._has_feeds_probe = False
        self.fetches_in_graph = False
        self.input_lines = InputLines()
        self.validation_sites: frozenset[Stack] = frozenset()  # of passes with no timed fetches
        self.followed_at = self.began  # its latest iterator
        self.progressed_at = self.began  # when a look last found new steps, of either kind
        self._compiled_in = log  # the one that has the latest compile
        self._callers: tuple[Stack, ...] = ()  # of its step
        self._unopened: dict[str, Opener] = {}
        self._location: ModelLocation | None = None
        self._epoch_first_row = self._feed_first_batch = 0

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

    def open_samplers_unless_brief(self) -> None:
        if perf_counter() - self.began > BRIEF_RUN_S:
            self._open_samplers()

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
                elif self.has_validated and log.input_probe:
                    self.has_validated = False
                    self._faults.guard("stage timing", log.input_probe.resume)
            case ModelCalled():
                log.profiler.add_call(update.call)
            case HostTime():
                owner = log.owner(update.kind, update.source or log.source)
                log.host_times.fromlist([update.start, owner, update.seconds])
            case Follow():
                self._feed_first_batch = log.batches
                self._faults.guard("stack sampling", self.input_lines.add_fetch, update.feed.site)
                self.followed_at, self.fetches_in_graph = perf_counter(), update.in_graph
                self._faults.guard("stage timing", self._follow, update)
            case Caller():
                self._callers += (update.stack,)
                self._faults.guard("stack sampling", self.input_lines.add, update.stack)
            case Compiled() if update.replaces_latest:
                self._compiled_in.compiles[-1:] = [update.compile]
            case Compiled():
                inner = self.validation if update.in_validation else None
                self._compiled_in = (inner or self).log
                self._compiled_in.compiles.append(update.compile)
            case IteratorClosed():
                log.closings.fromlist([update.start, update.end])
                if not log.is_loop:  # a call's last iterator dies only as it returns
                    log.extend_last(update.end)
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
        log, make_probe = self.log, update.feed.make_probe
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
        inner, self.has_validated = self.validation, True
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
        if not (inner and self.has_validated and inner._pass and step.start <= inner._pass[1]):
            log = inner.log if inner else RunLog("evaluate", innermost(step.feed.site))
            log.is_loop = True
            if self.fence:
                log.completions = self.fence.validation_completions
            inner = self.begin_validation(log, step.start, None)
            if isinstance(step.feed, UnseenFeed):
                self.validation_sites |= {step.feed.site}
                self._faults.guard("stack sampling", self.input_lines.add, step.feed.site)
            else:
                inner.apply(Follow(step.feed, step.in_graph))
                inner.poll_input()
        step.row[EPOCH] = inner._passes - 1
        inner.apply(step.row)

    def takes_result(self, site: Stack) -> bool:
        """Whether the step gets what a model gives there, which is then no validation."""
        if site in self.validation_sites:
            return False
        # A function that runs both kinds of pass calls them on one line, but from two others.
        is_beside_step = any(site[-len(caller) :] == caller for caller in self._callers)
        lines = self.input_lines
        return lines.makes_batch(site) if is_beside_step else lines.feeds_step(site)

    def poll_input(self) -> None:
        if self.log.input_probe:
            self._faults.guard("stage timing", self.log.input_probe.poll)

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
            log.stall = replace(log.stall, seconds=log.end - self.progressed_at)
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
        self.facts.turned_off = dict(self._faults.off)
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
