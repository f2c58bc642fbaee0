"""Each printed snippet is pasted and gives the same data, and what is unsafe is not printed.

The stages and their risks come from the real watcher. Only the timings are made up.
"""

import pickle
import re
import textwrap
from dataclasses import replace

import keras
import made_up
import numpy as np
import pytest
import tensorflow as tf
from jobs import AUTOTUNE, Dataset, compiled, fit, without_autotuning  # noqa: F401
from PIL import Image
from tuned import expect_same

import uplift_nb
from uplift_nb._diagnosis import small_batch
from uplift_nb._diagnosis.advice.stages import SlowStage, move_shuffle
from uplift_nb._diagnosis.evidence import Evidence
from uplift_nb._frontends.wizard.guide import Job
from uplift_nb._frontends.wizard.settings import Subject, fix_for

values = np.float32([[n, 9, n % 3] for n in range(30)])
strength = tf.Variable(1.0)
SOURCE = "Dataset.from_tensor_slices(values)"


def scale(x):
    return x * 2


def twice(x):
    return Dataset.from_tensor_slices([x, x + 1])


def jitter(x):
    return tf.numpy_function(lambda row: row + np.float32(np.random.rand()), [x], tf.float32)


def flip(x):
    return x + tf.random.uniform((), seed=1)


def scheduled(x):
    return x * strength


def unknown(x):
    return tf.numpy_function(lambda row: pickle.loads(pickle.dumps(row)), [x], tf.float32)


def watched(dataset):
    with uplift_nb.record() as recorder:
        for _ in dataset:
            with uplift_nb.step():
                pass
    [run] = recorder.snapshot()._runs
    steps = made_up.recording(wait_s=0.05)._runs[0]
    stages = tuple(replace(stage, parallelism=1) for stage in run.stages)
    return Evidence(replace(steps, stages=stages, overlaps_input=run.overlaps_input))


def fix_at(text, label, mechanism):
    evidence = watched(eval(text) if isinstance(text, str) else text)
    index = next(i for i, s in enumerate(evidence.run.stages) if s.label.startswith(label))
    return evidence.advice.slow_stage(SlowStage(evidence.run, index, mechanism))


def snippets(fix):
    return [textwrap.dedent(code).strip() for code in re.findall(r"(?:^    .*\n?)+", fix, re.M)]


def epochs(text):
    dataset = eval(f"({text})")
    return [batch for _ in range(3) for batch in dataset]


@pytest.mark.parametrize(
    ("before", "stages", "after", "mechanism", "keeps"),
    [
        (".shuffle(9, seed=1)", ".map(scale, 1, True)", ".batch(4)", "cpu", "deterministic=True"),
        ("", ".map(lambda x: x + 1)", ".batch(4)", "cpu", "lambda x: x + 1"),
        ("", ".map(scale)", ".batch(4)", "waiting", "unbounded"),
        ("", ".map(scale, AUTOTUNE)", ".batch(4)", "waiting", "unbounded"),
        ("", ".map(scale).map(scale).batch(4, True)", "", "calls", "drop_remainder=True"),
        ("", ".interleave(twice, 3, 2)", ".batch(4)", "storage", "cycle_length=3, block_length=2"),
        ("", ".interleave(twice)", ".batch(4)", "storage", "cycle_length"),
        ("", ".batch(4, drop_remainder=True)", "", "cpu", "drop_remainder=True"),
    ],
)
def test_a_snippet_takes_the_place_of_its_stages(tmp_path, before, stages, after, mechanism, keeps):
    script, names = tmp_path / "train.py", dict(globals())
    script.write_text(f"data = {SOURCE}{before}{stages}{after}")
    exec(compile(script.read_text(), str(script), "exec"), names)
    snippet = snippets(fix_at(names["data"], stages[1:4], mechanism))[0]
    assert keeps in snippet
    expect_same(*(epochs(f"{SOURCE}{before}{part}{after}") for part in (snippet, stages)))


def test_a_map_is_not_told_to_use_the_threads_that_it_has():
    text = f"{SOURCE}.map(scale, AUTOTUNE, use_unbounded_threadpool=True).batch(4)"
    assert "unbounded" not in fix_at(text, "map", "waiting")


def test_a_function_is_written_as_the_user_passed_it():
    scaler = keras.layers.Rescaling(2.0)
    with uplift_nb.record():
        data = Dataset.from_tensor_slices(values).map(scaler.call).batch(4)
    assert snippets(fix_at(data, "map", "cpu"))[0].startswith(".map(scaler.call, num_parallel")


def test_the_prefetch_and_the_cache_with_what_moves_behind_it():
    text = f"without_autotuning({SOURCE}.shuffle(9, seed=1).map(scale).skip(0).batch(4))"
    fix = fix_at(text, "map", "unknown")
    assert "add `.cache()` just after `map(scale)`, with `shuffle` after the cache" in fix
    moved = f"{SOURCE}.map(scale).cache().shuffle(9, seed=1).batch(4){snippets(fix)[-1]}"
    assert moved.endswith("prefetch(2)")
    expect_same(epochs(moved), epochs(text))


@pytest.mark.parametrize(
    ("stages", "label", "mechanism", "unsafe"),
    [
        (".map(jitter).map(scale)", "map(scale", "cpu", "cache"),
        (".map(scheduled)", "map", "cpu", "cache"),
        (".map(flip)", "map", "cpu", "parallel|thread"),
        (".map(flip)", "map", "calls", "[bB]atch"),
        (".map(unknown)", "map", "waiting", r"num_parallel|\.cache"),
        (".map(lambda x: tf.clip_by_norm(x, 9.0))", "map", "calls", "Batch first"),
        (
            ".shuffle(30, reshuffle_each_iteration=False).take(9).map(scale)",
            "map",
            "cpu",
            "shuffle",
        ),
        (".shuffle(30).take(9).map(scale)", "map", "cpu", "cache"),
        (".flat_map(twice).batch(2).shuffle(9)", "flat_map", "storage", r"\.interleave\("),
    ],
)
def test_what_would_change_the_data_is_not_advised(stages, label, mechanism, unsafe):
    assert not re.search(unsafe, fix_at(f"{SOURCE}{stages}.batch(4)", label, mechanism))


def test_what_cannot_be_followed_is_asked():
    fix = fix_at(f"{SOURCE}.map(unknown).batch(4)", "map", "waiting")
    assert "Does `unknown` always give the same result" in fix
    assert 'tune(pure=["unknown"])' in fix


def test_no_cache_is_advised_behind_a_helper_that_shuffles(tmp_path):
    (tmp_path / "cats").mkdir()
    for number in range(4):
        Image.new("RGB", (4, 4)).save(tmp_path / "cats" / f"{number}.png")
    for shuffle in (True, False):
        with uplift_nb.record():
            data = keras.utils.image_dataset_from_directory(tmp_path, shuffle=shuffle, batch_size=1)
        assert ("add `.cache()`" in fix_at(data, "image_dataset", "cpu")) == (not shuffle)


def test_a_shuffle_is_not_moved_before_a_batch_or_a_seeded_draw():
    for stage, is_moved in ((".map(scale)", True), (".map(flip)", False), (".batch(2)", False)):
        evidence = watched(eval(f"{SOURCE}{stage}.shuffle(9).batch(3)"))
        fix = move_shuffle(evidence.run, 2, evidence.run.stages[1])
        assert bool(fix) == is_moved


def test_buckets_keep_every_example_and_the_users_padding():
    sentences = "Dataset.range(1, 70).map(lambda n: (tf.range(n), n))"
    padding = "padding_values=(np.int64(-1), np.int64(0))"
    evidence = watched(eval(f"{sentences}.padded_batch(8, {padding}, drop_remainder=True)"))
    [snippet] = snippets(evidence.advice.pad(evidence.run))
    found = list(eval(f"({sentences}{snippet})"))
    assert {int(x.shape[1]) for x, _ in found} == {8, 16, 32, 64, 128}
    rows = [
        (row[row >= 0].tolist(), n)
        for x, y in found
        for row, n in zip(x.numpy(), y.numpy(), strict=True)
    ]
    assert sorted(rows) == [(list(range(n)), n) for n in range(1, 70)]


def test_a_larger_batch_keeps_the_other_arguments():
    fix = small_batch.enlarge(watched(eval(f"{SOURCE}.batch(2, drop_remainder=True)")), 16)
    assert snippets(fix) == [".batch(16, drop_remainder=True)"]


@pytest.mark.parametrize(
    ("experiment", "value", "attribute"),
    [("steps-per-execution", 4, "steps_per_execution"), ("xla", True, "jit_compile")],
)
def test_the_wizards_code_sets_one_thing_and_keeps_the_rest(experiment, value, attribute):
    model = compiled(metrics=["mae"])
    optimizer, rows = model.optimizer, (np.ones((8, 8)), np.ones((8, 1)))
    subject = Subject(Job("arrays", frozenset()), "model")
    exec(fix_for(experiment, [value], subject).code, {"model": model})
    assert getattr(model, attribute) == value and model.optimizer is optimizer
    assert "mae" in fit(model, *rows, batch_size=2).history
