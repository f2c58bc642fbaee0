"""Parts from which the tests build plain JAX loops."""

import time

import jax
import jax.numpy as jnp
import numpy as np

import uplift_nb

X, Y = np.random.default_rng(0).random((2, 24, 8), dtype=np.float32)


def start():
    return {"w": jnp.eye(8) * 0.5, "b": jnp.zeros(8)}


def pause(x, seconds):
    """Gives a step a length, without using a core."""

    def sleep(_):
        time.sleep(seconds)
        return np.float32(0)

    total = jax.lax.stop_gradient(x.sum())
    return x + jax.pure_callback(sleep, jax.ShapeDtypeStruct((), "f4"), total) if seconds else x


def loss(params, x, y, seconds=0.0):
    return jnp.mean((pause(jnp.tanh(x @ params["w"] + params["b"]), seconds) - y) ** 2)


def apply(params, gradients, rate=0.1):
    return jax.tree.map(lambda p, g: p - rate * g, params, gradients)


def descend(params, x, y, seconds=0.0):
    value, gradients = jax.value_and_grad(loss)(params, x, y, seconds)
    return apply(params, gradients), value


def taking(seconds):
    return jax.jit(lambda params, x, y: descend(params, x, y, seconds))


def make_heavy(rounds=60):
    """Real arithmetic, which JAX queues, and the seconds that it takes. A pause makes it wait."""

    def work(params, x, y):
        square = jnp.full((192, 192), params["w"].mean())
        square = jax.lax.fori_loop(0, rounds, lambda _, a: jnp.tanh(a @ a), square)
        return apply(params, jax.grad(loss)(params, x, y + 1e-30 * square.sum()))

    step, seconds = jax.jit(work, donate_argnums=0), []
    for _ in range(8):
        began = time.perf_counter()
        jax.block_until_ready(step(start(), X, Y))
        seconds.append(time.perf_counter() - began)
    return step, float(np.median(seconds))


def train(step, batches):
    params = start()
    for x, y in batches:
        params, _ = step(params, x, y)
    return jax.block_until_ready(params)


def recorded(job, *arguments):
    with uplift_nb.record() as recorder:
        job(*arguments)
    recording = recorder.snapshot()
    assert "internal error" not in str(uplift_nb.diagnose(recording).to_dict()["unavailable"])
    return recording


def judged(cause, job, *arguments, says=()):
    report = uplift_nb.diagnose(recorded(job, *arguments))
    text = " ".join(str(report).split())
    assert report.cause == cause, str(report)
    assert all(words in text for words in says) and "keras" not in text.lower(), str(report)
    return report
