"""Hooks come off while steps repeat themselves, and the record stays the same."""

import sys
import threading
from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf
from jobs import batches, compiled, examples, fit, graph_step, loop, recorded, slowly, table
from tensorflow.python.data.ops.iterator_ops import OwnedIterator
from tensorflow.python.data.ops.optional_ops import _OptionalImpl
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction
from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function

import uplift_nb
from uplift_nb._recorder import resting

KIT = uplift_nb.__path__[0]
METHODS = {
    "call": (Function, "_call"),
    "graph": (ConcreteFunction, "_call_flat"),
    "begin": (keras.callbacks.CallbackList, "on_train_batch_begin"),
    "end": (keras.callbacks.CallbackList, "on_train_batch_end"),
    "next": (OwnedIterator, "_next_internal"),
    "optional": (OwnedIterator, "get_next_as_optional"),
    "value": (_OptionalImpl, "get_value"),
}


def lifted():
    """The full hooks that are off, whether or not light ones stand in for them."""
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
    assert seen[50] == seen[110] == set(METHODS) - {"next"} and not seen[60]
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
    assert seen[39] == seen[79] == {"call", "graph", "next"}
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


def test_a_python_argument_that_changes_under_a_light_hook_is_seen_to_retrace():
    learn, seen = graph_step(), []
    step = tf.function(lambda x, y, scale: learn(x * scale, y))

    def train():
        for number, (x, y) in enumerate(spied(batches(60), seen)):
            step(x, y, 1.0 + (number >= 50))

    (run,) = recorded(train)._runs
    assert "call" in seen[50] and run.step_count == 60
    assert [event.cause for event in run.compiles] == ["first", "value"]
    assert run.compiles[1].trace_s > 0


@pytest.mark.parametrize(
    "trains", [lambda data: fit(compiled(), data), partial(loop, graph_step())]
)
def test_an_error_under_a_light_hook_has_no_frame_of_ours(trains):
    def rows():
        yield from (table(16) for _ in range(60))
        raise ValueError("a broken file")

    signature = tf.TensorSpec((16, 8)), tf.TensorSpec((16, 1))
    data = tf.data.Dataset.from_generator(rows, output_signature=signature)
    with uplift_nb.record() as recorder, pytest.raises(tf.errors.OpError) as caught:
        trains(data)
    assert len(recorder.snapshot().steps) == 60
    if sys.version_info >= (3, 11):
        assert not any(str(entry.path).startswith(KIT) for entry in caught.traceback)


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
        assert "graph" in before and not lifted()
    assert lifted() == set(METHODS)
