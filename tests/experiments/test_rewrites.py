"""Whatever `tune` may propose keeps the elements, on random pipelines, and so does its code."""

import collections
import itertools
import time

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from jobs import AUTOTUNE, Dataset, pause

import uplift_nb
from uplift_nb._experiments.arms import Budget
from uplift_nb._experiments.race import Track
from uplift_nb._samplers.meter import MachineMeter
from uplift_nb._tf.borrowing.randomness import Generators
from uplift_nb._tf.lab.pipeline_data import PipelineData
from uplift_nb._tf.lab.safety import Safety
from uplift_nb._tf.pipeline.building import build
from uplift_nb._tf.pipeline.elements import are_same, serial
from uplift_nb._tf.pipeline.reading import read
from uplift_nb._tf.pipeline.tree import Node
from uplift_nb._tf.tuning import code
from uplift_nb._tf.tuning.candidates import Candidates, Recipe

# Each row has a 9 as its maximum, so that real rows alone do not give `normalised` away.
values = np.float32([[n / 4, 9, n % 3] for n in range(30)])
EVERYTHING = Recipe(calls=8, shuffles_early=True, batches_early=True, caches=True)


def doubled(x):
    return x * 2


def normalised(x):
    return x / tf.reduce_max(x)


def flipped(x):
    return x[::-1]


def noisy(x):
    return x + tf.random.uniform((), seed=4)


def in_python(x):
    return tf.ensure_shape(tf.numpy_function(np.sqrt, [x], tf.float32), x.shape)


def is_large(x):
    return tf.reduce_sum(x) != 11


def twice(x):
    return Dataset.from_tensors(x).repeat(2)


STAGES = [
    *(f".map({name})" for name in ("doubled", "normalised", "flipped", "noisy", "in_python")),
    ".map(lambda x: x + 1, num_parallel_calls=2)",
    ".filter(is_large)",
    ".shuffle(7, seed=1)",
    ".shuffle(64, seed=2, reshuffle_each_iteration=False)",
    ".repeat(2)",
    ".take(20)",
    ".skip(3)",
    ".cache()",
    ".prefetch(1)",
    ".interleave(twice, cycle_length=3)",
    ".interleave(twice)",
]


def candidates_of(dataset, is_timed=False):
    data = PipelineData(read(dataset), Track(Budget(600), MachineMeter()), None, None)
    generators = Generators([])
    generators.restore()
    safety = Safety(data, generators)
    if not is_timed:
        safety.is_costly = safety.waits = lambda node: True  # so that every stage is changed
    return Candidates(data, safety, is_jittery=False)


def epochs(dataset):
    return [batch for _ in range(2) for batch in serial(dataset)]


def expect_same(ours, theirs):
    assert len(ours) == len(theirs)
    assert are_same(ours, theirs)


def pasted(tree, dataset, names):
    text = code.write(tree, dataset, names)
    names = dict(names)
    exec(text, names)
    return text, names[text.partition(" = (\n")[0].rpartition("\n")[2]]


@settings(max_examples=25)
@given(st.lists(st.sampled_from(STAGES), min_size=2, max_size=5), st.booleans())
def test_two_epochs_are_the_same_batch_for_batch(stages, caches):
    text = f"Dataset.from_tensor_slices(values){''.join(stages)}.batch(4)"
    dataset = eval(text)
    tree = candidates_of(dataset).made(Recipe(8, True, True, caches=caches)).tree
    _, again = pasted(tree, dataset, {**globals(), "dataset": dataset})
    expected = epochs(eval(text))
    expect_same(epochs(build(tree)), expected)
    expect_same(epochs(again), expected)


def changes(dataset, recipe=EVERYTHING, is_timed=False):
    return " | ".join(candidates_of(dataset, is_timed).made(recipe).changes)


def rows():
    return Dataset.from_tensor_slices(values)


def test_the_changes_are_made_where_they_are_safe():
    found = changes(rows().map(doubled).shuffle(30).batch(4))
    assert "`shuffle` before `map(doubled)`" in found
    assert "`map(doubled)` in parallel" in found
    assert "`batch(4)` before `map(doubled)`" in found
    assert "`cache`" in changes(rows().shuffle(30).repeat().map(flipped).batch(4))


@pytest.mark.parametrize("function", [normalised, flipped, noisy])
def test_a_function_that_mixes_examples_is_not_given_batches(function):
    assert "`batch(4)` before" not in changes(rows().map(function).batch(4))


def test_what_must_not_be_cached():
    strength = tf.Variable(1.0)

    def fresh_draws():
        for row in values:
            yield row + np.float32(np.random.default_rng().random() < 1e-9)

    for dataset in (
        rows().map(lambda x: x * strength),
        rows().shuffle(30).interleave(twice),
        rows().shuffle(30).take(8).map(flipped),
        Dataset.counter().map(lambda n: tf.fill((3,), n)),
        Dataset.range(10**9).map(lambda n: tf.fill((300,), n)),
        Dataset.from_generator(fresh_draws, output_signature=tf.TensorSpec((3,))),
    ):
        assert "`cache`" not in changes(dataset.batch(4), Recipe(caches=True))


def test_python_code_that_is_not_safe_in_threads_stays_serial():
    shared = np.zeros(3, np.float32)

    def through_a_buffer(x):
        shared[:] = x
        time.sleep(0.002)
        return shared.copy()

    dataset = rows().map(lambda x: tf.numpy_function(through_a_buffer, [x], tf.float32))
    assert "parallel" not in changes(dataset.batch(4), Recipe(calls=8))


def test_an_order_that_the_user_had_is_kept(tmp_path):
    options = tf.data.Options()
    options.deterministic = False
    tree = candidates_of(rows().map(flipped).batch(4).with_options(options)).made(EVERYTHING).tree
    assert next(n for n in tree.walk() if n.method == "map").args["deterministic"] is True

    paths = [str(tmp_path / name) for name in "ab"]
    for path in paths:
        tf.io.write_file(path, "1\n2\n3")
    lines = tf.data.TextLineDataset(paths)
    assert "parallel" not in changes(lines.batch(2))
    assert "parallel" not in changes(lines.skip(1).shuffle(6).batch(2))
    assert "parallel" in changes(lines.shuffle(6).batch(2))


Pair = collections.namedtuple("Pair", "left right")


def counting():
    yield from values


def shuffled():
    return Dataset.range(24).shuffle(24, seed=1)


def lengths():
    return shuffled().map(lambda n: tf.range(n % 5 + 1))


def with_options(dataset):
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    return dataset.with_options(options)


KINDS = {
    "zip": lambda _: Dataset.zip({"a": shuffled(), "b": (rows(), Pair(shuffled(), shuffled()))}),
    "concatenate": lambda _: shuffled().concatenate(Dataset.range(3, 9, 2)),
    "sampled": lambda _: Dataset.sample_from_datasets([shuffled(), shuffled()], [0.3, 0.7], seed=2),
    "enumerate": lambda _: shuffled().enumerate(5),
    "padded": lambda _: lengths().padded_batch(3),
    "padded to": lambda _: lengths().padded_batch(3, [6], np.int64(-1), drop_remainder=True),
    "ragged": lambda _: lengths().ragged_batch(3).unbatch(),
    "buckets": lambda _: lengths().bucket_by_sequence_length(lambda x: tf.size(x), [3], [2, 4]),
    "windows": lambda _: shuffled().window(3, 2).flat_map(lambda window: window.batch(3)),
    "scan": lambda _: shuffled().scan(np.int64(0), lambda total, n: (total + n, total)),
    "others": lambda _: (
        shuffled().shard(2, 1).unique().ignore_errors().take_while(lambda n: n < 99)
    ),
    "rebatch": lambda _: shuffled().batch(4, num_parallel_calls=AUTOTUNE).rebatch(3),
    "options": lambda _: with_options(shuffled()).apply(
        tf.data.experimental.assert_cardinality(24)
    ),
    "generator": lambda _: Dataset.from_generator(counting, output_signature=tf.TensorSpec((3,))),
    "files": lambda folder: tf.data.TextLineDataset(
        Dataset.list_files(f"{folder}/*", seed=3), num_parallel_reads=2
    ),
}


@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
def test_every_kind_of_stage_is_rebuilt_and_written(make, tmp_path):
    for name in "abc":
        (tmp_path / name).write_text(f"{name}1\n{name}2")
    dataset = make(tmp_path)
    tree = read(dataset).rewritten(lambda n: Node(**vars(n) | {"is_changed": bool(n.inputs)}))
    tree = tree.then("prefetch", buffer_size=1)
    rebuilt = build(tree)
    _, again = pasted(tree, dataset, {**globals(), "dataset": dataset})
    assert rebuilt.element_spec == again.element_spec == dataset.element_spec
    assert rebuilt.options() == again.options() == dataset.options()
    expected = epochs(make(tmp_path))
    expect_same(epochs(rebuilt), expected)
    expect_same(epochs(again), expected)


def test_an_interleave_that_may_reorder_still_may():
    dataset = rows().interleave(twice, 2, num_parallel_calls=2, deterministic=False)
    assert read(dataset).args["deterministic"] is False


def test_code_uses_the_users_own_words(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import tensorflow as tf\n"
        f"pattern, scale = '{tmp_path}/*.py', 2\n"
        "ds = tf.data.Dataset.list_files(pattern, shuffle=False)\n"
        "ds = ds.map(lambda p: tf.strings.length(p)).map(lambda n: n * scale).batch(1)\n"
    )
    names = {}
    with uplift_nb.record():
        exec(compile(script.read_text(), str(script), "exec"), names)
    tree = read(names["ds"])
    for node in itertools.islice(reversed(list(tree.walk())), 1, 3):
        tree = tree.rewritten(
            lambda n, node=node: (
                n.with_args(num_parallel_calls=2) if n.original is node.original else n
            )
        )
    assert code.write(tree, names["ds"], names).splitlines()[2:] == [
        "ds = (",
        "    tf.data.Dataset.list_files(pattern, shuffle=False)",
        "    .map(lambda p: tf.strings.length(p), num_parallel_calls=2)",
        "    .map(lambda n: n * scale, num_parallel_calls=2)",
        "    .batch(1)",
        ")",
    ]
    names["pattern"] = "the/validation/files/*"
    text, again = pasted(tree, names["ds"], names)
    assert "pattern" not in text
    expect_same(epochs(again), epochs(names["ds"]))


def test_stages_that_do_not_run_alone_are_no_obstacle():
    windows = rows().window(3, 1, drop_remainder=True).flat_map(lambda w: w.batch(3))
    assert "`cache`" in changes(windows.map(flipped).batch(4))
    checked = rows().map(lambda x: tf.debugging.check_numerics(1 / x, "zero")).ignore_errors()
    assert "in parallel" in changes(checked.batch(4))
    assert "after `ignore_errors()`" in changes(checked.shuffle(9).batch(4))


def test_a_stage_behind_a_tiny_repeated_source_is_still_timed():
    def fetch(n):
        return pause(tf.fill((3,), tf.cast(n, tf.float32)), 0.003)

    dataset = Dataset.counter().map(fetch).batch(4)
    assert "`map(fetch)` in parallel" in changes(dataset, Recipe(calls=8), is_timed=True)


@pytest.mark.parametrize("reads", [1, 2])
def test_csv_files_can_be_read_by_a_copy(reads, tmp_path):
    for number in range(3):
        (tmp_path / f"{number}.csv").write_text("x\n" + "".join(f"{number}{n}\n" for n in range(9)))

    def made():
        return tf.data.experimental.make_csv_dataset(
            str(tmp_path / "*.csv"), 4, num_epochs=1, shuffle_seed=1, num_parallel_reads=reads
        )

    copy = build(read(made()))
    assert sorted(int(x) for batch in copy for x in batch["x"]) == sorted(
        int(x) for batch in made() for x in batch["x"]
    )
