"""Keras 2, which is `tf_keras`, is followed and borrowed as Keras 3 is."""

import json
import os
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import tensorflow as tf
from jobs import FEATURES, batches, examples, expect, fit, loop, pause, recorded, slowly, table

import uplift_nb

keras = pytest.importorskip("tf_keras")


def network(step_s=0.0, **options):
    layers = [keras.layers.Dense(8), keras.layers.BatchNormalization()]
    layers += [keras.layers.Dropout(0.3, seed=1)]
    layers += [keras.layers.Lambda(lambda x: pause(x, step_s))] if step_s else []
    model = keras.Sequential([keras.Input((FEATURES,)), *layers, keras.layers.Dense(1)])
    model.compile("sgd", "mse", **options)
    return model


class Slow(keras.utils.Sequence):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        time.sleep(0.03)
        return table(16)


def test_fit_has_its_steps_examples_stages_and_validation():
    data = examples(12 * 16 + 5).batch(16).map(slowly(0.03))
    recording = recorded(fit, network(), data, epochs=2, validation_data=batches(3))
    (run,) = recording._runs
    assert (run.kind, run.validation_steps) == ("fit", 6)
    assert recording.steps.examples.tolist() == ([16] * 12 + [5]) * 2
    assert 0.02 < recording.steps.input_wait_s.median() < 0.06
    expect(uplift_nb.diagnose(recording), "input", "map")


@pytest.mark.slow
@pytest.mark.parametrize("per_call", [1, 4])
def test_arrays_are_counted(per_call):
    model = network(0.04, steps_per_execution=per_call)
    recording = recorded(fit, model, *table(300), batch_size=16, epochs=2, validation_split=0.2)
    assert len(recording.steps) == 30
    assert recording.steps.examples.sum() == 480
    expect(uplift_nb.diagnose(recording), "compute")


@pytest.mark.slow
def test_a_slow_callback_is_named():
    class Logger(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            time.sleep(0.03)

    recording = recorded(fit, network(), batches(20), callbacks=[Logger()])
    expect(uplift_nb.diagnose(recording), "host", function=Logger)


@pytest.mark.slow
def test_a_sequence_is_named_and_more_workers_are_tried():
    model, threads = network(), set(threading.enumerate())
    report = uplift_nb.diagnose(recorded(fit, model, Slow()))
    expect(report, "input", function=Slow)
    frame = uplift_nb.experiment("parallelism", values=[4], budget_s=20).to_frame()
    assert frame.verdict["workers 4"] == "faster"
    # A dummy stands for a thread of TensorFlow's that has run Python.
    assert all("Dummy" in thread.name for thread in set(threading.enumerate()) - threads)


@pytest.mark.slow
@pytest.mark.parametrize("optimizers", [keras.optimizers, keras.optimizers.legacy])
def test_an_eager_loop_is_seen(optimizers):
    model, optimizer = network(), optimizers.SGD()

    def learn(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x) - y))
        optimizer.minimize(loss, model.trainable_variables, tape=tape)

    (run,) = recorded(loop, learn, batches(12))._runs
    assert (run.kind, run.step_count, run.placement.kind) == ("loop", 12, "cpu")


def experiment_cases():
    for name, values in [
        ("synthetic-input", None),
        ("graph", None),
        ("xla", None),
        ("steps-per-execution", [4]),
    ]:
        yield pytest.param(name, values, "dataset", marks=pytest.mark.slow)
    yield pytest.param("batch-size", [32], "arrays", marks=pytest.mark.slow)


@pytest.mark.parametrize(("name", "values", "kind"), list(experiment_cases()))
def test_training_goes_on_as_if_there_had_been_no_experiment(name, values, kind):
    def train(between):
        keras.utils.set_random_seed(3)
        model = network()
        data = table(320) if kind == "arrays" else [examples(320).shuffle(50).batch(16)]
        recorded(fit, model, *data, shuffle=True)
        before = dict(vars(model)), set(model._trackable_children())
        between()
        assert vars(model).keys() == before[0].keys()
        assert all(value is before[0][key] for key, value in vars(model).items())
        assert set(model._trackable_children()) == before[1]
        fit(model, *data, shuffle=True)
        model.make_train_function(force=True)  # which draws the layers' seeds again
        fit(model, *data, shuffle=True)
        return [weight.tobytes() for weight in model.get_weights()]

    def experiment():
        frame = uplift_nb.experiment(name, values=values, budget_s=3).to_frame()
        assert "failed" not in set(frame.verdict), frame.note.tolist()
        assert len(frame) > 1

    assert train(experiment) == train(lambda: None)


@pytest.mark.slow
def test_an_image_generator_goes_on_with_the_same_draws():
    def draws(between):
        augmenter = keras.preprocessing.image.ImageDataGenerator(rotation_range=20)
        images = augmenter.flow(*table(64, 4, 4, 1), batch_size=4, seed=1)
        model = keras.Sequential([keras.layers.Flatten(), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        keras.utils.set_random_seed(1)
        recorded(fit, model, images)
        between()
        return images[0][0].tobytes()

    assert draws(lambda: uplift_nb.experiment("synthetic-input", budget_s=2)) == draws(lambda: None)


def test_what_cannot_be_tried_is_refused():
    with pytest.raises(uplift_nb.UpliftError, match="cannot be changed in place"):
        uplift_nb.experiment("mixed-precision", network(), batches(4))
    with pytest.raises(uplift_nb.UpliftError, match="not compiled"):
        uplift_nb.experiment("xla", keras.Sequential([keras.layers.Dense(1)]), batches(4))


@pytest.mark.slow
@pytest.mark.parametrize("first", ["tensorflow", "tf_keras"])
def test_tf_keras_as_tensorflows_own_keras(first, tmp_path):
    (tmp_path / "train.py").write_text(
        f"import {first}, sys, tensorflow as tf\n"
        "model = tf.keras.Sequential([tf.keras.layers.Dense(1)])\n"
        "model.compile('sgd', 'mse')\n"
        "model.fit(tf.ones((160, 2)), tf.ones(160), batch_size=8, validation_split=0.25)\n"
        "assert 'keras' not in sys.modules\n"
    )
    command = [sys.executable, "-m", "uplift_nb", "run", "--json", "report.json", "train.py"]
    environment = os.environ | {"TF_USE_LEGACY_KERAS": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "turned off" not in done.stderr
    steps = json.loads((tmp_path / "report.json").read_text())["steps"]
    assert steps["count"] == 14
    assert np.isfinite(steps["input_wait_fraction"])


def test_its_counters_of_steps_make_no_training_of_evaluate_or_predict():
    model = keras.Sequential([keras.Input((FEATURES,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")

    def job():
        model.fit(batches(12), verbose=0)
        model.evaluate(batches(12), verbose=0)
        model.predict(batches(12), verbose=0)

    assert len(recorded(job).steps) == 12
