"""Training goes on after an experiment exactly as it would have without one."""

import gc
import itertools
import os
import random
import signal
import time

import keras
import numpy as np
import pytest
import tensorflow as tf
from jobs import Dataset, batches, compiled, examples, fit, loop, recorded, signature, table

from uplift_nb import UpliftError, experiment, tune
from uplift_nb._api import experimenting
from uplift_nb._frameworks.tensorflow.experiments.variables import Variables


class Odd(keras.Model):
    """Has no `get_config`, and state of every kind."""

    def __init__(self, width, hook=lambda: None):
        super().__init__()
        self.hook = hook
        self.hidden = keras.layers.Dense(width, "relu")
        self.norm = keras.layers.BatchNormalization()
        self.drop = keras.layers.Dropout(0.3)
        self.out = keras.layers.Dense(1)
        self.raw = tf.Variable(0.0, trainable=False)

    def call(self, x, training=False):
        if training:
            tf.numpy_function(self.hook, [], [])
            x = x + tf.random.normal(tf.shape(x), stddev=0.1) + 1e-3 * self.raw.assign_add(1.0)
        return self.out(self.drop(self.norm(self.hidden(x), training=training), training=training))


def job(hook=lambda: None):
    keras.backend.clear_session()  # before Keras 3.13, a seed leaves its global generator as it is
    keras.utils.set_random_seed(3)
    model = Odd(5, hook)
    model.compile(keras.optimizers.Adam(), "mse", metrics=["mae"], jit_compile=False)
    rng, flip = np.random.default_rng(0), keras.layers.GaussianNoise(0.1)

    def noisy(x):
        return x + np.float32(rng.random() + np.random.random() + random.random())

    def augment(x, y):
        x = tf.ensure_shape(tf.numpy_function(noisy, [x], tf.float32), x.shape)
        return flip(x, training=True) + tf.random.uniform(()), y

    return model, examples(96).cache().shuffle(96).batch(8).map(augment)


def state_of(model):
    variables = [*model.variables, *model.optimizer.variables, *model.metrics_variables, model.raw]
    return [np.asarray(variable).tobytes() for variable in variables]


def what_follows(model, data):
    fit(model, data)
    draws = random.random(), np.random.random(), float(tf.random.uniform(()))
    return state_of(model), draws, float(keras.random.normal(()))


OTHERS = ["batch-size", "cache", "mixed-precision", "parallelism", "read-vs-decode"]


@pytest.fixture(scope="module")
def undisturbed():
    model, data = job()
    fit(model, data)
    yield what_follows(model, data)
    tf.random.set_seed(None)


@pytest.mark.parametrize(
    "name", ["tune", *(pytest.param(n, marks=pytest.mark.slow) for n in ("graph", *OTHERS))]
)
def test_later_training_is_bit_identical(name, undisturbed):
    model, data = job()
    recorded(fit, model, data)
    before, history = state_of(model), model.history
    if name == "tune":
        tune(budget_s=6)
    else:
        experiment(name, budget_s=4)
    assert state_of(model) == before
    assert model.history is history
    assert what_follows(model, data) == undisturbed


@pytest.mark.parametrize("ending", ["interrupt", pytest.param("error", marks=pytest.mark.slow)])
def test_an_experiment_that_is_cut_short_loses_nothing(ending, undisturbed):
    steps = itertools.count()

    def hook():
        if experimenting._one_at_a_time.locked() and next(steps) == 8:
            if ending == "error":
                raise ValueError("a bad batch")
            os.kill(os.getpid(), signal.SIGINT)

    model, data = job(hook)
    fit(model, data)
    with pytest.raises(UpliftError if ending == "error" else KeyboardInterrupt):
        experiment("xla", model, data)
    assert what_follows(model, data) == undisturbed


def test_an_interrupt_waits_until_all_is_put_back(monkeypatch):
    weight, restore = tf.Variable(1.0), Variables.restore

    def interrupted(variables):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)  # the first is held anywhere in an experiment
        restore(variables)

    monkeypatch.setattr(Variables, "restore", interrupted)
    with pytest.raises(KeyboardInterrupt):
        experiment("synthetic-input", lambda batch: weight.assign_add(1), batches(9), budget_s=2)
    assert float(weight) == 1


@pytest.mark.slow
def test_a_model_that_has_never_trained_keeps_its_first_state():
    def trained(disturb):
        keras.utils.set_random_seed(1)
        model = keras.Sequential([keras.layers.Dense(4), keras.layers.Dense(1)])
        model.compile("adam", "mse", metrics=["mae"], jit_compile=False)
        disturb(model)
        assert not (model.built or model.optimizer.built)
        return fit(model, batches(6)).history, int(model.optimizer.iterations), random.random()

    expected = trained(lambda model: None)
    assert trained(lambda m: experiment("synthetic-input", m, batches(9), budget_s=4)) == expected
    tf.random.set_seed(None)


@pytest.mark.slow
def test_a_recorded_step_gets_its_python_state_back():
    weights, losses, seen = np.zeros(8), [], {"steps": 0}
    bias, generator = tf.Variable(0.0), tf.random.Generator.from_seed(1)

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(bias + generator.normal(()) - y))
        bias.assign_sub(0.1 * tape.gradient(loss, bias))
        weights[:] += x.numpy().mean(0)
        losses.append(float(loss))
        seen["steps"] += 1

    def state():
        return weights.tolist(), losses[:], dict(seen), float(bias), str(generator.state.numpy())

    recorded(loop, step, batches(12))
    before = state()
    assert experiment("synthetic-input", budget_s=3).to_frame().step_s["baseline"] > 0
    assert state() == before


@pytest.mark.parametrize("compile_it", [tf.function, lambda step: step])
def test_seeded_ops_go_on_where_they_were(compile_it):
    def draws(disturb):
        tf.random.set_seed(1)
        weight = tf.Variable(0.0)
        step = compile_it(lambda batch: weight.assign_add(tf.random.uniform((), seed=1)))
        batch = next(iter(batches(1)))
        step(batch)
        disturb(step)
        return float(step(batch))

    expected = draws(lambda step: None)
    assert draws(lambda s: experiment("synthetic-input", s, batches(9), budget_s=1)) == expected
    tf.random.set_seed(None)


@pytest.mark.slow
def test_caches_and_their_files_are_not_touched(tmp_path):
    reads = []

    def note(x):
        reads.append(None)
        return x

    def cached(*filename):
        data = examples(32).map(lambda x, y: (tf.numpy_function(note, [x], tf.float32), y))
        return data.cache(*filename).batch(4)

    def reads_in_a_pass(data):
        before = len(reads)
        list(data)
        return len(reads) - before

    empty, full, on_disk = cached(), cached(), cached(str(tmp_path / "cache"))
    list(full)
    experiment("variants", lambda b: None, empty, values={"a": full, "b": on_disk}, budget_s=4)
    assert not list(tmp_path.iterdir())
    assert [reads_in_a_pass(data) for data in (empty, full, on_disk)] == [32, 0, 32]

    files = {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}
    experiment("cache", lambda batch: None, on_disk, budget_s=3)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()} == files


def test_a_generator_that_shuffles_in_place_keeps_its_order():
    order = list(range(12))

    def rows():
        random.shuffle(order)
        for _ in order:
            time.sleep(0.002)
            yield table(4)

    data = Dataset.from_generator(rows, output_signature=signature(4))
    experiment("synthetic-input", lambda batch: None, data, budget_s=2)
    assert order == list(range(12))


def test_a_model_that_was_deleted_is_asked_for():
    recorded(fit, compiled(), batches(3))
    gc.collect()
    with pytest.raises(UpliftError, match="no longer exists"):
        experiment("synthetic-input")
