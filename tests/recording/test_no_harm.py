"""Training goes exactly as it would without the kit."""

import gc
import sys
import threading
import traceback
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from jobs import (
    FEATURES,
    Dataset,
    batches,
    compiled,
    eager_step,
    examples,
    expect,
    fit,
    graph_step,
    loop,
    network,
    recorded,
    slowly,
    spin,
    table,
)

import uplift_nb
from uplift_nb._api import process
from uplift_nb._frameworks import keras_layers
from uplift_nb._frameworks.keras.fit import KerasFit
from uplift_nb._frameworks.tensorflow.tfdata.feeds import Feed
from uplift_nb._frameworks.tensorflow.tfdata.pipelines import RunPipelines
from uplift_nb._recorder.faults import Faults
from uplift_nb._recorder.log import RunLog
from uplift_nb._samplers.host import HostSampler


def random_model():
    layers = [keras.layers.Dense(8), keras.layers.BatchNormalization(), keras.layers.Dropout(0.3)]
    return keras.Sequential([keras.Input((FEATURES,)), *layers, keras.layers.Dense(1)])


def random_data():
    noisy = examples(100).shuffle(50).map(lambda x, y: (x + tf.random.uniform(()), y))
    return noisy.batch(16).prefetch(2)


TRAININGS = {
    "fit": lambda m: fit(compiled(m), random_data(), epochs=2, validation_data=batches(2)),
    "arrays": lambda m: fit(compiled(m), *table(100), epochs=2, shuffle=True),
    "xla, three a call": lambda m: fit(
        compiled(m, jit_compile=True, steps_per_execution=3), random_data(), epochs=2
    ),
    "graph loop": lambda m: loop(graph_step(model=m), random_data(), epochs=2),
    "eager loop": lambda m: loop(eager_step(m), random_data(), epochs=2),
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * ("xla" in n)) for n in TRAININGS]
)
def test_weights_are_bit_identical(name):
    def train():
        keras.utils.set_random_seed(7)
        model = random_model()
        TRAININGS[name](model)
        draws = np.random.random(), float(tf.random.uniform(()))
        return [weight.tobytes() for weight in model.get_weights()], draws

    alone = train()
    with uplift_nb.record() as recorder:
        watched = train()
    assert len(recorder.snapshot().steps) >= 8
    assert watched == alone


def test_no_element_is_consumed_repeated_or_reordered():
    numbers, seen = iter(range(40)), []  # it can be read only once
    data = Dataset.from_generator(lambda: numbers, output_signature=tf.TensorSpec(())).batch(2)
    step = graph_step(0.005)

    def train():
        for batch in data:
            seen.extend(batch.numpy())
            step(tf.ones((2, FEATURES)), batch[:, None])

    recorded(train)
    assert seen == list(range(40))


@pytest.mark.parametrize("error", [ValueError("mine"), KeyboardInterrupt()])
@pytest.mark.parametrize("custom", [False, True])
def test_exception_arrives_unchanged_and_leaves_the_report_so_far(error, custom):
    def fail(batch, logs=None):
        if batch == 15:
            raise error

    data, step = batches(30).map(slowly(0.03)), graph_step()
    with pytest.raises(type(error)) as caught, uplift_nb.record():
        if custom:
            for number, batch in enumerate(data):
                fail(number)
                step(*batch)
        fit(compiled(), data, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_begin=fail)])
    assert caught.value is error
    assert error.__context__ is None
    files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
    error.__traceback__ = None
    ours = [name for name in files if name.startswith(uplift_nb.__path__[0])]
    assert not ours or sys.version_info < (3, 11)
    assert len(uplift_nb.current().steps) == 15
    expect(uplift_nb.diagnose(), "input", "map")
    assert f"cut short by {type(error).__name__}" in repr(uplift_nb.diagnose())


def test_error_in_the_pipeline_is_tensorflows_own():
    data = batches(5).map(lambda x, y: (tf.debugging.check_numerics(x / 0, "bad row"), y))
    with pytest.raises(tf.errors.InvalidArgumentError, match="bad row"), uplift_nb.record():
        fit(compiled(), data)


def test_callbacks_see_the_same_calls():
    def calls():
        seen = []

        class Spy(keras.callbacks.Callback):
            def __getattribute__(self, name):
                seen.extend([name] * name.startswith("on_"))
                return super().__getattribute__(name)

        fit(compiled(), batches(3), validation_data=batches(1), epochs=2, callbacks=[Spy()])
        return seen

    alone = calls()
    with uplift_nb.record():
        assert calls() == alone


def attributes():
    """Everything that TensorFlow's and Keras's modules and classes hold that can be called."""
    modules = [
        m for name, m in list(sys.modules.items()) if name.startswith(("tensorflow", "keras"))
    ]
    spaces = [object.__getattribute__(module, "__dict__") for module in modules]
    spaces += [
        vars(v)
        for space in spaces
        for v in list(space.values())
        if type(v) is not type(sys) and issubclass(type(v), type)
    ]
    return {
        id(value): value for space in spaces for value in space.values() if type(value) is type(fit)
    }


def test_leaving_removes_every_patch():
    def ours():
        home = uplift_nb.__path__[0]
        return [f for f in attributes().values() if f.__code__.co_filename.startswith(home)]

    finders = sys.meta_path[:]
    with uplift_nb.record():
        with uplift_nb.record():
            loop(eager_step(network()), batches(3))
        assert ours()
    assert not ours()
    assert sys.meta_path == finders


def test_a_pipeline_that_holds_the_gil_changes_no_setting_of_the_interpreter():
    def work(x):
        spin(0.01)
        return x

    data = batches(30).map(lambda x, y: (tf.numpy_function(work, [x], "float32"), y)).prefetch(1)
    step, seen, usual = graph_step(), set(), sys.getswitchinterval()

    def train():
        for x, y in data:
            step(x, y)
            seen.add(sys.getswitchinterval())

    [run] = recorded(train)._runs
    assert seen == {usual}
    assert run.gil_wait_s > 1e-3 and run.interference_s == 0


def test_what_a_loop_deletes_is_freed_at_once():
    def train(step):
        big = np.ones(8)
        gone = weakref.ref(big)
        for x, y in batches(4):
            step(x, y)
        del big
        assert gone() is None

    for step in (eager_step(network()), graph_step()):
        recorded(train, step)


@pytest.mark.parametrize("make_step", [None, eager_step, lambda m: tf.function(eager_step(m))])
def test_the_model_can_be_freed_and_so_can_all_data_but_the_latest(make_step):
    model, first, latest = compiled(), batches(12), batches(3)
    references = [weakref.ref(thing) for thing in (model, first, latest)]
    with uplift_nb.record():
        for data in (first, latest):
            with uplift_nb.record():
                loop(make_step(model), data) if make_step else fit(model, data)
        del model, first, latest, data
        gc.collect()
        gc.collect()
        assert [reference() is None for reference in references] == [True, True, False]


@pytest.mark.parametrize(
    ("owner", "name", "probe"),
    [
        (RunLog, "append", "step timing"),
        (KerasFit, "begin", "step timing"),
        (KerasFit, "finish", "step timing"),
        (RunPipelines, "attach", "stage timing"),
        (RunPipelines, "poll", "stage timing"),
        (HostSampler, "__call__", "host sampling"),
    ],
)
def test_a_fault_of_ours_turns_its_probe_off_and_says_so_once(
    owner, name, probe, monkeypatch, capsys
):
    monkeypatch.setattr(owner, name, lambda *_: 1 / 0)
    with uplift_nb.record() as recorder:
        history = fit(compiled(step_s=0.01), batches(15), epochs=2)
    assert len(history.history["loss"]) == 2
    said = [line for line in capsys.readouterr().err.splitlines() if "uplift_nb" in line]
    assert len(said) == 1
    assert said[0].startswith(f"uplift_nb: {probe} turned off")
    report = uplift_nb.diagnose(recorder.snapshot()).to_dict()
    if name == "finish":  # by then all was measured
        assert report["steps"]["count"] == 29
    else:
        assert probe in report["unavailable"]
        assert ("Step timing was turned off" in report["summary"]) == (probe == "step timing")


def test_a_run_is_not_healthy_while_a_probe_that_would_show_waste_is_off(monkeypatch):
    monkeypatch.setattr(keras_layers, "read_layers", lambda *_: (1 / 0 for _ in "x"))
    with uplift_nb.record() as recorder:
        fit(compiled(step_s=0.02), batches(15))
        reports = [uplift_nb.diagnose(recorder.snapshot())]
        with uplift_nb.record() as later:
            loop(graph_step(step_s=0.02), batches(15))
            reports.append(uplift_nb.diagnose(later.snapshot()))  # while its run is open
    for report in reports:
        expect(report, "unknown", says=["Reading the step was turned off"])


def test_a_poll_that_outlasts_its_run_ends_without_a_fault(monkeypatch):
    """Freeing an iterator can keep the polling thread for longer than closing waits for it."""
    iterators, pipelines, read = [iter(batches(3))], RunPipelines(None), Feed.model
    next(iterators[0])
    pipelines.attach(Feed(iterators[0], Faults()), 1, in_graph=False)

    def read_while_the_run_closes(feed):
        model = read(feed)
        iterators.clear()
        pipelines.close()
        return model

    monkeypatch.setattr(Feed, "model", read_while_the_run_closes)
    pipelines.poll()
    assert pipelines.stages(1)[-1].elements >= 1


def test_a_stack_sample_keeps_no_locals_of_a_call_that_has_returned():
    from uplift_nb._core import source

    def step():
        batch = np.zeros(4)
        batches.append(weakref.ref(batch))
        ready.set()
        done.wait()

    ready, done, batches = threading.Event(), threading.Event(), []
    thread = threading.Thread(target=step)
    thread.start()
    ready.wait()
    stacks = list(source.read_other_stacks())
    done.set()
    thread.join()
    assert step.__code__ in [frame.f_code for stack in stacks for frame in stack]
    assert batches[0]() is None


def test_a_thread_that_runs_none_of_the_users_code_is_not_sampled():
    from uplift_nb._core import source

    done = threading.Event()
    threading.Thread(target=done.wait).start()
    try:
        sampled = list(source.read_other_stacks())
        everything = list(source.read_other_stacks(through=bool))
    finally:
        done.set()
    assert all(any(source.is_user_file(f.f_code.co_filename) for f in each) for each in sampled)
    assert len(everything) > len(sampled)


def test_a_step_inside_another_function_is_found_without_a_search_of_the_heap(monkeypatch):
    for name in ("get_referrers", "get_objects"):
        monkeypatch.setattr(gc, name, lambda *_: pytest.fail("training would wait for that"))
    learn = eager_step(network())
    with uplift_nb.record():
        loop(learn, batches(4))
    assert [call.function() for call in process.session.last_job.calls] == [learn]


def test_no_collection_starts_while_another_threads_frames_are_being_read():
    """Up to Python 3.11, its finalisers could let that thread free the frame."""
    from uplift_nb._core import source

    def descend(depth):
        return descend(depth - 1) if depth else (ready.set(), done.wait())

    def note(phase, details):
        callers.append(sys._getframe(1).f_code.co_name)

    ready, done, callers = threading.Event(), threading.Event(), []
    thread = threading.Thread(target=lambda: descend(800))
    thread.start()
    ready.wait()
    gc.callbacks.append(note)
    try:
        stack = source.read_stack(thread.ident)
    finally:
        gc.callbacks.remove(note)
        done.set()
    assert len(stack) > 800
    # Python 3.10 has made the frames' objects already, so no collection is due.
    expected = {"_avoid_collection"} if sys.version_info >= (3, 11) else set()
    assert sys.version_info >= (3, 12) or expected <= set(callers) <= {"_avoid_collection"}
