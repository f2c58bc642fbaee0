"""A small convolutional network on arrays, which is then saved, loaded and trained some more."""

import keras
import numpy as np
from keras import layers

keras.utils.set_random_seed(2)

x = np.random.randint(0, 256, (1100, 28, 28, 1)).astype("float32") / 255
y = keras.utils.to_categorical(np.random.randint(0, 10, len(x)), 10)

model = keras.Sequential(
    [
        keras.Input((28, 28, 1)),
        layers.Conv2D(16, 3, activation="relu"),
        layers.MaxPooling2D(),
        layers.Conv2D(32, 3, activation="relu"),
        layers.Flatten(),
        layers.Dropout(0.5),
        layers.Dense(10, activation="softmax"),
    ]
)
model.compile(optimizer="adam", loss="categorical_crossentropy", metrics=["accuracy"])
history = model.fit(x, y, batch_size=48, validation_split=0.1)
score = model.evaluate(x[:100], y[:100], verbose=0)

model.save("digits.keras")
restored = keras.models.load_model("digits.keras")
later_history = restored.fit(x, y, batch_size=48, initial_epoch=1, epochs=2)
predictions = restored.predict(x[:10])
