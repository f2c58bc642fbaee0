"""Steps that return before their work is done, as on a GPU.

TensorFlow's asynchronous executor queues a CPU step in the same way.
"""

import time

import numpy as np
import pytest
import tensorflow as tf
from jobs import batches, compiled, diagnosed, expect, fit, graph_step, loop, recorded, slowly

import uplift_nb
from uplift_nb._api import process
from uplift_nb._frameworks.tensorflow.async_device import Streams

STEP_S = 0.04


@pytest.fixture
def queued():
    tf.config.experimental.set_synchronous_execution(False)
    yield
    tf.config.experimental.set_synchronous_execution(True)


@pytest.fixture
def step(queued):
    step, batch = graph_step(STEP_S), next(iter(batches(1)))
    float(step(*batch))
    start = time.perf_counter()
    losses = [step(*batch) for _ in range(20)]
    returned = time.perf_counter()
    float(losses[-1])
    assert returned - start < time.perf_counter() - returned, "the step is not asynchronous"
    return step


def test_fetch_that_overlaps_queued_work_is_no_stall(step):
    recording = recorded(loop, step, batches(30).map(slowly(STEP_S / 2)))
    report = uplift_nb.diagnose(recording)
    expect(report, "compute")
    assert report.to_dict()["steps"]["input_wait_fraction"] < 0.1
    assert recording.steps.compute_s.median() > 0.9 * STEP_S


def test_fetch_that_outlasts_the_queue_is_a_stall(step):
    report = diagnosed(loop, step, batches(20).map(slowly(3 * STEP_S)).prefetch(1))
    expect(report, "input", "map")
    assert report.to_dict()["steps"]["input_wait_fraction"] == pytest.approx(0.65, abs=0.12)


@pytest.mark.slow
def test_waiting_for_the_loss_is_compute(step):
    report = diagnosed(loop, lambda x, y: float(step(x, y)), batches(30))
    expect(report, "compute")
    assert report.to_dict()["steps"]["host_fraction"] < 0.15


@pytest.mark.slow
def test_host_work_counts_only_once_the_device_has_run_dry(step):
    def plot(seconds):
        time.sleep(seconds)

    hidden = diagnosed(loop, lambda x, y: (step(x, y), plot(STEP_S / 2)), batches(25))
    expect(hidden, "compute")
    exposed = diagnosed(loop, lambda x, y: plot(STEP_S + 0 * float(step(x, y))), batches(25))
    expect(exposed, "host", None, plot)


def test_loop_that_only_queues_is_timed_by_the_device(step):
    batch = next(iter(batches(1)))
    steps = recorded(lambda: [step(*batch) for _ in range(20)]).steps
    assert len(steps) == 20
    assert steps.duration_s.median() > 0.9 * STEP_S


@pytest.mark.parametrize("verbose", [0, 1])
@pytest.mark.slow
def test_progress_bar_that_waits_for_the_result_is_compute(queued, verbose):
    report = diagnosed(fit, compiled(step_s=STEP_S), batches(30), verbose=verbose)
    expect(report, "compute")
    assert report.to_dict()["steps"]["compute_fraction"] > 0.8


@pytest.mark.parametrize("is_cuda", [True, False])
def test_the_probe_for_gpu_streams_runs_beside_training(monkeypatch, is_cuda):
    """No GPU here: this shows that the probe works and harms nothing, not what it reads on one."""
    model, data = compiled(step_s=0.02), batches(20).map(slowly(0.06)).prefetch(1)
    monkeypatch.setattr(
        process.session, "find_async_device", lambda: Streams(["CPU:0"], is_cuda=is_cuda)
    )
    report = diagnosed(loop, graph_step(model=model), data)
    assert np.size(process.latest.logs[0].completions)
    expect(report, "input", "map")
