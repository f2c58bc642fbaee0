"""Keras 2: embeddings of users and films from dicts, with the older optimizer and callbacks."""

import numpy as np
import tensorflow as tf
import tf_keras as keras
from tf_keras import layers

keras.utils.set_random_seed(13)

rows = 6000
ratings = {"user": np.random.randint(0, 500, rows), "film": np.random.randint(0, 300, rows)}
dataset = tf.data.Dataset.from_tensor_slices((ratings, np.random.random(rows).astype("float32")))
dataset = dataset.shuffle(rows, reshuffle_each_iteration=False).batch(256).cache()


class Ranker(keras.Model):
    def __init__(self):
        super().__init__()
        self.users, self.films = layers.Embedding(500, 64), layers.Embedding(300, 64)
        hidden = [layers.Dense(width, activation="relu") for width in (1024, 768)]
        self.rate = keras.Sequential([*hidden, layers.Dropout(0.2), layers.Dense(1)])

    def call(self, inputs):
        return self.rate(tf.concat([self.users(inputs["user"]), self.films(inputs["film"])], 1))


model = Ranker()
model.compile(keras.optimizers.legacy.Adagrad(0.1), "mse", [keras.metrics.RootMeanSquaredError()])
callbacks = [
    keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True),
    keras.callbacks.ModelCheckpoint("ranker/weights", save_weights_only=True),
]
history = model.fit(dataset.skip(2), validation_data=dataset.take(2), epochs=2, callbacks=callbacks)
model.load_weights("ranker/weights")
