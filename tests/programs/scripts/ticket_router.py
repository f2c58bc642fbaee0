"""Several inputs and outputs by name, with weights for the samples and for the losses."""

import keras
import numpy as np
from keras import layers

keras.utils.set_random_seed(16)

title = keras.Input((None,), name="title", dtype="int32")
tags = keras.Input((12,), name="tags")
words = layers.Conv1D(128, 5, activation="relu")(layers.Embedding(1000, 64)(title))
x = layers.concatenate([layers.GlobalMaxPooling1D()(words), tags])
model = keras.Model(
    {"title": title, "tags": tags},
    {"priority": layers.Dense(1, name="priority")(x), "team": layers.Dense(4, name="team")(x)},
)
model.compile(
    keras.optimizers.Adam(1e-3),
    loss={
        "priority": keras.losses.BinaryCrossentropy(from_logits=True),
        "team": keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    },
    loss_weights={"priority": 1.0, "team": 0.2},
)

count = 800
history = model.fit(
    {"title": np.random.randint(0, 1000, (count, 120)), "tags": np.random.random((count, 12))},
    {"priority": np.random.random((count, 1)), "team": np.random.randint(0, 4, count)},
    sample_weight={"priority": np.random.random(count), "team": np.ones(count)},
    validation_split=0.2,
    batch_size=32,
    epochs=2,
)
