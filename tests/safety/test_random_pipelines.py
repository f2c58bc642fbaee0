"""Whatever `tune` may do to a random pipeline, three whole epochs stay the same, pasted too.

The second check is off, so that the analysis alone has to be right.
"""

import re
import time

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jobs import Dataset
from tuned import candidates_of, expect_same, pasted

from uplift_nb._frameworks.tensorflow.experiments.tuning.candidates import Recipe
from uplift_nb._frameworks.tensorflow.tfdata.building import build

# Each row has a 9 as its maximum, so that rows alone do not give `normalised` away. One is huge.
values = np.float32([[n / 4, 9, n % 3] for n in range(30)])
values[27] *= 1000
level = 0.0
scale = tf.Variable(1.0)
table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0)
fixed = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([0], [2.0], tf.int32), 1.0)
chance = np.random.RandomState()


class Shards:
    shard = None

    def read(self, x):
        self.shard = x
        time.sleep(0.001)
        return self.shard


shards = Shards()


def start_epoch(epoch):
    """What a callback would do."""
    global level
    level = float(epoch)
    scale.assign(1.0 + epoch)
    table.insert(tf.constant([0], tf.int64), [float(epoch)])
    chance.seed(epoch)


def in_python(function):
    return lambda x: tf.ensure_shape(tf.numpy_function(function, [x], tf.float32), x.shape)


def doubled_in_place(x):
    x *= 2
    return x


def rarely(x):
    return x + np.float32(chance.random_sample() < 0.05)


def scheduled(x):
    return x + np.float32(level)


def odd_shape(x):
    return tf.cond(tf.reduce_max(x) > 100, lambda: tf.concat([x, x], 0), lambda: x)


def twice(x):
    return Dataset.from_tensor_slices([x, x + 1])


rooted, own, rare = in_python(np.sqrt), in_python(doubled_in_place), in_python(rarely)
ramped, sharded = in_python(scheduled), in_python(shards.read)
HARMLESS = [
    ".map(rooted)",
    ".map(lambda x: x + 0.5).map(own)",
    ".map(lambda x: x * 2)",
    ".map(lambda x: x + 1, num_parallel_calls=2)",
    ".map(lambda x: x / tf.reduce_max(x))",
    ".map(lambda x: x - tf.reduce_min(x, -1, keepdims=True))",
    ".map(lambda x: tf.clip_by_norm(x, 100.0))",
    ".map(lambda x: x[::-1])",
    ".map(lambda x: x / x.shape[0])",
    ".map(lambda x: x * fixed.lookup(tf.cast(x, tf.int32)))",
    ".map(odd_shape).map(lambda x: tf.reshape(x[-3:], [3]))",
    ".shuffle(7, seed=1)",
    ".shuffle(64, seed=2, reshuffle_each_iteration=False)",
    ".repeat(2)",
    ".skip(3)",
    ".cache()",
    ".prefetch(1)",
    ".filter(lambda x: x[0] != 1)",
    ".interleave(twice, cycle_length=3)",
    ".interleave(twice)",
    ".flat_map(twice)",
    ".flat_map(twice).batch(2, True).map(lambda pair: pair[0] + 2 * pair[1])",
    ".window(2, 1, drop_remainder=True).flat_map(lambda w: w.batch(2, True)).map(lambda w: w[1])",
]
# One of these at most: two that share state would race in the user's own pipeline too.
IMPURE = [
    *(f".map({name})" for name in ("rare", "ramped", "sharded")),
    ".map(lambda x: x + tf.random.uniform((), seed=4))",
    ".map(lambda x: x * scale)",
    ".map(lambda x: x + tf.reshape(table.lookup(tf.constant(0, tf.int64)), []))",
]
SOURCE = "Dataset.from_tensor_slices(values)"


@st.composite
def pipelines(draw):
    def branch(extra):
        stages = draw(st.lists(st.sampled_from(HARMLESS), max_size=3))
        return "".join(draw(st.permutations([*stages, *extra])))

    first = branch(draw(st.lists(st.sampled_from(IMPURE), max_size=1)))
    if draw(st.booleans()):
        return f"{SOURCE}{first}{draw(st.sampled_from(['', '.take(60)']))}.batch(4)"
    head = SOURCE + draw(st.sampled_from(["", ".shuffle(30, seed=3)"]))
    # The second never ends, so that the first is read to its end and leaves nothing in flight.
    return f"Dataset.zip(({head}{first}, {head}{branch([])}.repeat(99))).batch(4)"


def epochs(dataset):
    found = []
    for epoch in range(3):
        start_epoch(epoch)
        found += list(dataset)
    return found


def check(text, caches):
    start_epoch(0)
    dataset = eval(text)
    candidates = candidates_of(dataset, has_second_check=False)
    tree = candidates.made(Recipe(8, True, True, caches=caches)).tree
    is_shared = tree.has("pinned")
    names = {**globals(), "dataset": dataset}
    expected = epochs(eval(text))
    expect_same(epochs(build(tree)), expected)
    if is_shared:  # with the user's own stages, which have been read by now
        names["dataset"] = dataset = eval(text)
        tree = candidates_of(dataset, has_second_check=False).made(Recipe(8, True, True)).tree
    else:
        list(dataset)  # as the user's training has
    code, again = pasted(tree, dataset, names)
    if not is_shared and re.search(r"^ +dataset$", code, re.M):
        # Code that uses the dataset by its name goes on from its count of passes, as it would.
        list(twin := eval(text))
        expected = epochs(twin)
    expect_same(epochs(again), expected)


@settings(max_examples=8)
@given(pipelines(), st.booleans())
@example(f"{SOURCE}.map(rooted).map(own).map(rare).batch(4)", True)
@example(f"{SOURCE}.map(lambda x: x + 1).shuffle(7, seed=1).map(rare).batch(4)", False)
@example(f"{SOURCE}.map(rooted).shuffle(7, seed=1).repeat(2).batch(4)", True)
@example(
    f"Dataset.zip((lambda d: (d, d.map(rooted)))({SOURCE}.shuffle(9, seed=1))).batch(4)", False
)
def test_three_epochs_are_the_same_batch_for_batch(text, caches):
    check(text, caches)


@pytest.mark.slow
@settings(max_examples=300)
@given(pipelines(), st.booleans())
def test_many_more(text, caches):
    check(text, caches)
