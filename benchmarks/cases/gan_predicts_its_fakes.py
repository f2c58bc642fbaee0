"""A GAN's loop makes its fake batch with `predict`."""

import _parts
import keras
import numpy as np

CAUSE = "host"
STAGE = None
FUNCTION = None
LINE = "predict"


def build(workdir, fixed=False):
    critic, (real, ones) = _parts.regressor(0.004), _parts.table(64)
    generator = keras.Sequential([keras.Input((8,)), keras.layers.Dense(16)])

    def train():
        for _ in range(50):
            noise = np.random.normal(size=(64, 8))
            fake = (
                generator.predict_on_batch(noise) if fixed else generator.predict(noise, verbose=0)
            )
            critic.train_on_batch(real, ones)
            critic.train_on_batch(fake, 0 * ones)

    return train
