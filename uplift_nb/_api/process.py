"""The state that a process has only once: its session, its hooks and its latest runs."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from math import isnan, nan

from uplift_nb._api.recording import Recording
from uplift_nb._api.source_lines import read_line
from uplift_nb._core.edits import Fix
from uplift_nb._core.measurements import Run
from uplift_nb._core.privacy import anonymise
from uplift_nb._core.summary import summarise
from uplift_nb._core.targets import Aim
from uplift_nb._core.windows import window
from uplift_nb._frameworks.attach import Attachment
from uplift_nb._recorder.journal import Journal
from uplift_nb._recorder.log import RunLog
from uplift_nb._recorder.session import Session
from uplift_nb._recorder.store import RunStore
from uplift_nb._samplers import OPENERS
from uplift_nb._views.comparison import Comparison
from uplift_nb._views.report import Origin
from uplift_nb._views.view import Result

# A live view reads this many of the latest steps, so that its cost does not grow with the run.
LIVE_STEPS, FEWEST_LIVE_CALLS = 1000, 30

session = Session(OPENERS)
latest: "Runs | None" = None

_lock = threading.RLock()
_attachment: Attachment | None = None
_holders = 0


@contextmanager
def hooks() -> Iterator[None]:
    """Keeps the frameworks hooked. The last holder to leave removes every patch."""
    global _attachment, _holders
    with _lock:
        _attachment = _attachment or Attachment(session)
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if not _holders:
                attachment, _attachment = _attachment, None
                attachment.remove()


@contextmanager
def recorded_apart() -> Iterator["Runs"]:
    """Records training of the kit's own, which no other recorder sees and nothing remembers."""
    global latest
    events = session.events()
    saved = session.recorders, session.last_job, latest, events.is_muted
    runs = Runs()
    try:
        session.recorders, events.is_muted = [], False
        runs.start()
        yield runs
    finally:
        runs.stop(None)
        session.recorders, session.last_job, latest, events.is_muted = saved


def latest_rate() -> float:
    """The examples per second of the latest run, as a baseline for those that follow."""
    return latest.rate() if latest else nan


def keep_result(name: str, comparison: Comparison, fix: Fix | None = None) -> None:
    """Keeps it for the latest run's report, without its arms' notes, which may quote data."""
    if latest:
        latest.results[name] = replace(comparison._result(fix), notes=comparison._notes)


def _failed_at_once(log: RunLog) -> bool:
    """An error in the first step is the user's news, unless memory ran out or no batch came."""
    is_explained = log.out_of_memory or (log.stall and log.stall.activity == "input")
    return bool(log.ended_by and not log.calls and not is_explained)


class Runs:
    """The runs that begin between `start` and `stop`."""

    def __init__(self, on_run: Callable[[], None] | None = None, aim: Aim | None = None) -> None:
        """`on_run` is called on the training thread as each run begins."""
        self.aim = aim or Aim()
        self.results: dict[str, Result] = {}  # those that are not saved with the runs, by name
        self._replaced: Runs | None = None  # the latest before these, while they are recorded
        self._has_measured = False  # in a run before the latest
        self._store = RunStore()
        self._on_run = on_run
        self._final: tuple[Run, ...] | None = None
        self._turned_off: dict[str, str] = {}
        self._rate: tuple[object, float] = (None, nan)

    @property
    def logs(self) -> tuple[RunLog, ...]:
        """Of the latest run, and of any other that is still open."""
        return self._store.logs

    @property
    def count(self) -> int:
        return self._store.count

    @property
    def has_measurements(self) -> bool:
        return self._has_measured or not all(map(_failed_at_once, self.logs))

    def start(self) -> None:
        self._final, self._turned_off = None, session.faults.off
        if not self.logs and isnan(self.aim.baseline_per_s):
            self.aim = replace(self.aim, baseline_per_s=latest_rate())
        session.add(self)

    def stop(self, error: BaseException | None) -> None:
        global latest
        session.remove(self, error)
        self._turned_off = dict(session.faults.off)
        self._give_job_back()
        if latest is self and not self.has_measurements:
            latest = self._replaced
        self._replaced = None

    def _give_job_back(self) -> None:
        """A run that fails on its first step does not take the place of the one before."""
        for log in self.logs[-1:]:
            if log.replaced_job and _failed_at_once(log):
                session.last_job = log.replaced_job
            log.replaced_job = None

    def exposed(self, address: int | str | None) -> AbstractContextManager[object]:
        """Serves the latest steps' figures to Prometheus, if there is an address."""
        if address is None:
            return nullcontext()
        from uplift_nb._monitoring.exporter import exposed

        return exposed(address, lambda: self.live() if self.logs else None, session.faults)

    @contextmanager
    def written(self, journal: Journal | None) -> Iterator[None]:
        if journal:
            journal.start(self._store, lambda: self.aim, session.faults)
        try:
            yield
        finally:
            if journal:
                journal.stop()

    def add_run(self, log: RunLog) -> None:
        global latest
        self._give_job_back()
        log.replaced_job, self._has_measured = session.last_job, self.has_measurements
        if not self.logs:
            self._replaced = latest
        latest = self
        # A cell's own panel and verdict show the targets of a `record()` block inside it.
        aims = [r.aim for r in session.recorders if isinstance(r, Runs) and r.aim.targets]
        if self._on_run and aims:
            self.aim = aims[-1]
        self._store.add(log)
        session.faults.guard("summarising old runs", self._store.tidy)
        if self._on_run:
            session.faults.guard("live view", self._on_run)

    def snapshot(self) -> tuple[Run, ...]:
        if self._final is None:
            session.catch_up()
            is_over = self not in session.recorders and not any(log.open for log in self.logs)
            runs = self._store.runs()
            self._final = runs if is_over else None
            return runs
        trials = [tuple(log.trials) for log in self.logs[-1:]]  # experiments are on the last run
        return self._final[:-1] + tuple(replace(self._final[-1], trials=each) for each in trials)

    def rate(self) -> float:
        """Of the last run's latest steps. Every cell asks for it, so it is kept."""
        log = self.logs[-1]
        if self._rate[0] != (self.count, log.calls):
            run = session.faults.guard("the baseline", self.live)
            self._rate = (
                (self.count, log.calls),
                summarise(run.steps).examples_per_s if run else nan,
            )
        return self._rate[1]

    def recording(self) -> Recording:
        turned_off = {probe: anonymise(why) for probe, why in dict(self._turned_off).items()}
        origin = Origin(read_line, tuple(self.results.values()), turned_off)
        return Recording(self.snapshot(), self.aim, _origin=origin)

    def live_aim(self) -> Aim:
        """A live view has only the latest run, so it is told the rate of the first."""
        if not self.aim.targets or self.count < 2:
            return self.aim
        first = self._store.run(next(self._store.numbered())[1], LIVE_STEPS)
        return replace(self.aim, baseline_per_s=summarise(first.steps).examples_per_s)

    def live(self) -> Run:
        """The latest steps of the latest run, with the stage timings of their time."""
        session.catch_up()
        log = self.logs[-1]
        run = self._store.run(log, max(LIVE_STEPS // log.facts.batches_per_call, FEWEST_LIVE_CALLS))
        return window(run, run.first_step) if run.first_step else run
