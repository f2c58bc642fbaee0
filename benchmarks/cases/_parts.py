"""Models and data for the cases. A case's labels are model-labelled."""

import time

import keras
import numpy as np
import tensorflow as tf


class Pause(keras.layers.Layer):
    """Gives a step a length without using a core, as an accelerator does."""

    def __init__(self, seconds):
        super().__init__()
        self.seconds = seconds

    def sleep(self):
        time.sleep(self.seconds)
        return np.float32(0)

    def call(self, x):
        return x + tf.ensure_shape(tf.numpy_function(self.sleep, [], tf.float32), ())

    def compute_output_shape(self, shape):
        return shape


def regressor(step_s=0.0, *front, shape=(16,), **options):
    pause = [Pause(step_s)] if step_s else []
    head = [keras.layers.Flatten(), keras.layers.Dense(32, "relu"), *pause, keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input(shape), *front, *head])
    model.compile("adam", "mse", **{"jit_compile": False, **options})
    return model


def table(rows, *shape):
    random = np.random.default_rng(1)
    return random.random((rows, *(shape or (16,))), "f4"), random.random((rows, 1), "f4")


def batches(count, size=64, *shape):
    return tf.data.Dataset.from_tensor_slices(table(count * size, *shape)).batch(size)


def fitter(model, *data, **options):
    return lambda: model.fit(*data, **{"verbose": 0, "shuffle": False, **options})


def tape_step(model):
    optimizer = keras.optimizers.SGD(0.01)

    @tf.function
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x, training=True) - y))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    return step
