"""Which JAX loops are training, and where their steps are."""

import threading
import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from plain_jobs import X, Y, apply, descend, judged, loss, make_heavy, recorded, start, train

import uplift_nb
from uplift_nb._frameworks.jax import programs
from uplift_nb._frameworks.jax.hint import Hint

STEPS = 12
BATCHES = [(X, Y)] * STEPS
slow = pytest.mark.slow


def jitted_before_recording():
    step = jax.jit(descend)
    step(start(), X, Y)
    return lambda: train(step, BATCHES)


def donating():
    return lambda: train(jax.jit(descend, donate_argnums=0), BATCHES)


def compiled_ahead():
    step = jax.jit(descend).lower(start(), X, Y).compile()
    return lambda: train(step, BATCHES)


def with_an_update_op_by_op():
    gradient = jax.jit(jax.grad(loss))
    return lambda: train(lambda p, x, y: (apply(p, gradient(p, x, y)), None), BATCHES)


def with_a_jitted_update():
    gradient, update = jax.jit(jax.grad(loss)), jax.jit(apply)
    return lambda: train(lambda p, x, y: (update(p, gradient(p, x, y)), None), BATCHES)


def accumulating():
    def job():
        params, gradient, parts = start(), jax.jit(jax.grad(loss)), []
        for x, y in BATCHES:
            parts.append(gradient(params, x, y))
            if len(parts) == 3:
                params, parts = apply(params, jax.tree.map(lambda *g: sum(g), *parts)), []

    return job


def with_two_models():
    def job():
        first, second = start(), start()
        one, other = (jax.jit(lambda p, rival: descend(p, X @ rival["w"], Y)[0]) for _ in "ab")
        step = jax.jit(descend)
        for x, y in BATCHES:
            first, _ = step(first, x, y)
            second = one(second, first)
            first = other(first, second)

    return job


def with_a_teacher():
    def job():
        params, teach, step = start(), jax.jit(lambda x: x @ x.T @ x), jax.jit(descend)
        for x, _ in BATCHES:
            targets = teach(x)
            params, _ = step(params, x, targets)

    return job


def with_a_batch_in_a_dict():
    step = jax.jit(lambda batch, params, key: descend(params, **batch))
    key = jax.random.PRNGKey(0)
    return lambda: train(lambda p, x, y: step({"x": x, "y": y}, p, key), BATCHES)


def under_pmap():
    def job():
        def mean_step(params, x, y):
            return apply(params, jax.lax.pmean(jax.grad(loss)(params, x, y), "devices"))

        step = jax.pmap(mean_step, "devices")
        params = jax.tree.map(lambda p: jnp.stack([p, p]), start())
        for x, y in BATCHES:
            params = step(params, x.reshape(2, 12, 8), y.reshape(2, 12, 8))

    return job


def split_over_devices():
    split = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("data",)), jax.P("data"))
    return lambda: train(jax.jit(descend), [jax.device_put((X, Y), split)] * STEPS)


def on_another_thread():
    def job():
        thread = threading.Thread(target=train, args=(jax.jit(descend), BATCHES))
        thread.start()
        thread.join()

    return job


def with_optax_and_a_train_state():
    optax, flax = pytest.importorskip("optax"), pytest.importorskip("flax.training.train_state")

    @jax.jit
    def step(state, x, y):
        return state.apply_gradients(grads=jax.grad(state.apply_fn)(state.params, x, y))

    def job():
        state = flax.TrainState.create(apply_fn=loss, params=start(), tx=optax.adam(0.01))
        for x, y in BATCHES:
            state = step(state, x, y)

    return job


def with_a_random_key():
    @jax.jit
    def step(params, key, x, y):
        return descend(params, x + jax.random.normal(key, x.shape), y)[0], jax.random.split(key)[0]

    def job():
        state = start(), jax.random.key(0)
        for x, y in BATCHES:
            state = step(*state, x, y)

    return job


def writing_to_refs():
    if not hasattr(jax, "new_ref"):
        pytest.skip("this JAX has no `Ref`")
    refs = jax.tree.map(jax.new_ref, start())

    @jax.jit
    def step(refs, x, y):
        params, value = descend(jax.tree.map(lambda ref: ref[...], refs), x, y)
        for name, ref in refs.items():
            ref[...] = params[name]
        return value

    return lambda: [step(refs, x, y) for x, y in BATCHES]


def under_checkify():
    step = jax.jit(checkify.checkify(partial(descend)))
    return lambda: train(lambda *args: step(*args)[1], BATCHES)


def with_nnx():
    pytest.importorskip("flax", minversion="0.11")  # Python 3.10 has none with this optimizer
    optax, nnx = pytest.importorskip("optax"), pytest.importorskip("flax.nnx")
    model = nnx.Linear(8, 8, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, x, y):
        optimizer.update(model, nnx.grad(lambda model: jnp.mean((model(x) - y) ** 2))(model))

    return lambda: [step(model, optimizer, x, y) for x, y in BATCHES]


@pytest.mark.parametrize(
    "make",
    [
        jitted_before_recording,
        with_an_update_op_by_op,
        under_pmap,
        with_a_random_key,
        writing_to_refs,
        under_checkify,
        with_nnx,
        *(
            pytest.param(make, marks=slow)
            for make in (
                donating,
                compiled_ahead,
                with_a_jitted_update,
                accumulating,
                with_two_models,
                with_a_teacher,
                with_a_batch_in_a_dict,
                split_over_devices,
                on_another_thread,
                with_optax_and_a_train_state,
            )
        ),
    ],
)
def test_every_batch_is_one_step(make):
    recording = recorded(make())
    assert recording.steps.examples.tolist() == [24] * STEPS
    [run] = recording._runs
    assert (run.framework, run.placement.kind, run.validation_steps) == ("JAX", "cpu", 0)


def scanning(has_carry):
    def predict_rows(params, x, y):
        def turn(state, row):
            new = jnp.tanh(row @ params["w"] + (state if has_carry else 0))
            return (new if has_carry else None), new

        _, rows = jax.lax.scan(turn, jnp.zeros(8) if has_carry else None, x)
        return jnp.mean((rows - y) ** 2)

    return jax.jit(lambda p, x, y: (apply(p, jax.grad(predict_rows)(p, x, y)), 0))


@pytest.mark.parametrize(("has_carry", "parts"), [(False, ["example loop"]), (True, [])])
def test_a_scan_over_the_batch_is_a_needless_loop_only_without_a_carry(has_carry, parts):
    [run] = recorded(train, scanning(has_carry), BATCHES)._runs
    assert (run.step_count, [part.kind for part in run.step_parts]) == (STEPS, parts)


def test_steps_are_timed_although_their_ops_cannot_be_read(monkeypatch, capsys):
    monkeypatch.setattr(programs, "_count_work", lambda *args: {}["renamed"])
    with uplift_nb.record() as recorder:
        train(jax.jit(partial(descend)), BATCHES)
    assert [run.step_count for run in recorder.snapshot()._runs] == [STEPS]
    assert "Reading the step was turned off" in str(uplift_nb.diagnose(recorder.snapshot()))
    assert capsys.readouterr().err.count("reading the step turned off") == 1


@slow
def test_two_loops_are_two_runs():
    def job():
        train(jax.jit(descend), BATCHES)
        threading.Event().wait(0.2)
        train(jax.jit(partial(descend)), BATCHES[:7])

    assert [run.step_count for run in recorded(job)._runs] == [STEPS, 7]


def predict():
    params, model = start(), jax.jit(loss)
    return [model(params, X + n, Y) for n in range(30)]


def simulate():
    state, advance = jnp.eye(8), jax.jit(lambda state, key: jnp.tanh(state @ state))
    for n in range(30):
        state = advance(state, jax.random.PRNGKey(n))


def explain_inputs():
    params, saliency = start(), jax.jit(jax.grad(loss, argnums=1))
    return sum(abs(saliency(params, X + n, Y)) for n in range(30))


@pytest.mark.parametrize("job", [predict, simulate, explain_inputs])
def test_a_loop_that_only_computes_stays_quiet(job, capsys, monkeypatch):
    monkeypatch.setattr(Hint, "is_given", False)
    assert not recorded(job)._runs
    assert capsys.readouterr() == ("", "")


def with_gradients_by_hand():
    weights, step = jnp.eye(8), jax.jit(lambda w, x, y: w - 0.01 * x.T @ (x @ w - y))
    for n in range(30):
        weights = step(weights, X + n / 100, Y)


def with_an_update_in_numpy():
    params, gradient = jax.device_get(start()), jax.jit(jax.grad(loss))
    for n in range(30):
        params = apply(params, jax.device_get(gradient(params, X + n / 100, Y)))


@pytest.mark.parametrize("job", [with_gradients_by_hand, with_an_update_in_numpy])
def test_a_loop_that_cannot_be_recognised_is_told_of_step_once(job, capsys, monkeypatch):
    monkeypatch.setattr(Hint, "is_given", False)
    assert not recorded(job)._runs and not recorded(job)._runs
    said = capsys.readouterr().err
    assert said.count("uplift_nb.step()") == 1 and "test_plain_steps.py line" in said


@pytest.mark.parametrize("has_gradient", [False, pytest.param(True, marks=slow)])
def test_a_marked_step_lasts_until_it_is_done(has_gradient):
    training, step_s = make_heavy()
    computing = jax.jit(lambda a: jax.lax.fori_loop(0, 60, lambda _, a: jnp.tanh(a @ a), a))

    def job():
        params, square = start(), jnp.ones((192, 192))
        for x, y in BATCHES * 2:
            with uplift_nb.step(examples=5):
                if has_gradient:
                    params = training(params, x, y)
                else:
                    square = computing(square)
        jax.block_until_ready((params, square))

    steps = recorded(job).steps
    assert steps.examples.tolist() == [5] * 2 * STEPS
    assert steps.compute_s[2:].mean() > 0.3 * step_s > 3 * steps.host_s[2:].median()


@slow
def test_a_static_switch_tells_validation_from_training():
    @partial(jax.jit, static_argnames="trains")
    def step(params, x, y, trains):
        return descend(params, x, y)[0] if trains else loss(params, x, y)

    def job():
        params = start()
        for _ in range(2):
            for x, y in BATCHES:
                params = step(params, x, y, trains=True)
            for x, y in BATCHES[:3]:
                step(params, x, y, trains=False)

    [run] = recorded(job)._runs
    assert (run.step_count, run.validation_steps) == (2 * STEPS, 6)


@slow
def test_running_out_of_memory_in_the_first_step_is_explained():
    def greedy(params, x, y):
        wide = jnp.tile(x[:, 0], 2**16)
        return descend(params, x, y + jnp.sort(wide[:, None] * wide).sum())

    with pytest.raises(RuntimeError), uplift_nb.record():
        train(jax.jit(greedy), BATCHES[:1])
    assert uplift_nb.diagnose().cause == "memory"


@slow
def test_a_saved_run_is_judged_alike(tmp_path):
    rows = [(np.tile(X, (n, 1)), np.tile(Y, (n, 1))) for n in range(1, 9)]
    report = judged("retracing", train, jax.jit(partial(descend)), rows)
    uplift_nb.current().save(tmp_path / "run.uplift")
    [loaded] = uplift_nb.diagnose(uplift_nb.load(tmp_path / "run.uplift")).findings
    assert (loaded.summary, loaded.fix) == (report.findings[0].summary, report.findings[0].fix)


def test_a_pause_in_an_eager_backward_pass_does_not_turn_the_rest_into_validation():
    hesitate = jax.custom_vjp(lambda x: x)
    hesitate.defvjp(lambda x: (x, None), lambda _, given: time.sleep(0.015) or (given,))

    def step(params, x, y):
        gradients = jax.grad(lambda p: hesitate(loss(p, x @ p["w"], y)))(params)
        return apply(params, gradients), x

    [run] = recorded(train, step, [(X, Y)] * 12)._runs
    assert (run.step_count, run.validation_steps) == (12, 0)
