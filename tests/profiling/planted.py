"""Real models: some with a planted fault, and some ordinary ones."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers


def job(*stack, shape, batch=32, optimizer="adam", **options):
    return ready(keras.Sequential([keras.Input(shape), *stack]), shape, batch, optimizer, **options)


def ready(model, shape, batch=32, optimizer="adam", **options):
    model.compile(optimizer, "mse", **{"jit_compile": False, **options})
    random = np.random.default_rng(0)
    x, y = random.random((8 * batch, *shape), "float32"), random.random((8 * batch, 1), "float32")
    return model, tf.data.Dataset.from_tensor_slices((x, y)).batch(batch)


def wide_kernel(**options):
    return job(
        layers.Conv2D(48, 1, activation="relu"),
        layers.Conv2D(24, 13, padding="same", activation="relu", name="wide"),
        layers.MaxPooling2D(4),
        layers.Conv2D(8, 1, activation="relu"),
        layers.GlobalAveragePooling2D(),
        layers.Dense(1),
        shape=(16, 16, 3),
        batch=16,
        **options,
    )


def recurrent(layer=None, **options):
    layer = layer or layers.LSTM(16, activation="relu", name="memory")
    return job(layers.Dense(8), layer, layers.Dense(1), shape=(40, 4), **options)


class Smoother(layers.Layer):
    def build(self, shape):
        self.mix = self.add_weight(shape=(shape[-1], shape[-1]))

    def call(self, x):
        state = x[:, 0]
        for t in range(1, x.shape[1]):
            state = tf.tanh(state @ self.mix + x[:, t])
        return state


def python_loop(**options):
    return recurrent(Smoother(name="smooth"), **options)


class Stepper(keras.Model):
    """Its loop calls a layer."""

    def __init__(self):
        super().__init__(name="stepper")
        self.cell, self.head = layers.Dense(4, "tanh"), layers.Dense(1)

    def call(self, x):
        state = x[:, 0]
        for t in range(x.shape[1]):
            state = self.cell(state + x[:, t])
        return self.head(state)


class Jitter(layers.Layer):
    def call(self, images):
        def one(image):
            image = tf.image.resize(tf.image.central_crop(image, 0.8), images.shape[1:3])
            return tf.image.adjust_hue(tf.image.adjust_contrast(image, 1.2), 0.1)

        return tf.map_fn(one, images)

    def compute_output_shape(self, shape):
        return shape


def per_image(**options):
    stack = [layers.Conv2D(4, 3, strides=4), layers.GlobalAveragePooling2D(), layers.Dense(1)]
    return job(Jitter(name="jitter"), *stack, shape=(32, 32, 3), **options)


def mlp(**options):
    stack = [layers.Dense(width, "relu") for width in (256, 128)]
    return job(*stack, layers.Dense(1), shape=(784,), batch=128, **options)


def cnn(*front, **options):
    return job(
        *front,
        layers.Conv2D(32, 3, activation="relu"),
        layers.MaxPooling2D(),
        layers.Conv2D(64, 3, activation="relu"),
        layers.MaxPooling2D(),
        layers.Flatten(),
        layers.Dropout(0.5),
        layers.Dense(1),
        shape=(28, 28, 1),
        **options,
    )


def transformer(**options):
    x = inputs = keras.Input((32, 32))
    for _ in range(2):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 8)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(32)(layers.Dense(64, "gelu")(x)))
    outputs = layers.Dense(1)(layers.GlobalAveragePooling1D()(x))
    return ready(keras.Model(inputs, outputs), (32, 32), **options)
