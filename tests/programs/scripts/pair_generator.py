"""A Siamese network, fed without end by a Python generator of spectrograms."""

import keras
import numpy as np
from scipy import signal

keras.utils.set_random_seed(15)


def spectrogram(pitch, random):
    wave = np.sin(pitch * np.arange(32_000)) + random.normal(size=32_000)
    return signal.spectrogram(wave, nperseg=64)[2].mean(axis=1).astype("float32")


def pairs(batch_size=8):
    random = np.random.default_rng(0)
    while True:
        pitches = random.integers(1, 3, (2, batch_size))
        sides = tuple(np.stack([spectrogram(pitch, random) for pitch in side]) for side in pitches)
        yield sides, (pitches[0] == pitches[1]).astype("float32")


left, right = keras.Input((33,)), keras.Input((33,))
embed = keras.layers.Dense(8)
likeness = keras.layers.Dot(axes=1, normalize=True)([embed(left), embed(right)])
model = keras.Model([left, right], likeness)
model.compile("rmsprop", "mse")
history = model.fit(pairs(), steps_per_epoch=16, epochs=2)
