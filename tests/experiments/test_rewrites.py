"""Every kind of stage can be read back, built again, and written as code."""

import collections
import itertools
from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf
from jobs import AUTOTUNE, Dataset
from tuned import expect_same, pasted

import uplift_nb
from uplift_nb._frameworks.tensorflow.tfdata.building import build
from uplift_nb._frameworks.tensorflow.tfdata.elements import are_same, in_memory, serial
from uplift_nb._frameworks.tensorflow.tfdata.reading import read
from uplift_nb._frameworks.tensorflow.tfdata.verifying import checked_code

values = np.float32([[n / 4, 9, n % 3] for n in range(30)])


def rows():
    return Dataset.from_tensor_slices(values)


def twice(x):
    return Dataset.from_tensors(x).repeat(2)


def epochs(dataset):
    return [batch for _ in range(2) for batch in serial(dataset)]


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
    tree = read(dataset).rewritten(lambda n: replace(n, is_changed=bool(n.inputs)))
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
    assert checked_code(tree, names["ds"], names).splitlines()[2:] == [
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


def test_elements_of_any_structure_come_back_from_memory():
    def element(n):
        sparse = tf.sparse.from_dense(tf.range(n + 1))
        return {"words": tf.ragged.range([n, 2]), "counts": sparse}, tf.range(n), None

    data = tf.data.Dataset.range(3).map(element)
    held = in_memory(list(data), data.element_spec)
    assert held.element_spec == data.element_spec
    for _ in range(2):
        assert len(list(held)) == 3 and are_same(list(held), list(data))
    assert list(in_memory([], data.element_spec)) == []
