"""Jobs for real TensorFlow on `fake_accelerator.c` and `fake_nvml.c`. Prints their reports."""

import json
import os
import sys
import time
from contextlib import nullcontext, suppress

import keras
import tensorflow as tf
from jobs import batches, compiled, fit, graph_step, network
from nvidia_driver import IDLE, Driver

import uplift_nb

driver, reports = Driver(), {}
driver.add(total=1e9, used=0.75e9)
driver.add(total=1e9, **IDLE)


def scenario(job):
    with suppress(tf.errors.OpError), uplift_nb.record():
        job()
    devices = uplift_nb.current().devices
    allocators = devices[devices.device.str.startswith("allocator")].groupby("device").last()
    reports[job.__name__] = uplift_nb.diagnose().to_dict() | json.loads(allocators.to_json())


def train(scope=None):
    with scope or nullcontext():
        model = compiled(step_s=0.02)
    fit(model, batches(50))


def block(megabytes):
    with tf.device("GPU:0"):
        return tf.identity(source[: megabytes * 250_000])


with tf.device("CPU:0"):
    source = tf.zeros(200 * 10**6)


@scenario
def one_of_two():
    train()


driver.process(1, 0, 2**22 + 1, 0.5e9, 0)


@scenario
def on_the_cpu():
    driver.set(0, utilization=0, sm_0=0)
    train(tf.device("CPU:0"))
    driver.set(0, utilization=96, sm_0=96)


@scenario
def shared_card():
    driver.process(0, 1, 2**22 + 2, 0.2e9, 0)
    keras.mixed_precision.set_global_policy("mixed_bfloat16")
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(1)])
    keras.mixed_precision.set_global_policy("float32")
    # The model alone would be done before the card has been sampled.
    pause = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: time.sleep(0.02))
    fit(compiled(model), batches(50, 256), callbacks=[pause])


@scenario
def crowded_out():
    step = graph_step(0.01, network(0.01))
    for number, batch in enumerate(batches(30)):
        step(*batch)
        block(790 if number == 20 else 1)


driver.process(0, 1, 0, 0, 0)


@scenario
def leak():
    step, kept = graph_step(0.02), []
    for batch in batches(int(sys.argv[1])):
        step(*batch)
        kept.append(block(2))


print(json.dumps(reports), flush=True)
os._exit(0)  # TensorFlow does not take a pluggable device down
