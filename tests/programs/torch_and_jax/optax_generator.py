"""Optax on a list of arrays, from a generator, with dropout, a schedule and donated buffers."""

from functools import partial

import jax
import numpy as np
import optax
from _common import make_table, save, set_up

optimizer = optax.chain(
    optax.clip_by_global_norm(1.0), optax.adamw(optax.cosine_decay_schedule(0.01, 200))
)


def predict(params, x, key=None):
    hidden = jax.nn.relu(x @ params[0])
    if key is not None:
        hidden *= jax.random.bernoulli(key, 0.9, hidden.shape) / 0.9
    return hidden @ params[1]


@partial(jax.jit, donate_argnums=(0, 1))
def train_step(params, state, key, x, y):
    def loss_fn(params):
        return optax.softmax_cross_entropy_with_integer_labels(predict(params, x, key), y).mean()

    loss, gradients = jax.value_and_grad(loss_fn)(params)
    updates, state = optimizer.update(gradients, state, params)
    return optax.apply_updates(params, updates), state, loss


@jax.jit
def accuracy(params, x, y):
    return (predict(params, x).argmax(axis=1) == y).mean()


def batches(x, y):
    for chosen in np.random.permutation(len(x)).reshape(-1, 64):
        yield x[chosen], y[chosen]


if __name__ == "__main__":
    set_up(9)
    train_rows, test_rows = make_table(6400), make_table(320)
    key, first, second = jax.random.split(jax.random.key(9), 3)
    params = [jax.random.normal(first, (20, 512)) / 5, jax.random.normal(second, (512, 4)) / 20]
    state, history = optimizer.init(params), []
    for _ in range(2):
        for x, y in batches(*train_rows):
            key, for_step = jax.random.split(key)
            params, state, loss = train_step(params, state, for_step, x, y)
        history += [loss, np.mean([accuracy(params, x, y) for x, y in batches(*test_rows)])]
    save(weights=params, optimizer=state, losses=history)
