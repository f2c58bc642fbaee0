"""Reads shards of TFRecords whose examples are dicts of features, as TFDS lays them out."""

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(11)

for shard in range(4):
    png = tf.io.encode_png(np.random.randint(0, 16, (300, 300, 3), dtype="uint8")).numpy()
    with tf.io.TFRecordWriter(f"flowers-train.tfrecord-{shard:05d}-of-00004") as writer:
        for number in range(40):
            features = {
                "image": tf.train.Feature(bytes_list=tf.train.BytesList(value=[png])),
                "label": tf.train.Feature(int64_list=tf.train.Int64List(value=[shard])),
                "petals": tf.train.Feature(float_list=tf.train.FloatList(value=range(number % 4))),
            }
            example = tf.train.Example(features=tf.train.Features(feature=features))
            writer.write(example.SerializeToString())

FEATURES = {
    "image": tf.io.FixedLenFeature((), tf.string),
    "label": tf.io.FixedLenFeature((), tf.int64),
    "petals": tf.io.VarLenFeature(tf.float32),
}


def decode(record):
    example = tf.io.parse_single_example(record, FEATURES)
    return example | {"image": tf.io.decode_png(example["image"], channels=3)}


def as_supervised(example):
    return tf.image.resize(example["image"], (16, 16), antialias=True) / 16, example["label"]


dataset = (
    tf.data.Dataset.list_files("flowers-train.tfrecord-*", seed=2)
    .interleave(tf.data.TFRecordDataset, cycle_length=4, num_parallel_calls=tf.data.AUTOTUNE)
    .apply(tf.data.experimental.assert_cardinality(160))
    .map(decode, num_parallel_calls=tf.data.AUTOTUNE)
    .map(as_supervised, num_parallel_calls=tf.data.AUTOTUNE)
    .batch(10)
    .prefetch(tf.data.AUTOTUNE)
)

model = keras.Sequential([keras.layers.Flatten(), keras.layers.Dense(4, activation="softmax")])
model.compile("sgd", "sparse_categorical_crossentropy", metrics=["accuracy"])
history = model.fit(dataset, epochs=2)
