"""Experiments on steps of plain JAX, which may give their arrays' memory away."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from exercising import exercise
from flax import nnx

import uplift_nb

BATCHES = [(np.full((8, 4), n, "float32"), np.ones((8, 1), "float32")) for n in range(6)]
OPTIMIZER = optax.adam(0.1)


def bits(tree):
    def read(leaf):
        is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        values = np.array(jax.random.key_data(leaf) if is_key else leaf)
        return values.tobytes(), jax.typeof(leaf), leaf.sharding

    return list(map(read, jax.tree.leaves(tree)))


@functools.partial(jax.jit, donate_argnums=0)
def update(state, batch):
    key, drawn = jax.random.split(state["key"])
    noisy = batch[0] + jax.random.normal(drawn, batch[0].shape)
    grads = jax.grad(lambda w: jnp.mean((noisy @ w - batch[1]) ** 2))(state["weights"])
    changes, moments = OPTIMIZER.update(grads, state["moments"])
    weights = optax.apply_updates(state["weights"], changes)
    return {"weights": weights, "moments": moments, "key": key, "rate": state["rate"] * 0.9}


def start():
    weights, key = jnp.ones((4, 1)), jax.random.key(0)
    return {
        "weights": weights,
        "moments": OPTIMIZER.init(weights),
        "key": key,
        "rate": jnp.array(1.0),
    }


state = None


def step_on_global(batch):
    global state
    state = update(state, batch)


def test_donated_arrays_come_back_under_all_their_names():
    global state
    state = start()
    before, alias = bits(state), state["weights"]
    exercise(step_on_global, BATCHES)
    assert bits(state) == before
    assert state["weights"] is alias
    compiled = update._cache_size()
    step_on_global(BATCHES[1])
    assert bits(state) == bits(update(start(), BATCHES[1]))
    assert update._cache_size() == compiled


@pytest.mark.skipif(not hasattr(jax, "new_ref"), reason="this JAX has no mutable arrays")
def test_a_mutable_array_comes_back():
    total = jax.new_ref(jnp.zeros(4))

    @jax.jit
    def step(batch):
        total[...] += batch[0][0] + 1

    exercise(step, BATCHES)
    assert not total[...].any()


@pytest.mark.parametrize("donates", [pytest.param(False, marks=pytest.mark.slow), True])
def test_flax_nnx_gets_its_weights_statistics_and_random_streams_back(donates):
    pytest.importorskip("flax", minversion="0.11")  # Python 3.10 has none with this optimizer
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(4, 1, rngs=rngs), nnx.BatchNorm(1, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    model = nnx.Sequential(*layers)
    optimizer = nnx.Optimizer(model, OPTIMIZER, wrt=nnx.Param)
    metrics = nnx.MultiMetric(loss=nnx.metrics.Average("loss"))

    @nnx.jit(donate_argnums=(0, 1) if donates else ())
    def train_step(model, optimizer, metrics, batch):
        loss, grads = nnx.value_and_grad(lambda m: jnp.mean((m(batch[0]) - batch[1]) ** 2))(model)
        optimizer.update(model, grads)
        metrics.update(loss=loss)

    train_step(model, optimizer, metrics, BATCHES[1])
    before = bits(nnx.state((model, optimizer, metrics)))
    exercise(lambda batch: train_step(model, optimizer, metrics, batch), BATCHES)
    assert bits(nnx.state((model, optimizer, metrics))) == before
    with pytest.raises(uplift_nb.UpliftError, match="alone cannot be trained"):
        exercise(model, BATCHES)


def test_a_step_is_timed_to_its_completion():
    weights = [jnp.eye(500)]
    multiply = jax.jit(lambda w: jax.lax.fori_loop(0, 4, lambda _, w: w @ w, w))

    def step(batch):
        weights[0] = multiply(weights[0])

    # A billion operations take no CPU less than 2 ms, and a launch takes microseconds.
    assert np.mean(exercise(step, BATCHES)["synthetic"].steps_s) > 0.002


def test_profile_names_the_profiler_of_jax():
    with pytest.raises(uplift_nb.UpliftError, match=r"runs on JAX.*jax\.profiler\.trace"):
        uplift_nb.profile(step_on_global, BATCHES)
