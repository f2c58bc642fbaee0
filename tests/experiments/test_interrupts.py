"""An interrupt always ends an experiment, and is raised where that is safe."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import tensorflow as tf
from jobs import batches, witness

from uplift_nb import experiment
from uplift_nb._experiments import interrupts


@pytest.fixture(autouse=True)
def handler(monkeypatch):
    """Python's own, even where the tests were started with interrupts ignored."""
    monkeypatch.setattr(interrupts, "PATIENCE_S", 600)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert "uplift-interrupts" not in str(threading.enumerate())


def interrupt():
    signal.raise_signal(signal.SIGINT)


class InterruptedAsItGoes:
    def __del__(self):
        interrupt()


def fail_by_it():
    try:
        interrupt()
    finally:
        raise ValueError("what the interrupt broke")


def hang():
    interrupt()
    threading.Event().wait(120)
    pytest.fail("the step was left to hang")


def interrupt_twice():
    interrupt()
    interrupt()
    pytest.fail("the second one was held too")


@pytest.mark.parametrize(
    "disturb", [interrupt, InterruptedAsItGoes, fail_by_it, hang, interrupt_twice]
)
def test_it_ends_the_experiment_before_another_step(disturb, monkeypatch):
    if disturb is hang:
        monkeypatch.setattr(interrupts, "PATIENCE_S", 0.1)
    weight, calls = tf.Variable(1.0), witness()

    def step(batch):
        weight.assign_add(1)
        calls.seen.append(None)
        if len(calls.seen) == 2:  # in the baseline's turn, where an error ends the experiment
            disturb()

    with pytest.raises(KeyboardInterrupt):
        experiment("synthetic-input", step, batches(9), budget_s=30)
    assert len(calls.seen) == 2
    assert float(weight) == 1


def test_it_is_not_raised_while_tensorflow_reads_a_shape(monkeypatch):
    """Its C code takes the failed length for a size, and corrupts the heap."""
    data, length, seen = batches(9), tf.TensorShape.__len__, []

    def interrupted(shape):
        if not seen:
            seen.append("held")
            try:
                interrupt()
            except KeyboardInterrupt:
                seen.append("raised")
        return length(shape)

    monkeypatch.setattr(tf.TensorShape, "__len__", interrupted)
    with pytest.raises(KeyboardInterrupt):
        experiment("prefetch", lambda batch: None, data, budget_s=30)
    assert seen == ["held"]


def test_a_handler_that_does_not_raise_keeps_its_way():
    received = []
    before = signal.signal(signal.SIGINT, lambda number, _: received.append(number))
    with interrupts.deferred():
        interrupt()
        interrupts.check()
    signal.signal(signal.SIGINT, before)
    assert received == [signal.SIGINT]


def test_it_stays_with_the_main_thread_and_with_its_block():
    def elsewhere():
        with interrupts.deferred():
            interrupts.check()

    with pytest.raises(KeyboardInterrupt), interrupts.deferred(), ThreadPoolExecutor() as pool:
        interrupt()
        error = pool.submit(elsewhere).exception()
    assert error is None
    interrupts.check()
