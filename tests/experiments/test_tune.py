import os
import pickle
import re
import runpy
import time

import keras
import numpy as np
import pytest
import tensorflow as tf
from jobs import AUTOTUNE, Dataset, compiled, examples, fit, pause, recorded, table

import uplift_nb
from uplift_nb._frameworks.tensorflow.tfdata.reading import read


def quick(batch):
    time.sleep(0.004)


def rows(data):
    return [tuple(row) for x, _ in data for row in x.numpy()]


def calls(data):
    """The stages and their settings, which decide its speed."""
    return [
        (n.label, {k: v for k, v in n.args.items() if isinstance(v, int | str)})
        for n in read(data).walk()
        if n.method != "with_options"
    ], data.options().threading.private_threadpool_size


def pasted(tuning, names):
    names = dict(names)
    exec(tuning.code, names)
    return names[tuning.code.partition(" = (\n")[0].rpartition("\n")[2]]


def fetch(x, y):
    return tf.ensure_shape(pause(x, 0.004), (8,)), y


def jitter(x, y):
    return x + tf.random.uniform(()), y


def test_the_result_is_faster_gives_the_same_batches_and_its_code_makes_it_again():
    x, y = table(256)
    train_ds = Dataset.from_tensor_slices((x, y)).shuffle(256, seed=1).map(fetch).batch(16)
    model = compiled()
    recorded(fit, model, train_ds)
    tuning = uplift_nb.tune(budget_s=150)  # it ends once it has its proof, in about 20 s
    frame = tuning.comparison.to_frame()
    assert frame.verdict["tuned"] == "faster", str(tuning)
    assert frame.speedup["tuned"] > 2
    assert "AUTOTUNE everywhere" in frame.index
    assert "train_ds = (\n    tf.data.Dataset.from_tensor_slices((x, y))" in tuning.code
    assert ".map(fetch" in tuning.code
    again = pasted(tuning, {**globals(), **locals()})
    assert calls(again) == calls(tuning.dataset)

    fresh = Dataset.from_tensor_slices((x, y)).shuffle(256, seed=1).batch(16)
    for _ in range(2):
        assert rows(again) == rows(tuning.dataset) == rows(fresh)


@pytest.mark.slow
def test_a_random_augmentation_is_not_frozen_and_a_seed_still_holds():
    def build():
        tf.random.set_seed(5)
        return examples(128).map(fetch).map(jitter).batch(8)

    try:
        tuning = uplift_nb.tune(quick, build(), budget_s=30)
        assert tuning.comparison.to_frame().verdict["tuned"] == "faster"
        labels = [label for label, _ in calls(tuning.dataset)[0]]
        assert "cache()" not in labels[labels.index("map(jitter)") :]
        assert labels.index("map(jitter)") < labels.index("batch(8)")
        assert ("map(jitter)", {}) in calls(tuning.dataset)[0]
        assert rows(tuning.dataset) == rows(build())
    finally:
        tf.random.set_seed(None)


@pytest.mark.slow
def test_python_code_that_is_rarely_random_is_only_advice():
    def rarely(x):
        time.sleep(0.006)
        return x + np.float32(np.random.random() < 1e-6)

    def augment(x, y):
        return tf.ensure_shape(tf.numpy_function(rarely, [x], tf.float32), (8,)), y

    data = examples(256).map(augment).batch(8).prefetch(AUTOTUNE)
    tuning = uplift_nb.tune(quick, data, budget_s=30)
    frame = tuning.comparison.to_frame()
    assert tuning.dataset is data
    assert frame.verdict["advice: in parallel"] == "faster", str(tuning)
    assert "not applied" in frame.note["advice: in parallel"]
    assert "May the random numbers of `map(augment)` go to other" in " ".join(str(tuning).split())


@pytest.mark.slow
def test_a_question_is_measured_and_pure_answers_it():
    def read_scan(x):
        time.sleep(0.004)
        return pickle.loads(pickle.dumps(x))

    def load_scan(x, y):
        return tf.ensure_shape(tf.numpy_function(read_scan, [x], tf.float32), (8,)), y

    data = examples(256).map(load_scan).batch(8).prefetch(AUTOTUNE)
    asked = uplift_nb.tune(quick, data, budget_s=15)
    assert asked.dataset is data
    assert re.search(
        r"Does `load_scan` always .*\? Then training can be [\d.]+x", " ".join(str(asked).split())
    )
    tuning = uplift_nb.tune(quick, data, budget_s=25, pure=[load_scan])
    assert tuning.comparison.to_frame().speedup["tuned"] > 2, str(tuning)
    assert rows(tuning.dataset) == rows(pasted(tuning, {**globals(), **locals()})) == rows(data)


def test_pure_takes_only_functions_that_exist():
    data = examples(64).map(fetch).batch(8)
    for pure, says in (("fech", "no function `fech`.* has `fetch`"), ([3], "not int")):
        with pytest.raises(uplift_nb.UpliftError, match=says):
            uplift_nb.tune(quick, data, pure=pure)


@pytest.mark.slow
def test_slow_input_that_no_setting_mends_is_not_called_good():
    def rows():
        for _ in range(200):
            time.sleep(0.01)
            yield np.random.random((8, 4)).astype("f4")  # which no cache may keep

    spec = tf.TensorSpec((8, 4))
    data = tf.data.Dataset.from_generator(rows, output_signature=spec).prefetch(AUTOTUNE)
    tuning = uplift_nb.tune(lambda batch: time.sleep(0.002), data, budget_s=30)
    assert tuning.dataset is data
    assert "input is the limit" in str(tuning), tuning


@pytest.mark.slow
def test_a_good_pipeline_is_left_alone():
    data = examples(512).shuffle(512).batch(16).prefetch(AUTOTUNE)
    tuning = uplift_nb.tune(lambda batch: time.sleep(0.03), data, budget_s=30)
    assert tuning.dataset is data
    assert "Already good" in str(tuning)
    exec(tuning.code, {})


@pytest.mark.slow
def test_a_fixed_split_stays_the_same_split():
    everything = examples(200).shuffle(200, reshuffle_each_iteration=False)
    train = everything.take(96).map(fetch).batch(8)
    tuning = uplift_nb.tune(quick, train, budget_s=25)
    assert tuning.dataset is not train
    assert rows(tuning.dataset) == rows(train) == rows(pasted(tuning, {**globals(), **locals()}))


@pytest.mark.slow
def test_a_pipeline_from_keras_keeps_its_class_names(tmp_path):
    for index in range(24):
        os.makedirs(tmp_path / f"c{index % 2}", exist_ok=True)
        picture = tf.io.encode_png(tf.fill((8, 8, 3), np.uint8(index)))
        tf.io.write_file(str(tmp_path / f"c{index % 2}" / f"{index}.png"), picture)
    photos = keras.utils.image_dataset_from_directory(tmp_path, batch_size=4, image_size=(8, 8))
    data = photos.map(lambda x, y: (pause(x, 0.05), y))
    data.class_names = photos.class_names
    tuning = uplift_nb.tune(quick, data, budget_s=25)
    assert tuning.dataset.class_names == ["c0", "c1"], str(tuning)
    for tuned in (tuning.dataset, pasted(tuning, {**globals(), **locals()})):
        assert sorted(int(x[0, 0, 0]) for x, _ in tuned.unbatch()) == list(range(24))


def test_too_small_a_budget_is_not_taken_for_a_good_pipeline():
    data = examples(256).map(fetch).batch(64)
    tuning = uplift_nb.tune(quick, data, budget_s=1)
    assert tuning.dataset is data
    assert "Raise `budget_s`" in str(tuning)


def test_data_that_is_no_pipeline_is_sent_to_the_right_experiment():
    with pytest.raises(uplift_nb.UpliftError, match="from_tensor_slices"):
        uplift_nb.tune(compiled(), table(64))


@pytest.mark.slow
def test_a_pipeline_inside_a_function_comes_back_as_a_diff_and_its_code_still_runs(tmp_path):
    (tmp_path / "flowers.py").write_text(
        "from jobs import examples, pause, tf\n\n"
        "def make():\n"
        "    def load(x, y):\n"
        "        return tf.ensure_shape(pause(x, 0.004), (8,)), y\n"
        "    return examples(256).map(load).batch(16)\n"
    )
    with uplift_nb.record():
        data = runpy.run_path(str(tmp_path / "flowers.py"))["make"]()
    tuning = uplift_nb.tune(quick, data, budget_s=25)
    assert "flowers.py\n@@" in tuning.diff and "-    return examples(256)" in tuning.diff
    assert "._map_func" in tuning.code and "._" not in str(tuning) + tuning._repr_html_()
    assert rows(pasted(tuning, {**globals(), **locals()})) == rows(data)


@pytest.mark.slow
def test_a_shuffle_that_gains_nothing_stays_where_moving_it_would_cost_the_diff(tmp_path):
    (tmp_path / "job.py").write_text(
        "from jobs import examples, pause, tf\n"
        "def load(x, y):\n"
        "    return tf.ensure_shape(pause(x + tf.random.uniform(()), 0.004), (8,)), y\n"
        "loaded = examples(512).map(load)\n"
        "preview = loaded.take(4)\n"
        "data = loaded.shuffle(4).batch(16)\n"
    )
    with uplift_nb.record():
        names = runpy.run_path(str(tmp_path / "job.py"))
    tuning = uplift_nb.tune(quick, names["data"], budget_s=40)
    assert "+loaded = examples(512).map(load, num_parallel_calls=" in (tuning.diff or ""), str(
        tuning
    )


@pytest.mark.slow
def test_a_map_over_large_batches_is_run_in_parallel():
    def fetch_batch(x, y):
        return pause(x, 0.04), y

    train_ds = examples(128 * 400).batch(128).map(fetch_batch)
    tuning = uplift_nb.tune(quick, train_ds, budget_s=40)
    assert "in parallel" in " ".join(str(tuning).split()), str(tuning)
    assert tuning.comparison.to_frame().speedup["tuned"] > 2


@pytest.mark.slow
def test_a_stage_inside_one_of_tensorflows_methods_is_left_alone():
    mixed = Dataset.sample_from_datasets([examples(9000).map(fetch), examples(9000)], seed=1)
    text = " ".join(str(uplift_nb.tune(quick, mixed.batch(16), budget_s=40)).split())
    assert "`map(fetch)` in parallel" in text and "select_dataset" not in text, text


@pytest.mark.slow
def test_a_cache_is_no_gain_for_a_run_that_reads_its_data_once():
    def keep(x):
        time.sleep(0.001)
        return True

    def is_wanted(x, y):
        return tf.reshape(tf.numpy_function(keep, [x], tf.bool), ())

    train_ds = examples(16 * 60).filter(is_wanted).batch(16).prefetch(AUTOTUNE)
    model = compiled(step_s=0.004)
    recorded(fit, model, train_ds)
    comparison = uplift_nb.tune(budget_s=60).comparison
    assert comparison.to_frame().speedup["tuned"] > 2
    assert comparison._whole_gain.speedup < 1.2, comparison
