"""Plain JAX jobs for a real GPU, in the form of `torch_jobs.py`."""

import itertools
import time

import jax
import numpy as np
import optax
from labels import label

RANDOM = np.random.default_rng(0)


def draw(*shapes):
    return jax.device_put([RANDOM.normal(0, shape[0] ** -0.5, shape) for shape in shapes])


def dense(width, depth, features=100):
    return draw(*itertools.pairwise([features, *[width] * depth, 10]))


def measure_loss(params, x, y):
    x = x.astype("float32")
    if x.ndim > 2:
        x = x.mean(axis=1)
    for weights in params[:-1]:
        x = jax.nn.relu(x @ weights)
    return optax.softmax_cross_entropy_with_integer_labels(x @ params[-1], y).mean()


def batches(count, pause_s, *shape, dtype="float32"):
    x, y = RANDOM.random(shape, "float32").astype(dtype), np.arange(shape[0]) % 10

    def load():
        for _ in range(count):
            if pause_s:
                time.sleep(pause_s)
            yield x, y.copy()

    return load


def training(params, load, after_step=None, after_epoch=None, jit=jax.jit):
    optimizer = optax.adam(1e-4)
    state = [params, optimizer.init(params)]

    @jit
    def step(params, moments, x, y):
        loss, gradients = jax.value_and_grad(measure_loss)(params, x, y)
        updates, moments = optimizer.update(gradients, moments)
        return optax.apply_updates(params, updates), moments, loss

    def train(epochs):
        for _ in range(epochs):
            for x, y in load():
                state[0], state[1], loss = step(*state, x, y)
                if after_step:
                    after_step(loss)
            if after_epoch:
                after_epoch(state[0])
        float(loss)

    return train


@label("compute")
def reads_its_loss(fixed):
    return training(dense(4096, 7), batches(35, 0, 8192, 100), float)


@label("compute")
def queue_hides_loader_and_logging(fixed):
    return training(dense(4096, 7), batches(35, 0.005, 8192, 100), lambda loss: time.sleep(0.004))


@label("input")
def generator_waits(fixed):
    return training(dense(4096, 3), batches(30, 0 if fixed else 0.025, 8192, 100))


@label("input")
def generator_and_step_take_turns(fixed):
    return training(dense(4096, 7), batches(20, 0 if fixed else 0.02, 8192, 100), float)


@label("small_batch")
def small_dense_model(fixed):
    size = 4096 if fixed else 64
    return training(dense(256, 2), batches(131072 // size, 0, size, 100))


@label("interconnect")
def large_float_batches(fixed):
    dtype = "uint8" if fixed else "float32"
    return training(dense(256, 2), batches(40, 0, 256, 1500, 100, dtype=dtype))


@label("eager")
def step_without_jit(fixed):
    return training(dense(256, 2), batches(50, 0, 256, 100), jit=jax.jit if fixed else lambda f: f)


@label("host")
def logs_slowly_after_reading_its_loss(fixed):
    def log(loss):
        value = float(loss)
        time.sleep(0 if fixed else 0.02)
        return value

    return training(dense(4096, 7), batches(20, 0, 8192, 100), log)


@label("validation")
def validates_on_too_much(fixed):
    held_out, score = batches(4 if fixed else 90, 0, 8192, 100), jax.jit(measure_loss)

    def validate(params):
        return np.mean([score(params, x, y) for x, y in held_out()])

    return training(dense(4096, 7), batches(12, 0, 8192, 100), after_epoch=validate)


@label("compute")
def under_flax_nnx(fixed):
    from flax import nnx

    rngs, load = nnx.Rngs(0), batches(35, 0, 8192, 100)
    sizes = itertools.pairwise([100, *[4096] * 7, 10])
    model = nnx.Sequential(*[p for pair in sizes for p in (nnx.Linear(*pair, rngs=rngs), nnx.relu)])
    optimizer = nnx.Optimizer(model, optax.adam(1e-4), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, x, y):
        def score(model):
            return optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean()

        loss, gradients = nnx.value_and_grad(score)(model)
        optimizer.update(model, gradients)
        return loss

    return lambda epochs: float(
        [step(model, optimizer, *b) for _ in range(epochs) for b in load()][-1]
    )
