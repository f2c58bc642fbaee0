"""A bounded history of device readings."""

from array import array
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from math import inf, nan
from typing import NamedTuple

import numpy as np

from uplift_nb._core.hardware import METRICS, About, Device, Floats
from uplift_nb._core.resampling import thin_samples

MOST_SAMPLES = 1024
# When a history is full, all but its latest samples are merged into equal intervals.
LATEST_SAMPLES, MERGED_SAMPLES = 256, 384
# A live view of quick steps shows this many, which go further back than its steps.
FEWEST_SAMPLES = 120
MOST_CLIENTS = 64


class Reading(NamedTuple):
    name: str
    kind: str
    values: Mapping[str, float]
    about: About = About()


class History:
    """Covers a run of any length in a fixed space. A row is a time, a span, and the metrics."""

    def __init__(self, metrics: Sequence[str]) -> None:
        self.metrics = metrics
        self._values = array("d")

    def append(self, time: float, span_s: float, values: Mapping[str, float]) -> None:
        self._values.fromlist([time, span_s, *(values.get(name, nan) for name in self.metrics)])
        if len(self._values) > MOST_SAMPLES * (2 + len(self.metrics)):
            rows = self.rows()
            parts = [
                thin_samples(rows[:-LATEST_SAMPLES], self.metrics, MERGED_SAMPLES),
                rows[-LATEST_SAMPLES:],
            ]
            self._values = array("d", np.concatenate(parts).tobytes())

    def rows(self, since: float = -inf) -> Floats:
        """From that time on, but the latest few in any case."""
        values, width = self._values, 2 + len(self.metrics)
        starts = range(0, max(len(values) - FEWEST_SAMPLES * width, 0), width)
        first = width * bisect_left(starts, since, key=values.__getitem__)
        return np.frombuffer(values[first:], dtype=np.float64).reshape(-1, width)


class _DeviceHistory(History):
    def __init__(self, reading: Reading) -> None:
        super().__init__(METRICS[reading.kind])
        self.kind, self.about = reading.kind, reading.about


class DeviceLog:
    """Each device has one writer. Any thread may read."""

    def __init__(self) -> None:
        self._histories: dict[str, _DeviceHistory] = {}

    def add(self, time: float, span_s: float, readings: Iterable[Reading]) -> None:
        for reading in readings:
            history = self._histories.get(reading.name)
            if history is None:
                if reading.kind == "client" and self._count("client") >= MOST_CLIENTS:
                    self._forget_a_client()
                history = _DeviceHistory(reading)
            history.append(time, span_s, reading.values)
            self._histories[reading.name] = history

    def cores(self) -> float:
        return self._count("core") or nan

    def series(self, origin: float, until: float, since: float = -inf) -> tuple[Device, ...]:
        devices = []
        for name, history in list(self._histories.items()):
            rows = history.rows(since)
            time, span, *columns = (rows if rows[-1, 0] <= until else rows[rows[:, 0] <= until]).T
            metrics = dict(zip(history.metrics, columns, strict=True))
            devices.append(Device(name, history.kind, time - origin, span, metrics, history.about))
        return tuple(sorted(devices, key=_order))

    def _count(self, kind: str) -> int:
        return sum(history.kind == kind for history in list(self._histories.values()))

    def _forget_a_client(self) -> None:
        """The one that has been gone longest."""
        clients = {name: h for name, h in list(self._histories.items()) if h.kind == "client"}
        self._histories.pop(min(clients, key=lambda name: clients[name].rows()[-1, 0]), None)


_KINDS = {kind: position for position, kind in enumerate(METRICS)}


def _order(device: Device) -> tuple[int, int, str]:
    """Samplers answer in any order. A shorter name has the smaller number."""
    return _KINDS[device.kind], len(device.name), device.name
