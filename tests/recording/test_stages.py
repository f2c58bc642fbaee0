"""Stages as the user wrote them, whatever TensorFlow made of them."""

import inspect

import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from jobs import (
    AUTOTUNE,
    batches,
    diagnosed,
    examples,
    expect,
    graph_step,
    loop,
    recorded,
    slowly,
    without_autotuning,
)

from uplift_nb._core.privacy import anonymise


@pytest.fixture(scope="module")
def step():
    return graph_step(0.01, reduce_retracing=True)


def double(x, y):
    return x * 2, y


def test_each_stage_has_its_line_and_injected_ones_are_not_shown(step):
    def train():
        data = examples(320)
        data = data.shuffle(64)
        data = data.map(double)
        loop(step, data.batch(16))

    stages = recorded(train).stages
    first = inspect.getsourcelines(train)[1]
    assert stages.stage.tolist() == ["from_tensor_slices", "shuffle", "map", "batch"]
    assert stages.line[1:].tolist() == [first + 2, double.__code__.co_firstlineno, first + 4]
    assert set(stages.file[1:]) == {anonymise(__file__)}
    assert stages.function[2] == "double"


def test_fused_stages_share_one_labelled_figure(step):
    stages = recorded(loop, step, examples(160).map(slowly(0.004)).batch(8)).stages
    mapped, batched = stages.iloc[1], stages.iloc[2]
    assert mapped.fused == batched.fused == "map(lambda: pause) + batch(8)"
    assert mapped.per_batch_s == batched.per_batch_s >= 8 * 0.004 * 0.9


def test_own_time_leaves_out_the_wait_for_earlier_stages(step):
    data = batches(25).map(slowly(0.03)).prefetch(1).map(double).prefetch(1)
    stages = recorded(loop, step, data).stages
    assert stages.per_element_s[2] == pytest.approx(0.035, abs=0.012)
    assert stages.share[2] > 0.8
    assert stages.share.sum() == pytest.approx(1)


def test_parallelism_and_a_full_buffer(step):
    data = batches(60).map(slowly(0.001), num_parallel_calls=3).prefetch(4)
    stages = recorded(loop, step, data).stages
    assert stages.parallelism[2] == 3
    assert stages.buffer_fill[3] > 0.6


def test_starved_buffer(step):
    stages = recorded(loop, step, batches(30).map(slowly(0.05)).prefetch(4)).stages
    assert stages.buffer_fill[3] < 0.4


def test_without_timings_stages_are_listed_with_the_reason_and_options_stay(step):
    data = without_autotuning(batches(12).map(double))
    recording = recorded(loop, step, data)
    assert recording.stages.stage.tolist() == ["from_tensor_slices", "batch", "map"]
    assert recording.stages.per_element_s.isna().all()
    assert "autotuning off" in repr(recording)
    assert data.options().autotune.enabled is False


FILLERS = {
    "map": lambda data: data.map(double),
    "parallel map": lambda data: data.map(double, num_parallel_calls=AUTOTUNE),
    "no-op map": lambda data: data.map(lambda x, y: (x, y)),
    "filter": lambda data: data.filter(lambda x, y: y[0] >= 0),
    "shuffle": lambda data: data.shuffle(4),
    "repeat": lambda data: data.repeat(),
    "no-op repeat": lambda data: data.repeat(1),
    "take": lambda data: data.take(1000),
    "no-op skip": lambda data: data.skip(0),
    "prefetch": lambda data: data.prefetch(2),
    "cache": lambda data: data.cache(),
}
chains = st.lists(st.sampled_from(list(FILLERS)), max_size=3)


@settings(max_examples=15)
@given(chains, chains)
@pytest.mark.slow
def test_the_slow_stage_gets_its_time_in_any_chain(step, before, after):
    data = examples(2000)
    for name in before:
        data = FILLERS[name](data)
    data = data.map(slowly(0.005))
    for name in after:
        data = FILLERS[name](data)
    stages = recorded(loop, step, data.batch(4).take(25)).stages
    methods = [name.split()[-1] for name in [*before, "map", *after]]
    assert stages.stage.tolist() == ["from_tensor_slices", *methods, "batch", "take"]
    assert stages.share[len(before) + 1] > 0.6


def test_stages_that_are_given_no_function_of_the_users_are_named_as_written(step, tmp_path):
    (tmp_path / "lengths").write_text("1\n2\n" * 48)
    data = tf.data.Dataset.from_tensors(str(tmp_path / "lengths"))
    data = data.interleave(tf.data.TextLineDataset).map(lambda _: (tf.ones(8), tf.ones(1)))
    data = data.bucket_by_sequence_length(lambda x, y: tf.size(x), [4], [8, 8])
    labels = [stage.label for stage in recorded(loop, step, data)._runs[0].stages]
    assert labels[1] == "interleave(TextLineDataset)"
    assert labels[3] == "bucket_by_sequence_length(lambda)"


def test_no_cache_is_advised_after_a_helper_that_never_ends(step, tmp_path):
    (tmp_path / "rows.csv").write_text("x\n" + "1.0\n" * 50)

    def train():
        rows = tf.data.experimental.make_csv_dataset(str(tmp_path / "rows.csv"), 4)
        data = rows.map(lambda _: (tf.ones((4, 8)), tf.ones((4, 1)))).map(slowly(0.05))
        loop(step, data.take(15))

    assert "cache" not in expect(diagnosed(train), "input", "map").fix
