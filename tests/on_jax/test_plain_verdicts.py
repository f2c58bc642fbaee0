"""Verdicts on plain JAX loops."""

import linecache
import queue
import threading
import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from naming import is_named
from plain_jobs import (
    X,
    Y,
    apply,
    descend,
    judged,
    loss,
    make_heavy,
    pause,
    recorded,
    start,
    taking,
    train,
)

import uplift_nb
from uplift_nb._core.observations import StepPart
from uplift_nb._core.source import Source
from uplift_nb._frameworks.jax import conversion
from uplift_nb._recorder.tracing import may_trace

slow = pytest.mark.slow


def line_of(report):
    return linecache.getline(__file__, report.findings[0].line)


def read_slowly(count=40, seconds=0.02):
    for _ in range(count):
        time.sleep(seconds)
        yield X, Y


def test_a_teacher_that_holds_the_host_up_is_compute():
    weights = start()["w"]
    teach, step = jax.jit(lambda x: pause(x @ weights, 0.01)[:, :1]), taking(0.003)

    def job():
        def batches():
            for _ in range(60):
                yield X, Y + 0 * teach(X)

        train(step, batches())

    judged("compute", job)


@pytest.mark.parametrize("is_teacher", [True, False])
def test_a_model_on_the_steps_own_line_is_validation_only_if_called_in_its_place(is_teacher):
    weights, step = start()["w"], taking(0.002)
    teach = jax.jit(lambda x: (x @ weights)[:, :1])
    score = jax.jit(lambda params, x, y: (params, loss(params, x, y)))

    def run_pass(run, params):
        for _ in range(20):
            params, _ = run(params, X, teach(X) if is_teacher else np.array(Y))
        return params

    def job():
        params = start()
        for _ in range(2):
            params = run_pass(step, params)
            if not is_teacher:
                run_pass(score, params)

    [run] = recorded(job)._runs
    assert (run.step_count, run.validation_steps) == (40, 0 if is_teacher else 40)


def test_a_validation_that_hands_the_weights_back_is_no_part_of_the_first_steps_update():
    """`nnx.jit` returns the state of every model that it is given."""
    step, score = taking(0.0), jax.jit(lambda params, x, y: (params, loss(params, x, y)))

    def job():
        params = start()
        for number in range(30):
            params, _ = step(params, X, Y)
            for _ in range(4 * (number % 10 == 0)):
                params, _ = score(params, X, Y)

    [run] = recorded(job)._runs
    # The first pass comes before the loop is known to train.
    assert (run.step_count, run.validation_steps) == (30, 8)


@pytest.mark.parametrize("extra", ["prunes at first", "follows the score"])
def test_validation_is_seen_whatever_else_reaches_the_next_step(extra):
    step = jax.jit(lambda params, rate: apply(params, jax.grad(loss)(params, X, Y), rate))
    score = jax.jit(partial(loss))

    def job():
        params, rate = start(), jnp.float32(0.01)
        for number in range(30):
            params = step(params, rate)
            if extra == "prunes at first" and not number:
                params = jax.tree.map(lambda p: jnp.where(abs(p) < 1e-3, 0, p), params)
            if number % 10 == 0:
                total = sum(score(params, X, Y) for _ in range(4))
                rate = jnp.minimum(rate, total) if extra == "follows the score" else rate

    [run] = recorded(job)._runs
    assert (run.step_count, run.validation_steps) == (30, 8)


def test_the_pause_after_a_step_that_only_accumulates_is_no_compute():
    gradient = jax.jit(lambda params: jax.grad(loss)(params, X, Y))

    def log():
        time.sleep(0.008)

    def job():
        params, summed = start(), None
        for number in range(1, 65):
            new = gradient(params)
            summed = jax.tree.map(jnp.add, summed, new) if summed else new
            if number % 4 == 0:
                params, summed = apply(params, summed), None
            log()

    report = judged("host", job)
    seconds = report.to_dict()["time"]
    assert is_named(report.findings[0], log) and seconds["host_s"] > 2 * seconds["compute_s"]


@pytest.mark.parametrize("cause", ["input", "host"])
def test_a_jitted_helper_that_holds_the_host_up_is_named(cause):
    blur, step = jax.jit(smooth), taking(0.003)

    def feed():
        params = start()
        for _ in range(60):
            x = blur(X)
            params, _ = step(params, x, Y)

    def log():
        params = start()
        for _ in range(60):
            params, _ = step(params, X, Y)
            blur(X)

    assert is_named(judged(cause, feed if cause == "input" else log).findings[0], smooth)


def smooth(x):
    return pause(x @ x.T @ x, 0.01) / 1e3


def test_a_slow_generator():
    report = judged("input", train, taking(0.003), read_slowly(), says=["mostly waits"])
    assert is_named(report.findings[0], read_slowly) and "time.sleep" in line_of(report)


@slow
@pytest.mark.skipif(not may_trace(), reason="Python 3.10, a debugger or coverage")
def test_a_generator_that_never_lets_go_of_the_gil():
    def count_up():
        for _ in range(400):
            until = time.perf_counter() + 0.002
            while time.perf_counter() < until:
                pass
            yield X, Y

    def job():
        params, step = start(), jax.jit(descend)
        for x, y in count_up():
            params, _ = step(params, x, y)

    assert "count_up" in judged("input", job).findings[0].function


@slow
@pytest.mark.skipif(not may_trace(), reason="Python 3.10, a debugger or coverage")
def test_the_python_in_nnx_jit_takes_no_share_of_a_traced_loaders_time():
    optax, nnx = pytest.importorskip("optax"), pytest.importorskip("flax.nnx")
    layers = [nnx.Linear(X.shape[1], X.shape[1], rngs=nnx.Rngs(n)) for n in range(3)]
    model, losses = nnx.Sequential(*layers), [n * 7919 % 10007 for n in range(100_000)]
    optimizer = nnx.Optimizer(model, optax.sgd(1e-3), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda model: model(x).mean())(model))

    def sort_first():
        for _ in range(300):
            sorted(losses)
            yield X

    def job():
        for x in sort_first():
            step(model, optimizer, x)

    report = judged("input", job)
    seconds = report.to_dict()["time"]
    assert seconds["host_s"] < 0.15 * seconds["input_wait_s"]


@slow
def test_a_function_that_makes_the_steps_argument_is_input_and_one_that_does_not_is_not():
    def wait(seconds):
        time.sleep(seconds)
        return X

    def job(loading_s, logging_s):
        params, step = start(), taking(0.003)
        for _ in range(40):
            x = wait(loading_s)
            wait(logging_s)
            params, _ = step(params, x, Y)

    assert is_named(judged("input", job, 0.02, 0).findings[0], wait)
    assert is_named(judged("host", job, 0, 0.02).findings[0], wait)


@slow
def test_a_thread_that_loads_ahead_is_looked_into():
    def job():
        ready, params, step = queue.Queue(2), start(), taking(0.003)
        threading.Thread(target=lambda: [*map(ready.put, read_slowly(50))]).start()
        for _ in range(50):
            x, y = ready.get()
            params, _ = step(params, x, y)

    assert is_named(judged("input", job).findings[0], read_slowly)


@slow
def test_grain_is_advised_in_its_own_terms():
    grain = pytest.importorskip("grain")

    def look_up(batch):
        time.sleep(0.02)
        return batch

    data = grain.MapDataset.source([(X, Y)] * 50).map(look_up)
    data = data.to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=2))
    report = judged("input", train, taking(0.003), data, says=["grain.ReadOptions"])
    assert is_named(report.findings[0], look_up)


@pytest.mark.parametrize("loading", [0.0, pytest.param(0.4, marks=slow)])
def test_queued_steps_are_compute_though_all_their_results_are_donated(loading):
    step, step_s = make_heavy()
    params, clock = jax.block_until_ready(step(start(), X, Y)), [time.perf_counter()]
    params = step(params, X, Y)  # some releases wait as the donated arrays are dropped
    if loading and time.perf_counter() - clock[0] > step_s / 2:
        pytest.skip("this JAX finishes a step that donates before it returns")

    def job():
        params = start()
        clock.append(time.perf_counter())
        for x, y in read_slowly(50, loading * step_s):
            params = step(params, x, y)
        jax.block_until_ready(params)
        clock.append(time.perf_counter())

    seconds = judged("compute", job).to_dict()["time"]
    assert seconds["compute_s"] > 0.7 * seconds["total_s"] > 0.5 * (clock[-1] - clock[-2])


@slow
def test_waiting_for_the_loss_is_compute():
    step, _ = make_heavy()

    def job():
        params = start()
        for _ in range(30):
            params = step(params, X, Y)
            float(params["b"][0])

    assert judged("compute", job).to_dict()["steps"]["compute_fraction"] > 0.85


def test_a_shape_that_changes():
    rows = [(np.tile(X, (n, 1)), np.tile(Y, (n, 1))) for n in range(1, 9)]
    says = ["`x` changed from float32 (168, 8) to float32 (192, 8)"]
    report = judged("retracing", train, jax.jit(partial(descend)), rows, says=says)
    assert report.findings[0].experiment is None


def test_compiles_between_the_steps_give_only_a_least_gain():
    def job():
        params, step = start(), jax.jit(partial(descend))
        for count in range(301, 321):
            params, _ = step(params, X, Y)
            jax.numpy.ones(count).mean().block_until_ready()

    assert "at least" in str(judged("retracing", job)).splitlines()[0]


def test_ops_that_compile_while_they_make_a_batch_are_no_input_wait():
    def job():
        params, step = start(), jax.jit(partial(descend))
        for count in range(401, 416):
            x = X + jnp.ones(count).mean()
            params, _ = step(params, x, Y)

    seconds = judged("retracing", job).to_dict()["time"]
    assert seconds["recompile_s"] > seconds["input_wait_s"] + seconds["host_s"]


@slow
def test_a_static_argument_that_changes_is_named_and_its_value_is_not():
    @partial(jax.jit, static_argnums=1)
    def step(params, rate):
        return apply(params, jax.grad(loss)(params, X, Y), rate)

    def job():
        params = start()
        for number in range(8):
            params = step(params, 0.0777 + number / 1e6)

    report = judged("retracing", job, says=["the static argument `rate`", "`static_argnums`"])
    assert "0777" not in report.findings[0].summary


@slow
@pytest.mark.parametrize("captures_everything", [False, True])
def test_a_jit_in_the_loop(captures_everything):
    def job():
        params = start()
        for _ in range(9):
            bound, free = ([params], []) if captures_everything else ([], [params])
            step = jax.jit(partial(descend, *bound, x=X, y=Y))
            params, _ = step(*free)

    assert "jax.jit" in line_of(judged("retracing", job, says=["Call `jax.jit` once"]))


@slow
@pytest.mark.parametrize("is_remade", [False, True])
def test_a_scan_outside_jit_is_a_step(is_remade):
    def body(params, batch):
        return descend(params, *batch)

    def job():
        params, batches = start(), (np.stack([X] * 4), np.stack([Y] * 4))
        for _ in range(12):
            params, _ = jax.lax.scan(partial(body) if is_remade else body, params, batches)

    recording = recorded(job)
    assert [run.step_count for run in recording._runs] == [12]
    assert (uplift_nb.diagnose(recording).cause == "retracing") == is_remade


def test_a_rare_compile_is_not_spread_over_the_quick_steps_before_it():
    def job():
        for _ in range(5):
            train(jax.jit(partial(descend)), [(X, Y)] * 50)

    recording = recorded(job)
    again_s = [each.call_s for each in recording._runs[-1].compiles if each.cause == "recreated"]
    booked_s = uplift_nb.diagnose(recording).to_dict()["time"]["recompile_s"]
    assert len(again_s) == 4 and booked_s == pytest.approx(sum(again_s), rel=0.1)


@slow
def test_a_list_that_grows_recompiles_outside_the_step():
    def job():
        params, step, losses = start(), jax.jit(descend), []
        for _ in range(20):
            params, value = step(params, X, Y)
            losses.append(float(value))
            float(jnp.mean(np.array(losses)))

    assert "jnp.mean" in line_of(judged("retracing", job, says=["in NumPy"]))


@slow
@pytest.mark.parametrize("is_disabled", [False, True])
def test_a_step_with_no_jit(is_disabled):
    with jax.disable_jit(is_disabled):
        step = jax.jit(descend) if is_disabled else descend
        report = judged("eager", train, step, [(X, Y)] * 30, says=["`@jax.jit`"])
    assert is_named(report.findings[0], descend) and report.findings[0].experiment is None


@slow
def test_an_eager_step_is_found_though_one_op_compiles_in_each():
    powers = iter(range(2, 100))

    def deep_loss(params, x, y):
        for _ in range(150):
            x = jnp.tanh(x @ params["w"])
        return loss(params, x, y)

    def step(params, x, y):
        value, gradients = jax.value_and_grad(deep_loss)(params, x, y)
        return apply(params, gradients), jax.lax.integer_pow(value, next(powers))

    judged("eager", train, step, [(X, Y)] * 14)


@slow
def test_an_eager_step_that_is_all_arithmetic_is_healthy():
    square = jnp.ones((1024, 1024))

    def step(params, x, y):
        return descend(params, x, y + 1e-30 * (square @ square @ square @ square).sum())

    judged("compute", train, step, [(X, Y)] * 16)


@pytest.mark.parametrize("compile", [jax.jit, pytest.param(jax.vmap, marks=slow)])
def test_validation_is_in_the_ledger_until_its_results_are_there(compile):
    step, square, spent = taking(0.002), jnp.ones((2, 600, 600)), []
    first, later = jnp.ones((2, 600, 600))
    evaluate = compile(lambda a: (a @ first @ later @ later).sum())
    float(evaluate(square).sum())

    def job():
        params = start()
        for _ in range(4):
            for _ in range(5):
                params, value = step(params, X, Y)
            value.block_until_ready()
            began = time.perf_counter()
            np.mean(jax.device_get([evaluate(square) for _ in range(3)]))
            spent.append(time.perf_counter() - began)

    recording = recorded(job)
    assert (recording._runs[0].validation.steps.compute_s > 0).tolist() == [True] * 12
    seconds = uplift_nb.diagnose(recording).to_dict()["time"]
    assert seconds["validation_s"] == pytest.approx(sum(spent), rel=0.3)


@slow
def test_a_slow_generator_of_validation_is_named():
    def job():
        params, step, evaluate = start(), taking(0.003), jax.jit(loss)
        for _ in range(3):
            for _ in range(8):
                params, _ = step(params, X, Y)
            for x, y in read_slowly(15):
                float(evaluate(params, x, y))

    assert is_named(judged("validation", job).findings[0], read_slowly)


@slow
def test_python_that_the_step_calls_back():
    def count(value):
        until = time.thread_time() + 0.01
        while time.thread_time() < until:
            pass

    @jax.jit
    def step(params, x, y):
        params, value = descend(params, x, y)
        jax.debug.callback(count, value)
        return params, value

    assert is_named(judged("host", train, step, [(X, Y)] * 30).findings[0], count)


@slow
def test_a_large_print_in_the_step():
    @jax.jit
    def step(params, x, y):
        jax.debug.print("{}", jnp.resize(x, (30, 30)))
        return descend(params, x, y)

    assert judged("host", train, step, [(X, Y)] * 60).findings[0].id == "python-in-step"


@pytest.mark.parametrize(("kind", "types"), [("f8", [("float64", "float32")]), ("f4", [])])
def test_a_batch_that_jax_has_to_convert_is_timed(kind, types):
    batch = np.resize(X, (len(X), 2**18 // len(X))).astype(kind)
    step = jax.jit(lambda params, x, y: descend(params, x[:, : X.shape[1]], y))
    parts = recorded(train, step, [(batch, Y)] * 12)._runs[0].step_parts
    assert [part.settings for part in parts] == types
    assert all(part.size == batch.size and part.wall_s > 0 for part in parts)


@pytest.mark.parametrize(("sample_s", "wall_s"), [(0.009, 0.002), (0.001, 0.001)])
def test_a_conversion_takes_no_longer_than_its_thread_computes(monkeypatch, sample_s, wall_s):
    monkeypatch.setattr(conversion, "thread_time", iter([0, 0.002, 0.004, 0.1]).__next__)
    meter, sample = conversion.ConversionMeter(), StepPart("conversion", Source(), wall_s=sample_s)
    for _ in range(4):
        meter.add_call(sample)
    assert [part.wall_s for part in meter.parts(4)] == [wall_s]


@slow
@pytest.mark.parametrize("is_unrolled", [False, True])
def test_a_loop_over_examples_is_read_from_the_step(is_unrolled):
    def one_by_one(params, x, y):
        if is_unrolled:
            rows = jnp.stack([jnp.tanh(x[n] @ params["w"]) for n in range(len(x))])
        else:
            rows = jax.lax.map(lambda row: jnp.tanh(row @ params["w"]), x)
        return jnp.mean((pause(rows, 0.01) - y) ** 2)

    step = jax.jit(lambda p, x, y: (apply(p, jax.grad(one_by_one)(p, x, y)), 0))
    judged("compute", train, step, [(X, Y)] * 14)
    [part] = [
        part for part in uplift_nb.current()._runs[0].step_parts if part.kind == "example loop"
    ]
    assert "rows = " in linecache.getline(__file__, part.source.line) and part.ops >= 2


@pytest.mark.parametrize(("state", "kinds"), [((), ["example loop"]), ((8,), [])])
def test_a_scan_that_only_sums_goes_over_examples_and_one_with_a_state_over_time(state, kinds):
    def total(params, x):
        def add(carry, row):
            return carry + jnp.tanh(row @ params["w"]).sum(), None

        return jax.lax.scan(add, jnp.zeros(state), x)[0].sum()

    step = jax.jit(lambda p, x, y: (apply(p, jax.grad(total)(p, x)), 0))
    parts = recorded(train, step, [(X, Y)] * 4)._runs[0].step_parts
    assert [part.kind for part in parts] == kinds


@slow
def test_nnx_that_walks_through_a_large_model():
    pytest.importorskip("flax", minversion="0.11")  # Python 3.10 has none with this optimizer
    optax, nnx = pytest.importorskip("optax"), pytest.importorskip("flax.nnx")
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(*(nnx.Linear(8, 8, rngs=rngs) for _ in range(200)))
    optimizer = nnx.Optimizer(model, optax.sgd(0.01, 0.9), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda model: model(x).mean())(model))

    judged("host", lambda: [step(model, optimizer, X) for _ in range(40)], says=["cached_partial"])


@pytest.mark.parametrize("is_double", [False, True])
def test_a_model_in_float64_is_noted(is_double):
    jax.config.update("jax_enable_x64", is_double)
    try:
        [run] = recorded(train, jax.jit(descend), [(X, Y)] * 6)._runs
    finally:
        jax.config.update("jax_enable_x64", False)
    assert ("float64" in [part.kind for part in run.step_parts]) == is_double


def test_checks_for_nans_that_were_left_on():
    with jax.debug_nans(True):
        report = uplift_nb.diagnose(recorded(train, jax.jit(descend), [(X, Y)] * 15))
    [finding] = [finding for finding in report.findings if finding.id == "debug-mode"]
    assert "jax_debug_nans" in finding.summary


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_table_that_is_updated_whole_for_few_of_its_rows(is_tied):
    def look_up(table, rows):
        found = table[rows]
        return (found @ table.T if is_tied else found).sum()

    def job():
        table, step = jnp.ones((1000, 8)), jax.jit(lambda t, r: t - jax.grad(look_up)(t, r))
        for _ in range(12):
            table = step(table, np.arange(4))

    parts = [(part.kind, part.size) for part in recorded(job)._runs[0].step_parts]
    assert parts == [("dense update", 8000)] * (not is_tied)


def test_a_small_batch_with_an_update_in_a_function_of_its_own():
    def job():
        params, find, update = start(), jax.jit(jax.grad(loss)), jax.jit(apply)
        for _ in range(1500):
            params = update(params, find(params, X[:1], Y[:1]))

    # Whether it is a problem or advice rests on the timing of steps that last microseconds.
    assert uplift_nb.diagnose(recorded(job)).findings[0].id == "small-batch"
