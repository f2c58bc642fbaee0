"""Faults of the host, each caused for real."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import keras
import numpy as np
import psutil
import pytest
import tensorflow as tf
from jobs import (
    AUTOTUNE,
    Dataset,
    batches,
    churn,
    compiled,
    diagnosed,
    examples,
    expect,
    fit,
    recorded,
    spin,
)
from scenarios import PATIENCE_S, samples_of

import uplift_nb
from uplift_nb._core.privacy import anonymise
from uplift_nb._samplers import cgroups

CORES = sorted(os.sched_getaffinity(0))
# It starts a busy process and ends, so that the process is no child of ours.
HOG = """
import os, time
if pid := os.fork():
    print(pid)
else:
    os.close(1)
    until = time.monotonic() + 120
    while time.monotonic() < until: pass
"""


@contextmanager
def on_cores(count):
    """All threads of this process, and those that it starts."""

    def pin(cores):
        for thread in psutil.Process().threads():
            with suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, cores)

    pin(CORES[:count])
    try:
        yield
    finally:
        pin(CORES)


@contextmanager
def hogs(count):
    pids = [int(subprocess.check_output([sys.executable, "-c", HOG])) for _ in range(count)]
    try:
        yield pids
    finally:
        for pid in pids:
            os.kill(pid, 9)


def marked_loop(work, seconds):
    """The time counts from the end of warm-up, which can be long on a crowded core."""
    with uplift_nb.step():
        work()
    until, enough = time.monotonic() + seconds, samples_of("cpu") + 4
    while time.monotonic() < until or samples_of("cpu") < enough:
        assert time.monotonic() < until + PATIENCE_S, "the cores were not sampled"
        with uplift_nb.step():
            work()


def heavy(x, y):
    return churn(x, 260), y


def skip_unless_quiet(recording):
    use = recording.devices.groupby("device").utilization.mean()
    if use["cpu"] - use["process"] > 0.15:
        pytest.skip("other work is on the cores")


@pytest.mark.skipif(len(CORES) < 2, reason="needs an idle core")
@pytest.mark.replayed
def test_one_pinned_core_behind_a_calm_average():
    recording = recorded(
        fit,
        compiled(),
        examples(16 * 40).map(heavy).batch(16).prefetch(2).with_options(in_series()),
    )
    skip_unless_quiet(recording)
    says = ["pins one core", "more parallelism will help", "num_parallel_calls"]
    assert expect(uplift_nb.diagnose(recording), "input", "map", says=says).layer == "core"


def in_series():
    options = tf.data.Options()
    options.experimental_optimization.map_parallelization = False
    options.experimental_optimization.map_and_batch_fusion = False
    return options


@pytest.mark.replayed
def test_every_core_is_busy():
    with on_cores(1):
        report = diagnosed(fit, compiled(), examples(16 * 30).map(heavy).batch(16))
    top = next(finding for finding in report.findings if finding.cause == "input")
    assert (top.layer, top.stage) == ("cores", "map"), str(report)
    assert "will not help" in top.summary and "num_parallel_calls" not in top.fix


@pytest.mark.skipif(len(CORES) < 2, reason="needs an idle core")
@pytest.mark.replayed
def test_threads_that_take_turns_under_the_gil():
    def in_python(x):
        spin(0.003)
        return x

    def prepare(x, y):
        return tf.ensure_shape(tf.numpy_function(in_python, [x], tf.float32), x.shape), y

    recording = recorded(
        fit, compiled(), examples(16 * 30).map(prepare, num_parallel_calls=4).batch(16)
    )
    skip_unless_quiet(recording)
    top = expect(uplift_nb.diagnose(recording), "input", "map", says=["will not help"])
    assert top.layer == "gil"


@pytest.fixture
def half_a_core():
    """Moves this process into a group of its own, below the one that it is in."""
    home = next(iter(cgroups.folders("cpu")), None)
    if not (home and (home / "cpu.cfs_quota_us").exists() and os.access(home, os.W_OK)):
        pytest.skip("needs the right to make a version 1 cgroup")
    group = home / f"uplift-test-{os.getpid()}"
    group.mkdir()

    @contextmanager
    def limited():
        (group / "cpu.cfs_quota_us").write_text("50000")
        (group / "cgroup.procs").write_text(str(os.getpid()))
        try:
            yield
        finally:
            (home / "cgroup.procs").write_text(str(os.getpid()))

    yield limited
    group.rmdir()


@pytest.mark.slow
def test_a_quota(half_a_core):
    model, dataset = compiled(), examples(16 * 25).map(heavy, AUTOTUNE).batch(16)
    with half_a_core():
        starved = diagnosed(fit, model, dataset)
        computing = diagnosed(marked_loop, lambda: spin(0.01), 1.5)
    says = ["quota of 0.5 cores is used up", "will not help"]
    assert expect(starved, "input", "map", says=says).layer == "quota"
    assert "at its quota" in str(starved).split("Device")[-1]
    assert "cpu-quota" not in [finding.id for finding in starved.findings]
    assert "cpu-quota" in [finding.id for finding in computing.findings]


@pytest.mark.all_rules
@pytest.mark.slow
def test_another_process_on_the_cores():
    with on_cores(1), hogs(2) as pids:
        crowded = diagnosed(marked_loop, lambda: spin(0.01), 3)
        unharmed = diagnosed(marked_loop, lambda: time.sleep(0.03), 2)
    top = expect(crowded, "contention", says=[f"(process {pid})" for pid in pids])
    assert top.estimated_speedup == pytest.approx(3, rel=0.35)
    expect(unharmed, "compute")


@pytest.mark.replayed
def test_our_own_workers_are_measured_and_are_no_strangers():

    class Rows(keras.utils.PyDataset):
        def __len__(self):
            return 40

        def __getitem__(self, index):
            spin(0.06)
            return np.ones((16, 8), "f"), np.ones((16, 1), "f")

    with on_cores(2):
        recording = recorded(fit, compiled(), Rows(workers=3, use_multiprocessing=True))
    children = recording.devices[recording.devices.device == "children"]
    assert children.processes.max() >= 3 and children.utilization.max() > 0.3
    report = uplift_nb.diagnose(recording)
    assert expect(report, "input", says=["will not help"]).layer == "cores"
    assert "Child processes" in str(report)


def evict(path):
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@pytest.mark.slow
def test_cold_files_and_the_same_files_warm(tmp_path):
    path, page, pages = tmp_path / "rows", 4096, 32_000
    path.write_bytes(os.urandom(page * pages))
    order = np.random.default_rng(0).permutation(pages).reshape(40, -1)

    class Scattered(keras.utils.PyDataset):
        def __len__(self):
            return len(order)

        def __getitem__(self, index):
            with open(path, "rb", buffering=0) as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
                for number in order[index]:
                    os.pread(file.fileno(), page, int(number) * page)
            return np.ones((16, 8), "f"), np.ones((16, 1), "f")

    model = compiled()
    evict(path)
    recording = recorded(fit, model, Scattered())
    if not recording.devices[recording.devices.device == "process"].read_bytes_per_s.max() > 0:
        pytest.skip("the temporary folder is in memory")
    skip_unless_quiet(recording)
    top = expect(uplift_nb.diagnose(recording), "input", says=["more parallelism will help"])
    assert top.layer == "storage"
    assert "storage" not in [
        finding.layer for finding in diagnosed(fit, model, Scattered()).findings
    ]


@pytest.mark.slow
def test_checkpoints_that_line_up_with_the_pauses(tmp_path):
    state = os.urandom(2**20)

    class Saves(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            until = time.monotonic() + 0.45 * (batch % 25 == 24)
            while time.monotonic() < until:
                with open(tmp_path / "checkpoint", "wb") as file:
                    file.write(state)
                    os.fsync(file.fileno())

    recording = recorded(fit, compiled(step_s=0.02), batches(100), callbacks=[Saves()])
    if not recording.devices[recording.devices.device == "process"].write_bytes_per_s.max() > 0:
        pytest.skip("the temporary folder is in memory")
    assert expect(uplift_nb.diagnose(recording), "host", function=Saves).layer == "storage"


@pytest.mark.slow
def test_an_allocation_that_fails_in_the_first_step_is_explained():
    weight = tf.Variable(1.0)

    @tf.function
    def learn(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.cumsum(weight * tf.fill((2**22, 2**22), x)))
        weight.assign_sub(tape.gradient(loss, weight))

    with pytest.raises(tf.errors.ResourceExhaustedError), uplift_nb.record():
        for x in Dataset.from_tensor_slices([1.0, 2.0]):
            learn(x)
    says = ["The host ran out of memory in the first step", "(4194304, 4194304)"]
    assert expect(uplift_nb.diagnose(), "memory", says=says).file == anonymise(__file__)
