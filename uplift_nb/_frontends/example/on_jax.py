"""A slow training job. The training is real, and a pause simulates storage that is far away."""

import os
import time
from typing import Any

import numpy as np

os.environ.setdefault("KERAS_BACKEND", "jax")
import keras


def read_picture(number: Any) -> Any:
    time.sleep(0.003)
    return np.full((24, 24, 1), number % 4 / 4, np.float32)


class Pictures(keras.utils.PyDataset):  # type: ignore[misc]
    def __len__(self) -> int:
        return 60

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        numbers = np.arange(index * 16, (index + 1) * 16)
        return np.array([read_picture(number) for number in numbers]), numbers % 4


train_data = Pictures()

# With a seed, the layers draw none of your own random numbers.
seeded = keras.initializers.GlorotUniform(seed=0)
model = keras.Sequential(
    [
        keras.Input((24, 24, 1)),
        keras.layers.Conv2D(16, 3, activation="relu", kernel_initializer=seeded),
        keras.layers.GlobalAveragePooling2D(),
        keras.layers.Dense(4, activation="softmax", kernel_initializer=seeded),
    ]
)
model.compile("adam", "sparse_categorical_crossentropy")

if __name__ == "__main__":
    print("Training a small network on generated pictures. A pause simulates slow storage.")
    model.fit(train_data, epochs=2, shuffle=False)
