"""Work that a JAX loop queues on the device beside its step."""

import linecache

import jax
import jax.numpy as jnp
import pytest
from plain_jobs import X, Y, apply, descend, judged, loss, recorded, start, taking

from uplift_nb._frameworks.jax import queued

STEPS = 40


@jax.jit
def shuffle(x, key):
    return x[jax.random.permutation(key, 50_000)[: len(x)] % len(x)]


@pytest.fixture
def waits(monkeypatch):
    seen, wait_for = [], queued._wait_for
    monkeypatch.setattr(queued, "_wait_for", lambda result: seen.append(1) or wait_for(result))
    return seen


def in_two_calls():
    find, update = jax.jit(jax.value_and_grad(loss)), jax.jit(apply)

    def step(params, x, y):
        value, gradients = find(params, x, y)
        return update(params, gradients), value

    return step


@pytest.mark.parametrize("make_step", [lambda: jax.jit(descend), in_two_calls])
def test_making_the_batch_on_the_device_is_input(make_step):
    def job():
        params, step = start(), make_step()
        for key in jax.random.split(jax.random.key(0), STEPS):
            x = shuffle(X, key)
            params, _ = step(params, x, Y)
        jax.block_until_ready(params)

    report = judged("input", job, says=["makes the next batch"])
    findings, time = report.findings, report.to_dict()["time"]
    assert time["input_wait_s"] > time["compute_s"] / 4
    [top] = [each for each in findings if each.severity == "problem" and each.cause != "contention"]
    assert top is findings[0]
    assert "shuffle(X, key)" in linecache.getline(__file__, top.line) and top.function == "shuffle"


@pytest.mark.parametrize("has_weights", [False, True])
def test_products_make_a_model_only_with_weights(has_weights):
    weights = jnp.ones((700, 700))

    @jax.jit
    def resize(x):
        large = jax.image.resize(x, (700, 700), "cubic")
        return jax.image.resize(large @ (weights if has_weights else large), x.shape, "cubic") / 1e3

    def job():
        params, step = start(), jax.jit(descend)
        for _ in range(STEPS):
            x = resize(X)
            params, _ = step(params, x, Y)
        jax.block_until_ready(params)

    kinds = [part.kind for part in recorded(job)._runs[0].step_parts]
    assert kinds == ["queued input"] * (not has_weights)


@pytest.mark.slow
def test_work_whose_result_the_step_does_not_need():
    def job():
        params, step = start(), jax.jit(descend)
        for _ in range(STEPS):
            params, _ = step(params, X, Y)
            spread = jnp.sort(jnp.resize(params["w"], 100_000))
        jax.block_until_ready([params, spread])

    assert "jnp.sort" in linecache.getline(__file__, judged("host", job).findings[0].line)


def test_slight_work_is_timed_for_one_step_only(waits):
    def job():
        params, step, x = start(), taking(0.02), jnp.asarray(X)
        for _ in range(STEPS):
            params, _ = step(params, jnp.negative(x), Y)

    assert not judged("compute", job).findings
    assert len(waits) == 3  # to drain the queue, and then for the op and for the step


def test_a_loop_that_only_steps_is_never_waited_for(waits):
    def job():
        params, step = start(), jax.jit(descend)
        for _ in range(STEPS):
            params, _ = step(params, X, Y)

    assert recorded(job)._runs[0].step_count == STEPS and not waits


def test_waiting_ends_although_the_loop_ends_meanwhile(waits):
    def job():
        params, step, x = start(), jax.jit(descend), jnp.asarray(X)
        for _ in range(200):
            params, _ = step(params, jnp.negative(x), Y)
            if waits:
                break
        for _ in range(5 * queued.MOST_CALLS):
            x = jnp.negative(x)

    recorded(job)
    assert len(waits) == 1 + queued.MOST_CALLS
