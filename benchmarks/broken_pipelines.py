"""Pipelines that are slow in different ways, each with a fixed version to beat."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

AUTOTUNE = tf.data.AUTOTUNE
Dataset = tf.data.Dataset


@dataclass
class Job:
    model: Any
    original: Any
    by_hand: Any
    names: dict[str, Any]  # what the user's notebook would hold
    whole_epochs: bool = False


def classifier(shape: tuple[int, ...], device_s: float = 0.0) -> Any:
    """`device_s` stands in for an accelerator's work, which needs no core."""

    def wait() -> Any:
        time.sleep(device_s)
        return np.float32(0)

    def on_device(x: Any) -> Any:
        with tf.control_dependencies([x]):
            return x + tf.reshape(tf.numpy_function(wait, [], tf.float32), ())

    layers = [keras.Input(shape), keras.layers.Flatten(), keras.layers.Dense(8)]
    layers += [keras.layers.Lambda(on_device, output_shape=(8,))] if device_s else []
    model = keras.Sequential([*layers, keras.layers.Dense(1)])
    model.compile("sgd", "mse", jit_compile=False)
    return model


def rows(count: int) -> tuple[Any, Any]:
    return np.random.default_rng(0).random((count, 16), np.float32), np.zeros(count, np.float32)


def photos(folder: Path, count: int, side: int) -> tuple[list[str], Any]:
    pixels = np.random.default_rng(0).integers(0, 255, (8, side, side, 3), np.uint8)
    for index, picture in enumerate(pixels):
        tf.io.write_file(str(folder / f"{index}.jpg"), tf.io.encode_jpeg(picture))
    return [str(folder / f"{i % 8}.jpg") for i in range(count)], np.zeros(count, np.float32)


def threads(dataset: Any, count: int) -> Any:
    options = tf.data.Options()
    options.threading.private_threadpool_size = count
    return dataset.with_options(options)


def from_store(seconds: float, x: Any) -> Any:
    def answer(row: Any) -> Any:
        time.sleep(seconds * row.size / 16)  # for each row, however they are asked for
        return row

    return tf.ensure_shape(tf.numpy_function(answer, [x], tf.float32), x.shape)


def decode(path: Any, label: Any) -> Any:
    return tf.image.resize(tf.io.decode_jpeg(tf.io.read_file(path), 3), (24, 24)) / 255, label


def flip(image: Any, label: Any) -> Any:
    return tf.image.random_flip_left_right(image), label


def remote_reads(folder: Path) -> Job:
    """Blocking reads, one at a time, of data that never ends."""

    def fetch(index: Any) -> Any:
        return from_store(0.006, tf.fill((16,), tf.cast(index % 7, tf.float32) / 7)), 0.0

    source = Dataset.counter()
    by_hand = threads(source.map(fetch, 32).batch(16).prefetch(AUTOTUNE), 32)
    return Job(classifier((16,), 0.02), source.map(fetch).batch(16), by_hand, locals())


def no_prefetch(folder: Path) -> Job:
    """Loading and training take turns, with autotuning off."""

    def queries() -> Any:
        while True:
            time.sleep(0.02)
            yield np.random.rand(16, 16), np.zeros(16)

    options = tf.data.Options()
    options.autotune.enabled = False
    signature = tf.TensorSpec((16, 16)), tf.TensorSpec((16,))
    data = Dataset.from_generator(queries, output_signature=signature).with_options(options)
    return Job(classifier((16,), 0.02), data, data.prefetch(2), locals())


def decoded_again(folder: Path) -> Job:
    """Each epoch decodes the same photos, after a shuffle and before a random flip."""
    paths, labels = photos(folder, 1600, 256)
    files = Dataset.from_tensor_slices((paths, labels))
    original = files.shuffle(1600).map(decode).map(flip).batch(32)
    by_hand = files.map(decode, AUTOTUNE).cache().shuffle(1600).map(flip, AUTOTUNE).batch(32)
    return Job(classifier((24, 24, 3), 0.01), original, by_hand.prefetch(AUTOTUNE), locals())


def early_cache(folder: Path) -> Job:
    """The cache holds the file names, and not what is slow to make of them."""
    paths, labels = photos(folder, 1600, 256)
    files = Dataset.from_tensor_slices((paths, labels))
    original = files.cache().map(decode, AUTOTUNE).batch(32).prefetch(AUTOTUNE)
    by_hand = files.map(decode, AUTOTUNE).batch(32).cache().prefetch(AUTOTUNE)
    return Job(classifier((24, 24, 3), 0.01), original, by_hand, locals())


def tiny_maps(folder: Path) -> Job:
    """Cheap arithmetic, called for each example of an endless stream."""

    def features(index: Any) -> Any:
        return tf.sin(tf.cast(index, tf.float32)[..., None] + tf.range(16.0)), index % 2

    def scale(x: Any, y: Any) -> Any:
        return (x - 0.5) / 2, y

    source = Dataset.counter()
    original = source.map(features).map(scale).batch(512)
    by_hand = source.batch(512).map(features).map(scale).prefetch(AUTOTUNE)
    return Job(classifier((16,), 0.005), original, by_hand, locals())


def late_shuffle(folder: Path) -> Job:
    """A full shuffle behind a random crop: each epoch waits until all is decoded."""

    def crop(path: Any, label: Any) -> Any:
        pixels = tf.io.decode_jpeg(tf.io.read_file(path), 3)
        return tf.cast(tf.image.random_crop(pixels, (24, 24, 3)), tf.float32) / 255, label

    paths, labels = photos(folder, 768, 256)
    files = Dataset.from_tensor_slices((paths, labels))
    original = files.map(crop, AUTOTUNE).shuffle(768).batch(32).prefetch(AUTOTUNE)
    by_hand = files.shuffle(768).map(crop, AUTOTUNE).batch(32).prefetch(AUTOTUNE)
    return Job(classifier((24, 24, 3), 0.03), original, by_hand, locals(), whole_epochs=True)


def serial_shards(folder: Path) -> Job:
    """Slow shards, interleaved but read one after another, in a new order each epoch."""

    def shard(number: Any) -> Any:
        return Dataset.from_tensor_slices((x, y)).map(lambda a, b: (from_store(0.004, a), b))

    x, y = rows(100)
    numbers = Dataset.range(400).shuffle(400)
    original = numbers.interleave(shard, 8).batch(16).prefetch(AUTOTUNE)
    by_hand = numbers.interleave(shard, 8, num_parallel_calls=8).batch(16).prefetch(AUTOTUNE)
    return Job(classifier((16,), 0.015), original, threads(by_hand, 8), locals())


def slow_branch(folder: Path) -> Job:
    """One side of a zip waits for a store, and the other is random."""

    def fetch(row: Any) -> Any:
        return from_store(0.005, row)

    def smooth(label: Any) -> Any:
        return label + tf.random.uniform((), 0, 0.1)

    x, y = rows(20_000)
    inputs, targets = Dataset.from_tensor_slices(x), Dataset.from_tensor_slices(y).map(smooth)
    original = Dataset.zip(inputs.map(fetch), targets).batch(16)
    by_hand = Dataset.zip(inputs.map(fetch, 16), targets).batch(16).prefetch(AUTOTUNE)
    return Job(classifier((16,), 0.02), original, threads(by_hand, 16), locals())


def small_pool(folder: Path) -> Job:
    """Parallel already, but blocking calls share as many threads as there are cores."""

    def fetch(x: Any, y: Any) -> Any:
        return from_store(0.01, x) + tf.random.normal((16,), stddev=0.01), y

    x, y = rows(20_000)
    source = Dataset.from_tensor_slices((x, y))
    original = source.map(fetch, AUTOTUNE).batch(16).prefetch(AUTOTUNE)
    by_hand = threads(source.map(fetch, 32).batch(16).prefetch(AUTOTUNE), 32)
    return Job(classifier((16,), 0.02), original, by_hand, locals())


def _with_shared_names(make: Callable[[Path], Job]) -> Callable[[Path], Job]:
    def made(folder: Path) -> Job:
        job = make(folder)
        job.names = {**globals(), **job.names, "original": None}
        return job

    return made


PIPELINES = {
    make.__name__: _with_shared_names(make)
    for make in (
        *(remote_reads, no_prefetch, decoded_again, early_cache, tiny_maps),
        *(late_shuffle, serial_shards, slow_branch, small_pool),
    )
}
