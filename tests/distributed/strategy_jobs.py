"""Trains under a strategy, in a process of its own, and saves a recording of each job.

    python strategy_jobs.py FOLDER JOBS

JOBS is JSON: for each name, the fields of a `Job`. With `TF_CONFIG` this is one worker of several;
without, it mirrors over two logical CPU devices.
"""

import contextlib
import hashlib
import json
import os
import pickle
import signal
import sys
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tensorflow as tf

import uplift_nb
from uplift_nb._frameworks.tensorflow import markers

GLOBAL_BATCH = 24
FEATURES = 8


@dataclass(frozen=True)
class Job:
    """A list of seconds has an entry for each worker."""

    style: str = "next"
    steps: int = 16
    input_s: float | list[float] = 0.0
    compute_s: float | list[float] = 0.02
    host_s: float | list[float] = 0.0
    ends: bool = False  # the dataset does, which puts a collective in each fetch
    early_collective: bool = False  # that the step waits for
    side_collective: bool = False  # that its compute overlaps
    xla: bool = False
    per_call: int = 1
    watched: bool = True
    traced_before: bool = False
    dies: int | None = None  # this worker is killed, once its file holds some steps
    experiments: tuple[str, ...] = ()


def pause(tensor, seconds):
    def sleep(_):
        time.sleep(seconds)
        return np.float32(0)

    if not seconds:
        return tensor
    return tensor + tf.reshape(tf.numpy_function(sleep, [tensor], tf.float32, stateful=False), ())


def saved_steps():
    """In the folder that `uplift-nb run --save` writes to, of the worker that has fewest."""
    try:
        runs = uplift_nb.load(Path(sys.argv[1], "saved"))._runs
    except uplift_nb.UpliftError:
        return 0
    return min(run.step_count for run in runs) if len(runs) == runs[0].worker.count else 0


def dataset_of(job, input_s, size):
    def load_batch(x):
        time.sleep(input_s)
        return x

    def loaded(x, y):
        return tf.ensure_shape(tf.numpy_function(load_batch, [x], tf.float32), x.shape), y

    random = np.random.default_rng(0)
    rows = job.steps * GLOBAL_BATCH
    x, y = random.random((rows, FEATURES), np.float32), random.random((rows, 1), np.float32)
    dataset = tf.data.Dataset.from_tensor_slices((x, y)).batch(size)
    dataset = dataset.map(loaded) if input_s else dataset
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
    return (dataset if job.ends else dataset.repeat()).with_options(options)


def fit(strategy, job, input_s, compute_s, host_s):
    keras = __import__(job.style)
    keras.utils.set_random_seed(0)

    class Takes(keras.layers.Layer):
        def call(self, x):
            return pause(x, compute_s)

    class Dawdles(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            time.sleep(host_s)

    with strategy.scope():
        model = keras.Sequential([keras.Input((FEATURES,)), Takes(), keras.layers.Dense(1)])
        model.compile("sgd", "mse", steps_per_execution=job.per_call, jit_compile=False)
    dataset = dataset_of(job, input_s, GLOBAL_BATCH)
    steps = None if job.ends else job.steps

    def train():
        callbacks = [Dawdles()] if host_s else []
        model.fit(dataset, steps_per_epoch=steps, verbose=0, callbacks=callbacks, shuffle=False)

    return train, model.get_weights


def loop(strategy, job, input_s, compute_s, host_s, is_doomed):
    with strategy.scope():
        weights = tf.Variable(tf.ones((FEATURES, 1)), aggregation=tf.VariableAggregation.SUM)

    def errors(x, weights, y):
        return (x @ weights - y) ** 2

    errors = tf.function(errors, jit_compile=True) if job.xla else errors

    def on_replica(x, y):
        context = tf.distribute.get_replica_context()
        if job.early_collective:
            x = x - context.all_reduce("MEAN", tf.reduce_mean(x))
            x = x / context.all_reduce("MEAN", tf.reduce_mean(x**2))
        count = context.all_reduce("SUM", tf.size(x)) if job.side_collective else 0
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(errors(pause(x, compute_s), weights, y)) / GLOBAL_BATCH
        weights.assign_sub(0.01 * tape.gradient(loss, weights))
        return loss + 0 * tf.cast(count, tf.float32)

    def eager_step(batch):
        return strategy.run(on_replica, batch)

    step = eager_step if job.style == "eager" else tf.function(eager_step)

    @tf.function
    def fetch_and_step(iterator):
        if job.per_call == 1:
            eager_step(next(iterator))
        else:
            for _ in tf.range(job.per_call):
                eager_step(next(iterator))

    def write_log():
        time.sleep(host_s)

    if job.style == "from_function":
        dataset = strategy.distribute_datasets_from_function(
            lambda given: dataset_of(job, input_s, given.get_per_replica_batch_size(GLOBAL_BATCH))
        )
    else:
        dataset = strategy.experimental_distribute_dataset(dataset_of(job, input_s, GLOBAL_BATCH))

    def train():
        if job.style == "for":
            for batch in dataset:
                strategy.reduce("SUM", step(batch), axis=None)
                write_log()
            return
        iterator = iter(dataset)
        captures = tf.function(lambda: eager_step(next(iterator)))
        for number in range(job.steps // job.per_call):
            if is_doomed and number % 10 == 0 and saved_steps() >= 20:
                os.kill(os.getpid(), signal.SIGKILL)
            if job.style == "in_graph":
                fetch_and_step(iterator)
            elif job.style == "captured":
                captures()
            else:
                step(next(iterator))
            write_log()

    return train, lambda: [weights.numpy()]


def strategy_and_index():
    if "TF_CONFIG" not in os.environ:
        [cpu] = tf.config.list_physical_devices("CPU")
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * 2
        )
        return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]), 0
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    return strategy, strategy.cluster_resolver.task_id


def prepared(strategy, index, job):
    seconds = [job.input_s, job.compute_s, job.host_s]
    seconds = [each[index] if isinstance(each, list) else each for each in seconds]
    if "keras" in job.style:
        return fit(strategy, job, *seconds)
    return loop(strategy, job, *seconds, job.dies == index)


def answer_of(experiment):
    try:
        return str(uplift_nb.experiment(experiment, budget_s=8))
    except uplift_nb.UpliftError as refusal:
        return f"Refused: {refusal}"


def main(folder, jobs):
    strategy, index = strategy_and_index()
    for name, fields in jobs.items():
        job = Job(**fields)
        train, weights = prepared(strategy, index, job)
        if job.traced_before:
            train()
        with uplift_nb.record() if job.watched else contextlib.nullcontext() as recorder:
            train()
        runs = recorder.snapshot()._runs if recorder else ()
        answers = {name: answer_of(name) for name in job.experiments}
        answers["has markers"] = markers.is_used
        digest = hashlib.sha256(b"".join(part.tobytes() for part in weights())).hexdigest()
        (folder / f"{name}-{index}.pickle").write_bytes(pickle.dumps((runs, digest, answers)))


if __name__ == "__main__":
    if "uplift_nb._frontends.cli.run" in sys.modules:
        sys.exit(main(Path(sys.argv[1]), json.loads(sys.argv[2])))
    try:
        main(Path(sys.argv[1]), json.loads(sys.argv[2]))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)  # with a pipeline that still prefetches, Python may never end
