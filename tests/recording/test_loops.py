"""What is recorded of loops that people write themselves."""

import io
import itertools
import threading
import time

import numpy as np
import pytest
import tensorflow as tf
from jobs import (
    batches,
    compiled,
    diagnosed,
    eager_step,
    expect,
    figures,
    graph_step,
    loop,
    network,
    pause,
    recorded,
    slowly,
    table,
)
from tqdm import tqdm

import uplift_nb


def by_next(data):
    iterator = iter(data)
    return (next(iterator) for _ in range(12))


def by_optional(data):
    iterator = iter(data)
    return (iterator.get_next_as_optional().get_value() for _ in range(12))


WAYS = {
    "for": lambda data: data,
    "enumerate": lambda data: (batch for _, batch in enumerate(data)),
    "next": by_next,
    "optional": by_optional,
    "tqdm": lambda data: tqdm(data, file=io.StringIO()),
    "numpy": lambda data: data.as_numpy_iterator(),
    "islice": lambda data: itertools.islice(data.repeat(), 12),
    "zip": lambda data: (first for first, _ in zip(data, batches(12), strict=False)),
}


@pytest.mark.parametrize("way", WAYS)
def test_any_way_to_iterate(way):
    data = batches(12).map(slowly(0.03))
    steps = recorded(loop, graph_step(), WAYS[way](data)).steps
    assert steps.examples.tolist() == [16] * 12
    assert steps.input_wait_s[6:].sum() > 0.5 * steps.duration_s[6:].sum()


def test_eager_step():
    steps = recorded(loop, eager_step(network(0.02)), batches(8), epochs=2).steps
    assert steps.epoch.tolist() == [0] * 8 + [1] * 8
    assert (steps.compute_s >= 0.02).all()


def test_step_that_fetches_inside_its_graph():
    learn, iterator = eager_step(network()), iter(batches(20).map(slowly(0.03)))
    step = tf.function(lambda source: learn(*next(source)))
    result = figures(lambda: [step(iterator) for _ in range(20)])
    assert result["count"] == 19
    assert result["input_wait_fraction"] > 0.5


def test_work_that_runs_beside_a_fetch_in_the_graph_is_no_wait():
    learn, iterator = eager_step(network()), iter(batches(20).map(slowly(0.1)).prefetch(1))

    @tf.function
    def step(source):
        x, y = next(source)
        return learn(x + pause(tf.constant(0.0), 0.06), y)

    result = figures(lambda: [step(iterator) for _ in range(20)])
    assert result["input_wait_fraction"] < 0.5


def test_two_models_trained_on_each_batch_make_one_step():
    critic, artist = graph_step(0.004), graph_step(0.004)
    steps = recorded(loop, lambda x, y: (critic(x, y), artist(x, y)), batches(12)).steps
    assert len(steps) == 12
    assert (steps.compute_s >= 0.008).all()


def test_train_on_batch():
    steps = recorded(loop, compiled().train_on_batch, batches(12)).steps
    assert steps.examples.tolist() == [16] * 12


@pytest.mark.slow
def test_keras_own_code_in_train_on_batch_is_no_fault_of_the_loop():
    report = diagnosed(loop, compiled().train_on_batch, [table(8)] * 1000)
    assert not {"slow-host-code", "eager-step"} & {finding.id for finding in report.findings}


@pytest.mark.parametrize("by_keras", [True, False])
def test_the_batch_size_of_a_loop_over_arrays(by_keras):
    step, (x, y) = compiled().train_on_batch if by_keras else graph_step(), table(16 * 80 + 5)
    slices = [(x[i : i + 16], y[i : i + 16]) for i in range(0, len(x), 16)]
    assert recorded(loop, step, slices).steps.examples.tolist() == [16] * 80 + [5]


def test_a_single_example_gives_no_batch_size():
    weights = tf.Variable(tf.ones(8))
    step = tf.function(lambda x, y: weights.assign_sub(0.1 * x * y))
    pairs = [(np.ones(8, "float32"), np.float32(1))] * 12
    with uplift_nb.record() as recorder:
        for pair in pairs:
            with uplift_nb.step():
                step(*pair)
    assert recorder.snapshot().steps.examples.isna().tolist() == [True] * 12


def test_copying_weights_to_a_target_network_is_no_input():
    model, target, (x, y) = compiled(), compiled(), table(16)

    def blend(weights):
        time.sleep(0.02)
        return weights

    def job():
        for _ in range(30):
            model.train_on_batch(x, y)
            target.set_weights(blend(model.get_weights()))

    expect(diagnosed(job), "host", None, blend.__qualname__)


@pytest.mark.parametrize("feeds_step", [True, False])
def test_a_model_whose_output_the_step_takes_is_part_of_the_step(feeds_step):
    model, teacher, (x, y) = compiled(), compiled(step_s=0.02), table(16)

    def distil():
        for _ in range(12):
            targets = teacher.predict_on_batch(x)
            model.train_on_batch(x, targets)

    def monitor():
        for _ in range(12):
            teacher.predict_on_batch(x)
            model.train_on_batch(x, y)

    steps = recorded(distil if feeds_step else monitor).steps
    assert len(steps) == 12
    assert (steps.compute_s.median() >= 0.02) == feeds_step


@pytest.mark.parametrize(("rows", "validation_steps"), [(8, 9), (1, 0)])
def test_a_model_that_is_called_on_arrays_validates_unless_it_acts_on_one(rows, validation_steps):
    model = network()
    step, check, (x, _) = graph_step(model=model), tf.function(model), table(rows)

    def train():
        for _ in range(3):
            loop(step, batches(10))
            for _ in range(3):
                check(x)

    result = uplift_nb.diagnose(recorded(train)).to_dict()
    assert result["validation_steps"] == validation_steps


def test_a_validation_on_arrays_that_is_traced_for_each_size_is_retracing():
    model = network()
    step, check = graph_step(model=model), tf.function(lambda x: model(x))

    def train():
        for epoch in range(3):
            loop(step, batches(10))
            for rows in range(4):
                check(table(2 + 4 * epoch + rows)[0])

    [run] = recorded(train)._runs
    assert [event.cause for event in run.validation.compiles] == ["first", *["shape"] * 11]


def test_a_compiled_model_under_a_tape_is_no_validation():
    model, (x, _) = network(), table(8)
    forward, sums = tf.function(model), {}

    def differentiate():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(forward(x))
        sums["all"] = tape.gradient(loss, model.trainable_weights)

    def train():
        for _ in range(12):
            differentiate()
            for weight, gradient in zip(model.trainable_weights, sums["all"], strict=True):
                weight.assign_sub(0 * gradient)

    [run] = recorded(train)._runs
    assert run.validation_steps == 0


def test_validation_loop_is_kept_apart():
    model = network()
    step, check = graph_step(model=model), tf.function(lambda x, y: model(x) - y)
    training, validation = batches(10), batches(3).map(slowly(0.1))

    def train():
        for _ in range(3):
            loop(step, training)
            for x, y in validation:
                check(x, y)

    recording = recorded(train)
    assert recording.steps.groupby(["run", "epoch"]).size().tolist() == [10, 10, 10]
    result = uplift_nb.diagnose(recording).to_dict()
    assert result["validation_steps"] == 9
    assert result["steps"]["total_s"] < result["validation_s"]


@pytest.mark.parametrize(
    "look",
    [
        lambda data, model: [x.shape for x, _ in data],
        lambda data, model: sum(float(tf.reduce_mean(x)) for x, _ in data),
        lambda data, model: [model(x) for x, _ in data],
        lambda data, model: loop(tf.function(lambda x, y: model(x)), data),
        lambda data, model: model.set_weights(model.get_weights()),
    ],
)
def test_looking_at_data_is_no_training(look):
    recording = recorded(look, batches(20), network())
    assert recording.steps.empty
    expect(uplift_nb.diagnose(recording), "unknown")


@pytest.mark.slow
def test_pause_to_close_an_iterator_is_no_fault_of_the_loop():
    unused = batches(1).map(slowly(0.6))  # still loading when the loop leaves
    data, step = batches(20).concatenate(unused).prefetch(2), graph_step(0.02)

    def train():
        for _ in range(3):
            for x, y in itertools.islice(data, 20):
                step(x, y)

    recording = recorded(train)
    report = uplift_nb.diagnose(recording)
    expect(report, "compute")
    assert not report.findings  # two pauses may be bad luck
    assert report.to_dict()["closing_s"] > 0.6
    assert recording.steps.duration_s[19] > 0.3


def test_a_prediction_before_the_first_step_leaves_nothing_behind():
    model, (x, y) = compiled(), table(16)

    def train():
        model.predict(x, verbose=0)
        for _ in range(12):
            model.train_on_batch(x, y)

    assert len(recorded(train).steps) == 12


def test_marked_steps_of_a_loop_without_tensorflow():
    def save_plot():
        time.sleep(0.03)

    def train():
        for _ in range(30):
            with uplift_nb.step(examples=np.int64(5)):
                time.sleep(0.01)
            save_plot()

    recording = recorded(train)
    assert recording.steps.examples.tolist() == [5] * 30
    assert recording.steps.input_wait_s.isna().all()
    expect(uplift_nb.diagnose(recording), "host", None, save_plot)


def test_marks_in_a_loop_that_is_seen_anyway_count_nothing_twice():
    step = graph_step()

    def marked(x, y):
        with uplift_nb.step(), uplift_nb.step():
            step(x, y)

    assert recorded(loop, marked, batches(12)).steps.examples.tolist() == [16] * 12


def test_marked_step_on_a_dataset_has_an_input_wait():
    def marked(x, y):
        with uplift_nb.step():
            time.sleep(0.005)

    expect(diagnosed(loop, marked, batches(20).map(slowly(0.04))), "input", "map")


def test_training_on_another_thread():
    thread = threading.Thread(target=loop, args=(graph_step(), batches(12)))
    assert len(recorded(lambda: (thread.start(), thread.join())).steps) == 12


def test_snapshot_during_training_never_changes():
    step, early = graph_step(), None
    with uplift_nb.record() as recorder:
        for number, (x, y) in enumerate(batches(12)):
            if number == 5:
                early = recorder.snapshot()
            step(x, y)
    early.steps["examples"] = 0
    assert early.steps.examples.tolist() == [16] * 5
    assert len(recorder.snapshot().steps) == len(uplift_nb.current().steps) == 12


@pytest.mark.parametrize("method", ["assign", "assign_add", "assign_sub"])
def test_a_loop_that_updates_plain_variables_by_hand(method):
    weight = tf.Variable(1.0)

    def train():
        for x, _ in batches(6):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(weight * x)
            getattr(weight, method)(tape.gradient(loss, weight))

    assert recorded(train).steps.examples.tolist() == [16] * 6
