"""The input side of a run whose batches Python fetches from a loader."""

import itertools
from dataclasses import replace
from math import nan

from uplift_nb._core.measurements import Stage
from uplift_nb._recorder.line_timer import LineTimer
from uplift_nb._recorder.probes import InputProbe
from uplift_nb._recorder.tracing import Timings

feed_serials = itertools.count()  # for the feeds of all frameworks
UNTIMED_WORKERS = "a PyDataset is not timed inside its workers"


class LoaderTimings(InputProbe):
    def __init__(self, stage: Stage) -> None:
        self.unavailable = {"stages": UNTIMED_WORKERS} if stage.parallel else {}
        self.overlaps = stage.parallel
        self.lines = LineTimer()
        self._stage = stage
        self._batches = 0
        self._wall_s = self._cpu_s = 0.0
        self._batch_bytes = nan

    def add_time(self, wall_s: float, cpu_s: float) -> None:
        self._wall_s += wall_s
        self._cpu_s += cpu_s

    def add_batches(self, batches: int, batch_bytes: float) -> None:
        self._batches += batches
        self._batch_bytes = batch_bytes

    def traced_lines(self) -> list[Timings]:
        return [self.lines.read()]

    def stages(self, fetches: int) -> list[Stage]:
        stage = replace(self._stage, elements=self._batches, element_bytes=self._batch_bytes)
        # With workers, what we time is only the wait for them.
        if stage.parallel or not self._batches:
            return [stage]
        each_s = self._wall_s / self._batches
        stage = replace(stage, per_element_s=each_s, per_batch_s=each_s)
        if not stage.python:
            return [stage]
        cpu_s = self._cpu_s / self._batches
        return [replace(stage, python_per_batch_s=each_s, python_cpu_per_batch_s=cpu_s)]
