"""The slow job that `uplift-nb demo` runs as a script, and that the wizard offers.

The training is real. A pause simulates storage that is far away.
"""

import importlib.util
import os
import time
from typing import Any

import numpy as np

SIDE, COUNT, BATCH = 24, 960, 16
STORAGE_S = 0.003


def read_picture(number: Any) -> Any:
    time.sleep(STORAGE_S)
    return np.full((SIDE, SIDE, 1), number % 4 / 4, np.float32)


def prepare(number: Any) -> tuple[Any, Any]:
    import tensorflow as tf

    picture = tf.numpy_function(read_picture, [number], tf.float32)
    return tf.reshape(picture, (SIDE, SIDE, 1)), number % 4


def build() -> dict[str, Any]:
    """The names that a notebook with this job would have."""
    has_tensorflow = importlib.util.find_spec("tensorflow") is not None
    if not has_tensorflow:
        os.environ.setdefault("KERAS_BACKEND", "jax")
    import keras

    def seeded() -> Any:
        """An initializer without a seed would draw one from the user's random numbers."""
        return keras.initializers.GlorotUniform(seed=0)

    model = keras.Sequential(
        [
            keras.Input((SIDE, SIDE, 1)),
            keras.layers.Conv2D(16, 3, activation="relu", kernel_initializer=seeded()),
            keras.layers.GlobalAveragePooling2D(),
            keras.layers.Dense(4, activation="softmax", kernel_initializer=seeded()),
        ]
    )
    model.compile("adam", "sparse_categorical_crossentropy")
    if has_tensorflow:
        import tensorflow as tf

        numbers = tf.data.Dataset.range(COUNT)
        train_ds = numbers.map(prepare).batch(BATCH)
        return {"model": model, "numbers": numbers, "prepare": prepare, "train_ds": train_ds}

    class Pictures(keras.utils.PyDataset):  # type: ignore[misc]
        def __len__(self) -> int:
            return COUNT // BATCH

        def __getitem__(self, index: int) -> tuple[Any, Any]:
            numbers = np.arange(index * BATCH, (index + 1) * BATCH)
            return np.array([read_picture(number) for number in numbers]), numbers % 4

    return {"model": model, "train_ds": Pictures()}


if __name__ == "__main__":
    print("Training a small network on generated pictures. A pause simulates slow storage.")
    job = build()
    job["model"].fit(job["train_ds"], epochs=2, shuffle=False)
