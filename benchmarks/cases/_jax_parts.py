"""A model and data for the JAX cases. A case's labels are model-labelled."""

import itertools
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

FEATURES = 32
optimizer = optax.adam(1e-3)


def pause(x, seconds):
    """Gives a step a length without using a core, as an accelerator does."""

    def sleep(_):
        time.sleep(seconds)
        return np.float32(0)

    scalar = jax.ShapeDtypeStruct((), "float32")
    return x + jax.pure_callback(sleep, scalar, jax.lax.stop_gradient(x.sum())) if seconds else x


def start(layers=2):
    random = np.random.default_rng(0)
    sizes = [FEATURES] * layers + [1]
    shapes = itertools.pairwise(sizes)
    params = [jnp.asarray(random.normal(0, 0.1, shape), "float32") for shape in shapes]
    return params, optimizer.init(params)


def loss(params, x, y, seconds=0.0):
    for matrix in params[:-1]:
        x = jnp.tanh(x @ matrix)
    x = x.mean(1) if x.ndim == 3 else x
    return jnp.mean((pause(x, seconds) @ params[-1] - y) ** 2)


def update(state, x, y, seconds=0.0):
    params, moments = state
    value, gradients = jax.value_and_grad(loss)(params, x, y, seconds)
    changes, moments = optimizer.update(gradients, moments)
    return (optax.apply_updates(params, changes), moments), value


def jitted(seconds):
    return jax.jit(lambda state, x, y: update(state, x, y, seconds))


def table(rows, *shape):
    random = np.random.default_rng(1)
    return random.random((rows, *shape, FEATURES), "f4"), random.random((rows, 1), "f4")


def fitter(step, batches):
    """`batches` makes an iterable."""

    def train():
        state = start()
        for x, y in batches():
            state, _ = step(state, x, y)
        jax.block_until_ready(state)

    return train
