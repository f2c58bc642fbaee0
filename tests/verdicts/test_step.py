"""Real jobs whose step is at fault. The expected verdicts are model-labelled."""

from dataclasses import replace

import keras
import numpy as np
import pytest
import tensorflow as tf
from jobs import (
    Dataset,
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
)
from made_up import Clockwork

import uplift_nb
from uplift_nb._core.measurements import Work
from uplift_nb._core.observations import StepPart
from uplift_nb._core.source import Source


def sentences(lengths, size=8):
    def padded():
        for length in lengths:
            yield np.ones((size, length, 4), np.float32), np.ones((size, 1), np.float32)

    specs = tf.TensorSpec((size, None, 4)), tf.TensorSpec((size, 1))
    return Dataset.from_generator(padded, output_signature=specs)


def reader():
    layers = [keras.layers.Dense(8), keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(1)]
    return keras.Sequential([keras.Input((None, 4)), *layers])


@pytest.mark.replayed
def test_each_length_traces_a_custom_step_again():
    report = diagnosed(loop, graph_step(model=reader()), sentences(range(5, 21)))
    expect(
        report,
        "retracing",
        None,
        "eager_step.<locals>.learn",
        says=["`x` changed", "reduce_retracing"],
    )


@pytest.mark.replayed
def test_each_length_makes_xla_compile_fit_again():
    report = diagnosed(fit, compiled(reader(), jit_compile=True), sentences(range(5, 23)))
    expect(report, "retracing", says=["XLA", "bucket_by_sequence_length"])


@pytest.mark.replayed
def test_each_length_makes_xla_compile_a_relaxed_custom_step_again():
    specs = [tf.TensorSpec((8, None, 4)), tf.TensorSpec((8, 1))]
    step = graph_step(model=reader(), jit_compile=True, input_signature=specs)
    report = diagnosed(loop, step, sentences(range(5, 21)))
    expect(
        report,
        "retracing",
        None,
        "eager_step.<locals>.learn",
        says=["`x` changed shape from (8, 19, 4)"],
    )


@pytest.mark.parametrize(("model_s", "cause"), [(0, "eager"), (0.15, "compute")])
def test_an_eager_update_after_compiled_gradients(model_s, cause):
    model, optimizer = network(model_s), keras.optimizers.Adam()

    @tf.function
    def differentiate(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x) - y))
        return tape.gradient(loss, model.trainable_variables)

    def learn(x, y):
        optimizer.apply(differentiate(x, y), model.trainable_variables)

    assert diagnosed(loop, learn, batches(14)).cause == cause


def test_a_teacher_that_is_called_op_by_op_beside_a_compiled_step():
    layers = [keras.layers.Dense(1) for _ in range(12)]
    teacher, learn = keras.Sequential(layers), graph_step()

    def distil(x, y):
        learn(x, teacher(x))

    top = expect(diagnosed(loop, distil, batches(20)), "eager", None, distil)
    assert top.line == distil.__code__.co_firstlineno + 1 and "tf.function(model)" in top.fix


def test_step_counter_passed_as_a_python_int():
    learn = eager_step(network())

    @tf.function
    def annealed(x, y, number):
        return learn(x * 0.99**number, y)

    def train():
        for number, (x, y) in enumerate(batches(14)):
            annealed(x, y, number)

    says = ["`number`, a Python int, changed its value", "tf.convert_to_tensor(number)"]
    expect(diagnosed(train), "retracing", None, annealed, says=says)


@pytest.mark.replayed
def test_tf_function_made_anew_in_the_loop():
    learn = eager_step(network())
    report = diagnosed(loop, lambda x, y: tf.function(learn)(x, y), batches(14))
    expect(report, "retracing", None, "eager_step.<locals>.learn", says=["outside the loop"])


@pytest.mark.replayed
def test_helper_between_steps_that_retraces_outranks_the_host_time_it_causes():
    model = network()
    step = graph_step(model=model)

    @tf.function
    def accuracy(x, threshold):
        return tf.reduce_mean(tf.cast(model(x) > threshold, tf.float32))

    def train():
        for number, (x, y) in enumerate(batches(30)):
            step(x, y)
            accuracy(x, number / 30)

    expect(diagnosed(train), "retracing", None, accuracy, says=["threshold"])


def test_custom_step_without_tf_function():
    report = diagnosed(loop, eager_step(network()), batches(40))
    expect(report, "eager", None, "eager_step.<locals>.learn", says=["@tf.function", "def learn"])


@pytest.mark.replayed
def test_tape_written_straight_into_the_loop():
    model, optimizer = network(), keras.optimizers.Adam()

    def train():
        for x, y in batches(40):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(model(x) - y))
            gradients = tape.gradient(loss, model.trainable_variables)
            optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))

    expect(diagnosed(train), "eager", None, train, says=["function of their own"])


@pytest.mark.replayed
def test_forgotten_run_functions_eagerly():
    tf.config.run_functions_eagerly(True)
    try:
        report = diagnosed(fit, compiled(), batches(30))
    finally:
        tf.config.run_functions_eagerly(False)
    expect(report, "eager", says=["run_functions_eagerly"])


@pytest.mark.replayed
def test_batches_of_two_in_fit():
    report = diagnosed(fit, compiled(), examples(2000).batch(2))
    expect(report, "small_batch", says=["Change `batch(2)`", "changes learning"])


@pytest.mark.replayed
def test_single_examples_in_a_custom_loop():
    expect(diagnosed(loop, graph_step(), examples(1500).batch(1)), "small_batch")


def test_tiny_batches_are_found_when_the_median_step_is_longer_than_the_mean():
    run = Clockwork().train(0.0, np.tile([0.0022, 0.0022, 0.001], 200), examples=4).run()
    report = uplift_nb.diagnose(uplift_nb.Recording([replace(run, work=Work(1e4, 0, 0, 30, 500))]))
    expect(report, "small_batch", says=["about 100% of a step"])


def test_numeric_checks_that_were_left_on():
    tf.debugging.enable_check_numerics()
    try:
        report = diagnosed(loop, graph_step(), batches(15))
    finally:
        tf.debugging.disable_check_numerics()
    [finding] = [finding for finding in report.findings if finding.id == "debug-mode"]
    assert "enable_check_numerics" in finding.summary


@pytest.mark.parametrize(
    ("pause_s", "python_s", "says"),
    [(0.0, 0.004, "up to 1.7x"), (0.5, 0.005, "from 1.5x to 3.0x"), (0.0, 0.008, "at least 2.8x")],
)
def test_the_gain_from_python_in_a_step_allows_for_what_was_not_timed(pause_s, python_s, says):
    run = Clockwork().train(0.0, [*[0.01] * 50, 0.01 + pause_s, *[0.01] * 50]).run()
    part = StepPart("python", Source("score", "train.py", 3), wall_s=python_s, cpu_s=python_s)
    assert says in str(uplift_nb.diagnose(uplift_nb.Recording([replace(run, step_parts=(part,))])))


@pytest.mark.parametrize(
    ("python_s", "causes"), [(0.0005, ["small_batch", "host"]), (0.0015, ["host"])]
)
def test_python_in_a_step_hides_a_tiny_batch_only_if_it_takes_most_of_the_time(python_s, causes):
    run = Clockwork().train(0.0, [0.002] * 500, examples=8).run()
    part = StepPart("python", Source("log", "train.py", 3), wall_s=python_s, cpu_s=python_s)
    run = replace(run, step_parts=(part,), work=Work(1e3, 0, 1e3, 50, 100))
    findings = uplift_nb.diagnose(uplift_nb.Recording([run])).findings
    assert [finding.cause for finding in findings] == causes
