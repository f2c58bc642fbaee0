"""Finds out when an asynchronous device finishes a step, without making training wait for it."""

import queue
import threading
from array import array

from uplift_nb._recorder.faults import Faults
from uplift_nb._recorder.probes import AsyncDevice, Wait

# Waking a thread for each of a thousand steps a second would be felt.
PROBE_INTERVAL_S = 0.01
# At the end of a run, queued steps get this long to finish; the rest are extrapolated.
DRAIN_TIMEOUT_S = 10.0


class Fence:
    """Adds (time of a launch, time at which the device had finished it) to `completions`."""

    def __init__(self, completions: "array[float]", device: AsyncDevice, faults: Faults) -> None:
        self._completions = completions
        self._device = device
        self._faults = faults
        self._next_probe = self._latest_launch = 0.0
        self._launches = self._probes_left = 0
        self._launches_per_step = 1
        self._marks: queue.SimpleQueue[tuple[float, Wait | None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="uplift-completion", daemon=True)
        self._thread.start()

    def launched(self, time: float) -> None:
        """Only a step's last launch shows when it is done, so a whole step's worth are probed."""
        self._latest_launch = time
        self._launches += 1
        if self._device.marks_in_order or time >= self._next_probe:
            self._next_probe, self._probes_left = time + PROBE_INTERVAL_S, self._launches_per_step
        if self._probes_left:
            self._probes_left -= 1
            self._marks.put((time, self._faults.guard("device timing", self._device.mark)))

    def count_steps(self, begun: int) -> None:
        self._launches_per_step = max(round(self._launches / begun), 1)

    def _run(self) -> None:
        while item := self._marks.get():
            launch, wait = item
            launch = launch if self._device.marks_in_order else self._latest_launch
            if wait and (done := self._faults.guard("device timing", wait)):
                self._completions.fromlist([launch, done])

    def stop(self, *, drain: bool) -> None:
        self._marks.put(None)
        self._thread.join(DRAIN_TIMEOUT_S if drain else 0.1)
