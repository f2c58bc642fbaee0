"""Segments scans that a PyDataset loads from files and shrinks."""

import math

import keras
import numpy as np
from scipy import ndimage

keras.utils.set_random_seed(14)

for number in range(6):
    np.save(f"scan{number}.npy", np.random.random((256, 256)).astype("float32"))


class Scans(keras.utils.PyDataset):
    def __init__(self, paths, batch_size, **kwargs):
        super().__init__(**kwargs)
        self.paths, self.batch_size = paths, batch_size
        self.random = np.random.default_rng(0)

    def __len__(self):
        return math.ceil(len(self.paths) / self.batch_size)

    def __getitem__(self, index):
        paths = self.paths[index * self.batch_size : (index + 1) * self.batch_size]
        scans = np.stack([ndimage.zoom(np.load(path), 1 / 16) for path in paths])[..., None]
        return scans, (scans > 0.5).astype("float32")

    def on_epoch_end(self):
        self.random.shuffle(self.paths)


model = keras.Sequential(
    [keras.Input((16, 16, 1)), keras.layers.Conv2D(1, 3, padding="same", activation="sigmoid")]
)
model.compile("adam", "binary_crossentropy")
history = model.fit(Scans([f"scan{number % 6}.npy" for number in range(190)], 12), epochs=2)
