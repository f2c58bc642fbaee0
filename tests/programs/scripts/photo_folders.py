"""Sorts photographs that lie in one folder for each class."""

import pathlib

import keras
import numpy as np
from keras import layers
from PIL import Image

keras.utils.set_random_seed(1)

for shade, name in enumerate(["dawn", "noon", "dusk"]):
    folder = pathlib.Path("photos", name)
    folder.mkdir(parents=True)
    pixels = np.random.randint(0, 80 * (shade + 1), (600, 800, 3), dtype="uint8")
    Image.fromarray(pixels).save(folder / "0.jpg", quality=95)
    for number in range(1, 45):
        (folder / f"{number}.jpg").hardlink_to(folder / "0.jpg")

train_ds, val_ds = keras.utils.image_dataset_from_directory(
    "photos", validation_split=0.1, subset="both", seed=7, image_size=(24, 24), batch_size=8
)

model = keras.Sequential(
    [
        keras.Input((24, 24, 3)),
        layers.Rescaling(1 / 255),
        layers.Conv2D(4, 3, activation="relu"),
        layers.GlobalAveragePooling2D(),
        layers.Dense(len(train_ds.class_names)),
    ]
)
model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
history = model.fit(train_ds, validation_data=val_ds, epochs=2)
