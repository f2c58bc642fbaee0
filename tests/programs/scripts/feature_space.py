"""Classifies the rows of a data frame, whose columns a FeatureSpace prepares."""

import keras
import numpy as np
import pandas as pd
import tensorflow as tf

keras.utils.set_random_seed(6)

rows = 4096
frame = pd.DataFrame(
    {
        "age": np.random.uniform(20, 80, rows),
        "visits": np.random.randint(0, 6, rows),
        "town": np.random.choice(["north", "south", "west"], rows),
        "pulse": np.random.normal(70, 9, rows),
    }
)
labels = (frame.pulse > 70).astype("int32")
dataset = tf.data.Dataset.from_tensor_slices((dict(frame), labels)).shuffle(rows).batch(128)

space = keras.utils.FeatureSpace(
    features={
        "age": "float_discretized",
        "visits": "integer_categorical",
        "town": "string_categorical",
        "pulse": "float_normalized",
    },
    crosses=[("age", "town")],
    crossing_dim=16,
)
space.adapt(dataset.take(4).map(lambda x, _: x))
prepared = dataset.map(lambda x, y: (space(x), y), num_parallel_calls=tf.data.AUTOTUNE)
prepared = prepared.prefetch(tf.data.AUTOTUNE)

features = space.get_encoded_features()
x = keras.layers.Dense(1024, activation="relu")(features)
x = keras.layers.Dropout(0.5)(keras.layers.Dense(1024, activation="relu")(x))
model = keras.Model(features, keras.layers.Dense(1, activation="sigmoid")(x))
model.compile("adam", "binary_crossentropy", metrics=["accuracy"])
history = model.fit(prepared, epochs=2)
