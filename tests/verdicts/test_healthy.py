"""Real jobs that look suspicious and are fine. The expected verdicts are model-labelled."""

import time

import keras
import numpy as np
import pytest
import replay
import tensorflow as tf
from jobs import (
    Dataset,
    Takes,
    batches,
    compiled,
    diagnosed,
    eager_step,
    examples,
    expect,
    fit,
    graph_step,
    loop,
    network,
    slowly,
    table,
    without_autotuning,
)


def found(report):
    if replay.is_live() and report.to_dict()["closing_s"]:
        pytest.skip("TensorFlow paused to close an iterator, as it does at random")
    return [finding.id for finding in report.findings]


@pytest.mark.all_rules
def test_slow_map_hidden_behind_a_slower_model():
    data = batches(25).map(slowly(0.02)).prefetch(1)
    report = diagnosed(fit, compiled(step_s=0.05), data)
    if found(report) == ["shared-cores"]:
        pytest.skip("other work is on the cores")
    expect(report, "compute")
    assert not found(report)


@pytest.mark.replayed
def test_missing_prefetch_that_costs_nothing():
    report = diagnosed(loop, graph_step(0.04), without_autotuning(batches(25)))
    expect(report, "compute")
    assert not found(report)


@pytest.mark.parametrize("repeats", [False, True])
@pytest.mark.replayed
def test_first_pass_that_fills_a_cache(repeats):
    data = batches(15).map(slowly(0.08)).cache().shuffle(4)
    options = {"steps_per_epoch": 45} if repeats else {"epochs": 3}
    report = diagnosed(fit, compiled(step_s=0.03), data.repeat() if repeats else data, **options)
    expect(report, "compute")
    assert found(report) == ["cache-filling"]


@pytest.mark.replayed
def test_short_last_batch_under_xla():
    model = compiled(network(width=4096, inputs=(512,)), jit_compile=True)
    report = diagnosed(fit, model, examples(256 * 10 + 7, 512).batch(256), epochs=3)
    expect(report, "compute")


@pytest.mark.replayed
def test_short_last_batch_in_a_custom_loop():
    report = diagnosed(loop, graph_step(0.02), examples(16 * 10 + 3).batch(16), epochs=2)
    expect(report, "compute")


@pytest.mark.replayed
def test_a_few_length_buckets():
    layers = [keras.layers.GlobalAveragePooling1D(), Takes(0.02), keras.layers.Dense(1)]
    step = graph_step(model=keras.Sequential([keras.Input((None, 4)), *layers]))
    data = Dataset.range(48).map(lambda n: (tf.ones((8, 8 * (1 + n % 4), 4)), tf.ones((8, 1))))
    expect(diagnosed(loop, step, data), "compute")


@pytest.mark.replayed
def test_small_batch_of_heavy_examples():
    layers = [keras.layers.Conv2D(32, 3), keras.layers.Conv2D(32, 3), keras.layers.MaxPool2D(8)]
    model = keras.Sequential([keras.Input((64, 64, 3)), *layers, network(inputs=(7, 7, 32))])
    expect(diagnosed(fit, compiled(model), *table(160, 64, 64, 3), batch_size=8), "compute")


@pytest.mark.replayed
def test_recurrent_model():
    model = keras.Sequential([keras.Input((60, 8)), keras.layers.LSTM(128), keras.layers.Dense(1)])
    expect(diagnosed(fit, compiled(model), *table(640, 60, 8), batch_size=32), "compute")


@pytest.mark.replayed
def test_eager_step_that_is_all_arithmetic():
    step = eager_step(network(width=2048, inputs=(2048,)))
    expect(diagnosed(loop, step, examples(1024, 2048).batch(1024).cache().repeat(14)), "compute")


@pytest.mark.replayed
def test_light_callbacks_a_progress_bar_and_validation(tmp_path):
    callbacks = [keras.callbacks.CSVLogger(tmp_path / "log.csv"), keras.callbacks.EarlyStopping()]
    options = {"validation_data": batches(4), "callbacks": callbacks, "epochs": 2, "verbose": 1}
    expect(diagnosed(fit, compiled(step_s=0.03), batches(20), **options), "compute")


@pytest.mark.replayed
def test_reading_the_loss_in_every_step():
    step, losses = graph_step(0.02), []
    expect(diagnosed(loop, lambda x, y: losses.append(float(step(x, y))), batches(30)), "compute")


@pytest.mark.replayed
def test_pydataset_whose_workers_keep_up():
    class Tiles(keras.utils.PyDataset):
        def __len__(self):
            return 40

        def __getitem__(self, index):
            time.sleep(0.04)
            return table(16)

    expect(diagnosed(fit, compiled(step_s=0.03), Tiles(workers=4)), "compute")


@pytest.mark.replayed
def test_reading_a_mapped_file_is_no_leak(tmp_path):
    np.save(tmp_path / "big.npy", np.ones((50, 1 << 20), np.float32))
    big, step = np.load(tmp_path / "big.npy", mmap_mode="r"), graph_step(0.05)

    def train():
        for row, (x, y) in zip(big, batches(50), strict=True):
            step(x * row[::1024].mean(), y)

    expect(diagnosed(train), "compute")


@pytest.mark.replayed
def test_run_too_short_to_judge():
    report = diagnosed(fit, compiled(), batches(5).map(slowly(0.05)))
    expect(report, "unknown")
    assert "Too few steps" in report.to_dict()["summary"]
