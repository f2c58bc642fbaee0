"""Real jobs that lose time or memory on the host. The expected verdicts are model-labelled."""

import mmap
import time

import keras
import numpy as np
import pytest
import tensorflow as tf
from jobs import (
    FEATURES,
    batches,
    compiled,
    diagnosed,
    examples,
    expect,
    fit,
    graph_step,
    is_in,
    loop,
    network,
    table,
)


def test_callback_that_predicts_after_every_batch():
    class Preview(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.predict(table(8)[0], verbose=0)

    callbacks = [keras.callbacks.TerminateOnNaN(), Preview()]
    report = diagnosed(fit, compiled(step_s=0.005), batches(20), callbacks=callbacks)
    top = expect(report, "host", None, Preview)
    assert top.line == Preview.on_train_batch_end.__code__.co_firstlineno + 1


@pytest.mark.replayed
def test_callback_that_is_slow_once_an_epoch():
    class Upload(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            time.sleep(0.3)

    report = diagnosed(fit, compiled(step_s=0.01), batches(10), epochs=4, callbacks=[Upload()])
    expect(report, "host", None, Upload)


def test_a_single_pause_in_a_loop_is_shown_as_once():
    learn = graph_step(0.015)

    def job():
        for number, batch in enumerate(batches(80)):
            learn(*batch)
            if number == 40:
                time.sleep(0.6)

    report = diagnosed(job)
    [finding] = [each for each in report.findings if each.cause == "host"]
    assert (finding.id, finding.severity) == ("single-pause", "advice")


@pytest.mark.replayed
def test_lambda_callback():
    slow = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda n, logs: time.sleep(0.02))
    report = diagnosed(fit, compiled(step_s=0.005), batches(30), callbacks=[slow])
    assert is_in(expect(report, "host", None, "LambdaCallback"), __file__)


def test_the_line_of_a_slow_schedule():
    def read_rate(epoch):
        time.sleep(0.3)
        return 0.01

    callbacks = [keras.callbacks.LearningRateScheduler(read_rate)]
    report = diagnosed(fit, compiled(step_s=0.005), batches(10), epochs=4, callbacks=callbacks)
    top = expect(report, "host", None, "LearningRateScheduler")
    assert top.line - read_rate.__code__.co_firstlineno in (0, 1)
    assert "LearningRateScheduler" not in top.fix  # which is not the user's to change


def test_callback_that_is_slow_in_validation():
    class Score(keras.callbacks.Callback):
        def on_test_batch_end(self, batch, logs=None):
            time.sleep(0.04)

    options = {"epochs": 3, "validation_data": batches(10), "callbacks": [Score()]}
    report = diagnosed(fit, compiled(step_s=0.005), batches(10), **options)
    assert expect(report, "validation", None, Score).id == "validation-code"


@pytest.mark.replayed
def test_weights_saved_every_other_batch(tmp_path):
    saver = keras.callbacks.ModelCheckpoint(tmp_path / "model.keras", save_freq=2)
    report = diagnosed(fit, compiled(), batches(40), callbacks=[saver])
    expect(report, "host", None, "ModelCheckpoint", says=["save_freq"])


@pytest.mark.replayed
def test_logging_function_in_a_custom_loop():
    step = graph_step(0.005)

    def send_metrics(loss):
        time.sleep(0.02)

    report = diagnosed(loop, lambda x, y: send_metrics(float(step(x, y))), batches(50))
    expect(report, "host", None, send_metrics)


@pytest.mark.replayed
def test_predict_in_every_step_of_a_custom_loop():
    model, (x, _) = compiled(), table(32)

    def replay():
        for _ in range(15):
            model.train_on_batch(x, model.predict(x, verbose=0) + 1)

    expect(diagnosed(replay), "host", None, replay, says=["predict_on_batch"])


@pytest.mark.replayed
def test_fit_called_for_every_batch():
    model = compiled()
    report = diagnosed(lambda: [fit(model, *table(32)) for _ in range(4)])
    expect(report, "unknown")
    assert "train_on_batch" in report.to_dict()["summary"]


def enlarge(x, y):
    return tf.tile(x, [1 << 15]), y  # 1 MiB


def wide_model(step_s):
    take = keras.layers.Lambda(lambda x: x[:, :FEATURES])
    return keras.Sequential([keras.Input((FEATURES << 15,)), take, network(step_s)])


@pytest.mark.replayed
def test_shuffle_buffer_full_of_enlarged_examples():
    data = examples(480).map(enlarge).shuffle(300).batch(8)
    report = diagnosed(fit, compiled(wide_model(0.1)), data)
    expect(report, "memory", "shuffle", says=["before `map(enlarge)`"])


@pytest.mark.replayed
def test_shuffle_of_the_whole_set_that_fills_before_a_custom_loop_is_seen():
    data = examples(300).map(enlarge).shuffle(300).batch(8)
    expect(diagnosed(loop, graph_step(model=wide_model(0.03)), data), "memory", "shuffle")


def test_prefetch_that_counts_batches_as_examples():
    data = examples(800).map(enlarge).batch(8).prefetch(48)
    report = diagnosed(fit, compiled(wide_model(0.1)), data, steps_per_epoch=40)
    expect(report, "memory", "prefetch", says=[".prefetch(2)"])


@pytest.mark.replayed
def test_cache_after_repeat():
    data = examples(16).map(enlarge).repeat().cache().batch(8)
    report = diagnosed(fit, compiled(wide_model(0.1)), data, steps_per_epoch=40)
    expect(report, "memory", "cache", says=["move `repeat` behind the cache"])


@pytest.mark.replayed
def test_loop_that_keeps_something_from_every_step():
    step, kept = graph_step(0.06), []

    def keep(x, y):
        step(x, y)
        kept.append(mmap_block(6 << 20))

    expect(diagnosed(loop, keep, batches(60)), "memory", says=["grew steadily"])


def mmap_block(size):
    """Fresh memory, where NumPy might reuse what an earlier test freed."""
    block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    np.frombuffer(block, np.uint8)[::4096] = 1
    return block


@tf.function
def sort_copies(x):
    return tf.sort(tf.tile(x, (1, 2000)))[:, :FEATURES]


def change_each_batch(step):
    for x, y in batches(40):
        step(sort_copies(x), y)


def measure_each_batch(step):
    for x, y in batches(40):
        step(x, y)
        sort_copies(x)


def make_each_batch(step):
    x, y = table(16)
    for _ in range(40):
        step(sort_copies(x), y)


@pytest.mark.parametrize(
    ("job", "cause", "fix"),
    [
        (change_each_batch, "host", "The step needs its result"),
        (measure_each_batch, "host", "less often"),
        (make_each_batch, "input", "one batch at a time"),
    ],
)
def test_a_compiled_function_that_is_no_model_is_not_the_step(job, cause, fix):
    report = diagnosed(job, graph_step(0.002))
    assert report.cause == cause, str(report)
    assert report.findings[0].function == "sort_copies" and fix in report.findings[0].fix


@pytest.mark.slow
def test_augmentation_layers_that_run_op_by_op_before_the_step():
    augment = keras.Sequential([keras.layers.RandomRotation(0.2), keras.layers.RandomZoom(0.2)])
    step = graph_step(
        model=keras.Sequential([keras.layers.Flatten(), network(0.002, inputs=(192,))])
    )

    def job():
        for x, y in examples(1600, 8, 8, 3).batch(16):
            x = augment(x, training=True)
            step(x, y)

    expect(diagnosed(job), "host", None, job, says=["The step needs its result"])
