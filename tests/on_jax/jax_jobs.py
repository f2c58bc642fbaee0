"""Parts from which the tests build jobs for Keras on JAX."""

import functools
import time

import jax
import keras
import numpy as np

import uplift_nb

FEATURES = 8


class Works(keras.layers.Layer):
    """Real arithmetic. A sleep would need a callback, and that makes JAX wait for the step."""

    def __init__(self, rounds):
        super().__init__()
        self.rounds = rounds

    def call(self, x):
        def turn(_, square):
            return jax.numpy.tanh(square @ square)

        seed = jax.lax.stop_gradient(jax.numpy.full((192, 192), x.mean()))
        return x + 1e-30 * jax.lax.fori_loop(0, self.rounds, turn, seed).sum()

    def compute_output_shape(self, shape):
        return shape


def compiled(rounds=0, *, inputs=(FEATURES,), dropout=0.0, **options):
    layers = [keras.Input(inputs), keras.layers.Dense(16, "relu")]
    layers += [keras.layers.GlobalAveragePooling1D()] if len(inputs) > 1 else []
    layers += [Works(rounds)] if rounds else []
    layers += [keras.layers.Dropout(dropout)] if dropout else []
    model = keras.Sequential([*layers, keras.layers.Dense(1)])
    model.compile("adam", "mse", **options)
    return model


@functools.cache
def heavy():
    """A model, and the seconds that its step takes: some tens of milliseconds."""
    model, batch, seconds = compiled(rounds=100), table(16), []
    for _ in range(12):
        start = time.perf_counter()
        model.train_on_batch(*batch)
        seconds.append(time.perf_counter() - start)
    return model, float(np.median(seconds))


def overlaps():
    """Whether `fit` goes on while a step runs, without the kit. JAX 0.7 on a CPU does not."""
    model, step_s = heavy()
    times = []
    model.fit(Loader(12, wait=lambda _: times.append(time.perf_counter())), verbose=0)
    return np.median(np.diff(times)) < step_s / 3


def table(rows, *shape):
    random = np.random.default_rng(0)
    x = random.random((rows, *(shape or (FEATURES,))), dtype=np.float32)
    return x, random.random((rows, 1), dtype=np.float32)


class Loader(keras.utils.PyDataset):
    def __init__(self, count, seconds=0.0, wait=time.sleep, shape=lambda index: (), **options):
        super().__init__(**options)
        self.count, self.seconds, self.wait, self.shape = count, seconds, wait, shape

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.wait(self.seconds)
        return table(16, *self.shape(index))


def recorded(model, *data, **options):
    with uplift_nb.record() as recorder:
        model.fit(*data, **{"verbose": 0, "shuffle": False, **options})
    assert "internal error" not in str(uplift_nb.diagnose().to_dict()["unavailable"])
    return recorder.snapshot()


def diagnosed(*arguments, **options):
    return uplift_nb.diagnose(recorded(*arguments, **options))


def expect(report, cause, *says):
    assert report.cause == cause, str(report)
    for words in says:
        assert words in " ".join(str(report).split()), str(report)
    return report.findings[0] if report.findings else None


def state_of(model):
    return [np.array(v) for v in (*model.variables, *model.optimizer.variables)]


def assert_same(ours, theirs):
    assert [a.tobytes() for a in ours] == [a.tobytes() for a in theirs]
