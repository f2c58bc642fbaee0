"""A run is looked at less often only while there is nothing to explain. No framework or thread."""

from math import nan
from statistics import fmean as mean
from types import SimpleNamespace

import pytest

from uplift_nb._core.source import Source
from uplift_nb._recorder import active, ticker, watch
from uplift_nb._recorder.devices import DeviceLog
from uplift_nb._recorder.faults import Faults
from uplift_nb._recorder.gap_timer import GapTimer
from uplift_nb._recorder.log import RunLog
from uplift_nb._recorder.probes import InputProbe
from uplift_nb._recorder.sampling import QUIET_INTERVAL_S, Sampler, Sampling
from uplift_nb._recorder.stacks import GilHolder


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    for module in (active, ticker, watch):
        monkeypatch.setattr(module, "perf_counter", lambda: now[0])
    return now


def pauses(clock, parts_at, seconds, *, prepare=lambda run: None):
    """`parts_at` gives a step's fetch, work and gap. Returns the pauses by their start."""
    log, found, start = RunLog("loop", Source()), {}, 0.0
    run = active.ActiveRun(log, Faults(), {})
    watching = watch.Watch(run, GapTimer(log, None), Faults(), {})
    while clock[0] < seconds:
        prepare(run)
        while start + sum((parts := parts_at(start))[:2]) <= clock[0]:
            fed, done, end = start + parts[0], start + sum(parts[:2]), start + sum(parts)
            log.append([start, end, parts[0], fed, fed, done, parts[1], 32, 1, 0, *[nan] * 8])
            start = end
        found[clock[0]] = pause_s = watching.look(0.0, set(), is_between_steps=False)
        clock[0] += pause_s
    return found


@pytest.mark.parametrize(
    ("parts", "is_calm"),
    [
        ((2e-4, 1e-3, 1e-4), True),
        ((2e-4, 0.02, 1e-3), True),
        ((5e-3, 0.02, 0.0), False),
        ((2e-4, 0.02, 5e-3), False),
    ],
)
def test_only_a_run_that_loses_no_time_is_looked_at_seldom(clock, parts, is_calm):
    longest_s = max(pauses(clock, lambda time: parts, 5).values())
    assert longest_s == watch.CALM_INTERVAL_S if is_calm else longest_s < 0.06


def test_a_long_step_in_progress_is_no_lost_time(clock):
    found = pauses(clock, lambda time: (2e-4, 0.3, 1e-4), 5)
    assert {pause_s for time, pause_s in found.items() if time > 1.5} == {watch.CALM_INTERVAL_S}


class CountingProbe(InputProbe):
    needs_samples, explains_waits = False, True

    def stages(self, fetches):
        return []


@pytest.mark.parametrize(("epoch_s", "longest_s"), [(60, 0.5), (0.2, 0.12)])
def test_waits_that_counters_explain_are_looked_at_as_often_as_their_iterator_needs(
    clock, epoch_s, longest_s
):
    def prepare(run):
        run.log.input_probe, run.followed_at = CountingProbe(), clock[0] // epoch_s * epoch_s

    found = pauses(clock, lambda time: (0.02, 0.002, 0.0), 5, prepare=prepare)
    assert longest_s / 2 < max(found.values()) <= longest_s


@pytest.mark.parametrize("is_busy", [True, False])
def test_host_time_needs_no_samples_while_the_device_has_work(clock, is_busy):
    def prepare(run):
        run.fence = SimpleNamespace(is_device_busy=lambda now: is_busy)

    found = pauses(clock, lambda time: (2e-4, 1e-3, 0.05), 5, prepare=prepare)
    assert (max(found.values()) == watch.CALM_INTERVAL_S) == is_busy


def test_a_long_calm_run_is_looked_at_closely_soon_after_it_turns_slow(clock):
    found = pauses(clock, lambda time: (2e-4, 0.01, 0.005 * (time > 100)), 110)
    assert min(pause_s for time, pause_s in found.items() if 50 < time < 100) == 0.5
    later = [pause_s for time, pause_s in found.items() if time > 103]
    assert mean(later) == pytest.approx(0.1, rel=0.05)


def test_looks_do_not_fall_into_step_with_the_loop(clock):
    found = pauses(clock, lambda time: (2e-4, 0.06, 0.04), 60)
    # Were each look to begin as a step does, the next would still find all its parts.
    places = [pause_s % 0.1 for time, pause_s in found.items() if time > 30]
    assert mean(place > 0.06 for place in places) == pytest.approx(0.4, abs=0.05)


def test_a_look_that_waited_for_the_gil_counts_for_the_code_that_was_seen_to_hold_it():
    holder = GilHolder()
    looks = [("index", 0.002), ("draw", 0.006), ("save", 0.0), ("index", 0.002), ("index", 0.002)]
    blamed = [holder.blame(*look) for look in looks]
    assert blamed == ["index", "draw", "save", "draw", "index"]


@pytest.mark.parametrize("is_quiet", [True, False])
def test_a_sampler_slows_down_at_once_only_while_it_is_quiet(monkeypatch, is_quiet):
    ticks = []
    monkeypatch.setattr(Sampling, "_start", lambda self, name, tick, close: ticks.append(tick) or 1)
    Sampling(DeviceLog(), {}, Faults()).poll(Sampler("own", list, 1.0, is_quiet=lambda: is_quiet))
    *_, last_s = (ticks[0]() for _ in range(5))
    assert (last_s == QUIET_INTERVAL_S) == is_quiet


@pytest.mark.parametrize(("queued_s", "gil_s"), [(0.0, 0.004), (0.003, 0.001), (0.005, 0.0)])
def test_a_wait_for_a_core_is_no_wait_for_the_gil(clock, monkeypatch, queued_s, gil_s):
    waited = [7.0]
    monkeypatch.setattr(watch, "read_core_wait", lambda: waited[0])
    log = RunLog("loop", Source())
    watching = watch.Watch(active.ActiveRun(log, Faults(), {}), GapTimer(log, None), Faults(), {})
    clock[0] += watching.look(0.0, set(), is_between_steps=False) + 0.004
    waited[0] += queued_s
    assert watching.note_waking() == pytest.approx(gil_s)
    assert list(log.gil_waits) == [pytest.approx(gil_s)]
