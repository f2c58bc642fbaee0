import time

import keras
import numpy as np
import pytest
import tensorflow as tf
from jobs import (
    Dataset,
    batches,
    compiled,
    eager_step,
    examples,
    fit,
    graph_step,
    loop,
    network,
    recorded,
    table,
    witness,
)

import uplift_nb
from uplift_nb import UpliftError, experiment
from uplift_nb._api.process import session
from uplift_nb._core.outcome import Outcome, Trial
from uplift_nb._samplers.meter import MachineMeter


def deep(layers=12):
    hidden = [keras.layers.Dense(8, "relu") for _ in range(layers)]
    return keras.Sequential([keras.Input((8,)), *hidden, keras.layers.Dense(1)])


@pytest.mark.slow
def test_the_batch_sweep_finds_the_knee_and_says_that_learning_changes():
    def step(batch):
        time.sleep(max(0.016, len(batch) / 2000))  # a device that is full at 32 examples

    result = experiment("batch-size", step, Dataset.range(10**5).batch(4), values=[16, 32, 64])
    frame = result.to_frame()
    assert frame.batch_size.tolist() == [4, 16, 32, 64]
    assert set(frame.verdict[1:]) == {"faster"}
    assert (frame.peak_memory_bytes > 0).all()
    assert "With a batch of 32 in place of" in str(result)
    assert "changes what the model learns" in str(result)


@pytest.mark.slow
def test_the_sweep_survives_running_out_of_memory():
    def step(batch):
        time.sleep(0.01)
        if len(batch) > 16:
            tf.zeros((2**44,), tf.uint8) + 1

    data = Dataset.range(10**5).batch(4)
    frame = experiment("batch-size", step, data, values=[16, 32, 64]).to_frame()
    assert frame.verdict.tolist() == ["baseline", "faster", "failed", "failed"]
    assert "ran out of memory" in frame.note["batch 32"]
    assert "not tried" in frame.note["batch 64"]


def test_the_sweep_stops_before_the_hosts_limit(monkeypatch):
    sizes = witness()

    def step(batch):
        sizes.seen.append(len(batch))
        held = np.ones(len(batch) * 2_000_000, np.uint8)
        time.sleep(0.03)
        del held

    monkeypatch.setattr(MachineMeter, "free_bytes", lambda meter: 4e8)
    frame = experiment("batch-size", step, Dataset.range(10**5).batch(4), values=[4096]).to_frame()
    assert frame.verdict["batch 4096"] == "failed"
    assert "of RAM" in frame.note["batch 4096"]
    assert max(sizes.seen) * 2e6 < 4e8


@pytest.mark.slow
def test_the_sweep_on_recorded_arrays():
    model = compiled(step_s=0.01)
    recorded(fit, model, *table(96), batch_size=4)
    frame = experiment("batch-size", values=[32, 128]).to_frame()
    assert frame.verdict.tolist() == ["baseline", "faster", "failed"]
    assert "only 96 examples" in frame.note["batch 128"]


@pytest.mark.slow
def test_the_sweep_retraces_a_map_that_had_a_fixed_batch():
    data = examples(4000).batch(4, drop_remainder=True).map(lambda x, y: (x * 2, y))
    frame = experiment("batch-size", compiled(step_s=0.01), data, values=[16]).to_frame()
    assert frame.verdict["batch 16"] == "faster"
    assert frame.examples_per_s["batch 16"] == pytest.approx(16 / frame.step_s["batch 16"])


def test_graph_against_eager_under_fit():
    model = compiled(deep(), run_eagerly=True)
    assert experiment("graph", model, batches(12)).to_frame().verdict["graph"] == "faster"
    assert model.run_eagerly


@pytest.mark.slow
def test_graph_against_a_recorded_eager_step():
    step = eager_step(deep())
    recorded(loop, step, batches(14))
    result = experiment("graph", values=["graph"])
    assert result.to_frame().speedup["graph"] > 2, str(result)


def test_a_step_that_cannot_be_traced_says_why():
    losses = []

    def step(batch):
        losses.append(tf.reduce_sum(batch[0]))
        losses[-1].numpy()

    frame = experiment("graph", step, batches(12), values=["graph"], budget_s=5).to_frame()
    assert frame.verdict["graph"] == "failed"
    assert "numpy" in frame.note["graph"]
    assert all(hasattr(loss, "numpy") for loss in losses)


class Saver(keras.callbacks.Callback):
    calls = 0

    def on_train_batch_end(self, batch, logs=None):
        self.calls += 1
        time.sleep(0.04)


@pytest.mark.slow
def test_callbacks_are_replayed_and_do_not_fire():
    model, saver = compiled(step_s=0.005), Saver()
    recorded(fit, model, batches(14), callbacks=[saver])
    result = experiment("callbacks", values=["Saver"])
    frame = result.to_frame()
    assert frame.verdict["without Saver"] == "faster", str(result)
    assert frame.cost_s["without Saver"] >= 0.04
    assert "Replayed" in str(result)
    assert saver.calls == 14
    assert uplift_nb.diagnose().findings[0].outcome == "confirmed"


def test_a_refuted_finding_is_no_longer_the_verdict():
    model = compiled(step_s=0.005)
    recorded(fit, model, batches(14), callbacks=[Saver()])
    same = Outcome(
        name="", without_callback="Saver", speedup=1, low=0.97, high=1.03, verdict="same"
    )
    session.last_job.log.trials.append(Trial("callbacks", (same,), is_complete=False))
    assert uplift_nb.diagnose().cause == "host"
    session.last_job.log.trials.append(Trial("callbacks", (same,), is_complete=True))
    report = uplift_nb.diagnose()
    assert (report.cause, report.findings[0].outcome) == ("unknown", "refuted")
    assert "Refuted by the `callbacks` experiment" in str(report)


class Probe(keras.layers.Layer):
    """Notes, as it is traced, what the step is compiled with."""

    def __init__(self, seen):
        super().__init__()
        self.note = lambda x: seen((x.dtype.name, tf.__internal__.get_enclosing_xla_context()))

    def call(self, x):
        self.note(x)
        return x


@pytest.mark.parametrize(
    ("name", "values", "arm"),
    [
        ("xla", None, "xla on"),
        ("mixed-precision", None, "mixed_bfloat16"),
        ("steps-per-execution", [8], "8 per call"),
    ],
)
def test_compile_settings_are_tried_and_put_back(name, values, arm):
    spy = witness()
    model = compiled(
        keras.Sequential(
            [keras.Input((8,)), Probe(lambda found: spy.seen.append(found)), keras.layers.Dense(1)]
        )
    )
    fit(model, batches(4))
    function = model.train_function
    frame = experiment(name, model, batches(40), values=values, budget_s=6).to_frame()
    assert frame.examples_per_s[arm] == pytest.approx(16 / frame.step_s[arm])
    assert any(dtype == "bfloat16" for dtype, _ in spy.seen) == (name == "mixed-precision")
    assert any(context for _, context in spy.seen) == (name == "xla")
    assert model.train_function is function
    assert (model.jit_compile, model.steps_per_execution) == (False, 1)
    assert {layer.dtype_policy.name for layer in model.layers} == {"float32"}


@pytest.mark.slow
def test_xla_on_a_custom_step_and_on_one_that_it_cannot_compile():
    step = graph_step(model=network())
    frame = experiment("xla", lambda batch: step(*batch), batches(40), budget_s=5).to_frame()
    assert frame.step_s["xla on"] > 0
    frame = experiment("xla", compiled(step_s=0.001), batches(40), budget_s=5).to_frame()
    assert frame.verdict["xla on"] == "failed"
    assert "PyFunc" in frame.note["xla on"]


@pytest.mark.parametrize("name", ["mixed-precision", "steps-per-execution", "callbacks"])
def test_what_needs_fit_says_so(name):
    with pytest.raises(UpliftError, match=r"Keras model|last `fit`"):
        experiment(name, lambda batch: None, batches(8))


@pytest.mark.slow
def test_a_step_that_only_queues_its_work_is_timed_to_its_end():
    step = graph_step(0.03)
    tf.config.experimental.set_synchronous_execution(False)
    try:
        result = experiment("prefetch", lambda b: step(*b), batches(99), values=[1], budget_s=5)
    finally:
        tf.config.experimental.set_synchronous_execution(True)
    assert result.to_frame().step_s["baseline"] >= 0.03
