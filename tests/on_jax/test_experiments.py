"""Experiments for Keras on JAX, with no TensorFlow."""

import sys
import weakref

import keras
import pytest
from jax_jobs import (
    Loader,
    assert_same,
    compiled,
    diagnosed,
    heavy,
    overlaps,
    recorded,
    state_of,
    table,
)

import uplift_nb


def run(name, *arguments, **options):
    return uplift_nb.experiment(name, *arguments, **{"budget_s": 12, **options}).to_frame()


@pytest.mark.slow
def test_synthetic_input_confirms_a_slow_loader_and_workers_cure_it():
    model = compiled()
    assert diagnosed(model, Loader(25, 0.03)).cause == "input"
    assert run("synthetic-input").verdict["synthetic"] == "faster"
    assert uplift_nb.diagnose().findings[0].outcome == "confirmed"
    assert run("parallelism", values=[4]).verdict["workers 4"] == "faster"
    assert not sys.modules.get("tensorflow")


@pytest.mark.slow
def test_steps_are_timed_as_the_device_finishes_them():
    model, step_s = heavy()
    frame = run("synthetic-input", model, Loader(99, 0.5 * step_s))
    assert 0.4 * step_s < frame.step_s["synthetic"] < 2.5 * step_s
    assert frame.low["synthetic"] < 1.1 or not overlaps()  # loading stays hidden behind the step


@pytest.mark.slow
def test_larger_batches_and_a_compiled_step_are_faster():
    model = compiled()
    recorded(model, *table(4000), batch_size=4)
    assert run("batch-size", values=[128]).verdict["batch 128"] == "faster"
    eager = compiled(jit_compile=False)
    assert run("graph", eager, table(640), budget_s=20).verdict["graph"] == "faster"
    assert not eager.jit_compile


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("steps-per-execution", [4]),
        pytest.param("mixed-precision", None, marks=pytest.mark.slow),
        pytest.param("variants", {"loader": Loader(40)}, marks=pytest.mark.slow),
    ],
)
def test_training_goes_on_as_if_no_experiment_had_run(name, values):
    def train(between):
        keras.utils.set_random_seed(3)
        model, data = compiled(dropout=0.3), table(640)
        recorded(model, *data)
        between()
        model.fit(*data, verbose=0)
        return state_of(model)

    def experiments():
        frame = run(name, values=values, budget_s=4)
        assert "failed" not in set(frame.verdict), frame.note

    assert_same(train(experiments), train(lambda: None))


@pytest.mark.slow
def test_a_model_on_several_devices_is_watched_and_put_back_on_them():
    with keras.distribution.DataParallel().scope():
        model = compiled(dropout=0.3)
        assert diagnosed(model, Loader(25, 0.03)).cause == "input"
        before = state_of(model), [weight.value.sharding for weight in model.weights]
        assert run("synthetic-input").verdict["synthetic"] == "faster"
        assert_same(state_of(model), before[0])
        assert [weight.value.sharding for weight in model.weights] == before[1]
        assert len(before[1][0].device_set) == 2
        assert model.fit(Loader(3), verbose=0).history["loss"][0] > 0


@pytest.mark.slow
def test_an_arm_gets_a_trace_of_its_own():
    seen = set()

    class Notes(keras.layers.Layer):
        def call(self, x):
            note().add(str(x.dtype))
            return x

    note = weakref.ref(seen)  # out of the reach of what is put back
    model = keras.Sequential(
        [keras.Input((8,)), keras.layers.Dense(4), Notes(), keras.layers.Dense(1)]
    )
    model.compile("sgd", "mse")
    recorded(model, *table(640))
    run("mixed-precision", budget_s=3)
    assert seen == {"float32", "bfloat16"}


@pytest.mark.slow
def test_an_interrupt_in_the_middle_of_an_epoch_puts_the_model_back():
    def interrupt(_):
        reads.append(None)
        if len(reads) > 12:
            raise KeyboardInterrupt

    model, reads = compiled(dropout=0.3), []
    model.fit(*table(64), verbose=0)
    before = state_of(model)
    loader = Loader(40, wait=interrupt)
    with pytest.raises(KeyboardInterrupt):
        run("synthetic-input", model, loader)
    assert_same(state_of(model), before)


def test_what_needs_a_pipeline_says_so():
    recorded(model := compiled(), *table(640))
    for call in (lambda: run("prefetch"), lambda: run("cache"), lambda: uplift_nb.tune(model)):
        with pytest.raises(uplift_nb.UpliftError, match=r"needs a tf\.data pipeline"):
            call()


@pytest.mark.slow
def test_the_wizard_asks_before_it_gives_workers_to_a_loader_that_it_cannot_read(capsys):
    recorded(model := compiled(), Loader(40, 0.03))
    assert uplift_nb.wizard() is None  # there is nobody to click
    shown = capsys.readouterr().out
    del model  # it was held only so that the wizard could find it
    ending = " ".join(shown.partition("One question")[2].split())
    assert ending.startswith("Does `Loader.__getitem__` always give the same result")
    assert "If so, give the loader workers" in ending
