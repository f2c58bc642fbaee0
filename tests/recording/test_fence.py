"""How often an asynchronous device is probed. The device and the clock are simulated."""

from array import array
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest

from uplift_nb._recorder import completion, ticker
from uplift_nb._recorder.faults import Faults
from uplift_nb._recorder.split import completion_times

STEP_S, QUEUE = 0.02, 32


class Loop:
    """As in JAX, a launch returns at once unless the queue is full."""

    def __init__(self, monkeypatch):
        self.now, self.launches, self.done, self.marks = 0.0, [], [0.0], deque()
        monkeypatch.setattr(ticker, "perf_counter", lambda: self.now)
        device = SimpleNamespace(marks_in_order=True, mark=lambda: self.done[-1])
        self.probes = array("d")
        self.fence = completion.Fence(self.probes, device, Faults())
        self.fence.stop(drain=True)
        self.fence._marks = SimpleNamespace(put=self.marks.append)

    def step(self, host_s=1e-4, validates=False, device_s=STEP_S):
        self.now = max(self.now + host_s, self.done[-QUEUE:][0])
        self.take_marks(self.now)
        self.launches.append(self.now)
        self.done.append(max(self.now, self.done[-1]) + device_s)
        self.fence.launched(self.now, validates)

    def take_marks(self, until):
        while self.marks and self.marks[0][-1] <= until:
            launches, *probe = self.marks.popleft()
            launches.note_done(*probe)

    def intervals(self):
        self.take_marks(np.inf)
        return np.diff(self.probes[1::2])


@pytest.fixture
def loop(monkeypatch):
    return Loop(monkeypatch)


def test_a_device_that_stays_behind_is_probed_seldom_and_still_timed(loop):
    for _ in range(500):
        loop.step()
    assert loop.intervals()[-10:] == pytest.approx(completion.LONGEST_INTERVAL_S, abs=2 * STEP_S)
    launches = np.array(loop.launches)
    probes = np.column_stack([launches.searchsorted(loop.probes[::2]), loop.probes[1::2]])
    assert completion_times(launches, launches, probes) == pytest.approx(loop.done[1:], abs=1e-3)


@pytest.mark.parametrize("host_s", [0.021, 0.05])
def test_one_that_runs_dry_is_probed_often_again(loop, host_s):
    for number in range(1200):
        loop.step(host_s if number > 200 else 1e-4)
    assert loop.intervals()[-10:].max() <= completion.PROBE_INTERVALS_S[1] + host_s
    assert not loop.fence.is_device_busy(loop.now + STEP_S + 1e-3)


def test_a_burst_of_quick_steps_is_not_timed_by_its_first_ones_alone(loop):
    for _ in range(50):
        loop.step(device_s=1e-5)
    assert loop.probes[-2] >= loop.launches[25]


def test_probes_stay_close_enough_to_fall_between_two_validations(loop):
    for number in range(600):
        loop.step(validates=number % 15 >= 12)
    assert np.median(loop.intervals()[-30:]) < 12 * STEP_S / 1.5


def test_a_device_that_is_behind_is_busy_until_it_has_done_its_queue(loop):
    for _ in range(200):
        loop.step()
    assert loop.fence.is_device_busy(loop.done[-1] - STEP_S)
    assert not loop.fence.is_device_busy(loop.done[-1] + STEP_S)
