"""Classifies text files, with a vocabulary that is learned first and a transformer block."""

import pathlib

import keras
import numpy as np
import tensorflow as tf
from keras import layers

keras.utils.set_random_seed(3)

words = [f"word{number}" for number in range(400)]
for mood in ("good", "bad"):
    folder = pathlib.Path("reviews", mood)
    folder.mkdir(parents=True)
    for number in range(160):
        text = " ".join(np.random.choice(words, np.random.randint(20, 120)))
        (folder / f"{number}.txt").write_text(f"{text}<br />It was {mood.upper()}!")

raw_ds = keras.utils.text_dataset_from_directory("reviews", batch_size=16, seed=5)


def standardize(text):
    text = tf.strings.regex_replace(tf.strings.lower(text), "<br />", " ")
    return tf.strings.regex_replace(text, "[!.,]", "")


vectorize = layers.TextVectorization(500, standardize, output_sequence_length=128)
vectorize.adapt(raw_ds.map(lambda text, label: text))
train_ds = raw_ds.map(lambda text, label: (vectorize(text), label)).cache().prefetch(10)


class Block(layers.Layer):
    def __init__(self, width, **kwargs):
        super().__init__(**kwargs)
        self.attention = layers.MultiHeadAttention(num_heads=2, key_dim=width)
        self.dense = layers.Dense(width, activation="gelu")
        self.norm = layers.LayerNormalization()

    def call(self, x):
        return self.dense(self.norm(x + self.attention(x, x)))


tokens = keras.Input((None,), dtype="int64")
x = Block(32)(layers.Embedding(500, 32)(tokens))
x = layers.Dropout(0.1)(layers.GlobalAveragePooling1D()(x))
model = keras.Model(tokens, layers.Dense(1, activation="sigmoid")(x))
model.compile("adam", "binary_crossentropy", metrics=["accuracy"])
history = model.fit(train_ds, epochs=2, verbose=2)
