"""Real jobs that lose time outside their steady steps. The expected verdicts are model-labelled."""

import _thread
import threading
import time
from dataclasses import replace

import keras
import made_up
import numpy as np
import pytest
import tensorflow as tf
from jobs import (
    FEATURES,
    Dataset,
    batches,
    compiled,
    diagnosed,
    examples,
    expect,
    fit,
    graph_step,
    loop,
    network,
    recorded,
    slowly,
    spin,
    table,
)

import uplift_nb
from uplift_nb._core.hardware import Placement
from uplift_nb._core.measurements import Work
from uplift_nb._core.observations import StepPart
from uplift_nb._core.outcome import Outcome
from uplift_nb._core.source import Source
from uplift_nb._recorder.tracing import may_trace

PARTS = ["startup", "compute", "input_wait", "host", "recompile", "validation", "between_runs"]


def ledger(report):
    seconds = report.to_dict()["time"]
    assert list(seconds) == ["total_s", *(f"{part}_s" for part in PARTS)]
    parts = {part: seconds[f"{part}_s"] for part in PARTS}
    assert sum(filter(None, parts.values())) == pytest.approx(seconds["total_s"])
    return parts | {"total": seconds["total_s"]}


def source_line(finding):
    with open(__file__, encoding="utf-8") as lines:
        return list(lines)[finding.line - 1]


def test_the_parts_add_up_to_the_clock():
    model, data, held_out = compiled(step_s=0.01), batches(20).map(slowly(0.015)), batches(30)
    with uplift_nb.record():
        start = time.perf_counter()
        fit(model, data, validation_data=held_out, epochs=2)
        time.sleep(0.4)
        fit(model, data)
        clock_s = time.perf_counter() - start
        time.sleep(0.2)
    report = uplift_nb.diagnose()
    parts = ledger(report)
    assert parts["total"] == pytest.approx(clock_s, rel=0.01)
    assert parts["between_runs"] >= 0.4 and parts["validation"] >= 0.59
    assert parts["compute"] >= 0.58 and parts["startup"] > 0
    assert " in all: start-up " in str(report).split("\n\n")[0]
    assert report.to_dict()["validation_steps"] == 60
    assert "between-runs" not in [finding.id for finding in report.findings]  # it happened once


@pytest.mark.replayed
def test_validation_that_is_only_long():
    model = compiled(step_s=0.01)
    report = diagnosed(fit, model, batches(12), validation_data=batches(100), epochs=2)
    top, parts = expect(report, "validation", says=["validation_freq"]), ledger(report)
    assert top.estimated_saving_s == pytest.approx(parts["validation"], rel=0.01)
    running_s = parts["total"] - parts["startup"]
    gain = running_s / (running_s - parts["validation"])
    assert top.estimated_speedup == pytest.approx(gain, rel=0.01)


def test_validation_steps_that_count_examples():
    held_out = examples(64).repeat().batch(16)
    options = {"validation_data": held_out, "validation_steps": 64, "epochs": 2}
    report = diagnosed(fit, compiled(step_s=0.008), batches(12), **options)
    expect(report, "validation", says=["16 times", "`validation_steps=4`"])


def test_validation_that_loads_what_it_skips():
    def train():
        loaded = examples(320).map(slowly(0.002))
        options = {"validation_data": loaded.skip(288).batch(16), "epochs": 3}
        fit(compiled(step_s=0.04), loaded.take(288).batch(16), **options)

    report = diagnosed(train)
    assert ".skip(" in source_line(expect(report, "validation", "skip", says=["Split first"]))


@pytest.mark.replayed
def test_a_validation_cache_that_fills_once_is_no_alarm():
    held_out = batches(10).map(slowly(0.2)).cache()
    report = diagnosed(fit, compiled(step_s=0.01), batches(60), validation_data=held_out, epochs=3)
    expect(report, "compute")


@pytest.mark.replayed
def test_the_slow_stage_of_a_loops_validation():
    model = network(0.004)
    step, forward = graph_step(model=model), tf.function(lambda x, y: model(x))
    data, held_out = batches(20), batches(15).map(slowly(0.04))

    def train():
        for _ in range(3):
            loop(step, data)
            for x, y in held_out:
                forward(x, y)

    expect(diagnosed(train), "validation", "map", says=["wait for input"])


def test_a_pass_that_runs_no_model_is_no_validation():
    step, data = graph_step(model=network(0.002)), batches(12)
    other = batches(40).map(slowly(0.004))

    def train():
        for _ in range(6):
            loop(step, data)
            sum(1 for _ in other)

    report = diagnosed(train)
    assert (report.cause, report.findings[0].id) == ("host", "idle-pass"), str(report)
    assert "in other" in source_line(report.findings[0])
    assert ledger(report)["validation"] == 0


def test_what_a_loops_validation_compiles_is_booked_with_it():
    model = network()
    step, data, held_out = graph_step(model=model), batches(12), batches(2)
    forward = tf.function(lambda x, epoch: time.sleep(0.15) or model(x) * epoch)

    def train():
        for epoch in range(4):
            loop(step, data)
            for x, _ in held_out:
                forward(x, epoch)

    recording = recorded(train)
    [run], report = recording._runs, uplift_nb.diagnose(recording)
    assert [event.cause for event in run.compiles] == ["first"]
    assert [event.cause for event in run.validation.compiles] == ["first", *["value"] * 3]
    parts = ledger(report)
    assert parts["recompile"] >= 0.45 > parts["validation"]


@pytest.mark.parametrize(
    ("training_s", "finding"), [(0.001, "eager-validation"), (0.018, "long-validation")]
)
def test_eager_validation_is_waste_only_beyond_its_arithmetic(training_s, finding):
    held_out = made_up.Clockwork().train(0.0, 0.0, np.full(300, 0.01)).run()
    run = made_up.Clockwork().train(0.0, np.full(100, training_s)).run()
    run = replace(run, kind="loop", framework="TensorFlow", validation=held_out, validation_s=3.0)
    assert uplift_nb.diagnose(uplift_nb.Recording([run])).findings[0].id == finding


def test_a_prediction_for_each_token_between_fits():
    model, data = compiled(step_s=0.003), batches(20)

    def write():
        for _ in range(6):
            model.predict(table(1)[0], verbose=0)

    def train():
        for _ in range(4):
            fit(model, data)
            write()

    top = expect(diagnosed(train), "host", function=write, says=["18 calls", "predict_on_batch"])
    assert ".predict(" in source_line(top)


def test_other_work_between_fits_is_named_by_its_line():
    model, data = compiled(step_s=0.003), batches(15)

    def export():
        time.sleep(0.4)

    def train():
        for _ in range(4):
            fit(model, data)
            export()

    assert "sleep" in source_line(expect(diagnosed(train), "host", function=export))


@pytest.mark.replayed
def test_a_search_that_rebuilds_its_model_lists_the_trials():
    report = diagnosed(lambda: [fit(compiled(), batches(12, 512)) for _ in range(8)])
    assert expect(report, "retracing").id == "rebuilt-models"
    assert ledger(report)["recompile"] > 3 * ledger(report)["compute"]
    assert len(report._page().trials.rows) == 8
    assert "Trial" in str(report) and "Trial" in report._repr_html_()


def test_compile_inside_a_loop_is_blamed_and_not_the_arguments():
    model, batch = network(), table(16)

    def train():
        for _ in range(14):
            model.compile("sgd", "mse", jit_compile=False)
            model.train_on_batch(*batch)

    top = expect(diagnosed(train), "retracing", says=["`compile` once"])
    assert ".compile(" in source_line(top)


@pytest.mark.replayed
def test_one_compile_for_each_of_several_early_shapes():
    def sequences():
        yield from (table(16, 2 + step % 7, FEATURES) for step in range(80))

    spec = tf.TensorSpec((16, None, FEATURES)), tf.TensorSpec((16, 1))
    layers = keras.layers.GlobalMaxPooling1D(), keras.layers.Dense(8), keras.layers.Dense(1)
    model = compiled(keras.Sequential([keras.Input((None, FEATURES)), *layers]), jit_compile=True)
    report = diagnosed(fit, model, Dataset.from_generator(sequences, output_signature=spec))
    expect(report, "retracing", says=["6 more times"])


def test_the_gain_of_a_validation_that_traces_each_time_is_an_upper_bound():
    model, sizes = network(), iter(range(8, 200))
    step, data, predict = graph_step(model=model), batches(30), tf.function(lambda x: model(x))

    def train():
        for _ in range(3):
            for batch in data:
                step(*batch)
            for _ in range(40):
                predict(table(next(sizes))[0])

    assert expect(diagnosed(train), "retracing")._bound == "up to"


@pytest.mark.replayed
def test_a_cold_first_epoch_is_shown_as_once():
    seen = set()

    def read(number):
        time.sleep(0 if number in seen else 0.08)
        seen.add(number)
        return table(16)

    def load(number):
        x, y = tf.numpy_function(read, [number], [tf.float32] * 2)
        return tf.ensure_shape(x, (16, FEATURES)), tf.ensure_shape(y, (16, 1))

    report = diagnosed(fit, compiled(step_s=0.02), Dataset.range(15).map(load), epochs=3)
    expect(report, "compute")
    assert [(f.id, f.estimated_speedup) for f in report.findings] == [("cold-first-epoch", None)]


def test_an_interrupted_stall_is_the_verdict():
    class Upload(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if batch == 30:
                threading.Timer(3, _thread.interrupt_main).start()
                while True:
                    time.sleep(0.05)

    with pytest.raises(KeyboardInterrupt), uplift_nb.record():
        fit(compiled(), batches(40).map(slowly(0.02)), callbacks=[Upload()])
    report = uplift_nb.diagnose()
    top = expect(report, "host", function=Upload.on_train_batch_end, says=["interrupted"])
    assert "sleep" in source_line(top)
    assert ledger(report)["host"] >= 2.5


@pytest.mark.parametrize("method", ["evaluate", "predict"])
def test_only_a_long_call_without_training_is_a_run(method):
    call = getattr(compiled(step_s=0.002), method)
    assert not len(recorded(call, batches(5), verbose=0).steps)
    report = diagnosed(call, batches(60).map(slowly(0.03)), verbose=0)
    assert expect(report, "input", "map").experiment is None


def test_training_takes_the_place_of_an_earlier_evaluation(tmp_path):
    model = compiled(step_s=0.03)
    with uplift_nb.record(path=tmp_path / "run"):
        model.evaluate(batches(60), verbose=0)
        fit(model, batches(12))
        model.evaluate(batches(45), verbose=0)
    assert len(uplift_nb.current().steps) == len(uplift_nb.load(tmp_path / "run").steps) == 12


class Rows(keras.utils.PyDataset):
    def __init__(self, load, length=40, **options):
        super().__init__(**options)
        self.load, self.length = load, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.load()


def test_row_lookups_get_their_line_and_no_advice_to_add_workers():
    import pandas as pd

    frame = pd.DataFrame(table(600)[0])

    def load():
        return np.array([frame.iloc[row] for row in range(600)]), table(600)[1]

    top = expect(diagnosed(fit, compiled(), Rows(load, 150)), "input", says=["to_numpy"])
    assert "iloc" in source_line(top) and "workers" not in top.fix


@pytest.mark.slow
@pytest.mark.skipif(not may_trace(), reason="Python 3.10, a debugger or coverage")
@pytest.mark.parametrize("cause", ["input", "host"])
def test_a_line_that_holds_the_gil_is_named_and_not_the_next_that_lets_go(cause):
    losses, batch = np.random.rand(20_000).tolist(), table(16)

    def work(*_):
        sorted(losses)
        time.sleep(0)
        return batch

    class Smoother(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            work()

    data, callbacks = (Rows(work, 300), []) if cause == "input" else (batches(300), [Smoother()])
    top = expect(diagnosed(fit, compiled(), data, callbacks=callbacks), cause)
    assert "sorted" in source_line(top)


@pytest.mark.slow
def test_a_validation_loader_that_holds_the_gil_is_named():
    losses, batch = np.random.rand(50_000).tolist(), table(16)
    held_out = Rows(lambda: sorted(losses) and batch, 150)
    report = diagnosed(fit, compiled(step_s=0.004), batches(30), epochs=3, validation_data=held_out)
    assert expect(report, "validation").id == "validation-input"


@pytest.mark.replayed
def test_a_loader_is_named_beside_a_validation_that_is_long_even_without_it():
    def read():
        time.sleep(0.03)
        return table(16)

    report = diagnosed(
        fit, compiled(step_s=0.02), batches(3), epochs=3, validation_data=Rows(read, 40)
    )
    assert [each.id for each in report.findings[:2]] == ["long-validation", "validation-input"]


@pytest.mark.replayed
def test_workers_and_short_epochs_are_a_wait_for_input():
    loader = Rows(lambda: time.sleep(0.05) or table(16), 4, workers=4)
    expect(
        diagnosed(fit, compiled(step_s=0.01), loader, epochs=10),
        "input",
        says=["start anew", "workers stop and start"],
    )


def test_a_callback_that_predicts_one_by_one_is_told_to_batch():
    class Gallery(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            for example in table(8)[0]:
                self.model.predict(example[None], verbose=0)

    report = diagnosed(fit, compiled(step_s=0.005), batches(15), epochs=3, callbacks=[Gallery()])
    top = expect(report, "host", says=["predict once"])
    assert "less often" not in top.fix and ".predict(" in source_line(top)


def test_a_python_metric_is_host_time():
    def score(y, predicted):
        spin(0.02)
        return np.float32(0)

    def metric(y, predicted):
        return tf.ensure_shape(tf.numpy_function(score, [y, predicted], tf.float32), ())

    model = compiled(metrics=[metric])  # which `profile` needs to be alive
    report = diagnosed(fit, model, batches(30))
    assert expect(report, "host", function=score).id == "python-in-step"
    assert ledger(report)["host"] > ledger(report)["compute"]
    assert [finding.id for finding in uplift_nb.profile().findings] == ["python-in-step"]


class EachExample(keras.layers.Layer):
    def __init__(self, way):
        super().__init__()
        self.way = way

    def call(self, x):
        if self.way == "map_fn":
            return tf.map_fn(lambda row: tf.nn.softmax(row * 2) + 1, x)
        count = tf.shape(x)[0]
        _, rows = tf.while_loop(
            lambda index, _: index < count,
            lambda index, rows: (index + 1, rows.write(index, tf.nn.softmax(x[index]))),
            (0, tf.TensorArray(x.dtype, count)),
        )
        return rows.stack()

    def compute_output_shape(self, shape):
        return shape


def behind(layer, width=FEATURES):
    tail = keras.layers.Flatten(), keras.layers.Dense(1)
    return compiled(keras.Sequential([keras.Input((width,)), layer, *tail]))


@pytest.mark.parametrize("way", ["map_fn", "indexing"])
def test_a_loop_over_the_examples_is_named_by_its_layer(way):
    report = diagnosed(fit, behind(EachExample(way)), batches(15, 1024))
    top = report.findings[0]
    assert (report.cause, top.id, top.function) == ("compute", "per-example-loop", "EachExample")
    assert "Healthy" not in str(report)


def test_a_loop_over_the_examples_that_the_gradient_passes_through():
    layers = keras.Sequential([keras.layers.Dense(FEATURES), EachExample("map_fn")])
    top = diagnosed(fit, behind(layers), batches(15, 1024)).findings[0]
    assert (top.id, top.function) == ("per-example-loop", "EachExample")


def read_parts(loss, *weights, optimizer="Adam"):
    """Of a compiled step that takes a batch of 32 numbers."""
    optimizer = getattr(keras.optimizers, optimizer)()

    @tf.function
    def step(ids):
        with tf.GradientTape() as tape:
            value = tf.reduce_sum(loss(ids))
        optimizer.apply(tape.gradient(value, weights), weights)

    with uplift_nb.record() as recorder:
        for _ in range(3):
            step(tf.range(32))
    return [part.kind for part in recorder.snapshot()._runs[0].step_parts]


@pytest.mark.parametrize("count", [32, 16])
def test_a_loop_that_python_ran_counts_if_it_takes_every_example(count):
    weight = tf.Variable(1.0)

    def loss(ids):
        rows = tf.cast(ids, "float32") * weight
        return tf.stack([tf.tanh(rows[index]) for index in range(count)])

    assert read_parts(loss, weight) == ["example loop"] * (count == 32)


@pytest.mark.parametrize(
    ("use", "optimizer", "is_dense"),
    [
        (lambda rows, weights: rows, "Adam", True),
        (lambda rows, weights: rows, "SGD", False),
        (lambda rows, weights: rows + tf.reduce_sum(tf.square(weights)), "SGD", True),
        (lambda rows, weights: tf.matmul(rows, weights, transpose_b=True), "Adam", False),
    ],
)
def test_a_table_in_a_loop_of_the_users(use, optimizer, is_dense):
    weights = tf.Variable(tf.zeros((40_000, 64)))
    parts = read_parts(
        lambda ids: use(tf.gather(weights, ids), weights), weights, optimizer=optimizer
    )
    assert parts == ["dense update"] * is_dense


def test_python_in_the_validation_step_is_named():
    def score(y):
        spin(0.01)
        return np.float32(0)

    class Scored(keras.Sequential):
        def test_step(self, data):
            found = tf.numpy_function(score, [data[1]], tf.float32)
            return super().test_step(data) | {"score": tf.reshape(found, ())}

    model = compiled(Scored([keras.Input((FEATURES,)), keras.layers.Dense(1)]))
    report = diagnosed(fit, model, batches(20), epochs=3, validation_data=batches(30))
    assert expect(report, "validation", None, score).id == "validation-code"


def test_steps_that_grow_longer_are_not_headed_healthy():
    report = uplift_nb.diagnose(made_up.Clockwork().train(0, np.arange(1, 200) * 2e-4).recording())
    assert report.cause == "compute" and str(report).startswith("The run turned slow")


@pytest.mark.parametrize(("calls", "cause"), [(4, "input"), (2, "compute")])
def test_the_wait_for_the_first_batch_of_each_fit_in_a_loop_is_no_warm_up(calls, cause):
    wait_s, runs, now = np.append(1.0, np.zeros(39)), [], 1000.0
    for _ in range(calls):
        clockwork = made_up.Clockwork(time=now).train(wait_s, 0.01)
        clockwork.origin, now = 1000.0, clockwork.time
        runs.append(clockwork.run())
    report = uplift_nb.diagnose(uplift_nb.Recording(runs))
    assert report.cause == cause
    gains = [finding.estimated_speedup for finding in report.findings]
    assert gains == [pytest.approx(2.9, abs=0.2)] * (cause == "input")


def test_a_large_table_that_adam_updates_whole():
    model = behind(keras.layers.Embedding(100_000, 64), 4)
    ids = np.random.default_rng(0).integers(0, 100_000, (256 * 12, 4))
    with_sgd = diagnosed(fit, model, ids, table(len(ids))[1], batch_size=256)
    assert "dense-embedding" not in [finding.id for finding in with_sgd.findings]
    model.compile("adam", "mse", jit_compile=False)
    top = diagnosed(fit, model, ids, table(len(ids))[1], batch_size=256).findings[0]
    assert (top.id, top.function) == ("dense-embedding", "Embedding")
    assert "dominant-layer" not in [finding.id for finding in uplift_nb.profile().findings]


@pytest.mark.replayed
def test_float16_on_a_cpu():
    model = behind(keras.layers.Dense(512, dtype="mixed_float16"), 512)
    report = diagnosed(fit, model, *table(512 * 12, 512), batch_size=512)
    expect(report, "configuration", says=["float16 on a CPU"])


@pytest.mark.parametrize("head", ["float64", "float32"])
def test_only_a_model_that_is_all_in_float64_is_noted(head):
    layers = keras.layers.Dense(8, dtype="float64"), keras.layers.Dense(1, dtype=head)
    model = compiled(keras.Sequential([keras.Input((FEATURES,)), *layers]))
    [run] = recorded(fit, model, batches(4))._runs
    assert [part.kind for part in run.step_parts] == ["float64"] * (head == "float64")


@pytest.mark.parametrize(("flops", "words"), [(2e9, "float64: up to 2.0x"), (2e7, "Healthy")])
def test_float64_on_a_cpu_matters_where_arithmetic_takes_the_time(flops, words):
    run = made_up.Clockwork().train(0.0, np.full(100, 0.05), examples=512).run()
    facts = {"step_parts": (StepPart("float64", Source()),), "work": Work(flops, 0, 0, 500, 1e4)}
    run = replace(run, placement=Placement("TensorFlow", "cpu"), **facts)
    assert words in str(uplift_nb.diagnose(uplift_nb.Recording([run]))).splitlines()[0]


def test_a_trial_layer_is_timed_in_both_precisions_and_is_no_part_of_the_step():
    model = behind(keras.layers.Dense(8, dtype="mixed_float16"), 8)
    [run] = recorded(lambda: fit(model, *table(8 * 12, 8), batch_size=8))._runs
    [part] = run.step_parts
    assert part.wall_s > 0 < part.step_s
    assert (run.step_count, run.eager) == (12, None)


@pytest.mark.parametrize(("slowing", "words"), [(1.0, "CPU"), (1.44, "from 1.2x to 2.0x")])
def test_the_gain_of_leaving_float16_follows_a_trial_layer(slowing, words):
    run = made_up.Clockwork().train(0.0, np.full(100, 0.05)).run()
    part = StepPart("float16", Source(), wall_s=slowing * 1e-3, step_s=1e-3)
    run = replace(run, step_parts=(part,), placement=Placement("TensorFlow", "cpu"))
    report = uplift_nb.diagnose(uplift_nb.Recording([run]))
    assert words in str(report).splitlines()[0]
    assert (report.findings[0].estimated_speedup is None) == (slowing == 1)


def test_a_marked_step_is_not_called_healthy():
    def train():
        for _ in range(12):
            with uplift_nb.step():
                time.sleep(0.02)

    text = str(diagnosed(train))
    assert "cannot see inside" in text and "profile" in text and "Healthy" not in text


@pytest.mark.slow
def test_arrays_by_name_keep_their_batch_size_and_the_gain_is_the_whole_runs():
    class Report(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            time.sleep(1)

    model, (x, y) = compiled(step_s=0.01), table(512 * 16)
    recorded(fit, model, x, y, batch_size=512, epochs=2, callbacks=[Report()])
    result = uplift_nb.experiment("batch-size", model, (x, y), values=[2048], budget_s=12)
    frame = result.to_frame()
    assert frame.batch_size.iloc[0] == 512
    assert frame.speedup.iloc[1] > 2 and 1 < result._whole_gain.speedup < 1.6
    assert "your whole run would be" in str(result).splitlines()[1]


def test_the_whole_runs_gain_is_that_of_the_setting_that_is_recommended(monkeypatch):
    def measured(plan, context):
        return [
            Outcome(name=arm.name, speedup=gain, high=gain, verdict=verdict, extras=arm.extras)
            for arm, gain, verdict in zip(
                plan.arms, (1, 3, 3.2), ("baseline", "faster", "faster"), strict=True
            )
        ]

    model, data = compiled(), batches(12)
    recorded(fit, model, data)
    monkeypatch.setattr("uplift_nb._api.experimenting.compare", measured)
    text = " ".join(str(uplift_nb.experiment("batch-size", values=[32, 64])).split())
    assert "With `batch 32`, your whole run" in text and "With a batch of 32 in place of" in text


@pytest.mark.parametrize(("steps", "cause"), [(20, "compute"), (200, "input")])
def test_a_fault_of_a_shorter_run_is_judged_by_what_it_costs_of_all_steps(steps, cause):
    first = made_up.Clockwork("warm_up").train(0.004, made_up.steady(steps, 0.006))
    second = made_up.Clockwork(time=first.time).train(0.0, made_up.steady(steps + 60, 0.016))
    second.origin = first.origin
    report = uplift_nb.diagnose(uplift_nb.Recording([first.run(), second.run()]))
    assert report.cause == cause
    assert [finding.cause for finding in report.findings] == ["input"]
