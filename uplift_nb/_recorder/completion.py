"""Finds out when an asynchronous device finishes a step, without making training wait for it."""

import queue
import sys
import threading
from array import array
from math import inf

from uplift_nb._recorder.faults import Faults
from uplift_nb._recorder.probes import AsyncDevice, Wait
from uplift_nb._recorder.ticker import slowing

# Waking a thread for each of a thousand steps a second would be felt. These are the times between
# two probes, in a young run and in one that is about a second old.
PROBE_INTERVALS_S, PROBE_GROWTH_S = (0.01, 0.1), 0.1
# A device that is this many launches behind does not run dry, so probes only measure its pace. They
# are then apart by half of the time that it has been busy without a break, up to this many seconds.
BEHIND_LAUNCHES, LONGEST_INTERVAL_S = 4, 0.5
# At the end of a run, queued steps get this long to finish; the rest are extrapolated.
DRAIN_TIMEOUT_S = 10.0


class _Launches:
    """Those of training, or those of a loop's validation."""

    def __init__(self, completions: "array[float]") -> None:
        self.completions = completions
        self.count = self.probes_left = 0
        self.per_step = 1
        self.due_time, self.due_count = 0.0, 0.0
        self.service_s = inf  # the device's time for each, at most
        self.probed = (0, -inf)  # the latest one's number, and when it was done
        self.busy_from = 0  # since that one, the device has not run dry or run the other kind

    @property
    def busy_s(self) -> float:
        return (self.count - self.busy_from) * self.service_s

    @property
    def busy_until(self) -> float:
        """When a device that was behind at the latest probe will have done them all."""
        number, done = self.probed
        return done + (self.count - number) * self.service_s if number > self.busy_from else -inf

    def note_done(self, number: int, launch: float, done: float) -> None:
        self.completions.fromlist([launch, done])
        (before, done_before), self.probed = self.probed, (number, done)
        self.service_s = max(min(done - launch, (done - done_before) / (number - before)), 1e-6)
        if done - launch <= max(BEHIND_LAUNCHES * self.service_s, _read_lateness()):
            self.busy_from = max(self.busy_from, number)


def _read_lateness() -> float:
    """The fence's thread may be late by a few turns of the GIL, so a shorter wait shows nothing."""
    return 3 * sys.getswitchinterval()


class Fence:
    """Adds (time of a launch, time at which the device had finished it) to `completions`."""

    def __init__(self, completions: "array[float]", device: AsyncDevice, faults: Faults) -> None:
        self.validation_completions = array("d")
        self._training = _Launches(completions)
        self._validation = _Launches(self.validation_completions)
        self._device = device
        self._faults = faults
        self._pace = slowing(*PROBE_INTERVALS_S, PROBE_GROWTH_S)
        self._latest_launch = 0.0
        self._awaited = inf  # the launch that its thread is waiting for
        self._marks: queue.SimpleQueue[tuple[_Launches, int, float, Wait | None] | None]
        self._marks = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="uplift-completion", daemon=True)
        self._thread.start()

    def launched(self, time: float, validates: bool = False) -> None:
        """Only a step's last launch shows when it is done, so a whole step's worth are probed."""
        launches, others = self._training, self._validation
        if validates:
            launches, others = others, launches
        self._latest_launch, others.busy_from = time, others.count
        launches.count += 1
        if time >= launches.due_time or launches.count >= launches.due_count:
            interval_s, unprobed = self._pace(), inf
            if self._device.marks_in_order:
                interval_s = max(interval_s, min(launches.busy_s / 2, LONGEST_INTERVAL_S))
                # A burst of launches can queue far more work than passes meanwhile on the host.
                # And the first are slow while caches are cold, so they cannot stand for many.
                unprobed = min(interval_s / launches.service_s, launches.count)
            launches.due_time, launches.due_count = time + interval_s, launches.count + unprobed
            launches.probes_left = launches.per_step
        if launches.probes_left:
            launches.probes_left -= 1
            wait = self._faults.guard("device timing", self._device.mark)
            self._marks.put((launches, launches.count, time, wait))

    def count_steps(self, begun: int) -> None:
        self._training.per_step = max(round(self._training.count / begun), 1)

    def is_device_busy(self, now: float) -> bool:
        return now - self._awaited > _read_lateness() or now < self._training.busy_until

    def _run(self) -> None:
        while item := self._marks.get():
            launches, number, launch, wait = item
            launch = launch if self._device.marks_in_order else self._latest_launch
            self._awaited = launch
            if wait and (done := self._faults.guard("device timing", wait)):
                self._faults.guard("device timing", launches.note_done, number, launch, done)
            self._awaited = inf
            del item, wait  # which may hold a result of the user's

    def stop(self, *, drain: bool) -> None:
        self._marks.put(None)
        self._thread.join(DRAIN_TIMEOUT_S if drain else 0.1)
