"""Real jobs that wait for input. The expected verdicts are model-labelled."""

import time
from dataclasses import replace

import keras
import made_up
import numpy as np
import pytest
import tensorflow as tf
from jobs import (
    AUTOTUNE,
    FEATURES,
    Dataset,
    batches,
    churn,
    compiled,
    diagnosed,
    examples,
    expect,
    fit,
    graph_step,
    is_in,
    loop,
    network,
    signature,
    slowly,
    spin,
    table,
    without_autotuning,
)
from PIL import Image
from tensorflow.python.data.ops import debug_mode

from uplift_nb._core.measurements import Stage
from uplift_nb._core.observations import StepPart
from uplift_nb._core.privacy import anonymise
from uplift_nb._core.source import Source
from uplift_nb._diagnosis.blame import blame
from uplift_nb._diagnosis.evidence import Evidence
from uplift_nb._diagnosis.verdict import judge


def slow_fit(dataset, step_s=0.005, **options):
    return diagnosed(fit, compiled(step_s=step_s), dataset, **options)


def download(x):
    time.sleep(0.004)
    return x


def fetch(x, y):
    return tf.reshape(tf.numpy_function(download, [x], tf.float32), (FEATURES,)), y


def warp(x, y):
    return churn(x), y


def scale(x, y):
    return x * 2, y


def test_python_map_that_waits_is_told_to_run_in_parallel():
    report = slow_fit(examples(240).map(scale).map(fetch).batch(8).prefetch(2))
    fix = ".map(fetch, num_parallel_calls=tf.data.AUTOTUNE, use_unbounded_threadpool=True)"
    top = expect(report, "input", "map", download, says=["mostly waits", fix])
    assert (top.file, top.line) == (anonymise(__file__), download.__code__.co_firstlineno + 1)


def test_a_prefetch_is_never_the_slow_stage():
    stages = (
        Stage("range", "range()", "source", consumer=1, per_batch_s=1e-6, per_element_s=1e-6),
        Stage("prefetch", "prefetch(2)", "prefetch", per_batch_s=4e-4, per_element_s=4e-4),
    )
    run = replace(made_up.recording(compute_s=0.002, wait_s=0.001)._runs[0], stages=stages)
    assert blame(Evidence(run), 0.001) is None


def test_a_step_that_fetches_several_batches_first_is_charged_for_all():
    data, step = examples(320).map(fetch).batch(2).prefetch(2), graph_step(0.002)

    def accumulate():
        batches = iter(data)
        for _ in range(20):
            several = [next(batches) for _ in range(8)]
            step(*(tf.concat(parts, 0) for parts in zip(*several, strict=True)))

    expect(diagnosed(accumulate), "input", "map", download)


@pytest.mark.replayed
def test_a_filter_that_drops_nearly_all_is_named_though_its_own_time_is_short():
    rare = examples(80_000).filter(lambda x, y: y[0] < 0.01).batch(32).prefetch(2)
    expect(slow_fit(rare), "input", "filter", says=["mask"])


@pytest.mark.replayed
def test_python_map_that_computes_is_blamed_and_not_the_generator_that_queues_behind_it():
    def rows():
        yield from zip(*table(320), strict=True)

    def tokenize(x):
        spin(0.004)
        return x

    data = Dataset.from_generator(rows, output_signature=signature())
    data = data.map(
        lambda x, y: (tf.reshape(tf.py_function(tokenize, [x], tf.float32), (FEATURES,)), y),
        num_parallel_calls=AUTOTUNE,
    )
    report = slow_fit(data.batch(16).prefetch(AUTOTUNE), step_s=0)
    expect(report, "input", "map", tokenize, says=["GIL", "TensorFlow ops"])


@pytest.mark.replayed
def test_heavy_ops_between_two_light_maps():
    data = examples(1600).map(scale).map(warp).map(lambda x, y: (x + 1, y)).batch(64)
    expect(slow_fit(data), "input", "map", warp, says=["CPU"])


@pytest.mark.replayed
def test_cache_before_the_costly_map_is_told_to_move():
    data = examples(640).cache().map(warp).batch(64).prefetch(1)
    expect(slow_fit(data, 0.001, epochs=3), "input", "map", warp, says=["move `.cache()`"])


@pytest.mark.replayed
def test_random_map_after_a_filled_cache_is_blamed_and_never_cached():
    def jitter(x, y):
        return churn(x + tf.random.uniform(())), y

    data = examples(320).map(fetch).cache().map(jitter).batch(32).prefetch(1)
    top = expect(slow_fit(data, step_s=0, epochs=6), "input", "map", jitter)
    assert "cache" not in top.fix


@pytest.mark.replayed
def test_filter_after_the_costly_map_is_told_to_move():
    data = examples(2400).map(warp).filter(lambda x, y: y[0] < 0.25).batch(24)
    expect(slow_fit(data), "input", "map", warp, says=["Move it before `map(warp)`"])


@pytest.mark.replayed
def test_costly_filter():
    def is_valid(x, y):
        return tf.reduce_sum(churn(x)) > 0

    report = slow_fit(examples(1280).map(scale).filter(is_valid).batch(64))
    expect(report, "input", "filter", is_valid)


@pytest.mark.replayed
def test_tiny_map_on_each_example_is_told_to_work_on_batches():
    def normalise(x, y):
        return (x - tf.reduce_mean(x)) / tf.math.reduce_std(x), y

    report = slow_fit(examples(60_000).map(normalise).batch(3000), step_s=0)
    expect(report, "input", "map", normalise, says=["each example treated by itself"])


@pytest.mark.parametrize("method", ["interleave", "flat_map"])
@pytest.mark.replayed
def test_shards_read_one_after_another(method):
    def open_shard(number):
        return examples(40).map(fetch)

    data = getattr(Dataset.range(6), method)(open_shard).map(scale).batch(8)
    expect(slow_fit(data), "input", method, download, says=["num_parallel_calls"])


@pytest.mark.parametrize("calls", [None, AUTOTUNE])
@pytest.mark.replayed
def test_ops_inside_an_interleave_are_traced_to_the_inner_function(calls, tmp_path):
    for shard in range(4):
        (tmp_path / f"{shard}.txt").write_text("0.5\n" * 400)

    def parse_line(line):
        return churn(tf.fill((FEATURES,), tf.strings.to_number(line))), tf.ones(1)

    def open_shard(path):
        return tf.data.TextLineDataset(path).map(parse_line)

    files = Dataset.list_files(str(tmp_path / "*.txt"))
    data = files.interleave(open_shard, cycle_length=2, num_parallel_calls=calls).batch(64)
    expect(slow_fit(data), "input", "interleave", parse_line)


@pytest.mark.replayed
def test_slow_branch_of_a_zip():
    features = Dataset.from_tensor_slices(table(200)[0]).map(lambda row: row + 1)
    labels = examples(200).map(fetch).map(lambda x, y: y)
    expect(slow_fit(Dataset.zip((features, labels)).batch(8)), "input", "map", download)


@pytest.mark.replayed
def test_slow_branch_of_a_mixture():
    parts = [examples(64).map(scale).repeat(), examples(64).map(fetch).repeat()]
    data = Dataset.sample_from_datasets(parts, [0.5, 0.5], seed=1).batch(16)
    expect(slow_fit(data, steps_per_epoch=25), "input", "map", download)


@pytest.mark.replayed
def test_sliding_windows_of_a_time_series():
    series = Dataset.from_tensor_slices(np.arange(12_000, dtype=np.float32) / 1e5)
    windows = series.window(FEATURES + 1, shift=1, drop_remainder=True)
    windows = windows.flat_map(lambda window: window.batch(FEATURES + 1))
    data = windows.batch(512).map(lambda w: (w[:, :-1], w[:, -1:]))
    expect(slow_fit(data, step_s=0), "input", "flat_map")


@pytest.mark.replayed
def test_keras_augmentation_layers_in_a_map():
    augment = keras.Sequential([keras.layers.RandomRotation(0.2), keras.layers.RandomZoom(0.2)])
    data = examples(320, 96, 96, 3).batch(16).map(lambda x, y: (augment(x)[:, :4, :4], y))
    report = diagnosed(fit, compiled(network(inputs=(4, 4, 3))), data)
    assert is_in(expect(report, "input", "map"), __file__)


@pytest.mark.replayed
def test_folder_of_large_pictures(tmp_path):
    (tmp_path / "cats").mkdir()
    noise = np.random.default_rng(0).integers(0, 256, (512, 512, 3), dtype=np.uint8)
    Image.fromarray(noise).save(tmp_path / "0.png")
    for number in range(128):
        (tmp_path / "cats" / f"{number}.png").symlink_to(tmp_path / "0.png")

    def train():
        data = keras.utils.image_dataset_from_directory(
            tmp_path, image_size=(8, 8), batch_size=16, shuffle=False, verbose=False
        )
        fit(compiled(network(inputs=(8, 8, 3))), data, epochs=3)

    report = diagnosed(train)
    assert is_in(expect(report, "input", "image_dataset_from_directory", says=["cache"]), __file__)


@pytest.mark.replayed
def test_generator_given_straight_to_fit():
    def from_database():
        while True:
            time.sleep(0.03)
            yield table(16)

    expect(slow_fit(from_database(), steps_per_epoch=25), "input", None, from_database)


@pytest.mark.parametrize(("work", "processes"), [(time.sleep, False), (spin, True)])
@pytest.mark.replayed
def test_pydataset_gets_threads_if_it_waits_and_processes_if_it_computes(work, processes):
    class Scans(keras.utils.PyDataset):
        def __len__(self):
            return 25

        def __getitem__(self, index):
            work(0.04)
            return table(16)

    top = expect(slow_fit(Scans(), step_s=0), "input", None, Scans, says=["`workers=8"])
    assert ("use_multiprocessing" in top.fix) == processes


@pytest.mark.replayed
def test_custom_loop_over_a_plain_generator():
    def read_batches():
        for _ in range(40):
            time.sleep(0.03)
            yield tuple(map(tf.constant, table(16)))

    expect(diagnosed(loop, graph_step(0.005), read_batches()), "input", None, read_batches)


@pytest.mark.replayed
def test_new_iterator_for_every_step():
    data, step = examples(4000).shuffle(4000).batch(16), graph_step()

    def train():
        for _ in range(40):
            step(*next(iter(data)))

    assert expect(diagnosed(train), "input", says=["iter("]).id == "iterator-per-step"


@pytest.mark.replayed
def test_short_epochs_with_a_fit_call_each():
    model, data = compiled(step_s=0.005), batches(8).map(slowly(0.05))
    report = diagnosed(lambda: [fit(model, data) for _ in range(4)])
    expect(report, "input", "map", "pause.<locals>.sleep")
    assert report.to_dict()["steps"]["count"] == 28


@pytest.mark.replayed
def test_csv_helper_has_the_name_that_the_user_typed(tmp_path):
    path = tmp_path / "rows.csv"
    np.savetxt(
        path, table(10_000, 40)[0], "%.4f", ",", header=",".join(map(str, range(40))), comments=""
    )

    def train():
        data = tf.data.experimental.make_csv_dataset(str(path), 1000, num_epochs=2, shuffle=False)
        fit(compiled(), data.map(lambda c: (tf.stack([*c.values()][:FEATURES], 1), c["0"])))

    expect(diagnosed(train), "input", "make_csv_dataset")


@pytest.mark.replayed
def test_several_steps_for_each_call():
    model = compiled(step_s=0.005, steps_per_execution=4)
    expect(diagnosed(fit, model, examples(320).map(fetch).batch(8)), "input", "map", download)


@pytest.mark.replayed
def test_shuffle_that_refills_for_each_epoch():
    data = examples(160).map(fetch).shuffle(160).batch(8)
    report = slow_fit(data, step_s=0.05, epochs=3)
    expect(report, "input", "shuffle", says=["Move `shuffle(160)` before `map(fetch)`"])


@pytest.mark.replayed
def test_loading_and_training_take_turns_without_a_prefetch():
    data = without_autotuning(batches(25).map(slowly(0.03)))
    top = expect(diagnosed(loop, graph_step(0.04), data), "input", "map", "pause.<locals>.sleep")
    assert top.id == "no-prefetch"


@pytest.mark.replayed
def test_without_timings_a_sole_candidate_is_named():
    data = without_autotuning(examples(640).map(warp).batch(32))
    expect(diagnosed(loop, graph_step(), data), "input", "map", warp)


@pytest.mark.replayed
def test_without_timings_neither_of_two_candidates_is_named():
    data = without_autotuning(examples(640).map(scale).map(warp).batch(32))
    top = expect(diagnosed(loop, graph_step(), data), "input", None, says=["autotuning"])
    assert top.function is None


@pytest.mark.parametrize(("converting_s", "cause"), [(0.006, "input"), (0.003, "compute")])
def test_converting_a_batch_counts_only_where_the_step_before_cannot_hide_it(converting_s, cause):
    types = "float64", "float32"
    part = StepPart("conversion", Source(), size=5e6, settings=types, wall_s=converting_s)
    [run] = made_up.recording(compute_s=0.01)._runs
    verdict = judge([replace(run, step_parts=(part,))])
    assert verdict.cause == cause
    assert any(".astype(np.float32)" in each.fix for each in verdict.findings) == (cause == "input")


def test_a_part_that_is_not_timed_ranks_by_its_likely_cost_and_states_its_least():
    loop = StepPart("example loop", Source("Rows"), ops=125)  # which likely takes 6 ms
    [run] = made_up.recording(compute_s=0.01, wait_s=0.003)._runs
    first, second = judge([replace(run, step_parts=(loop,))]).findings
    assert (first.id, second.cause) == ("per-example-loop", "input")
    assert first.estimated_speedup < second.estimated_speedup


def test_the_debug_mode_of_tf_data_is_not_taken_for_a_py_function(monkeypatch):
    monkeypatch.setattr(debug_mode, "DEBUG_MODE", True)
    data = examples(640).map(lambda x, y: (tf.math.l2_normalize(x) * 2 + 1, y)).batch(32)
    top = expect(slow_fit(data, step_s=0), "input", "map", says=["enable_debug_mode"])
    assert "py_function" not in top.fix
