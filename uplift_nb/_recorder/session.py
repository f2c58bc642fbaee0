"""Connects hooks, recorders and runs. There is one session in a process."""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from math import inf
from typing import Any, Protocol

from uplift_nb._core.errors import UpliftError
from uplift_nb._core.measurements import TRAINING
from uplift_nb._recorder.active import BRIEF_RUN_S, ActiveRun, ask
from uplift_nb._recorder.faults import Faults
from uplift_nb._recorder.log import RunLog
from uplift_nb._recorder.probes import AsyncDevice, Probes
from uplift_nb._recorder.resting import Rest
from uplift_nb._recorder.sampling import INTERVAL_S, Opener
from uplift_nb._recorder.stream import Events


class Listener(Protocol):
    def add_run(self, log: RunLog) -> None: ...


class Session:
    def __init__(self, openers: Mapping[str, Opener]) -> None:
        self.faults = Faults()
        self.recorders: list[Listener] = []
        self.threads: dict[int, Events] = {}
        self.frameworks: dict[str, Probes] = {}  # those that are hooked, by module
        self.last_job: Any = None  # what the latest run trained, for experiments
        self.has_trained = False  # since the newest recorder was added
        self.rest = Rest(lambda: sum(bool(each.run) for each in list(self.threads.values())) == 1)
        self._openers = openers
        self._began = self._sampled_at = -inf  # of the latest run, and the latest sampled at once
        if hasattr(os, "register_at_fork"):
            # A child has none of the threads that take events in, and maybe a lock of theirs.
            os.register_at_fork(after_in_child=self.threads.clear)

    def events(self) -> Events:
        """Those of the calling thread."""
        thread = threading.get_ident()
        return self.threads.get(thread) or self.threads.setdefault(
            thread, Events(self.faults, self.frameworks, self._start_run, self.rest)
        )

    def add(self, recorder: Listener) -> None:
        self._end_loop(self.events(), None)
        self.recorders = [*self.recorders, recorder]
        self._began, self.has_trained = -inf, False

    def remove(self, recorder: Listener, error: BaseException | None) -> None:
        """A custom loop gives no sign that it is over, so it ends with its recorder."""
        is_last = self.recorders == [recorder]
        for events in list(self.threads.values()) if is_last else [self.events()]:
            self._end_loop(events, error)
            if is_last:
                events.between.stop()
        self.recorders = [other for other in self.recorders if other is not recorder]

    def catch_up(self) -> None:
        """Brings every open run up to the present."""
        for events in list(self.threads.values()):
            self.faults.guard("step timing", events.catch_up)

    def reset(self) -> None:
        for events in list(self.threads.values()):
            self.end_run(events, None)
            events.between.stop()
        self.threads.clear()
        self.frameworks.clear()
        self.faults.off.clear()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Nothing that this thread does meanwhile is recorded."""
        events = self.events()
        if not events.is_muted:
            self._end_loop(events, None)
        if events.is_muted or any(each.run for each in list(self.threads.values())):
            raise UpliftError(
                "Training or another experiment is going on. An experiment borrows the model, so "
                "run it when that has ended."
            )
        events.is_muted = True
        try:
            yield
        finally:
            events.is_muted = False

    def end_run(self, events: Events, error: BaseException | None) -> None:
        """Also when step timing is off, so that nothing goes on sampling."""
        try:
            events.end_run(error)
        except Exception as fault:
            self.faults.turn_off("step timing", fault)

    def find_async_device(self) -> AsyncDevice | None:
        return self.faults.guard("device timing", ask, self.frameworks, lambda f: f.device_fence())

    def _end_loop(self, events: Events, error: BaseException | None) -> None:
        if not events.fit:
            self.end_run(events, error)

    def _start_run(self, run: ActiveRun, device: AsyncDevice | None) -> None:
        for recorder in self.recorders:
            recorder.add_run(run.log)
        if run.log.kind in TRAINING:
            self.last_job, self.has_trained = None, True
        # In a loop of brief runs, one in each interval is sampled.
        is_likely_brief = (
            run.began - self._began < BRIEF_RUN_S and run.began - self._sampled_at < INTERVAL_S
        )
        self._began = run.began
        self._sampled_at = self._sampled_at if is_likely_brief else run.began
        device = self.find_async_device() if run.log.kind == "loop" else device
        run.start(self._openers, device, is_likely_brief=is_likely_brief)
