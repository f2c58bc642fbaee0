"""Two networks that train against each other in a `train_step` of their own."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

keras.utils.set_random_seed(8)
LATENT = 16


class GAN(keras.Model):
    def __init__(self):
        super().__init__()
        self.critic = keras.Sequential(
            [
                keras.Input((28, 28, 1)),
                layers.Conv2D(32, 3, strides=2, activation="leaky_relu"),
                layers.GlobalMaxPooling2D(),
                layers.Dense(1),
            ]
        )
        self.artist = keras.Sequential(
            [
                keras.Input((LATENT,)),
                layers.Dense(14 * 14 * 16, activation="leaky_relu"),
                layers.Reshape((14, 14, 16)),
                layers.Conv2DTranspose(1, 4, strides=2, padding="same", activation="sigmoid"),
            ]
        )
        self.seeds = keras.random.SeedGenerator(11)
        self.losses_so_far = [keras.metrics.Mean(name=name) for name in ("critic", "artist")]
        self.built = True

    @property
    def metrics(self):
        return self.losses_so_far

    def compile(self, critic_optimizer, artist_optimizer, loss_fn):
        super().compile()
        self.critic_optimizer = critic_optimizer
        self.artist_optimizer = artist_optimizer
        self.loss_fn = loss_fn

    def train_step(self, real):
        noise = keras.random.normal((tf.shape(real)[0], LATENT), seed=self.seeds)
        with tf.GradientTape(persistent=True) as tape:
            on_real, on_fake = self.critic(real), self.critic(self.artist(noise))
            critic_loss = self.loss_fn(tf.ones_like(on_real), on_real)
            critic_loss += self.loss_fn(tf.zeros_like(on_fake), on_fake)
            artist_loss = self.loss_fn(tf.ones_like(on_fake), on_fake)
        for network, optimizer, loss, mean in zip(
            (self.critic, self.artist),
            (self.critic_optimizer, self.artist_optimizer),
            (critic_loss, artist_loss),
            self.losses_so_far,
            strict=True,
        ):
            weights = network.trainable_weights
            optimizer.apply(tape.gradient(loss, weights), weights)
            mean.update_state(loss)
        return {mean.name: mean.result() for mean in self.losses_so_far}


class Gallery(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        pictures = self.model.artist(keras.random.normal((2, LATENT), seed=epoch))
        np.save(f"epoch{epoch}.npy", pictures)


digits = np.random.random((1200, 28, 28, 1)).astype("float32")
dataset = tf.data.Dataset.from_tensor_slices(digits).shuffle(1024).batch(64)

gan = GAN()
gan.compile(
    keras.optimizers.Adam(3e-4),
    keras.optimizers.Adam(3e-4),
    keras.losses.BinaryCrossentropy(from_logits=True),
)
history = gan.fit(dataset, epochs=2, callbacks=[Gallery()])
