"""The state that a process has only once: its hub, its hooks and its latest runs."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from math import isnan, nan
from time import perf_counter

from uplift_nb._core.measurements import Run
from uplift_nb._core.summary import summarise
from uplift_nb._core.targets import Aim
from uplift_nb._recorder.assemble import assemble
from uplift_nb._recorder.hub import Hub
from uplift_nb._recorder.log import RunLog
from uplift_nb._recording import Recording
from uplift_nb._samplers import OPENERS
from uplift_nb._tf.attach import Attachment

# A live view reads this many of the latest calls, so that its cost does not grow with the run.
LIVE_WINDOW = 2000

hub = Hub(OPENERS)
latest: "Runs | None" = None

_lock = threading.RLock()
_attachment: Attachment | None = None
_holders = 0


@contextmanager
def hooks() -> Iterator[None]:
    """Keeps TensorFlow and Keras hooked. The last holder to leave removes every patch."""
    global _attachment, _holders
    with _lock:
        _attachment = _attachment or Attachment(hub)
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
    watch = hub.watch()
    saved = hub.recorders, hub.subject, latest, watch.busy
    runs = Runs()
    try:
        hub.recorders, watch.busy = [], False
        runs.start()
        yield runs
    finally:
        runs.stop(None)
        hub.recorders, hub.subject, latest, watch.busy = saved


def latest_rate() -> float:
    """The examples per second of the latest run, as a baseline for those that follow."""
    return latest.rate() if latest else nan


class Runs:
    """The runs that begin between `start` and `stop`."""

    def __init__(self, on_run: Callable[[], None] | None = None, aim: Aim | None = None) -> None:
        """`on_run` is called on the training thread as each run begins."""
        self.aim = aim or Aim()
        self.logs: list[RunLog] = []
        self._on_run = on_run
        self._origin = perf_counter()
        self._final: tuple[Run, ...] | None = None
        self._rate: tuple[object, float] = (None, nan)

    def start(self) -> None:
        self._final = None
        if not self.logs and isnan(self.aim.baseline_per_s):
            self.aim = replace(self.aim, baseline_per_s=latest_rate())
        hub.add(self)

    def stop(self, error: BaseException | None) -> None:
        hub.remove(self, error)

    def exposed(self, address: int | str | None) -> AbstractContextManager[object]:
        """Serves the latest steps' figures to Prometheus, if there is an address."""
        if address is None:
            return nullcontext()
        from uplift_nb._samplers.exporter import exposed

        return exposed(address, lambda: self.live() if self.logs else None, hub.faults)

    def add_run(self, log: RunLog) -> None:
        global latest
        latest = self
        # A cell's own panel and verdict show the targets of a `record()` block inside it.
        aims = [r.aim for r in hub.recorders if isinstance(r, Runs) and r.aim.targets]
        if self._on_run and aims:
            self.aim = aims[-1]
        self.logs.append(log)
        if self._on_run:
            hub.faults.guard("live view", self._on_run)

    def snapshot(self) -> tuple[Run, ...]:
        if self._final is not None:
            pairs = zip(self._final, self.logs, strict=True)
            return tuple(replace(run, trials=tuple(log.trials)) for run, log in pairs)
        is_over = self not in hub.recorders and not any(log.open for log in self.logs)
        runs = tuple(assemble(log, self._origin) for log in self.logs[:])
        self._final = runs if is_over else None
        return runs

    def rate(self) -> float:
        """Of the last run's latest steps. Every cell asks for it, so it is kept."""
        log = self.logs[-1]
        if self._rate[0] != (id(log), log.calls):
            run = hub.faults.guard("the baseline", self.live)
            self._rate = ((id(log), log.calls), summarise(run.steps).examples_per_s if run else nan)
        return self._rate[1]

    def recording(self) -> Recording:
        return Recording(self.snapshot(), self.aim)

    def live_aim(self) -> Aim:
        """A live view has only the latest run, so it is told the rate of the first."""
        if not self.aim.targets or len(self.logs) < 2:
            return self.aim
        first = assemble(self.logs[0], self._origin, LIVE_WINDOW)
        return replace(self.aim, baseline_per_s=summarise(first.steps).examples_per_s)

    def live(self) -> Run:
        """The latest steps of the latest run."""
        return assemble(self.logs[-1], self._origin, LIVE_WINDOW)
