"""Steps and verdicts for Keras on JAX, with no TensorFlow."""

import time
from contextlib import suppress

import jax
import keras
import numpy as np
import pytest
from jax_jobs import (
    FEATURES,
    Loader,
    assert_same,
    compiled,
    diagnosed,
    expect,
    heavy,
    overlaps,
    recorded,
    state_of,
    table,
)
from naming import is_named

import uplift_nb
from uplift_nb._core import findings
from uplift_nb._core.privacy import anonymise
from uplift_nb._frameworks.jax import compiles
from uplift_nb._frameworks.keras.jax_fit import JaxFit


class Reads(keras.callbacks.Callback):
    """Makes Keras wait for the result of each step."""

    def __init__(self, seconds=0.0):
        super().__init__()
        self.seconds = seconds

    def on_train_batch_end(self, batch, logs=None):
        time.sleep(self.seconds)


def spin(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        sum(range(200))


@pytest.mark.slow
def test_loading_that_hides_behind_the_step_is_no_wait():
    if not overlaps():
        pytest.skip("this JAX finishes each step before it returns")
    model, step_s = heavy()
    report = diagnosed(model, Loader(40, 0.4 * step_s))
    expect(report, "compute")
    assert report.to_dict()["steps"]["input_wait_fraction"] < 0.08


def test_a_slow_loader_costs_only_what_the_step_does_not_hide():
    model, step_s = heavy()
    report = diagnosed(model, Loader(25, 3 * step_s))
    top = expect(report, "input", "mostly waits", "workers=8")
    assert (top.id, top.function) == ("slow-stage", "Loader")
    # The training thread spends nearly all its time in the loader.
    assert 0.4 < report.to_dict()["steps"]["input_wait_fraction"] < 0.85


@pytest.mark.slow
def test_with_a_callback_that_reads_the_loss_nothing_is_hidden():
    model, step_s = heavy()
    steps = recorded(model, Loader(25, step_s), callbacks=[Reads()]).steps[1:]
    assert steps.input_wait_s.median() == pytest.approx(step_s, rel=0.25)
    assert steps.compute_s.median() > 0.5 * step_s


@pytest.mark.slow
def test_a_loader_that_computes_in_python():
    report = diagnosed(compiled(), Loader(30, 0.03, spin))
    expect(report, "input", "under the GIL", "use_multiprocessing=True")


@pytest.mark.slow
def test_workers_that_cannot_keep_up():
    expect(diagnosed(compiled(), Loader(40, 0.08, workers=2)), "input", "more workers")


@pytest.mark.slow
def test_a_generator():
    def read_rows():
        while True:
            time.sleep(0.03)
            yield table(16)

    top = expect(diagnosed(compiled(), read_rows(), steps_per_epoch=25), "input")
    assert is_named(top, read_rows)


@pytest.mark.parametrize("steps_per_execution", [1, pytest.param(4, marks=pytest.mark.slow)])
def test_every_batch_is_a_step_and_validation_is_not(steps_per_execution):
    model = compiled(steps_per_execution=steps_per_execution)
    recording = recorded(model, *table(14 * 32), epochs=2, validation_data=table(64))
    assert (
        recording.steps.groupby("epoch").examples.agg(["size", "sum"]).values.tolist()
        == [[14, 448]] * 2
    )
    assert recording.steps[["input_wait_s", "compute_s", "host_s"]].notna().all(axis=None)
    assert uplift_nb.diagnose(recording).to_dict()["validation_s"] > 0


def test_recompiles_name_the_shape():
    data = Loader(14, shape=lambda index: (5 + index, FEATURES))
    report = diagnosed(compiled(inputs=(None, FEATURES)), data)
    top = expect(
        report, "retracing", "float32 (16, 17, 8) to float32 (16, 18, 8)", "pad each batch"
    )
    assert (top.id, top.experiment) == ("xla-recompiles", None)


@pytest.mark.slow
def test_a_short_last_batch_compiles_once_and_is_warm_up():
    recording = recorded(compiled(rounds=50), *table(20 * 16 + 5), batch_size=16, epochs=2)
    expect(uplift_nb.diagnose(recording), "compute")
    assert recording.steps.warmup[20] and not recording.steps.warmup[41]


@pytest.mark.slow
def test_an_eager_step():
    expect(diagnosed(compiled(run_eagerly=True), Loader(15)), "eager", "jit_compile=False")


@pytest.mark.slow
def test_a_layer_that_turns_compiling_off_is_named():
    layers = [keras.layers.RandomRotation(0.1), keras.layers.Flatten(), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((8, 8, 1)), *layers])
    model.compile("sgd", "mse")
    x = np.ones((480, 8, 8, 1), "float32")
    top = expect(diagnosed(model, x, x[:, 0, 0]), "eager", "holds `RandomRotation`")
    assert top.experiment is None and "jit_compile" not in top.fix
    with pytest.raises(uplift_nb.UpliftError, match="does not support"):
        uplift_nb.experiment("graph")


@pytest.mark.slow
def test_grain_is_blamed_at_the_users_function_and_can_be_tested():
    grain = pytest.importorskip("grain")

    def look_up(batch):
        time.sleep(0.03)
        return batch

    model, data = compiled(), grain.MapDataset.source([table(16)] * 50).map(look_up)
    data = data.to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=2))
    assert is_named(expect(diagnosed(model, data), "input", "grain.ReadOptions"), look_up)
    assert findings.arguments_for("synthetic-input") == ""
    assert findings.arguments_for("steps-per-execution") is None
    arms = uplift_nb.experiment("synthetic-input", budget_s=15).to_frame()
    assert arms.verdict["synthetic"] == "faster"


@pytest.mark.slow
def test_a_slow_callback():
    top = expect(diagnosed(compiled(), Loader(30), callbacks=[Reads(0.02)]), "host")
    assert top.function == "Reads"


@pytest.mark.slow
def test_tiny_batches():
    report = diagnosed(compiled(dropout=0.1), *table(1500), batch_size=2)
    expect(report, "small_batch", "batch_size=64")


@pytest.mark.slow
def test_train_on_batch_and_marked_steps_show_recompiles():
    model, square = compiled(inputs=(None, FEATURES)), jax.jit(lambda x: (x @ x.T).sum())

    def marked(x, y):
        with uplift_nb.step(examples=len(x)):
            square(x[0]).block_until_ready()

    for step in (lambda x, y: model.train_on_batch(x, y), marked):
        with uplift_nb.record():
            for length in range(5, 18):
                step(*table(16, length, FEATURES))
        assert uplift_nb.current().steps.examples.tolist() == [16] * 13
        assert expect(uplift_nb.diagnose(), "retracing").file == anonymise(__file__)


@pytest.mark.slow
def test_running_out_of_memory_is_explained():
    class Outer(keras.layers.Layer):
        def call(self, x):
            wide = jax.numpy.tile(x[:, 0], 2**16)
            return x + jax.numpy.sort(wide[:, None] * wide).sum()

        def compute_output_shape(self, shape):
            return shape

    model = keras.Sequential([keras.Input((FEATURES,)), Outer(), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    with suppress(RuntimeError), uplift_nb.record():  # whether it raises depends on the version
        model.fit(*table(64), verbose=0)
    assert expect(uplift_nb.diagnose(), "memory", "out of memory in the first step, asking for")


@pytest.mark.parametrize(
    "broken", [None, (JaxFit, "loaded"), (compiles, "describe"), (JaxFit, "locate_model")]
)
@pytest.mark.slow
def test_the_result_is_the_same_even_if_a_probe_fails(broken, monkeypatch, capsys):
    def train():
        keras.utils.set_random_seed(1)
        model = compiled(dropout=0.2)
        model.fit(*table(200), epochs=2, verbose=0)
        return state_of(model)

    expected = train()
    if broken:
        monkeypatch.setattr(*broken, lambda *_, **__: 1 / 0)
    with uplift_nb.record():
        assert_same(train(), expected)
    assert capsys.readouterr().err.count("turned off") == bool(broken)


def test_the_users_error_comes_through():
    def fail(_):
        if (calls := next(counter)) > 6:
            raise KeyError(calls)

    counter = iter(range(99))
    with pytest.raises(KeyError), uplift_nb.record():
        compiled().fit(Loader(20, wait=fail), verbose=0)
    assert np.isfinite(uplift_nb.current().steps.duration_s).all()


def test_validation_begins_when_the_queued_steps_are_done():
    layers = [keras.layers.Dense(1024, "relu") for _ in range(2)]
    model = keras.Sequential([keras.Input((64,)), *layers, keras.layers.Dense(1)])
    model.compile("adam", "mse")
    x = np.random.default_rng(0).random((512 * 25, 64), "f4")
    with uplift_nb.record():
        start = time.perf_counter()
        model.fit(x, x[:, :1], batch_size=512, validation_split=0.2, epochs=3, verbose=0)
        clock_s = time.perf_counter() - start
    seconds = uplift_nb.diagnose().to_dict()["time"]
    assert seconds["total_s"] == pytest.approx(clock_s, rel=0.01)
    assert seconds["validation_s"] < 0.4 * seconds["compute_s"]
