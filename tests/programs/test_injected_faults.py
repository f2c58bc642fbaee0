"""Whichever hook, probe, sampler or thread fails, the weights are the same, and it is said once."""

import os
import subprocess
import sys
import threading
import time
from contextlib import nullcontext
from pathlib import Path

import keras
import pytest
import tensorflow as tf
from injection import failing, finding
from jobs import FEATURES, batches, fit, slowly, table

import uplift_nb
from uplift_nb._api import process
from uplift_nb._frontends import live
from uplift_nb._recorder import journal

# Long enough for every thread to have its first turn.
FIRST_TURN_S, LINGER_S = 0.02, 0.25
tried = set()


def fitting(keras, data=lambda: [batches(5).map(slowly(0))], **options):
    model = keras.Sequential([keras.Input((FEATURES,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse", **options)
    first = model.get_weights()

    def train(linger):
        class Waits(keras.callbacks.Callback):
            def on_epoch_end(self, epoch, logs=None):
                time.sleep(0.001)
                linger()

        model.set_weights(first)
        fit(model, *data(), validation_data=table(4), callbacks=[Waits()])
        return model.get_weights()

    return train


def looping(compile=lambda step: step, mark=lambda: nullcontext()):
    def train(linger):
        weight, optimizer = tf.Variable(tf.ones((FEATURES, 1))), keras.optimizers.SGD()

        @compile
        def step(x, y):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(x @ weight - y))
            optimizer.apply([tape.gradient(loss, weight)], [weight])

        for _ in range(2):
            for x, y in batches(3):
                with mark():
                    step(x, y)
        linger()
        return [weight.numpy()]

    return train


def asynchronously(train):
    def wrapped(linger):
        tf.config.experimental.set_synchronous_execution(False)
        try:
            return train(linger)
        finally:
            tf.config.experimental.set_synchronous_execution(True)

    return wrapped


def mirrored():
    with tf.distribute.MirroredStrategy(["CPU:0"]).scope():
        return fitting(keras, lambda: [batches(5)])


JOBS = {
    "fit": lambda: fitting(keras),
    "fit in graph": lambda: fitting(keras, lambda: [batches(7)], steps_per_execution=2),
    "arrays": lambda: fitting(keras, lambda: table(160)),
    "tf_keras": lambda: fitting(pytest.importorskip("tf_keras")),
    "graph loop": lambda: asynchronously(looping(tf.function)),
    "eager loop": looping,
    "mirrored fit": mirrored,
    "marked loop": lambda: looping(mark=uplift_nb.step),
}


def watched(train, tracing, folder):
    """Trains with a file and a live panel. Returns the weights, and what `tracing` gave."""
    path = folder / f"{len(list(folder.iterdir()))}.uplift"
    views, runs = [], process.Runs(lambda: views.append(live.LiveView(runs, lambda page: None)))
    with process.hooks():
        runs.start()
        try:
            with tracing as result, uplift_nb.record(path=path) as recorder:
                done = result if isinstance(result, threading.Event) else threading.Event()
                weights = train(lambda: done.wait(LINGER_S))
        finally:
            runs.stop(None)
            for view in views:
                view.stop()
    assert repr(uplift_nb.diagnose(recorder.snapshot()))
    return [weight.tobytes() for weight in weights], result


def harm(call, train, expected, folder, capsys):
    """What went wrong, if anything did."""
    interval, threads = sys.getswitchinterval(), set(threading.enumerate())
    try:
        weights, happened = watched(train, failing(call), folder)
    except Exception as error:
        return f"it raised {error!r}"
    finally:
        said = [line for line in capsys.readouterr().err.splitlines() if "uplift_nb" in line]
    if weights != expected:
        return "the weights differ"
    if sys.getswitchinterval() != interval:
        return "the switch interval stays changed"
    if left := [t.name for t in set(threading.enumerate()) - threads if "uplift-" in t.name]:
        return f"it left {left} running"
    if happened.is_set():
        tried.add(call)
        is_plain = all(line.startswith("uplift_nb: ") for line in said)  # and no traceback
        if not is_plain or len(set(said)) < len(said) or "turned off" not in "".join(said):
            return f"it said {said}"
    return None


@pytest.mark.slow
@pytest.mark.parametrize("job", JOBS)
def test_no_fault_reaches_the_training(job, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(threading, "excepthook", threading.__excepthook__)
    monkeypatch.setattr(live, "INTERVAL_S", FIRST_TURN_S)
    monkeypatch.setattr(journal, "FIRST_INTERVAL_S", FIRST_TURN_S)
    train = JOBS[job]()
    expected = [weight.tobytes() for weight in train(lambda: None)]
    watched(train, nullcontext(), tmp_path)  # what happens only once could not be made to fail
    _, calls = watched(train, finding(), tmp_path)
    new = sorted(calls - tried, key=str)
    found = {str(call): harm(call, train, expected, tmp_path, capsys) for call in new}
    harms = [f"{call}: {what}" for call, what in found.items() if what]
    assert not harms, "\n".join(harms)
    # A thread may not get to the same call twice on a busy machine.
    assert len(calls & tried) > 0.8 * len(calls)
    package = Path(uplift_nb.__file__).parent
    folders = {
        Path(call.callee.co_filename).relative_to(package).parts[0] for call in calls & tried
    }
    assert folders >= {"_recorder", "_samplers", "_frameworks"}


@pytest.mark.slow
def test_nor_on_jax():
    pytest.importorskip("jax")
    test = f"{__file__}::test_no_fault_reaches_the_training[arrays]"
    command = [sys.executable, "-m", "pytest", "-q", "-m", "slow", test]
    environment = os.environ | {"KERAS_BACKEND": "jax"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
