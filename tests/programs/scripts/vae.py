"""A variational autoencoder: a subclassed model, with a loss of its own and no targets."""

import keras
import numpy as np
from keras import layers, ops

keras.utils.set_random_seed(9)


class Sampling(layers.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.seeds = keras.random.SeedGenerator(3)

    def call(self, mean, log_variance):
        self.add_loss(-0.5 * ops.mean(1 + log_variance - ops.square(mean) - ops.exp(log_variance)))
        noise = keras.random.normal(ops.shape(mean), seed=self.seeds)
        return mean + ops.exp(log_variance / 2) * noise


class VAE(keras.Model):
    def __init__(self, size, hidden, latent):
        super().__init__()
        self.encode = layers.Dense(hidden, activation="relu")
        self.mean, self.log_variance = layers.Dense(latent), layers.Dense(latent)
        self.sample = Sampling()
        self.decode = keras.Sequential(
            [layers.Dense(hidden, activation="relu"), layers.Dense(size, activation="sigmoid")]
        )

    def call(self, x):
        hidden = self.encode(x)
        rebuilt = self.decode(self.sample(self.mean(hidden), self.log_variance(hidden)))
        self.add_loss(ops.mean(keras.losses.binary_crossentropy(x, rebuilt)))
        return rebuilt


pictures = np.random.random((2500, 784)).astype("float32")
vae = VAE(784, 512, 8)
vae.compile(optimizer=keras.optimizers.AdamW())
history = vae.fit(pictures, epochs=2, batch_size=128)
vae.save_weights("vae.weights.h5")
