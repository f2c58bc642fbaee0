"""Which changes are made, which are asked about, and which are never made."""

import time

import keras
import numpy as np
import pytest
import tensorflow as tf
from jobs import Dataset, pause, without_autotuning
from tuned import EVERYTHING, candidates_of, changes

from uplift_nb._frameworks.tensorflow.experiments import caches
from uplift_nb._frameworks.tensorflow.experiments.tuning.candidates import Recipe
from uplift_nb._frameworks.tensorflow.tfdata.building import build
from uplift_nb._frameworks.tensorflow.tfdata.elements import hold
from uplift_nb._frameworks.tensorflow.tfdata.judge import Judge
from uplift_nb._frameworks.tensorflow.tfdata.reading import read
from uplift_nb._frameworks.tensorflow.tfdata.spreading import count_rows, spread
from uplift_nb._frameworks.tensorflow.tfdata.verifying import Reference, checked_code

values = np.float32([[n / 4, 9, n % 3] for n in range(30)])
CACHE, THREADS = Recipe(caches=True), Recipe(calls=8)
SIDE = 3


def rows():
    return Dataset.from_tensor_slices(values)


def doubled(x):
    return x * 2


def twice(x):
    return Dataset.from_tensors(x).repeat(2)


def pair(x):
    return Dataset.from_tensor_slices([x, x])


def in_python(function):
    def load(x):
        return tf.ensure_shape(tf.numpy_function(function, [x], tf.float32), [3])

    return load


def test_the_changes_are_made_where_they_are_safe():
    found = changes(rows().map(doubled).shuffle(30).batch(4))
    assert "`shuffle` before `map(doubled)`" in found
    assert "`map(doubled)` in parallel" in found
    assert "`batch(4)` before `map(doubled)`" in found
    assert "`cache`" in changes(rows().shuffle(30).repeat().map(doubled).batch(4), CACHE)


def test_an_ordinary_reader_needs_no_vouching_and_its_cache_says_what_it_assumes(tmp_path):
    def read_row(path):
        return np.load(path.decode())[:SIDE]

    np.save(tmp_path / "row.npy", values[0])
    files = Dataset.from_tensor_slices([str(tmp_path / "row.npy")] * 9)
    found = candidates_of(files.map(in_python(read_row)).batch(2)).made(EVERYTHING)
    assert "in parallel" in found.changes[0] and "`cache`" in found.changes[1]
    assert found.assumes == "The cache assumes that the files and `SIDE` do not change."


@pytest.mark.parametrize(
    ("function", "is_safe"),
    [
        (lambda x: tf.one_hot(tf.cast(x, tf.int32), 3)[..., 0], True),
        (lambda x: tf.concat([x, x / tf.reduce_sum(x, -1, keepdims=True)], -1), True),
        (lambda x: tf.clip_by_norm(x, 1e9), False),
        (lambda x: x[::-1], False),
        (lambda x: x[..., 0] * tf.ones(4), False),
        (lambda x: x / x.shape[0], False),
        (lambda x: (x, 0.0), False),
        (lambda x: x + tf.random.uniform(()), False),
    ],
)
def test_only_ops_that_treat_examples_apart_are_given_batches(function, is_safe):
    tree = read(rows().map(function))
    assert (Judge(tree, [function]).batch_first(tree) is None) == is_safe


def test_elements_of_unknown_shape_are_not_batched_early():
    tree = read(Dataset.range(1, 9).map(tf.range).map(doubled))
    assert "shape" in Judge(tree).batch_first(tree).reason


def test_what_must_not_be_cached():
    strength = tf.Variable(1.0)

    def fresh_draws():
        for row in values:
            yield row + np.float32(np.random.default_rng().random() < 1e-9)

    for dataset in (
        rows().map(lambda x: x * strength),
        rows().shuffle(30).interleave(twice),
        rows().shuffle(30).take(8).map(doubled),
        Dataset.counter().map(lambda n: tf.fill((3,), n)),
        Dataset.range(10**9).map(lambda n: tf.fill((300,), n)),
        Dataset.from_generator(fresh_draws, output_signature=tf.TensorSpec((3,))),
    ):
        assert "`cache`" not in changes(dataset.batch(4), CACHE, budget_s=5)


def test_no_cache_hands_its_memory_to_code_that_writes_to_it():
    def brighten(x):
        x += np.float32(np.random.rand())
        return x

    candidates = candidates_of(rows().map(doubled).map(in_python(brighten)).batch(4))
    assert not any("cache" in change for change in candidates.made(CACHE).changes)
    straight = read(rows().map(in_python(lambda x: np.multiply(x, 2, x))))
    assert "changes its argument" in Judge(straight).risks(straight)[0].reason
    assert "arrays unchanged?" in candidates.dared(Recipe())[-1].questions[0]


def test_a_cache_whose_size_rests_on_samples_is_only_a_question(monkeypatch):
    monkeypatch.setattr(caches, "OUR_MOST_BYTES", 1e6)
    clips = Dataset.range(1, 4001).map(lambda n: tf.zeros([n])).padded_batch(1)
    candidates = candidates_of(clips)
    assert not any("cache" in change for change in candidates.made(CACHE).changes)
    assert "about 3" in candidates.notes[0]  # 32 MB, where the first 16 would suggest 0.1
    assert "fit in memory?" in candidates.dared(Recipe())[-1].questions[0]


def test_our_own_cache_is_weighed_element_by_element():
    held = hold(Dataset.range(1, 10**5).map(lambda n: tf.zeros([n**2], tf.int8)), 1e6, 60)
    assert 1e6 < held.size_bytes < 1.05e6 and not held.is_all


def test_samples_span_the_training_part_of_the_source():
    found = [int(n) for n in build(spread(read(Dataset.range(10_000).skip(1000).take(8000)), 8))]
    assert (min(found), max(found), len(set(found))) == (1000, 8999, 8)


@pytest.mark.parametrize("size", [1, 16, 500])
def test_a_sample_of_batches_has_several_whole_ones(size):
    tree = read(Dataset.range(10_000).batch(size).map(lambda n: n + 1))
    sizes = [len(batch) for batch in build(spread(tree, count_rows(tree, 48)))]
    assert len(sizes) >= 3 and set(sizes) == {size}


def test_what_cannot_be_followed_is_a_question_and_a_yes_applies_it():
    def scan(x):
        return eval("x")

    data = rows().map(load := in_python(scan)).batch(4)
    assert changes(data) == "`prefetch(AUTOTUNE)`"
    asked, names = candidates_of(data).if_pure(Recipe())
    assert names == ["load"]
    for pure in ([load], [scan], names):
        assert candidates_of(data, pure).made(asked.recipe).changes == asked.changes
    assert "in parallel" in asked.changes[0] and "`cache`" in asked.changes[1]


def test_a_yes_is_overruled_by_what_is_seen():
    shared = np.zeros(3, np.float32)

    def through_a_buffer(x):
        shared[:] = x
        time.sleep(0.002)
        return shared.copy()

    def noisy(x):
        return x + tf.random.uniform(())

    data = rows().map(in_python(through_a_buffer)).batch(4)
    assert "parallel" not in changes(data, THREADS, pure=[through_a_buffer])
    assert "cache" not in changes(rows().map(noisy).batch(4), CACHE, pure=[noisy])
    rare = in_python(lambda x: x + np.float32(np.random.random() < 1e-9))
    assert "cache" not in changes(rows().map(rare).batch(4), CACHE, pure=["load"])


def test_random_layers_run_in_threads_unless_they_are_seeded():
    tf.random.set_seed(None)
    for seed in (None, 1):
        layer = keras.layers.Dropout(0.1, seed=seed)
        tree = read(rows().map(lambda x, layer=layer: layer(x, training=True)))
        assert (Judge(tree).threads(tree) is None) == (seed is None)


def test_stages_that_share_state_keep_their_pace():
    last = {}

    def note(x):
        last["x"] = x
        return x

    def recall(x):
        return x + last["x"]

    data = rows().map(in_python(note)).map(doubled).map(in_python(recall)).batch(4)
    assert "parallel" not in changes(data, THREADS)


def test_no_prefetch_reads_ahead_of_what_the_step_changes():
    temperature = tf.Variable(1.0)
    assert changes(without_autotuning(rows().batch(4).map(doubled)), Recipe())
    assert not changes(without_autotuning(rows().batch(4).map(lambda x: x * temperature)), THREADS)


def test_an_order_that_the_user_had_is_kept(tmp_path):
    options = tf.data.Options()
    options.deterministic = False
    tree = candidates_of(rows().map(doubled).batch(4).with_options(options)).made(EVERYTHING).tree
    assert next(n for n in tree.walk() if n.method == "map").args["deterministic"] is True

    paths = [str(tmp_path / name) for name in "ab"]
    for path in paths:
        tf.io.write_file(path, "1\n2\n3")
    lines = tf.data.TextLineDataset(paths)
    assert "parallel" in changes(lines.shuffle(6).batch(2), THREADS)
    for dataset in (
        lines.batch(2),
        lines.skip(1).shuffle(6).batch(2),
        lines.shuffle(6, seed=1).batch(2),
        rows().shuffle(30).flat_map(pair).batch(2).shuffle(9),
    ):
        assert "parallel" not in changes(dataset, THREADS)


def test_stages_that_do_not_run_alone_are_no_obstacle():
    windows = rows().window(3, 1, drop_remainder=True).flat_map(lambda w: w.batch(3))
    assert "`cache`" in changes(windows.map(doubled).batch(4))
    checked = rows().map(lambda x: tf.debugging.check_numerics(1 / x, "zero")).ignore_errors()
    assert "in parallel" in changes(checked.batch(4))
    assert "after `ignore_errors()`" in changes(checked.shuffle(9).batch(4))


def test_a_stage_behind_a_tiny_repeated_source_is_still_timed():
    def fetch(n):
        return pause(tf.fill((3,), tf.cast(n, tf.float32)), 0.003)

    dataset = Dataset.counter().map(fetch).batch(4)
    assert "`map(fetch)` in parallel" in changes(dataset, THREADS, is_timed=True)


def test_the_second_check_sees_a_difference_in_the_last_element():
    numbers = Dataset.range(10**6)
    reference = Reference(Judge(read(numbers.map(doubled).batch(4))), 1.0)
    assert reference.is_matched_by(read(numbers.batch(4).map(doubled)))
    capped = numbers.map(lambda n: 2 * tf.minimum(n, 10**6 - 2))
    assert not reference.is_matched_by(read(capped.batch(4)))


def test_no_code_is_given_that_would_pick_up_a_changed_name():
    factor = 2.0

    def scaled(x):
        return x * factor + tf.random.uniform(())

    data = rows().map(scaled).batch(4)
    tree = candidates_of(data).made(THREADS).tree
    assert "num_parallel_calls" in checked_code(tree, data, {"data": data, "scaled": scaled})
    factor = 3.0
    assert checked_code(tree, data, {"data": data, "scaled": scaled}) is None


def test_code_is_given_for_a_lambda_that_needs_autograph():
    def clip(x):
        if x > 5:  # on a tensor, which only AutoGraph allows
            x -= 1
        return x

    data = Dataset.range(9).map(lambda x: clip(x) + 1).batch(3)
    tree = candidates_of(data).made(Recipe(calls=2)).tree
    assert ".map(lambda x: clip(x) + 1," in checked_code(tree, data, {**globals(), **locals()})
