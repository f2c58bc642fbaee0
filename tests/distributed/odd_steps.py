"""Steps whose graphs are unusual, each run with and without the kit.

python odd_steps.py FOLDER
"""

import contextlib
import json
import os
import sys
import tempfile
import traceback
from pathlib import Path

import numpy as np
import tensorflow as tf

import uplift_nb

STEPS, BATCH = 6, 8


def mixed_batches(strategy):
    def example(n):
        ids = tf.range(n % 3 + 1)
        return {"ids": ids, "name": tf.strings.as_string(n), "x": tf.cast([n, n + 1], tf.float32)}

    # The last batch leaves some replicas with nothing.
    dataset = tf.data.Dataset.range(STEPS * BATCH - 7).map(example).ragged_batch(BATCH)
    return strategy.experimental_distribute_dataset(dataset)


def parts(strategy, *, gathers=True):
    with strategy.scope():
        table = tf.Variable(tf.ones((4, 2)), aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA)

    @tf.function(jit_compile=True)
    def fused(x):
        return tf.tanh(x / 50)

    def on_replica(batch):
        context = tf.distribute.get_replica_context()
        with tf.GradientTape() as tape:
            rows = tf.gather(table, batch["ids"].flat_values)
            centre = context.all_reduce("SUM", tf.reduce_sum(rows))
            everyones = fused(batch["x"])
            everyones = context.all_gather(everyones, axis=0) if gathers else everyones
            loss = tf.reduce_sum(rows**2) + tf.reduce_sum(everyones) * tf.sin(centre)
        gradient = tape.gradient(loss, table)
        gradient = gradient if gathers else tf.convert_to_tensor(gradient)
        table.assign_sub(1e-3 * tf.convert_to_tensor(context.all_reduce("SUM", gradient)))

    return table, lambda batch: strategy.run(on_replica, (batch,))


def epoch_in_one_call(strategy):
    # In a loop, TensorFlow's own gathers fail once a shape changes.
    (table, step), dataset = parts(strategy, gathers=False), mixed_batches(strategy)

    @tf.function
    def epoch():
        for batch in dataset:
            step(batch)

    epoch()
    return table


def optional_batches(strategy):
    (table, step), iterator = parts(strategy), iter(mixed_batches(strategy))

    @tf.function
    def maybe_step(iterator):
        batch = iterator.get_next_as_optional()
        if batch.has_value():
            step(batch.get_value())

    for _ in range(STEPS):
        maybe_step(iterator)
    return table


def saved_afterwards(strategy):
    (table, step), iterator = parts(strategy), iter(mixed_batches(strategy))
    fetch_and_step = tf.function(lambda iterator: step(next(iterator)))
    with contextlib.suppress(tf.errors.OutOfRangeError):
        while True:
            fetch_and_step(iterator)
    module = tf.Module()
    module.table, module.doubled = table, tf.function(lambda: 2 * table, input_signature=[])
    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(module, folder)
        assert b"uplift" not in Path(folder, "saved_model.pb").read_bytes()
        loaded = tf.saved_model.load(folder)
    return loaded.doubled()


def main(folder):
    task = json.loads(os.environ["TF_CONFIG"])["task"]["index"]
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    del os.environ["TF_CONFIG"]  # the strategy has to tell which worker this is
    results = {}
    for job in (epoch_in_one_call, optional_batches, saved_afterwards):
        plain = job(strategy).numpy()
        with uplift_nb.record() as recorder:
            watched = job(strategy).numpy()
        [run] = recorder.snapshot()._runs
        results[job.__name__] = {
            "same": plain.tobytes() == watched.tobytes(),
            "steps": run.step_count,
            "examples": float(np.nansum(run.steps.examples)),
            "timed": bool((run.steps.sync_s > 0).all()),
            "worker": run.worker.index,
        }
    (folder / f"odd-{task}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)
