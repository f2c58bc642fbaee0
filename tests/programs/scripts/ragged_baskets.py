"""Ragged batches of shopping baskets, from lines of text that are split and balanced."""

import pathlib

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(18)

for name in ("kept", "returned"):
    baskets = [np.random.randint(0, 99, np.random.randint(1, 30)) for _ in range(300)]
    pathlib.Path(f"{name}.txt").write_text("\n".join(" ".join(map(str, b)) for b in baskets))


def labelled(path, label):
    lines = tf.data.TextLineDataset(path).filter(lambda line: tf.strings.length(line) > 2)
    return lines.map(lambda line: (tf.strings.split(line), label)).repeat()


count = keras.layers.Hashing(64, output_mode="count")
dataset = (
    tf.data.Dataset.sample_from_datasets(
        [labelled("kept.txt", 0.0), labelled("returned.txt", 1.0)], weights=[0.5, 0.5], seed=4
    )
    .ragged_batch(256)
    .map(lambda items, label: (count(items.to_tensor()), label))
    .prefetch(2)
)

model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(1, activation="sigmoid")])
model.compile("sgd", "binary_crossentropy", steps_per_execution=2)
history = model.fit(dataset, steps_per_epoch=20, epochs=2)
