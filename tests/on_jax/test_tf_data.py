"""Keras on JAX, fed by tf.data."""

import time

import jax
import numpy as np
import pytest
import tensorflow as tf
from jax_jobs import assert_same, compiled, diagnosed, expect, heavy, recorded, state_of, table

import uplift_nb


def pipeline(batches, seconds):
    def fetch_row(x):
        time.sleep(seconds)
        return x

    def prepare(x, y):
        return tf.ensure_shape(tf.numpy_function(fetch_row, [x], tf.float32), x.shape), y

    return tf.data.Dataset.from_tensor_slices(table(16 * batches)).map(prepare).batch(16)


@pytest.mark.parametrize("steps_per_execution", [1, 2])
def test_the_slow_stage_is_named(steps_per_execution):
    recording = recorded(compiled(steps_per_execution=steps_per_execution), pipeline(26, 0.002))
    top = expect(uplift_nb.diagnose(recording), "input")
    assert (top.stage, top.function.rpartition(".")[2]) == ("map", "fetch_row")
    assert recording.steps.examples.tolist() == [16] * 26
    assert recording.stages.set_index("stage").per_batch_s["map"] > 0.03


def test_a_pipeline_that_keeps_up():
    model, step_s = heavy()
    expect(diagnosed(model, pipeline(40, step_s / 200).prefetch(2)), "compute")


def test_experiments_and_tuning_leave_the_model_as_it_was():
    model, dataset = compiled(dropout=0.2), pipeline(30, 0.002)
    recorded(model, dataset)
    before = state_of(model)
    frame = uplift_nb.experiment("synthetic-input", budget_s=10).to_frame()
    assert frame.verdict["synthetic"] == "faster"
    tuning = uplift_nb.tune(budget_s=40)
    assert tuning.comparison.to_frame().verdict["tuned"] == "faster"
    assert np.array_equal(*(next(iter(d))[0] for d in (dataset, tuning.dataset)))
    assert_same(state_of(model), before)


def test_a_jitted_step_of_the_users_gets_its_donated_weights_back():
    weights, learn = jax.numpy.zeros(8), jax.jit(lambda w, x: w + x.mean(), donate_argnums=0)
    state = {"weights": weights}

    def step(batch):
        state["weights"] = learn(state["weights"], batch[0].numpy() + 1)

    assert len(uplift_nb.experiment("prefetch", step, pipeline(9, 0), budget_s=5).to_frame()) > 1
    assert state["weights"] is weights and not weights.any()
