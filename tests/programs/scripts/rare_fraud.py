"""Learns a rare class from data frames, with class weights and all the usual callbacks."""

import keras
import numpy as np
import pandas as pd

keras.utils.set_random_seed(17)

payments = pd.DataFrame(np.random.normal(size=(8000, 30)).astype("float32"))
is_fraud = (payments[0] > 2).astype("int32")

model = keras.Sequential([keras.Input((30,))])
for _ in range(2):
    model.add(keras.layers.Dense(768, activation="relu"))
model.add(keras.layers.Dense(1, activation="sigmoid"))
model.compile("adam", "binary_crossentropy", metrics=[keras.metrics.AUC(name="auc")])

history = model.fit(
    payments[:7000],
    is_fraud[:7000],
    validation_data=(payments[7000:], is_fraud[7000:]),
    batch_size=384,
    epochs=3,
    class_weight={0: 0.5, 1: 20.0},
    callbacks=[
        keras.callbacks.EarlyStopping("val_auc", mode="max", patience=2, restore_best_weights=True),
        keras.callbacks.ModelCheckpoint("best.keras", save_best_only=True),
        keras.callbacks.TensorBoard("logs"),
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
        keras.callbacks.ReduceLROnPlateau(patience=1),
        keras.callbacks.CSVLogger("epochs.csv"),
        keras.callbacks.TerminateOnNaN(),
    ],
)
best = keras.models.load_model("best.keras")
