"""A card that idles is never healthy, and its neighbours in other containers are seen."""

import os
from dataclasses import replace

import made_up
import numpy as np
import pytest
from nvidia_driver import IDLE, POWER_CAP
from scenarios import expect, expect_nothing, found, latest, train, unavailable, verdict

import uplift_nb
from uplift_nb._core import usage
from uplift_nb._core.hardware import About, Device, Placement
from uplift_nb._core.measurements import Stage
from uplift_nb._core.observations import StepPart
from uplift_nb._core.source import Source
from uplift_nb._diagnosis.busy_device import measure_idle_share

HOST_PID = 2**22 + 1  # no process has it


def on_card(use, compute_s, *, examples=256, **facts):
    run = made_up.Clockwork().train(0.0, made_up.steady(600, compute_s), examples=examples).run()
    times = np.linspace(0.5, 600 * compute_s, 12)
    metrics = {"utilization": np.full(12, use)}
    card = Device("gpu:0", "gpu", times, np.diff(times, prepend=0), metrics, About(ordinal=0))
    facts |= {"placement": Placement("TensorFlow", "gpu", (0,), 1), "devices": (card,)}
    return uplift_nb.diagnose(uplift_nb.Recording([replace(run, framework="TensorFlow", **facts)]))


def part(kind, **fields):
    return {"step_parts": (StepPart(kind, Source("Front"), **fields),)}


def test_a_card_that_is_busy_in_float64_is_not_healthy():
    report = on_card(0.98, 0.05, **part("float64"))
    expect(report, "configuration", "float64")
    assert "at least 2.0x" in str(report).splitlines()[0]


@pytest.mark.parametrize(
    ("compute_s", "facts", "cause", "finding"),
    [
        (0.004, {}, "small_batch", "small-batch"),
        (0.004, {"examples": 4096}, "small_batch", "small-batch"),
        (0.03, {}, "unknown", "idle-device"),
        (0.004, {"is_step_opaque": True}, "unknown", "idle-device"),
        (0.03, part("unfused rnn", settings=("unroll=True",)), "configuration", "idle-in-rnn"),
        (0.03, part("example loop", ops=20), "small_batch", "idle-in-loop"),
        (0.03, part("string ops"), "host", "cpu-ops-in-step"),
        (0.03, part("python", wall_s=0.025, cpu_s=0.024), "host", "python-in-step"),
        (0.03, part("dense update", size=4e8), "unknown", "dense-embedding"),
        (
            0.03,
            {"stages": (Stage(None, "arrays", "arrays", element_bytes=150e6),)},
            "interconnect",
            "host-copies",
        ),
    ],
)
def test_why_it_idles(compute_s, facts, cause, finding):
    report = on_card(0.12, compute_s, **facts)
    expect(report, cause, finding)
    assert "Healthy" not in str(report)


def test_only_a_busy_card_is_healthy():
    expect_nothing(on_card(0.9, 0.004, **part("unfused rnn")))
    assert [on_card(use, 0.03).cause for use in (0.45, np.nan)] == ["unknown"] * 2
    assert on_card(0.12, 0.03).findings[0].experiment == "batch-size"


@pytest.mark.parametrize("pause", ["closings", "validations"])
def test_a_pause_between_epochs_does_not_make_the_steps_idle(pause):
    clock = made_up.Clockwork()
    for _ in range(2):
        clock.train(0.0, np.full(300, 0.01))
        getattr(clock.log, pause).fromlist([clock.time, clock.time + 4])
        clock.time += 4
    times = np.arange(0.5, 10.1, 0.5)
    metrics = {"utilization": np.where((times > 3) & (times <= 7), 0.0, 0.8)}
    card = Device("gpu:0", "gpu", times, np.full(20, 0.5), metrics, About(ordinal=0))
    assert usage.mean(clock.run(), card, "utilization") == pytest.approx(0.8)


@pytest.mark.parametrize(("own_use", "idle"), [(90, 0.1), (30, np.nan)])
def test_a_neighbours_work_is_not_taken_for_the_runs(nvidia, own_use, idle):
    nvidia.add(utilization=90, used=10e9, ours=False)
    nvidia.process(0, 0, os.getpid(), 9e9, own_use)
    [run] = train()._runs
    steps = replace(run.steps, duration_s=run.steps.duration_s + 1)  # long enough for a reading
    run = replace(run, steps=steps, placement=Placement("TensorFlow", "gpu", (0,), 1))
    assert measure_idle_share(run) == pytest.approx(idle, nan_ok=True)


def test_a_neighbour_that_the_driver_does_not_list(nvidia):
    nvidia.add(utilization=100, used=39.5e9, ours=False)
    nvidia.process(0, 0, os.getpid(), 9e9, 30)
    expect(verdict(), "contention", "shared-gpu", "70% of its time", "another container")


def test_samples_under_the_hosts_numbers_make_no_process_idle(nvidia):
    nvidia.add(utilization=100, used=21e9, ours=False)
    for slot, (pid, held, use) in enumerate([(os.getpid(), 9e9, 45), (HOST_PID, 12e9, 55)]):
        nvidia.process(0, slot, pid, held, use)
        nvidia.set(0, **{f"sampled_as_{slot}": HOST_PID + 10 + slot})
    report = verdict()
    assert found(report) == {"shared-gpu": "problem"}
    assert "at least" in str(report)


def test_our_own_process_under_the_hosts_number_is_never_named(nvidia):
    nvidia.add(utilization=100, used=39e9, ours=False)
    nvidia.process(0, 0, HOST_PID, 9e9, 25)
    nvidia.process(0, 1, HOST_PID + 1, 30e9, 75)
    report = verdict()
    expect(report, "contention", "shared-gpu", "1 other program")
    assert str(HOST_PID) not in str(report)


def test_a_t4_at_its_own_power_limit_is_no_problem(nvidia):
    limits = dict.fromkeys(("power_mw", "power_limit_mw", "default_power_limit_mw"), 70e3)
    nvidia.add("Tesla T4", reasons=POWER_CAP, clock=1005, max_clock=1590, **limits)
    report = verdict()
    assert (report.cause, found(report)) == ("compute", {"power-throttling": "advice"})
    assert "administrator" not in str(report)


def test_a_variable_that_changed_after_cuda_started(nvidia, monkeypatch):
    nvidia.add()
    nvidia.add(ours=False, **IDLE)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert list(latest(train()).index) == ["gpu:0"]


def test_a_driver_without_a_process_list_keeps_the_rest(load_driver, tmp_path):
    import nvidia_driver

    renaming = "-DnvmlDeviceGetComputeRunningProcesses_v3=unlisted"
    load_driver(nvidia_driver.build(tmp_path, renaming)).add()
    recording = train()
    assert latest(recording).utilization.tolist() == [0.96]
    assert "gpu:0 processes" in unavailable(recording)
