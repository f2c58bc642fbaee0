"""Keras 2, with the image generator that its programs often have."""

import numpy as np
import tf_keras as keras

keras.utils.set_random_seed(12)

x = np.random.random((256, 96, 96, 3)).astype("float32")
y = np.random.randint(0, 3, len(x))
augmenter = keras.preprocessing.image.ImageDataGenerator(rotation_range=20, zoom_range=0.2)

model = keras.Sequential(
    [
        keras.layers.AveragePooling2D(8, input_shape=(96, 96, 3)),
        keras.layers.Flatten(),
        keras.layers.Dense(3, activation="softmax"),
    ]
)
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
history = model.fit(augmenter.flow(x, y, batch_size=16, seed=1), epochs=2)
