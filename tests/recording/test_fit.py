"""What is recorded of `fit`. Sleeps only ever overrun, so bounds on times are one-sided or wide."""

import time

import keras
import numpy as np
import pytest
import tensorflow as tf
from jobs import (
    Dataset,
    batches,
    compiled,
    diagnosed,
    examples,
    expect,
    figures,
    fit,
    recorded,
    slowly,
    table,
    without_autotuning,
)

import uplift_nb


class Rows(keras.utils.PyDataset):
    def __len__(self):
        return 7

    def __getitem__(self, index):
        return table(16 if index < 6 else 4)


def rows():
    yield from (table(size) for size in [16] * 6 + [4])


INPUTS = {
    "dataset": lambda: ([examples(100).batch(16)], {}),
    "unknown length": lambda: ([examples(100).filter(lambda x, y: True).batch(16)], {}),
    "arrays": lambda: (table(100), {"batch_size": 16}),
    "pydataset": lambda: ([Rows()], {}),
    "pydataset with workers": lambda: ([Rows(workers=2)], {}),
    "generator": lambda: ([rows()], {}),
}


@pytest.mark.filterwarnings("ignore:Your input ran out")
@pytest.mark.parametrize("name", INPUTS)
def test_every_batch_and_example_is_counted_once(name):
    arguments, options = INPUTS[name]()
    steps = recorded(fit, compiled(), *arguments, **options).steps
    assert len(steps) == 7
    assert steps.examples.sum() == pytest.approx(100)
    assert steps.warmup[0] and not steps.warmup[2:6].any()


@pytest.mark.parametrize("per_call", [1, 3, 4])
def test_steps_are_batches_whatever_one_call_holds(per_call):
    model = compiled(steps_per_execution=per_call)
    steps = recorded(fit, model, examples(150).batch(16), epochs=2).steps
    assert steps.epoch.tolist() == [0] * 10 + [1] * 10
    assert steps.examples.sum() == pytest.approx(300)


def test_parts_add_up_to_a_cycle_that_lasts_until_the_next_step():
    steps = recorded(fit, compiled(step_s=0.002), batches(12).map(slowly(0.004)), epochs=2).steps
    parts = steps.input_wait_s + steps.compute_s + steps.host_s
    np.testing.assert_allclose(parts, steps.duration_s)
    np.testing.assert_allclose(np.diff(steps.start_s), steps.duration_s[:-1], atol=1e-3)


@pytest.mark.parametrize("per_call", [1, pytest.param(4, marks=pytest.mark.slow)])
def test_wait_is_what_loading_takes_beyond_the_step(per_call):
    data = batches(32).map(slowly(0.06)).prefetch(1)
    model = compiled(step_s=0.02, steps_per_execution=per_call)
    assert figures(fit, model, data)["input_wait_fraction"] == pytest.approx(0.62, abs=0.12)


def test_validation_is_kept_apart():
    validation = batches(3).map(slowly(0.2))
    report = diagnosed(
        fit, compiled(step_s=0.01), batches(12), validation_data=validation, epochs=2
    )
    result = report.to_dict()
    assert result["validation_steps"] == 6
    assert result["validation_s"] > 0.6
    assert result["steps"]["count"] + result["warmup_steps"] == 24
    assert result["steps"]["total_s"] < result["validation_s"]
    assert result["steps"]["input_wait_fraction"] < 0.2


def test_each_step_names_the_callback_that_held_it_up():
    class Snapshot(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            time.sleep(0.05 * (batch == 5))

    steps = recorded(fit, compiled(), batches(10), callbacks=[Snapshot()]).steps
    assert steps.host_function[5].endswith("Snapshot")
    assert steps.host_s[5] >= 0.05


@pytest.mark.slow
def test_several_fits_are_several_runs_and_the_verdict_is_on_the_slow_one():
    def search():
        fit(compiled(step_s=0.01), batches(15))
        fit(compiled(step_s=0.01), batches(20).map(slowly(0.05)))

    recording = recorded(search)
    assert recording.steps.groupby("run").size().tolist() == [15, 20]
    top = expect(uplift_nb.diagnose(recording), "input", "map")
    assert "run 2 of 2" in top.evidence[-1]


def test_evaluating_and_predicting_are_no_training():
    model, data = compiled(), batches(12)

    def use():
        model.evaluate(data, verbose=0)
        model.predict(data, verbose=0)

    assert recorded(use).steps.empty


def test_model_with_its_own_train_step_and_dict_input():
    class Regressor(keras.Model):
        def __init__(self):
            super().__init__()
            self.head = keras.layers.Dense(1)

        def call(self, columns):
            return self.head(columns["sizes"])

        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(self(data) ** 2)
            self.optimizer.apply(tape.gradient(loss, self.weights), self.weights)
            return {"loss": loss}

    data = Dataset.from_tensor_slices({"name": ["a"] * 96, "sizes": table(96)[0]}).batch(8)
    data = data.map(lambda columns: {"sizes": columns["sizes"]})
    assert recorded(fit, compiled(Regressor()), data).steps.examples.tolist() == [8] * 12


def test_a_wait_that_cannot_be_measured_is_missing_and_not_zero():
    data = without_autotuning(batches(24).prefetch(1))
    report = diagnosed(fit, compiled(step_s=0.005, steps_per_execution=2), data)
    result = report.to_dict()
    assert result["steps"]["input_wait_fraction"] is None
    assert "autotuning" in result["unavailable"]["input_wait"]
    assert report.cause == "unknown"


def test_cores_and_memory_are_sampled():
    devices = recorded(fit, compiled(step_s=0.02), batches(30)).devices
    assert devices[devices.device.str.startswith("core:")].utilization.dropna().between(0, 1).all()
    assert devices[devices.device == "cpu"].utilization.max() > 0
    assert devices[devices.device == "process"].memory_bytes.min() > 50e6
