"""JAX behaves under the kit as it does without."""

import gc
import subprocess
import sys
import traceback
import weakref

import jax
import jax.numpy as jnp
import pytest
from plain_jobs import X, Y, descend, loss, recorded, start, train

import uplift_nb
from uplift_nb._frameworks.jax import arguments, programs, results, watcher


def test_a_jitted_function_keeps_its_interface_and_is_traced_once():
    traces = []

    def counting(params, x, y):
        traces.append(1)
        return descend(params, x, y)

    before = jax.jit(loss).lower(start(), X, Y).as_text()
    call = type(jax.jit(loss)).__call__
    with uplift_nb.record():
        step, params = jax.jit(counting, donate_argnums=0), start()
        train(step, [(X, Y)] * 4)
        step(params, X, Y)
        assert params["w"].is_deleted() and len(traces) == step._cache_size() == 1
        assert type(step) is type(jax.jit(abs))
        assert jax.jit(loss).lower(start(), X, Y).as_text() == before
        assert jax.vmap(jax.jit(loss), (None, 0, 0))(start(), X, Y).shape == (24,)
        assert jax.jit(lambda function: function + 1)(function=1) == 2
    assert type(step).__call__ is call


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="there Python manages the flag itself")
def test_jitted_functions_get_their_quick_call_back():
    kind, has_vectorcall = type(jax.jit(loss)), 1 << 11
    with uplift_nb.record():
        assert not kind.__flags__ & has_vectorcall
    assert kind.__flags__ & has_vectorcall and jax.jit(abs)(-1) == 1


def test_a_jitted_function_pickles():
    cloudpickle = pytest.importorskip("cloudpickle")
    with uplift_nb.record():
        pickled = cloudpickle.dumps(jax.jit(lambda x: x + 1))
        assert b"uplift_nb" not in pickled and cloudpickle.loads(pickled)(1) == 2


def test_ops_keep_their_origin_and_errors_their_traceback():
    with uplift_nb.record():
        [equation] = jax.make_jaxpr(lambda x: jnp.tanh(x))(X).eqns
        with pytest.raises(TypeError) as raised:
            jax.jit(loss)(start(), X.T, Y)
    assert "test_plain_unchanged.py" in jax._src.source_info_util.summarize(equation.source_info)
    files = [frame.filename for frame in traceback.extract_tb(raised.value.__traceback__)]
    assert sys.version_info < (3, 11) or not any("_frameworks" in file for file in files)


def test_nothing_of_the_users_is_kept_alive():
    def job(kept):
        table = jnp.ones((8, 8))
        step = jax.jit(lambda params, x, y: descend(params, x @ table, y))
        kept += map(weakref.ref, (table, step, train(step, [(X, Y)] * 30)["w"]))

    with uplift_nb.record():
        job(kept := [])
        jax.clear_caches()
        gc.collect()
        assert [each() is None for each in kept] == [True] * 3


@pytest.mark.slow
@pytest.mark.parametrize(
    "broken",
    [
        None,
        (watcher.Watcher, "note_call"),
        (watcher.Watcher, "note_compile"),
        (results.Results, "mark"),
        (results.Results, "check"),
        (arguments, "read_signature"),
        (programs, "_count_work"),
    ],
)
def test_the_weights_are_the_same_even_if_a_probe_fails(broken, monkeypatch, capsys):
    def job():
        step = jax.jit(lambda *given: descend(*given))
        return [bytes(leaf) for leaf in jax.device_get(train(step, [(X, Y)] * 20)).values()]

    expected = job()
    if broken:
        monkeypatch.setattr(*broken, lambda *_, **__: 1 / 0)
    with uplift_nb.record():
        assert job() == expected
    assert capsys.readouterr().err.count("turned off") == bool(broken)


@pytest.mark.slow
def test_a_check_for_nans_still_raises():
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        recorded(train, jax.jit(descend), [(X, Y)] * 3 + [(X * jnp.nan, Y)])


@pytest.mark.slow
def test_no_other_framework_is_imported_and_no_device_is_started():
    program = """if True:
        import sys, uplift_nb
        with uplift_nb.record():
            assert "jax" not in sys.modules
            import jax
            assert not jax._src.xla_bridge.backends_are_initialized()
            w, step = 1.0, jax.jit(lambda w: w - 0.1 * jax.grad(lambda w: w * w)(w))
            for _ in range(5):
                w = step(w)
        assert len(uplift_nb.current().steps) == 5
        assert not {"keras", "tensorflow", "torch", "flax"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", program], check=True)
