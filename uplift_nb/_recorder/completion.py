"""Finds out when an asynchronous device finishes a step, without making training wait for it."""

import queue
import threading
from time import perf_counter

from uplift_nb._recorder.faults import Faults
from uplift_nb._recorder.log import RunLog
from uplift_nb._recorder.probes import AsyncDevice, Wait

# Waking a thread for each of a thousand steps a second would be felt.
PROBE_INTERVAL_S = 0.01
# At the end of a run, queued steps get this long to finish; the rest are extrapolated.
DRAIN_TIMEOUT_S = 10.0


class Completions:
    def __init__(self, log: RunLog, device: AsyncDevice, faults: Faults) -> None:
        self._log = log
        self._device = device
        self._faults = faults
        self._next_probe = 0.0
        self._launched = self._probed = -1
        self._marks: queue.SimpleQueue[tuple[int, Wait] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="uplift-completion", daemon=True)
        self._thread.start()

    def launched(self, row: int) -> None:
        self._launched = row
        now = perf_counter()
        if self._device.marks_in_order or now >= self._next_probe or row == self._probed:
            self._next_probe = now + PROBE_INTERVAL_S
            self._probed = row
            self._marks.put((row, self._device.mark()))

    def _run(self) -> None:
        completions = self._log.completions
        while item := self._marks.get():
            row = item[0] if self._device.marks_in_order else self._launched
            time = self._faults.guard("device timing", item[1])
            if time is None:
                continue
            if completions and completions[-2] == row:
                completions[-1] = time  # a later call of the same step
            else:
                completions.fromlist([row, time])

    def stop(self, *, drain: bool) -> None:
        self._marks.put(None)
        self._thread.join(DRAIN_TIMEOUT_S if drain else 0.1)
