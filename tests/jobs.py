"""Parts from which the tests build real training jobs."""

import logging
import tempfile
import time
from pathlib import Path

import keras
import numpy as np
import replay
import tensorflow as tf
from naming import is_named

import uplift_nb
from uplift_nb._core.privacy import anonymise

AUTOTUNE = tf.data.AUTOTUNE
FEATURES = 8
Dataset = tf.data.Dataset


def pause(tensor, seconds):
    """Passes `tensor` on after a while, in a graph too, and uses no CPU meanwhile."""

    def sleep():
        time.sleep(seconds)
        return np.float32(0)

    with tf.control_dependencies([tensor]):
        return tensor + tf.reshape(tf.numpy_function(sleep, [], tf.float32), ())


def slowly(seconds):
    return lambda x, y: (pause(x, seconds), y)


def spin(seconds):
    """Computes in Python, under the GIL."""
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        sum(range(200))


def witness():
    """Has a list, `seen`, that an experiment does not put back: it leaves `logging` alone."""
    spy = logging.Filter()
    spy.seen = []
    return spy


def churn(tensor, side=160):
    """Passes `tensor` on after real work in TensorFlow's own ops."""
    square = tf.fill((side, side), tf.reduce_mean(tensor))
    return tensor + 1e-30 * tf.reduce_sum(tf.sort(tf.sin(square + tf.range(float(side)))))


class Takes(keras.layers.Layer):
    """Gives a step a known length."""

    def __init__(self, seconds):
        super().__init__()
        self.seconds = seconds

    def call(self, x):
        return pause(x, self.seconds)

    def compute_output_shape(self, shape):
        return shape


def network(step_s=0.0, width=16, inputs=(FEATURES,)):
    layers = [keras.Input(inputs), keras.layers.Flatten(), keras.layers.Dense(width, "relu")]
    return keras.Sequential([*layers, *([Takes(step_s)] if step_s else []), keras.layers.Dense(1)])


def compiled(model=None, step_s=0.0, **options):
    model = model or network(step_s)
    model.compile("sgd", "mse", **{"jit_compile": False, **options})
    return model


def table(rows, *shape):
    random = np.random.default_rng(0)
    x = random.random((rows, *(shape or (FEATURES,))), dtype=np.float32)
    return x, random.random((rows, 1), dtype=np.float32)


def examples(rows, *shape):
    return Dataset.from_tensor_slices(table(rows, *shape))


def batches(count, size=16):
    return examples(count * size).batch(size)


def signature(*batch):
    return tf.TensorSpec((*batch, FEATURES)), tf.TensorSpec((*batch, 1))


def without_autotuning(dataset):
    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.with_options(options)


def eager_step(model):
    optimizer = keras.optimizers.SGD()
    optimizer.build(model.trainable_variables)

    def learn(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x, training=True) - y))
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    return learn


def graph_step(step_s=0.0, model=None, **options):
    return tf.function(eager_step(model or network(step_s)), **options)


def loop(step, dataset, epochs=1):
    for _ in range(epochs):
        for x, y in dataset:
            step(x, y)


def fit(model, data, *arguments, **options):
    return model.fit(data, *arguments, **{"verbose": 0, "shuffle": False, **options})


def recorded(job, *arguments, **options):
    return replay.obtain(lambda: _record(job, *arguments, **options))


def _record(job, *arguments, **options):
    with uplift_nb.record() as recorder:
        job(*arguments, **options)
    recording = recorder.snapshot()
    faults = [r for run in recording._runs for r in run.unavailable.values() if "internal" in r]
    assert not faults
    with tempfile.TemporaryDirectory() as folder:  # whatever a job leaves, a file can hold
        recording.save(f"{folder}/run")
        loaded = uplift_nb.load(f"{folder}/run")
    assert uplift_nb.diagnose(loaded).to_dict() == uplift_nb.diagnose(recording).to_dict()
    return recording


def diagnosed(job, *arguments, **options):
    return uplift_nb.diagnose(recorded(job, *arguments, **options))


def figures(job, *arguments, **options):
    return diagnosed(job, *arguments, **options).to_dict()["steps"]


def is_in(finding, file):
    """A saved recording has its paths from the project's folder on."""
    saved = Path(file).relative_to(replay.FOLDER.parents[1]).as_posix()
    return finding.file == (anonymise(file) if replay.is_live() else saved)


def expect(report, cause, stage=None, function=None, *, says=()):
    """Checks the verdict and returns its top finding. `says` must be in the summary or the fix."""
    assert report.cause == cause, str(report)
    if cause in ("compute", "unknown"):
        return None
    top = report.findings[0]
    assert top.stage == stage, str(report)
    assert function is None or is_named(top, function), str(report)
    for words in says:
        assert words in f"{top.summary} {top.fix}", str(report)
    return top
