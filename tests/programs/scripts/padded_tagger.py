"""Tags the words of sentences of any length, which are bucketed and padded."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

keras.utils.set_random_seed(4)

lengths = np.random.randint(10, 90, 300)
sentences = tf.RaggedTensor.from_row_lengths(np.random.randint(1, 200, lengths.sum()), lengths)

dataset = (
    tf.data.Dataset.from_tensor_slices(sentences)
    .map(lambda words: (words, words % 5))
    .shuffle(100)
    .bucket_by_sequence_length(lambda words, tags: tf.shape(words)[0], [30, 60], [24, 16, 12])
    .prefetch(tf.data.AUTOTUNE)
)

model = keras.Sequential(
    [
        layers.Embedding(200, 32, mask_zero=True),
        layers.GRU(64, return_sequences=True),
        layers.Dense(5, activation="softmax"),
    ]
)
model.compile("adam", "sparse_categorical_crossentropy")
history = model.fit(dataset, epochs=2)
