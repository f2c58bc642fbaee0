"""How often the live view paints, on a made-up run and a fake clock. No framework or thread."""

import made_up
import numpy as np
import pytest

from uplift_nb._api import process
from uplift_nb._frontends import live

FRAME_S = 1.5 * live.BUDGET  # which earns a pause of 1.5 s


def frame_times(monkeypatch, step_s_at, seconds):
    runs, clock, painted = process.Runs(), made_up.Clockwork(), []
    runs._store.origin = clock.origin
    runs._store.add(clock.log)
    now = [clock.origin]
    monkeypatch.setattr(live, "perf_counter", lambda: now[0])
    monkeypatch.setattr(live, "thread_time", lambda: FRAME_S * len(painted))
    monkeypatch.setattr(live, "Ticker", lambda *_, **__: None)
    view = live.LiveView(runs, lambda page: painted.append(now[0] - clock.origin))
    now[0] += live.INTERVAL_S
    while now[0] - clock.origin < seconds:
        while clock.time + (step_s := step_s_at(clock.time - clock.origin)) <= now[0]:
            clock.train(0.0, [step_s])
        now[0] += view._tick()
    return np.array(painted)


def test_a_run_that_keeps_its_pace_is_painted_half_as_often(monkeypatch):
    times = frame_times(monkeypatch, lambda time: 0.01, 15)
    assert times == pytest.approx([0.5, 3.5, 6.5, 9.5, 12.5])


def test_a_change_of_pace_is_painted_at_the_full_rate(monkeypatch):
    times = frame_times(monkeypatch, lambda time: 0.01 if time < 6.5 else 0.03, 12)
    assert times == pytest.approx([0.5, 3.5, 6.5, 8.0, 9.5, 11.0])
