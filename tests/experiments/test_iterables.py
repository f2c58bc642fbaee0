"""Experiments on batches that come from plain Python."""

import threading
import time

import numpy as np
import pytest
from exercising import exercise
from hypothesis import given
from hypothesis import strategies as st

import uplift_nb
from uplift_nb._experiments.arms import StopRule
from uplift_nb._experiments.iterables import _rebatch
from uplift_nb._experiments.stopwatch import Stopwatch


def batch(first=0, size=4):
    rows = np.arange(first, first + size)
    return {"x": rows[:, None] * np.ones(3), "more": (rows, "name")}


def step(batch):
    time.sleep(0.01)


def generate():
    for _ in range(50):
        time.sleep(0.01)
        yield batch()


class Indexed:
    def __len__(self):
        return 50

    def __getitem__(self, index):
        time.sleep(0.04)
        return batch(index)


class Rewinding:
    def __init__(self):
        self.position, self.shuffler = 7, np.random.default_rng(0)

    def __iter__(self):
        self.position = 0
        return self

    def __next__(self):
        self.position += 1
        if self.position > 9:
            raise StopIteration
        return batch(self.shuffler.integers(100))


def speedup(name, data, value):
    frame = uplift_nb.experiment(name, step, data, values=[value], budget_s=8).to_frame()
    return frame.speedup.iloc[1]


@pytest.mark.slow
def test_each_experiment_gains_what_it_should():
    assert 1.4 < speedup("prefetch", generate, 2) < 2.6
    assert 2 < speedup("parallelism", Indexed(), 4) < 6
    assert 2.5 < speedup("batch-size", [batch()] * 5, 16) < 5.5


def test_an_object_that_is_its_own_iterator_is_put_back():
    data = Rewinding()
    exercise(step, data, "prefetch", [2])
    assert data.position == 7
    assert data.shuffler.random() == np.random.default_rng(0).random()


def test_an_error_in_a_reading_thread_reaches_the_step():
    def fail_in_a_thread():
        yield from [batch()] * 2
        assert threading.current_thread() is threading.main_thread(), "not here"
        yield from [batch()] * 9

    with pytest.raises(AssertionError, match="not here"):
        exercise(step, fail_in_a_thread, "parallelism", [2])


def test_a_generator_is_refused_before_it_is_read():
    used_up = generate()
    for data in (used_up, lambda: used_up):
        with pytest.raises(uplift_nb.UpliftError, match="a generator function"):
            uplift_nb.experiment("prefetch", step, data)
    assert used_up.gi_frame.f_lasti <= 2


@given(st.lists(st.integers(1, 9), max_size=12), st.integers(1, 20))
def test_rebatching_keeps_the_examples_in_order(sizes, size):
    starts = np.cumsum([0, *sizes])
    made = list(_rebatch(map(batch, starts, sizes), size))
    assert [len(each["x"]) for each in made] == [size] * (sum(sizes) // size)
    assert [row for each in made for row in each["more"][0]] == list(range(len(made) * size))


@pytest.mark.parametrize(
    ("epoch", "ending_s", "step_s"), [(None, 0, 2), (5, 0, (10 + 4 * 2) / 5), (5, 7, 5)]
)
def test_bursts_are_timed_whole_and_an_epoch_bears_its_start_and_end(epoch, ending_s, step_s):
    now = 0.0
    watch = Stopwatch(StopRule(0.1, 2, clock=lambda: now), burst=4, epoch=epoch)
    watch.pass_begins()
    for seconds in [10.0] + [1, 1, 1, 5] * 3:
        now += seconds
        if watch.step_ended():
            break
    watch.add_ending(ending_s)
    steps_s = watch.timing(1).steps_s
    assert len(steps_s) == 4 and np.mean(steps_s) == pytest.approx(step_s)


def test_one_whole_epoch_is_enough_for_a_turn():
    now = 0.0
    watch = Stopwatch(StopRule(0.3, 100, clock=lambda: now), epoch=10)
    watch.pass_begins()
    for seconds in [0.3] + [0.01] * 9:
        now += seconds
        assert not watch.step_ended()
    watch.ran_out()
    assert watch.has_enough and np.mean(watch.timing(1).steps_s) == pytest.approx(0.039)
