"""Hooks come off while steps repeat themselves, and the record stays the same."""

import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
from jobs import batches, compiled, examples, fit, graph_step, loop, recorded, slowly, table
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction
from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function

import uplift_nb
from uplift_nb._recorder import resting

METHODS = {
    "call": (Function, "_call"),
    "graph": (ConcreteFunction, "_call_flat"),
    "begin": (keras.callbacks.CallbackList, "on_train_batch_begin"),
}


def lifted():
    return {
        key for key, (kind, name) in METHODS.items() if vars(kind)[name] not in resting.wrappers
    }


def spied(dataset, seen):
    """Notes the hooks that are off as each batch is made, which is during its fetch."""

    def look():
        seen.append(lifted())
        return np.float32(0)

    def mapped(x, y):
        return x + tf.reshape(tf.numpy_function(look, [], tf.float32), ()), y

    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False
    return dataset.map(mapped).with_options(options)


def test_a_steady_fit_passes_fewer_hooks_and_loses_no_step_or_wait():
    seen = []
    data = spied(examples(16 * 59 + 4).batch(16).map(slowly(0.003)), seen)
    recording = recorded(fit, compiled(), data, epochs=2)
    if recording._runs[0].fetch_times is None:
        pytest.skip("this Keras fetches inside its graph")
    steps = recording.steps
    assert seen[50] == seen[110] == set(METHODS) and not seen[60]
    assert list(steps.examples) == ([16] * 59 + [4]) * 2
    assert list(steps.epoch) == [0] * 60 + [1] * 60
    assert steps.input_wait_s.min() >= 0.002 and steps.compute_s.min() > 0


def test_a_steady_loop_still_tells_training_from_validation():
    seen, model = [], compiled()
    learn, infer = graph_step(model=model), tf.function(lambda x, y: model(x))
    training, held_out = spied(batches(40), seen), batches(5)

    def train():
        for _ in range(2):
            loop(learn, training)
            loop(infer, held_out)

    (run,) = recorded(train)._runs
    assert seen[35] == seen[75] == {"graph"}
    assert (run.step_count, run.validation_steps) == (80, 10)


@pytest.mark.parametrize("xla", [False, True])
def test_a_shape_that_comes_after_many_equal_ones_is_seen_to_compile(xla):
    sizes = [16] * 40 + [8] * 40 + [4]
    signature = tf.TensorSpec((None, 8)), tf.TensorSpec((None, 1))
    data = tf.data.Dataset.from_generator(lambda: map(table, sizes), output_signature=signature)
    data = data.apply(tf.data.experimental.assert_cardinality(len(sizes)))
    step = graph_step(jit_compile=xla, reduce_retracing=xla)
    (run,) = recorded(loop, step, data)._runs
    assert [event.cause for event in run.compiles] == ["first", "shape", "shape"]
    if xla:
        (run,) = recorded(fit, compiled(jit_compile=True), data)._runs
        assert [event.cause for event in run.compiles] == ["first", "shape", "shape"]


def test_no_hook_rests_while_another_thread_trains():
    seen, other = [], threading.Thread(target=loop, args=(graph_step(), batches(6)))
    with uplift_nb.record():
        other.start()
        other.join()  # its loop stays open
        fit(compiled(), spied(batches(40), seen))
    assert len(seen) >= 40 and not any(seen)


def test_an_error_leaves_no_hook_off_and_the_end_leaves_none_on():
    learn = graph_step()
    with uplift_nb.record():
        with pytest.raises(ZeroDivisionError), uplift_nb.record():
            for number, (x, y) in enumerate(batches(40)):
                learn(x / (1 / (35 - number)), y)
                before = lifted()
        assert before == {"graph"} and not lifted()
    assert lifted() == set(METHODS)
