"""What cannot be experimented on gets a message that says what to pass, and is left unread."""

import queue

import keras
import numpy as np
import pytest
import tensorflow as tf
from jobs import (
    Dataset,
    batches,
    compiled,
    examples,
    fit,
    graph_step,
    network,
    recorded,
    signature,
    table,
)
from tqdm import tqdm

from uplift_nb import UpliftError, experiment, tune
from uplift_nb._api.process import session


def nothing(batch):
    pass


def refused(words, *arguments, name="synthetic-input", **options):
    with pytest.raises(UpliftError) as raised:
        experiment(name, *arguments, **options)
    assert words in str(raised.value)


def test_arguments():
    refused("Did you mean 'batch-size'", name="batchsize")
    for budget_s in (0, -1, float("nan"), float("inf"), "60", True):
        refused("budget_s must be", budget_s=budget_s)
    refused("whole number from 1", nothing, batches(4), name="batch-size", values=[0])
    refused("'off', or 'AUTOTUNE', not 2.5", nothing, batches(4), name="prefetch", values=[2.5])
    refused("is empty", nothing, batches(4), name="prefetch", values=[])
    refused('values={"name": dataset', nothing, batches(4), name="variants")
    refused("Variant 'a': A str", nothing, batches(4), name="variants", values={"a": "x"})


def test_without_a_run():
    session.last_job = None
    refused("no recorded run")
    refused("no recorded run", nothing)


def test_models():
    refused("model.compile(", network(), batches(4))
    refused("A str cannot be trained", "model", batches(4))
    refused("model=lambda batch: learn(*batch)", graph_step(), batches(4))
    refused("state cannot be found", print, batches(4))
    refused("does not train on this dataset", compiled(), examples(64, 3).batch(4))


def test_a_step_with_state_that_could_not_be_put_back():
    other = iter(batches(9))
    refused("`other`, a one-shot", lambda batch: next(other), batches(4))
    assert len(list(other)) == 9
    counts = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0)
    refused("`counts`, whose state cannot be found", lambda b: counts.insert(b, b), batches(4))


def test_datasets():
    refused("is empty", nothing, batches(4).take(0))
    refused("is empty", nothing, examples(3).batch(4, drop_remainder=True))
    refused("dataset.batch(32)", compiled(), examples(64))
    refused("A ndarray cannot be used", compiled(), np.zeros((4, 8)))
    refused("needs a tf.data pipeline", compiled(), table(64), name="prefetch")
    refused("fails when it is read", nothing, tf.data.TFRecordDataset("absent").batch(2))
    whole = Dataset.from_tensors(table(4)).repeat()
    refused("pass those to `variants`", nothing, whole, name="batch-size")
    refused("nothing in it can run in parallel", nothing, whole, name="parallelism")
    refused("no place for a cache", nothing, whole, name="cache")


def test_pipelines_that_cannot_be_rebuilt(tmp_path):
    refused("cannot be rebuilt", nothing, batches(4).snapshot(str(tmp_path)))
    assert not list(tmp_path.iterdir())
    inner = batches(4).shuffle(4)
    refused("reads the dataset `inner`", nothing, Dataset.range(2).flat_map(lambda _: inner))
    sparse = Dataset.range(9).map(lambda n: tf.stack([n])).shuffle(9).sparse_batch(2, [1])
    refused("cannot be rebuilt around", nothing, sparse)


def test_a_one_shot_generator_is_not_drained():
    rows = (table(4) for _ in range(40))
    refused("generator or an iterator", compiled(), rows)

    def passes_on():
        yield from rows

    for make in (lambda: rows, passes_on):
        data = Dataset.from_generator(make, output_signature=signature(4))
        refused("`rows`, a one-shot generator", nothing, data)
        with pytest.raises(UpliftError, match="one-shot"):
            tune(nothing, data)
    model = compiled()
    assert len(list(zip(range(20), rows, strict=False))) == 20
    recorded(fit, model, rows, steps_per_epoch=3)
    refused("a generator function")

    waiting = queue.Queue()
    data = Dataset.from_generator(lambda: iter(waiting.get, None), output_signature=signature(4))
    refused("`waiting`", nothing, data)


def test_a_recorded_step_is_reused_only_on_the_batch_or_its_parts():
    weight = tf.Variable(1.0)

    @tf.function
    def learn(x, y, rate=0.1):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(weight * x - y))
        weight.assign_sub(rate * tape.gradient(loss, weight))

    def by_parts():
        for _, (x, y) in enumerate(tqdm(batches(4), disable=True)):
            learn(x, y=y)

    def with_more():
        rate = tf.constant(0.2)
        for x, y in batches(4):
            learn(x, y, rate)

    def changed():
        for x, y in batches(4):
            learn(x * 2, y)

    def inline():
        for x, _ in batches(4):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(weight * x)
            weight.assign_sub(tape.gradient(loss, weight))

    recorded(by_parts)
    assert experiment("synthetic-input", budget_s=3).to_frame().step_s["synthetic"] > 0
    for job, shown in (
        (with_more, "model=lambda batch: learn(batch[0], batch[1], ...)"),
        (changed, "model=lambda batch: learn(..., batch[1])"),
        (inline, "model=lambda batch: train_step(*batch)"),
    ):
        recorded(job)
        refused(shown)


def test_not_from_inside_training():
    errors = []

    def meddle(epoch, logs):
        with pytest.raises(UpliftError, match="is going on") as raised:
            experiment("synthetic-input")
        errors.append(raised)

    callback = keras.callbacks.LambdaCallback(on_epoch_end=meddle)
    assert len(recorded(fit, compiled(), batches(3), callbacks=[callback]).steps) == 3
    assert errors
