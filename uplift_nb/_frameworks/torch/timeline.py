"""Times the parts of a step on its device, without ever waiting for the device.

On a GPU each mark is a CUDA event. The training thread reads those that have passed, some steps
later. No other thread touches them, since that would break a CUDA graph that is being captured.
"""

from collections import Counter, deque
from math import inf
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

import torch

from uplift_nb._recorder.log import RunLog

# A device that is this far behind gets no more marks until it has caught up.
MOST_PENDING = 256
KEPT_TIMES = 31  # of each phase
_PHASES = ("copy", "forward", "backward", "optimizer")


class _Mark(NamedTuple):
    event: Any
    queued_at: float
    phase: str
    launch: float | None


class Timeline:
    def __init__(self, device: torch.device, log: RunLog) -> None:
        self.sync_s = 0.0  # spent on other workers, and not yet reported
        self._device = device
        self.is_cuda = device.type == "cuda"
        self._log = log
        self._times = {phase: deque[float](maxlen=KEPT_TIMES) for phase in _PHASES}
        self._counts = Counter[str]()
        self._pending: deque[_Mark] = deque()
        self._latest: Any = None  # the last event that was read
        self._latest_at = -inf  # when the device reached the last mark that was read

    @property
    def unread_since(self) -> float:
        """When the oldest mark that has not been read was queued."""
        return self._pending[0].queued_at if self._pending else inf

    def mark(self, phase: str = "", launch: float | None = None) -> None:
        """Ends `phase`, which began at the mark before. `launch` is given at a step's last mark."""
        now = perf_counter()
        if not self.is_cuda:
            self._add(phase, now - self._latest_at)
            self._latest_at = now
        elif not torch.cuda.is_current_stream_capturing():
            event = torch.cuda.Event(enable_timing=True)
            event.record(torch.cuda.current_stream(self._device))
            self._pending.append(_Mark(event, now, phase, launch))

    def read(self) -> bool:
        """Takes in the marks that the device has passed. False if it is far behind."""
        if self._pending and torch.cuda.is_current_stream_capturing():
            return False
        while self._pending and self._pending[0].event.query():
            mark = self._pending.popleft()
            seconds = self._latest.elapsed_time(mark.event) / 1e3 if self._latest else 0.0
            # CUDA tells only the time between two events. That each passed after it was queued,
            # and before now, ties them to our clock, and keeps the two clocks from drifting apart.
            self._latest_at = min(max(self._latest_at + seconds, mark.queued_at), perf_counter())
            self._latest = mark.event
            self._add(mark.phase, seconds)
            log = self._log.validation if mark.phase == "validation" else self._log
            if mark.launch and log:
                log.completions.fromlist([mark.launch, self._latest_at])
        return len(self._pending) < MOST_PENDING

    def _add(self, phase: str, seconds: float) -> None:
        if phase == "sync":
            self.sync_s += seconds
        elif phase in _PHASES and seconds < inf:
            self._times[phase].append(seconds)
            self._counts[phase] += 1

    def phases(self) -> dict[str, float]:
        """The usual seconds for each backward pass. Any thread may ask."""
        counts = self._counts.copy()
        return {
            phase: median(times.copy()) * counts[phase] / counts["backward"]
            for phase, times in self._times.items()
            if counts[phase] and counts["backward"] and (self.is_cuda or phase != "copy")
        }
