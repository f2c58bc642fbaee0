"""Reads a wide, compressed CSV file as dicts of columns, and prepares them inside the model."""

import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from keras import layers

keras.utils.set_random_seed(7)

rows = 2048
frame = pd.DataFrame(np.random.random((rows, 3)), columns=["age", "fare", "survived"]).round(2)
frame.insert(1, "deck", np.random.choice(list("ABC"), rows))
frame["remarks"] = "no remarks were entered; " * 200
frame.to_csv("passengers.csv.gz", index=False)

dataset = tf.data.experimental.make_csv_dataset(
    "passengers.csv.gz",
    batch_size=512,
    label_name="survived",
    select_columns=["age", "deck", "fare", "survived"],
    compression_type="GZIP",
    shuffle_buffer_size=200,
    shuffle_seed=3,
)

inputs = {name: keras.Input((1,), name=name) for name in ("fare", "age")}
inputs["deck"] = keras.Input((1,), name="deck", dtype="string")
deck = layers.StringLookup(vocabulary=list("ABC"), output_mode="one_hot")(inputs["deck"])
numbers = layers.Concatenate()([inputs["fare"], inputs["age"]])
numbers = layers.Normalization(mean=0.5, variance=0.1)(numbers)
model = keras.Model(inputs, layers.Dense(1)(layers.Concatenate()([numbers, deck])))
model.compile("adam", keras.losses.BinaryCrossentropy(from_logits=True))
history = model.fit(dataset, steps_per_epoch=20, epochs=2)
