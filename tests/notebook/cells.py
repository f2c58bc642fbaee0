"""The cells of a small notebook whose pipeline is slow."""

LOAD = "%load_ext uplift_nb"
BUILD = """\
import time, keras, numpy as np, tensorflow as tf

def fetch_photo(row):
    time.sleep(0.005)
    return row

def augment(x, y):
    return tf.reshape(tf.numpy_function(fetch_photo, [x], tf.float32), (8,)), y

rows = np.ones((160, 8), "float32"), np.ones((160, 1), "float32")
train_ds = tf.data.Dataset.from_tensor_slices(rows).map(augment).batch(8).prefetch(1)
model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
"""
TRAIN = "history = model.fit(train_ds, epochs=2, shuffle=False)"
TRAIN_ON = "model.fit(train_ds.repeat(), steps_per_epoch=2000, shuffle=False)"
