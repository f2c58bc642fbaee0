"""One thread's events, on their way from the hooks into a run.

In steady training, `emit` is a bare append, and the run's own thread builds the steps a few times
a second. While the stream is learning, each event is taken in at once, so that a hook can inspect
what it has just reported: in a run's first steps, and when a new iterator or caller appears.
"""

import threading
from collections import deque
from collections.abc import Callable, Mapping
from time import perf_counter
from types import CodeType
from typing import Any

from uplift_nb._core.source import Source, Stack, innermost, user_stack
from uplift_nb._recorder.active import ActiveRun, read_out_of_memory
from uplift_nb._recorder.between import BetweenRuns
from uplift_nb._recorder.events import (
    UPDATE,
    Call,
    Caller,
    EagerWork,
    EpochEnded,
    Event,
    HostKind,
    LoopEnded,
    MarkBegan,
    MarkEnded,
    ModelCalled,
)
from uplift_nb._recorder.faults import Faults
from uplift_nb._recorder.fit import FitTracker
from uplift_nb._recorder.gap_timer import GapTimer
from uplift_nb._recorder.log import RunLog
from uplift_nb._recorder.loop import LoopTracker
from uplift_nb._recorder.loop_cycles import PAUSE_S, YOUNG_RUN_STEPS
from uplift_nb._recorder.probes import AsyncDevice, Probes
from uplift_nb._recorder.resting import Rest
from uplift_nb._recorder.ticker import Ticker
from uplift_nb._recorder.tracker import LoopBegan, Tracker, Validated, build_steps
from uplift_nb._recorder.watch import Watch

# Marks around next to nothing come faster than another thread can take them in.
MOST_PENDING = 4096
# A quicker call of a compiled function that is no model is not worth finding out whose it is.
NOTABLE_HELPER_S = 1e-3

Work = Call | EagerWork | MarkEnded
# Announces a run and starts its samplers.
StartRun = Callable[[ActiveRun, AsyncDevice | None], None]


class Events:
    """Make it on the thread that it stands for."""

    def __init__(
        self, faults: Faults, frameworks: Mapping[str, Probes], start: StartRun, rest: Rest
    ) -> None:
        self.emit: Callable[[Event], None] = self._emit_and_build
        self.is_learning = True
        self.is_muted = False  # inside a hooked call, so the calls that it makes are not events
        self.is_marking = False
        self.rest = rest
        self.between = BetweenRuns(faults, lambda: bool(self.fit))
        self.fit: Any = None  # an adapter's own account of the `fit` call in progress
        # The lines that compiled a model again, which its next step will pay for.
        self.recompiles: deque[Source] = deque(maxlen=8)
        self.batch: Any = None  # a young loop's latest, to tell whether its step is called on it
        # Both are up to date only while learning, or after `catch_up`.
        self.tracker: Tracker = LoopTracker()
        self.run: ActiveRun | None = None

        self._faults = faults
        self._frameworks = frameworks
        self._start = start
        self._thread = threading.get_ident()
        self._pending: list[Event] = []
        self._building = threading.Lock()
        self._builder: int | None = None  # the thread that holds that lock
        self._ticker: Ticker | None = None
        self._steps_to_learn = 0
        self._is_diverted = False
        self._after_step: Callable[[], None] | None = None
        self._gaps: GapTimer | None = None  # of the open run
        self._callers: set[Stack] = set()
        self._latest_update: Work = EagerWork(0.0, 0.0, UPDATE)
        self._training: tuple[Tracker, ActiveRun] | None = None  # set aside during validation
        self._validating: Tracker | None = None  # set aside during training

    def emit_work(self, event: Work) -> None:
        """For work that may be a loop's step, which then has to be placed and waited for."""
        if self.fit or not event.level:
            self.emit(event)
            return
        if event.level == UPDATE:
            # What sets weights between two compiled steps does so from another line.
            latest, self._latest_update = self._latest_update, event
            if (
                self.is_learning
                or type(event) is not type(latest)
                or event.end - latest.end > PAUSE_S
            ):
                self._emit_caller()
        self.emit(event)
        if (run := self.run) and run.fence:
            run.fence.launched(event.end)

    def _emit_caller(self) -> None:
        stack = user_stack()
        if stack not in self._callers:
            self.learn()
        self.emit(Caller(stack))
        if self.run:
            self._callers.add(stack)

    def classify_helper(self, helper: Source) -> HostKind:
        """For a compiled function that is no model, and that this thread has just called."""
        if not (self.run and self.run.input_lines.makes_batch(user_stack(), helper.name)):
            return "code"
        return "preparing" if self.tracker.feeds else "loader"

    def begin_mark(self, examples: int | None) -> bool:
        """False inside a `fit` or another mark, where it means nothing."""
        if self.fit or self.is_marking or self.is_muted:
            return False
        self.is_marking = True
        self.emit(MarkBegan(perf_counter(), examples))
        return True

    def end_mark(self, end: float, has_failed: bool) -> None:
        self.is_marking = False
        self.emit_work(MarkEnded(end, has_failed))
        if len(self._pending) > MOST_PENDING:
            self.catch_up()

    def learn(self) -> None:
        """Takes each event in at once, until two more steps of training or validation end."""
        self.rest.end()
        self.catch_up(learns=True)

    def divert(self, events: list[Event] | None) -> None:
        """For a thread that does a part of another's step: its events go to that list, if any."""
        self.emit = (lambda event: None) if events is None else events.append
        self._is_diverted, self.is_learning = True, False

    def call_after_step(self, action: Callable[[], None]) -> None:
        """Has the training thread call it when its next step ends. Any thread may ask."""
        self._after_step = action
        self.emit = self._emit_and_build

    def _emit_and_build(self, event: Event) -> None:
        self.rest.end()
        self._pending.append(event)
        calls = self.tracker.calls
        self.catch_up()
        if self.tracker.calls <= calls:
            return
        if (gaps := self._gaps) and gaps.is_on and not self._training:
            self._faults.guard("line timing", gaps.end_step)
        if action := self._after_step:
            self._after_step = None
            action()

    def _is_between_steps(self) -> bool:
        tracker, run = self.tracker, self.run
        is_in_step = isinstance(tracker, LoopTracker) and tracker.is_in_step
        return not (self.is_muted or self._builder or is_in_step or (run and run.is_in_step()))

    def catch_up(self, *, wait: bool = True, learns: bool = False) -> None:
        """Takes in the events so far. Any thread may call it."""
        # A finaliser or a view can come here from inside.
        if self._is_diverted or self._builder == threading.get_ident():
            return
        if not self._building.acquire(wait):
            return
        try:
            self._builder = threading.get_ident()
            self._build()
            if learns:
                self._steps_to_learn = 2
            is_young = self.run is None or self.tracker.calls < YOUNG_RUN_STEPS
            self.is_learning = is_young or self._steps_to_learn > 0
            is_prompt = self.is_learning or self._after_step or (self._gaps and self._gaps.is_on)
            self.emit = self._emit_and_build if is_prompt else self._pending.append
        finally:
            self._builder = None
            self._building.release()

    def _build(self) -> None:
        events = self._pending[:]
        del self._pending[: len(events)]
        self.tracker, updates = build_steps(self.tracker, events)
        for update in updates:
            if type(update) is LoopBegan:
                self._close_run(None)
                log = RunLog("loop", innermost(update.site))
                log.facts.step_source = Source()
                log.facts.batches_per_call = update.batches_per_call
                self._open_run(log, None)
            elif self.run:
                self.run.apply(update)
                self._steps_to_learn -= type(update) in (list, Validated)
            elif self.between.profiler and isinstance(update, ModelCalled):
                self.between.profiler.add_call(update.call)
        if self.run and isinstance(self.tracker, LoopTracker) and self.tracker.has_marks:
            self.run.facts.is_step_opaque = self.tracker.marks_are_opaque

    def begin_fit(self, log: RunLog, tracker: FitTracker, device: AsyncDevice | None) -> None:
        self.end_run()
        self.recompiles.clear()
        self.tracker = tracker
        self._open_run(log, device)

    def begin_validation(
        self, log: RunLog, tracker: FitTracker, device: AsyncDevice | None, start: float
    ) -> None:
        """Until `end_validation`, events go to the run's validation, which its first pass makes."""
        self.catch_up()
        with self._building:
            if run := self.run:
                self._training = self.tracker, run
                self.tracker = self._validating or tracker
                self.run = run.begin_validation(log, start, device)
        self.learn()

    def end_validation(self, end: float) -> None:
        self.emit(EpochEnded(end))
        self.catch_up()
        with self._building:
            if self._training and self.run:
                self.run.extend_pass(end)
                self._validating = self.tracker
                (self.tracker, self.run), self._training = self._training, None

    def end_run(self, error: BaseException | None = None) -> None:
        """It ends the run even where taking in its last events fails."""
        self.rest.end()
        try:
            self._pending.append(LoopEnded(bool(read_out_of_memory(self._frameworks, error))))
            self.catch_up()
        finally:
            if self._training:
                self.run = self._training[1]
            self._training = self._validating = None
            self._close_run(error)
            self._pending.clear()
            self.batch = None
            self.tracker, self.emit = LoopTracker(), self._emit_and_build
            self.is_learning, self.is_marking = True, False

    def _open_run(self, log: RunLog, device: AsyncDevice | None) -> None:
        log.thread = self._thread
        log.profiler_before = self.between.end() or log.profiler_before
        self._callers = set()
        self.run = run = ActiveRun(log, self._faults, self._frameworks)
        self._start(run, device)
        self._gaps = GapTimer(log, self._is_between_steps if log.is_loop else None)
        self._ticker = Ticker("recorder", self._make_tick(run, self._gaps), faults=self._faults)

    def _close_run(self, error: BaseException | None) -> None:
        run, ticker, self.run, self._ticker = self.run, self._ticker, None, None
        gaps, self._gaps = self._gaps, None
        try:
            if ticker:
                ticker.stop()
            if gaps:
                gaps.stop()
        finally:
            if run:
                run.close(error)

    def _make_tick(self, run: ActiveRun, gaps: GapTimer) -> Callable[[], float]:
        watch = Watch(run, gaps, self._faults, self._frameworks)

        def tick() -> float:
            late_s = watch.note_waking()
            self._faults.guard("step timing", lambda: self.catch_up(wait=False))
            if "step timing" in self._faults.off:
                self.rest.end()  # light hooks do not ask whether it is on
            tracker, loop, is_between = self.tracker, set[CodeType](), False
            if isinstance(tracker, LoopTracker):
                is_busy = self.is_muted or self._pending or tracker.is_in_step
                loop = {code for site in tracker.sites for code, _ in site}
                is_between = bool(tracker.calls) and not is_busy
                if run.fence:
                    run.fence.count_steps(tracker.calls + 1)
            return watch.look(late_s, loop, is_between_steps=is_between)

        return tick
