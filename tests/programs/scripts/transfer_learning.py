"""Trains a new head on a frozen base, and then all of it at a low rate."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

keras.utils.set_random_seed(10)

images = np.random.randint(0, 256, (320, 40, 40, 3), dtype="uint8")
labels = np.random.randint(0, 2, len(images))
resize = layers.Resizing(48, 48)
dataset = tf.data.Dataset.from_tensor_slices((images, labels)).map(lambda x, y: (resize(x), y))
dataset = dataset.cache().batch(16).prefetch(tf.data.AUTOTUNE)

base = keras.Sequential(
    [
        keras.Input((48, 48, 3)),
        layers.Conv2D(24, 3, activation="relu"),
        layers.BatchNormalization(),
        layers.Conv2D(32, 3, strides=2, activation="relu"),
    ]
)
base.trainable = False

inputs = keras.Input((48, 48, 3))
x = layers.Rescaling(1 / 127.5, offset=-1)(layers.RandomFlip("horizontal")(inputs))
x = layers.GlobalAveragePooling2D()(base(x, training=False))
model = keras.Model(inputs, layers.Dense(1)(layers.Dropout(0.2)(x)))

loss = keras.losses.BinaryCrossentropy(from_logits=True)
model.compile(keras.optimizers.Adam(), loss, metrics=[keras.metrics.BinaryAccuracy()])
history = model.fit(dataset, validation_data=dataset.take(2))

base.trainable = True
model.compile(keras.optimizers.Adam(1e-5), loss, metrics=[keras.metrics.BinaryAccuracy()])
fine_history = model.fit(dataset, epochs=3, initial_epoch=1, validation_data=dataset.take(2))
