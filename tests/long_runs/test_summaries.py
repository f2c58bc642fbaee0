"""Old steps and old runs are summarised, and totals, tails and spikes survive that."""

import gc
import tracemalloc

import made_up
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import uplift_nb
from uplift_nb._core.slimming import weight
from uplift_nb._core.summary import summarise_runs
from uplift_nb._recorder import ageing, store
from uplift_nb._recorder.devices import DeviceLog, Reading

EXACT = ("count", "total_s", "variation", "examples_per_s", "input_wait_fraction", "host_fraction")
EXACT += ("idle_gaps", "longest_idle_gap_s")


def assert_alike(found, truth):
    for name in EXACT:
        assert getattr(found, name) == pytest.approx(getattr(truth, name), rel=1e-6), name
    for name in ("median_s", "p95_s", "p99_s"):
        assert getattr(found, name) == pytest.approx(getattr(truth, name), rel=0.006), name


@settings(max_examples=12)
@given(st.integers(0, 1000), st.integers(1, 4000), st.sampled_from([1, 1, 7]), st.floats(0.01, 1.5))
def test_summarising_changes_no_figure(seed, count, batches, spread):
    def run(held):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(ageing, "HELD_STEPS", held)
            patch.setattr(ageing, "STEPS_AT_ONCE", 700)
            parts = [made_up.steady(count + 1, 0.01, spread, seed + n) for n in range(3)]
            return made_up.Clockwork().train(*parts, callback="Log", batches=batches).run()

    short, whole = run(300), run(10**9)
    assert len(short.steps) < 1300 + 2 * batches
    assert_alike(summarise_runs([short]), summarise_runs([whole]))
    frame = uplift_nb.Recording([short]).steps
    assert frame["count"].sum() == whole.step_count
    assert frame["start_s"].is_monotonic_increasing
    assert frame["longest_s"].max() == pytest.approx(whole.steps.duration_s.max())


@pytest.mark.parametrize("count", [150_000, pytest.param(10_000_000, marks=pytest.mark.slow)])
def test_a_long_run_keeps_its_spikes_and_not_its_steps(count):
    clock = made_up.Clockwork().train(0.0, made_up.steady(1234, 0.06))
    clock.train(0.0, 0.06, [45.0], callback="Checkpoint")
    clock.log.validations.fromlist([clock.time, clock.time + 7])
    clock.time += 7
    while clock.log.batches < count:
        clock.train(0.0, made_up.steady(10_000, 0.06), 0.0001, callback="Progress")
    recording = clock.recording()
    steps, report = recording.steps, uplift_nb.diagnose(recording)
    spike = steps.loc[steps["duration_s"].idxmax()]
    assert (spike["step"], spike["count"], spike["host_function"]) == (1234, 1, "Checkpoint")
    assert spike["duration_s"] == pytest.approx(45.06)
    assert len(steps) < 63_000
    assert len(clock.log.host_times) < 3 * 75_000
    figures = report.to_dict()
    assert (figures["warmup_steps"], figures["validation_s"]) == (1, pytest.approx(7))
    assert figures["steps"]["count"] == clock.log.batches - 1
    assert (steps["duration_s"] * steps["count"]).sum() == pytest.approx(
        clock.time - clock.origin - 7
    )
    assert report.cause == "compute"
    assert "steps are summarised" in str(report)
    assert len(report._repr_html_()) < 100_000


def test_pauses_too_rare_for_the_held_steps_are_still_the_verdict(monkeypatch):
    monkeypatch.setattr(ageing, "HELD_STEPS", 500)
    monkeypatch.setattr(ageing, "STEPS_AT_ONCE", 300)
    clock = made_up.Clockwork().train(0.0, made_up.steady(2000, 0.01))
    for _ in range(6):
        clock.train(0.0, 0.01, [15.0], callback="Checkpoint")
        clock.log.validations.fromlist([clock.time, clock.time + 5])
        clock.time += 5
        clock.train(0.0, made_up.steady(2000, 0.01))
    [finding] = uplift_nb.diagnose(clock.recording()).findings
    assert (finding.id, finding.cause, finding.function) == ("rare-pauses", "host", "Checkpoint")


def test_a_week_of_samples_keeps_totals_and_peaks():
    log, count = DeviceLog(), 6000
    for number in range(count):
        values = {"read_bytes_per_s": 1e9 * (number == 70), "memory_bytes": 1 + (number == 90)}
        log.add(100.0 * (number + 1), 100.0, [Reading("process", "process", values)])
    [process] = log.series(0, np.inf)
    assert len(process.time_s) <= 1024
    assert process["read_bytes_per_s"] @ process.span_s == pytest.approx(1e11)
    assert process["memory_bytes"].max() == 2


def test_many_runs_share_a_fixed_room(monkeypatch):
    monkeypatch.setattr(store, "ROOM_BYTES", 400_000)
    held, every = store.RunStore(), []
    for number in range(60):
        clock = made_up.Clockwork(time=held.origin + 100 * number)
        held.add(clock.log)
        held.tidy()
        clock.train(
            0.0, made_up.steady((5, 1500, 300)[number % 3], 0.01, 0.4, number)
        ).log.open = False
        every.append(clock.run())
    runs = held.runs()
    assert sum(map(weight, runs[:-1])) <= 400_000
    assert (sum(run.pooled for run in runs), runs[0].pooled) == (60, 1)
    assert len(runs) < 60
    assert_alike(summarise_runs(runs), summarise_runs(every))
    kept, whole = (uplift_nb.diagnose(uplift_nb.Recording(r)).to_dict() for r in (runs, every))
    assert kept["findings"][0]["id"] == "between-runs"  # the runs begin 100 s apart
    assert kept["time"]["compute_s"] == pytest.approx(whole["time"]["compute_s"])
    assert kept["time"]["total_s"] == pytest.approx(5900, abs=5)


@pytest.mark.slow
def test_marked_steps_stop_taking_memory():
    def held_after(count):
        for _ in range(count):
            with uplift_nb.step(examples=1):
                pass
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        with uplift_nb.record() as recorder:
            early, late = held_after(100_000), held_after(200_000)
    finally:
        tracemalloc.stop()
    assert late - early < 2e6
    assert recorder.snapshot().steps["count"].sum() == 300_000
