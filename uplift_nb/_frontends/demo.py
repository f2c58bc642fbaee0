"""The script behind `uplift-nb demo`: a real job with a common mistake."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

SIDE = 32


def remove_specks(picture: Any) -> Any:
    """A median filter, written pixel by pixel."""
    padded = np.pad(picture, 1, mode="edge")
    clean = np.empty_like(picture)
    for row in range(SIDE):
        for column in range(SIDE):
            clean[row, column] = sorted(padded[row : row + 3, column : column + 3].flat)[4]
    return clean


def prepare(picture: Any, label: Any) -> tuple[Any, Any]:
    clean = tf.numpy_function(remove_specks, [picture], tf.float32)
    return tf.reshape(clean, (SIDE, SIDE, 1)), label


def main() -> None:
    print("Training a small network on generated pictures, which a Python filter cleans first.")
    random = np.random.default_rng(0)
    labels = random.integers(0, 4, 25 * 32)
    pictures = random.random((len(labels), SIDE, SIDE), dtype=np.float32)
    pictures += (labels[:, None, None] / 4).astype(np.float32)
    dataset = tf.data.Dataset.from_tensor_slices((pictures, labels))
    dataset = dataset.shuffle(256).map(prepare).batch(32).prefetch(tf.data.AUTOTUNE)

    model = keras.Sequential(
        [
            keras.Input((SIDE, SIDE, 1)),
            keras.layers.Conv2D(16, 3, activation="relu"),
            keras.layers.Conv2D(32, 3, strides=2, activation="relu"),
            keras.layers.GlobalAveragePooling2D(),
            keras.layers.Dense(4, activation="softmax"),
        ]
    )
    model.compile("adam", "sparse_categorical_crossentropy")
    model.fit(dataset, epochs=2, shuffle=False)


if __name__ == "__main__":
    main()
