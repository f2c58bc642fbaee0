"""Effects are large and made of sleeps, so that a busy machine does not change a verdict."""

import threading
import time

import keras
import numpy as np
import pytest
import tensorflow as tf
from jobs import (
    AUTOTUNE,
    Dataset,
    batches,
    compiled,
    examples,
    fit,
    graph_step,
    loop,
    pause,
    recorded,
    slowly,
    table,
    without_autotuning,
    witness,
)

import uplift_nb
from uplift_nb import experiment
from uplift_nb._samplers.meter import MachineMeter


def verdicts(comparison):
    return comparison.to_frame().verdict.to_dict()


def test_synthetic_input_gives_both_ceilings_and_confirms_the_finding():
    model = compiled(step_s=0.005)
    before = recorded(fit, model, batches(16).map(slowly(0.05)))
    assert 'uplift_nb.experiment("synthetic-input")' in str(uplift_nb.diagnose())
    result = experiment("synthetic-input")
    frame = result.to_frame()
    assert list(frame.index) == ["baseline", "synthetic", "pipeline"]
    assert " ".join(frame).startswith(
        "step_s p95_s variation utilization examples_per_s speedup low high verdict"
    )
    synthetic = frame.loc["synthetic"]
    assert synthetic.verdict == "faster", str(result)
    assert 1 < synthetic.low < synthetic.speedup < synthetic.high
    assert frame.step_s["pipeline"] >= 0.049
    assert frame.examples_per_s.tolist() == pytest.approx((16 / frame.step_s).tolist())
    assert frame.utilization.isna().all()
    assert "Input is the limit" in str(result)
    assert "<img" in result._repr_html_()

    assert uplift_nb.diagnose().findings[0].outcome == "confirmed"
    assert "Confirmed by the" in uplift_nb.diagnose()._repr_html_()
    assert uplift_nb.diagnose(before).findings[0].outcome is None
    assert len(uplift_nb.current().steps) == 16


@pytest.mark.slow
def test_synthetic_batches_have_the_structure_and_the_labels_of_the_real_ones():
    words = tf.ragged.constant([["a"] * (1 + n % 3) for n in range(64)])
    features = {"words": words, "name": [f"n{n}" for n in range(64)]}
    data = Dataset.from_tensor_slices((features, 7 + np.arange(64) % 2)).ragged_batch(8)
    data = data.map(lambda x, y: (x, tf.cast(pause(tf.cast(y, tf.float32), 0.03), tf.int64)))

    def step(batch):
        x, y = batch
        assert isinstance(x["words"], tf.RaggedTensor)
        assert x["name"].dtype == tf.string
        assert set(y.numpy()) == {7, 8}

    assert verdicts(experiment("synthetic-input", step, data))["synthetic"] == "faster"


@pytest.mark.slow
def test_a_baseline_that_is_not_the_recorded_run_concludes_nothing():
    seen = set()

    def read(index):
        time.sleep(0.01 if int(index) in seen else 0.1)
        seen.add(int(index))
        return table(16)

    def load(index):
        x, y = tf.numpy_function(read, [index], (tf.float32, tf.float32))
        return tf.ensure_shape(x, (16, 8)), tf.ensure_shape(y, (16, 1))

    model = compiled()
    recorded(fit, model, Dataset.range(12).map(load))
    result = experiment("synthetic-input", budget_s=8)
    assert "does not reproduce the recorded run" in str(result)
    assert "This data may have been read before" in str(result)
    assert set(verdicts(result).values()) == {"baseline", "inconclusive"}
    assert uplift_nb.diagnose().findings[0].outcome is None


@pytest.mark.slow
def test_each_turn_reads_data_that_none_has_read():
    read = witness()

    def note(index):
        read.seen.append(int(index))
        time.sleep(0.02)
        return np.zeros(4, np.float32)

    data = Dataset.range(5000).map(lambda i: tf.numpy_function(note, [i], tf.float32))
    result = experiment("synthetic-input", lambda batch: None, data, budget_s=5)
    assert len(read.seen) == len(set(read.seen)) > 20
    assert "that had not been read before" in " ".join(str(result).split())


@pytest.mark.slow
def test_no_arm_works_while_another_has_its_turn():
    calls = witness()

    def reader(name):
        def note(x):
            calls.seen.append(name)
            time.sleep(0.002)
            return x

        data = Dataset.from_tensors(np.float32([name] * 4)).repeat()
        return data.map(lambda x: tf.numpy_function(note, [x], tf.float32)).prefetch(500)

    def step(batch):
        time.sleep(0.02)
        assert set(calls.seen[-2:]) == {int(batch[0])}

    result = experiment("variants", step, reader(0), values={"other": reader(1)}, budget_s=4)
    assert verdicts(result)["other"] != "failed"
    count = len(calls.seen)
    time.sleep(0.1)
    assert len(calls.seen) == count


@pytest.mark.slow
def test_prefetch_off_is_really_off():
    data = examples(400).map(slowly(0.012)).batch(4)  # TensorFlow fuses and prefetches by itself
    result = experiment("prefetch", compiled(step_s=0.05), data, values=["off"])
    frame = result.to_frame()
    assert frame.verdict["prefetch off"] == "slower", str(result)
    assert frame.step_s["prefetch off"] >= 0.098


@pytest.mark.slow
def test_prefetch_depths_under_a_recorded_custom_step():
    step = graph_step(0.04)
    recorded(loop, step, without_autotuning(batches(14).map(slowly(0.04))))
    frame = experiment("prefetch", values=[2, AUTOTUNE]).to_frame()
    assert frame.verdict.tolist() == ["baseline", "faster", "faster"]
    assert frame.buffer_bytes["prefetch 2"] == 2 * 16 * 9 * 4
    assert uplift_nb.diagnose().findings[0].outcome == "confirmed"


def test_parallel_maps_get_the_threads_that_they_need():
    data = examples(2000).map(slowly(0.02)).batch(4)
    frame = experiment("parallelism", lambda batch: None, data, values=[16]).to_frame()
    assert frame.verdict["parallel 16"] == "faster"
    assert frame.speedup["parallel 16"] > 3


class Tiles(keras.utils.PyDataset):
    def __init__(self):
        super().__init__()
        self.epochs = witness()

    def __len__(self):
        return 30

    def __getitem__(self, index):
        time.sleep(0.05)
        return table(16)

    def on_epoch_end(self):
        self.epochs.seen.append(None)


@pytest.mark.slow
def test_workers_of_a_pydataset():
    tiles, threads = Tiles(), threading.active_count()
    result = experiment("parallelism", compiled(), tiles, values=[6])
    assert verdicts(result)["workers 6"] == "faster", str(result)
    assert (tiles.workers, tiles.epochs.seen) == (1, [])
    time.sleep(0.3)
    assert threading.active_count() <= threads


def decode(x, y):
    return pause(x, 0.008), y


def jitter(x, y):
    return x + tf.random.uniform(()), y


@pytest.mark.slow
def test_cache_cold_and_warm_and_where_it_is_not_safe():
    data = examples(64).shuffle(64).map(decode).map(jitter).batch(4)
    result = experiment("cache", lambda batch: time.sleep(0.004), data, budget_s=12)
    frame = result.to_frame()
    assert frame.verdict["after map(decode), warm"] == "faster", str(result)
    assert frame.step_s["after map(decode), cold"] >= 0.03
    assert "`map(jitter)` draws random numbers" in frame.note["after map(jitter), warm"]
    assert "With a cache after map(decode), the epochs after the first" in str(result)
    assert "estimate" not in str(result)


@pytest.mark.slow
def test_a_cache_that_cannot_fill_is_an_estimate_and_one_too_large_fails():
    data = examples(20_000).map(decode).batch(4)
    frame = experiment("cache", lambda batch: None, data, budget_s=6).to_frame()
    assert "an estimate" in frame.note["after map(decode), warm"]
    assert frame.cache_bytes["after map(decode), warm"] >= 20_000 * 36

    huge = Dataset.range(10**8).map(lambda i: tf.fill((100_000,), i)).batch(2)
    frame = experiment("cache", lambda batch: None, huge, budget_s=6).to_frame()
    assert frame.verdict.tolist() == ["baseline", "failed", "failed"]
    assert "does not fit" in frame.note.iloc[1]


@pytest.mark.slow
def test_the_users_own_cache_is_measured_as_it_was_recorded():
    model = compiled(step_s=0.005)
    recorded(fit, model, examples(4000).map(decode).cache().batch(4), steps_per_epoch=15)
    result = experiment("synthetic-input")
    assert "measured cold" in str(result)
    assert verdicts(result)["synthetic"] == "faster"


@pytest.mark.slow
@pytest.mark.parametrize("source", ["records", "files"])
def test_reading_alone_and_then_each_stage(source, tmp_path):
    def slow_decode(raw):
        return pause(tf.io.decode_raw(raw, tf.float32), 0.005)

    paths = [str(tmp_path / f"{n}") for n in range(40)]
    for path in paths:
        if source == "files":
            tf.io.write_file(path, bytes(400))
        else:
            with tf.io.TFRecordWriter(path) as writer:
                writer.write(bytes(400))
    if source == "files":
        data = Dataset.from_tensor_slices(paths).map(lambda p: slow_decode(tf.io.read_file(p)))
    else:
        data = tf.data.TFRecordDataset(paths).map(slow_decode)
    result = experiment("read-vs-decode", lambda batch: None, data.batch(4), budget_s=9)
    frame = result.to_frame()
    assert [name[:5] for name in frame.index] == ["basel", "read", "+ map", "+ bat"]
    assert frame.bytes_per_s["read"] == pytest.approx(400 * frame.records_per_s["read"])
    assert frame.records_per_s["read"] > 2 * frame.records_per_s.iloc[2]
    assert frame.records_per_s.iloc[2:].max() <= 210
    assert ")` is the slow part" in str(result)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("join", "words"),
    [
        (Dataset.zip, "`map(slow_decode)` is the slow part"),
        (Dataset.concatenate, "inside the datasets that are joined"),
    ],
)
def test_decoding_before_a_join_is_not_taken_for_reading(join, words):
    def slow_decode(row):
        return pause(row, 0.005)

    rows = Dataset.from_tensor_slices(table(4000)[1])
    pair = rows, rows.map(slow_decode)
    data = join(*pair) if join is Dataset.zip else join(*reversed(pair))
    result = experiment("read-vs-decode", lambda batch: None, data.batch(4), budget_s=12)
    assert words in " ".join(str(result).split())


def test_variants_are_compared_in_examples_and_their_names_stay_text():
    name = "<script>alert(1)</script>"
    values = {name: batches(20, 64), "wrong": Dataset.range(64).batch(4)}
    result = experiment("variants", compiled(step_s=0.02), batches(20), values=values)
    assert verdicts(result) == {"baseline": "baseline", name: "faster", "wrong": "failed"}
    assert "another size" in result.to_frame().note[name]
    assert "<script" not in result._repr_html_()


@pytest.mark.slow
def test_a_turn_stops_when_memory_runs_short(monkeypatch):
    free = {"bytes": 1e10}

    def step(batch):
        free["bytes"] = 0 if len(batch) > 4 else 1e10
        time.sleep(0.15)
        free["bytes"] = 1e10

    monkeypatch.setattr(MachineMeter, "free_bytes", lambda meter: free["bytes"])
    data = Dataset.range(4000)
    result = experiment("variants", step, data.batch(4), values={"large": data.batch(8)})
    assert "about to run out of memory" in result.to_frame().note["large"]
