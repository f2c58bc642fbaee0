"""Recordings, read back by TensorBoard's own readers."""

import time
from dataclasses import replace
from math import nan

import jobs
import numpy as np
import pytest
from test_properties import run_of

from uplift_nb import Recording, UpliftError
from uplift_nb._core.cluster import Worker
from uplift_nb._core.hardware import Device
from uplift_nb._core.measurements import Setting

events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
plugins = pytest.importorskip("tensorboard.backend.event_processing.plugin_event_multiplexer")


def test_a_real_run(tmp_path):
    began = time.time()
    recording = jobs.recorded(jobs.fit, jobs.compiled(step_s=0.01), jobs.batches(12))
    recording.to_tensorboard(tmp_path / "logs")
    read = events.EventAccumulator(str(tmp_path / "logs")).Reload().Scalars("steps/duration_s")
    assert [event.step for event in read] == list(range(12))
    assert [event.value for event in read] == pytest.approx(list(recording.steps.duration_s))
    assert began - 1 < read[0].wall_time < read[-1].wall_time < time.time()


def test_workers_runs_samples_and_missing_values(tmp_path):
    run = run_of([(0.1, 0.9, 0)] * 4)
    busy = {"utilization": np.array([0.5, nan, 0.75]), "power_w": np.full(3, nan)}
    gpu = Device("gpu:0", "gpu", run.steps.start_s[1:] + 0.5, np.ones(3), busy)
    run = replace(run, step_count=104, devices=(gpu,), setting=Setting(unix_s=1e9))
    workers = Worker(0, 3, "chief", True), *[Worker(1, 3, "../up", True)] * 2
    Recording([replace(run, worker=worker) for worker in workers]).to_tensorboard(str(tmp_path))
    found = plugins.EventMultiplexer().AddRunsFromDirectory(str(tmp_path)).Reload()
    tags = found.PluginRunToTagToContent("scalars")
    assert set(tags) == {"chief-0", "---up-1/run-0", "---up-1/run-1"}
    assert "gpu:0/power_w" not in tags["chief-0"]
    read = events.EventAccumulator(str(tmp_path / "chief-0")).Reload().Scalars("gpu:0/utilization")
    assert [(event.step, event.value) for event in read] == [(101, 0.5), (103, 0.75)]
    assert read[0].wall_time == pytest.approx(1e9 + gpu.time_s[0], abs=1e-3)


def test_nothing_is_overwritten_and_simulated_figures_say_so(tmp_path):
    recording = Recording([replace(run_of([(0, 1, 0)] * 3), is_simulated=True)])
    for _ in range(2):
        recording.to_tensorboard(tmp_path)
    first, _ = tmp_path.iterdir()
    tags = events.EventAccumulator(str(first)).Reload().Tags()["scalars"]
    assert tags and all(tag.startswith("simulated ") for tag in tags)
    for logdir, words in [(first, "is a file"), (first / "x", "Cannot write"), (None, "must be")]:
        with pytest.raises(UpliftError, match=words):
            recording.to_tensorboard(logdir)
    with pytest.raises(UpliftError, match="no training"):
        Recording().to_tensorboard(tmp_path)
