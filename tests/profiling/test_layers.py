"""Profiles of real models."""

import json
import signal

import jobs
import keras
import numpy as np
import planted
import pytest
import tensorflow as tf
from keras import layers

import uplift_nb
from uplift_nb import UpliftError
from uplift_nb._api import process, profiling
from uplift_nb._core.privacy import anonymise
from uplift_nb._frameworks.tensorflow.experiments import profile_session

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def short_baselines(monkeypatch):
    monkeypatch.setattr(profiling, "BASELINE_S", 0.2)
    monkeypatch.setattr(profile_session, "MOST_CALLS", 8)
    monkeypatch.setattr(process.session, "last_job", None)


def advice(report):
    return [finding for finding in report.findings if finding.cause == "compute"]


def as_step(model, data, make=tf.function):
    step = make(jobs.eager_step(model))
    return (lambda batch: step(*batch)), data


@pytest.mark.parametrize(
    ("job", "kind", "words", "function"),
    [
        (planted.per_image, "per-example-loop", "`jitter`", "Jitter.call"),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                (planted.wide_kernel, "dominant-layer", "`wide` (Conv2D)", None),
                (planted.recurrent, "unfused-rnn", "`memory`", None),
                (planted.python_loop, "op-loop", "39 time steps", "Smoother.call"),
                (lambda: planted.recurrent(jit_compile=True), "unfused-rnn", "'relu'", None),
                (
                    lambda: planted.recurrent(layers.Bidirectional(layers.GRU(8, unroll=True))),
                    *("unfused-rnn", "`unroll=True`", None),
                ),
                (
                    lambda: planted.ready(planted.Stepper(), (40, 4)),
                    *("op-loop", "`stepper`", "Stepper.call"),
                ),
                (
                    lambda: planted.python_loop(steps_per_execution=4),
                    *("op-loop", "39 time steps", "Smoother.call"),
                ),
                (lambda: as_step(*planted.per_image()), "per-example-loop", "image", "Jitter.call"),
                (
                    lambda: as_step(*planted.python_loop(), make=lambda step: step),
                    *("op-loop", "`smooth`", "Smoother.call"),
                ),
            ]
        ),
    ],
)
def test_a_planted_fault_is_found_by_name(job, kind, words, function):
    report = uplift_nb.profile(*job())
    [finding] = advice(report)
    assert (finding.id, finding.severity, finding.function) == (kind, "advice", function), report
    assert words in f"{finding.summary} {finding.fix}"
    assert report.cause != "small_batch"
    assert function is None or (finding.file == anonymise(planted.__file__) and finding.line > 0)


@pytest.mark.parametrize(
    "job",
    [
        pytest.param(planted.mlp, marks=slow),
        planted.cnn,
        pytest.param(planted.transformer, marks=slow),
        pytest.param(
            lambda: planted.cnn(layers.RandomRotation(0.1), layers.RandomZoom(0.1)), marks=slow
        ),
    ],
)
def test_an_ordinary_model_gets_no_advice(job):
    report = uplift_nb.profile(*job())
    assert not advice(report), report
    assert report.layers.share.sum() == pytest.approx(1)
    assert report.layers.total_s.sum() == pytest.approx(report.ops.total_s.sum())
    assert report.layers.set_index("layer").share.get("(outside layers)", 0) < 0.2


@pytest.mark.parametrize("mode", ["fit", pytest.param("graph", marks=slow), "eager"])
def test_each_op_goes_to_its_own_layer_whatever_the_names(mode):
    """TensorFlow would call the second use of `dense` `dense_1`."""
    shared = layers.Dense(8, name="dense")
    inner = keras.Sequential([layers.Dense(8, name="dense"), jobs.Takes(0.02)], name="block")
    inputs = keras.Input((jobs.FEATURES,))
    model = keras.Model(inputs, layers.Dense(1, name="dense_1")(inner(shared(shared(inputs)))))
    job = jobs.compiled(model), jobs.batches(8).map(lambda x, y: (tf.sinh(x), y))
    if mode != "fit":
        job = as_step(*job, make=tf.function if mode == "graph" else lambda step: step)
    report = uplift_nb.profile(*job)
    ops, table = report.ops, report.layers.set_index("layer")
    products = ops[ops.type.str.endswith("MatMul")].groupby(["phase", "layer"]).runs.sum()
    assert products["forward"].to_dict() == {"dense": 2, "block/dense": 1, "dense_1": 1}
    assert products["backward"].to_dict() == {"dense": 3, "block/dense": 2, "dense_1": 2}
    assert (table.optimizer_s[["dense", "block/dense", "dense_1"]] > 0).all()
    assert table.type.iloc[0] == "Takes" and table.forward_s.iloc[0] >= 0.02
    assert "Sinh" not in set(ops.type) and not ops.op.str.contains("uplift").any()
    assert [finding.function for finding in advice(report)] == ["Takes.call"]
    assert not [why for why in report.to_dict()["unavailable"].values() if "internal" in why]


@pytest.mark.slow
def test_an_input_bound_run_stays_so_and_its_names_stay_text():
    def fetch(x, y):
        return jobs.pause(x, 0.03), y

    model = keras.Sequential([keras.Input((jobs.FEATURES,)), layers.Dense(1, name="out")])
    jobs.recorded(jobs.fit, jobs.compiled(model), jobs.batches(14).map(fetch))
    latest = uplift_nb.current().steps
    type(model.layers[0]).__name__, name = "<i>Dense", type(model.layers[0]).__name__
    try:
        report = uplift_nb.profile()
    finally:
        type(model.layers[0]).__name__ = name
    jobs.expect(report, "input", "map", says=["fetch"])
    plain = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert plain["capture"]["input_wait_fraction"] > 0.5 and plain["capture"]["copies"] is None
    assert plain["layers"][0].keys() == set(report.layers.columns)
    assert "&lt;i&gt;Dense" in report._repr_html_() and "Top ops" in repr(report)
    assert isinstance(report, uplift_nb.Report) and uplift_nb.current().steps.equals(latest)


@slow
def test_the_latest_loop_is_the_default():
    step = jobs.graph_step(0.02)
    jobs.recorded(jobs.loop, step, jobs.batches(14))
    report = uplift_nb.profile()
    assert (report.cause, advice(report)[0].function) == ("compute", "Takes.call")


@pytest.mark.slow
def test_what_xla_fuses_is_said_to_be_hidden():
    report = uplift_nb.profile(*planted.mlp(jit_compile=True, optimizer="sgd"))
    table = report.layers.set_index("layer")
    assert table.total_s["(fused by XLA)"] > 0 and np.isnan(table.forward_s["(fused by XLA)"])
    assert "Dense" in set(table.type) and "XLA's fusion hides" in repr(report)


def with_dropout():
    keras.utils.set_random_seed(3)
    stack = layers.Dense(8), layers.BatchNormalization(), layers.Dropout(0.5), layers.Dense(1)
    model, data = planted.job(*stack, shape=(4,))
    jobs.fit(model, data)
    return model, data


def state(model):
    return [v.numpy().tobytes() for v in (*model.variables, *model.optimizer.variables)]


@slow
def test_training_goes_on_as_if_nothing_had_happened():
    (model, data), (twin, _) = with_dropout(), with_dropout()
    function, call = model.train_function, layers.Layer.__call__
    uplift_nb.profile(model, data)
    assert model.train_function is function and layers.Layer.__call__ is call
    assert jobs.fit(model, data).history == jobs.fit(twin, data).history
    assert state(model) == state(twin)


def test_an_interrupt_in_the_capture_leaves_the_model_and_frees_the_profiler(monkeypatch, tmp_path):
    model, data = with_dropout()
    before = state(model)
    monkeypatch.setattr(
        profile_session._Session, "_has_enough", lambda _: signal.raise_signal(signal.SIGINT)
    )
    with pytest.raises(KeyboardInterrupt):
        uplift_nb.profile(model, data, logdir=tmp_path)
    assert state(model) == before and not list(tmp_path.iterdir())
    profile_session.require_free()


def test_a_step_keeps_its_own_traces_and_its_python_state():
    weight, seen = tf.Variable(1.0), {}

    @tf.function
    def step(batch):
        seen["batch"] = batch
        weight.assign_add(tf.reduce_sum(batch[0]))

    data = jobs.batches(8)
    step(next(iter(data)))
    before = float(weight), seen["batch"], step.experimental_get_tracing_count()
    report = uplift_nb.profile(step, data)
    assert (float(weight), seen["batch"], step.experimental_get_tracing_count()) == before
    assert "Sum" in set(report.ops.type) and "calls no Keras layer" in repr(report)


@slow
def test_tracing_again_is_no_layers_time():
    model = keras.Sequential([keras.Input((None, 4)), layers.Dense(1)])
    data = tf.data.Dataset.range(1, 300).map(lambda n: (tf.ones((8, n, 4)), tf.ones((8, n, 1))))
    report = uplift_nb.profile(*as_step(model, data))
    assert report.cause == "retracing" and "traced again" in repr(report)
    assert "Python" not in set(report.ops.type) and not advice(report)


def test_it_yields_to_the_users_profiler(tmp_path):
    model = jobs.compiled()
    with tf.profiler.experimental.Profile(str(tmp_path)):
        with pytest.raises(UpliftError, match="already running"):
            uplift_nb.profile(model, jobs.batches(8))
        with tf.profiler.experimental.Trace("still mine"):
            pass
    [file] = tmp_path.rglob("*.xplane.pb")
    assert b"still mine" in file.read_bytes() and not model.optimizer.built


def test_bad_requests_are_refused_before_anything_runs(tmp_path, monkeypatch):
    model, data, file = jobs.compiled(), jobs.batches(8), tmp_path / "notes"
    file.write_text("mine")
    for logdir, words in [
        (file, "is a file"),
        (file / "x", "Cannot write"),
        (3, "must be"),
        ("", "must be"),
    ]:
        with pytest.raises(UpliftError, match=words):
            uplift_nb.profile(model, data, logdir=logdir)
    with pytest.raises(UpliftError, match="no recorded run"):
        uplift_nb.profile()
    monkeypatch.setattr(keras.backend, "backend", lambda: "jax")
    with pytest.raises(UpliftError, match=r"jax\.profiler"):
        uplift_nb.profile(model, data)
    assert file.read_text() == "mine" and not model.optimizer.built


class Loader(keras.utils.PyDataset):
    num_batches = 3

    def __getitem__(self, index):
        return jobs.table(16)


@slow
@pytest.mark.parametrize("data", [jobs.table(100), Loader()], ids=["arrays", "loader"])
def test_data_that_is_no_pipeline(data):
    report = uplift_nb.profile(jobs.compiled(step_s=0.02), data)
    assert (report.cause, advice(report)[0].function) == ("compute", "Takes.call")


@slow
def test_a_model_of_tf_keras():
    old = pytest.importorskip("tf_keras")
    memory = old.layers.LSTM(8, activation="relu", name="memory")
    model = old.Sequential([old.Input((40, 4)), memory, old.layers.Dense(1)])
    model.compile("sgd", "mse")
    report = uplift_nb.profile(model, jobs.examples(256, 40, 4).batch(32))
    assert [finding.id for finding in advice(report)] == ["unfused-rnn"]
    first = report.layers.iloc[0]
    assert first.layer == "memory" and min(first.forward_s, first.backward_s) > 0
