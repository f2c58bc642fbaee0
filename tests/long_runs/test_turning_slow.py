"""A run that turns slow says when and why, and a stall shows while it lasts."""

import itertools
import math
import threading
import time

import keras
import made_up
import numpy as np
import pytest
import tensorflow as tf
from jobs import batches, compiled, diagnosed, expect, fit, graph_step, loop, recorded, slowly

import uplift_nb
from uplift_nb._api import process
from uplift_nb._frontends import live
from uplift_nb._recorder import ageing, watch


def judged(*phases):
    clock = made_up.Clockwork()
    for seed, (count, wait_s, compute_s, host_s) in enumerate(phases):
        parts = (made_up.steady(count, s, 0.1, seed) for s in (wait_s, compute_s, host_s))
        clock.train(*parts, callback="Plot")
    return uplift_nb.diagnose(clock.recording())


@pytest.mark.parametrize(
    ("slow", "cause", "name", "words"),
    [
        ((100, 0.03, 0.01, 0.0), "input", "input-wait", "Steps wait for input 7"),
        ((100, 0.0, 0.01, 0.03), "host", "slow-callback", "`Plot`"),
        ((100, 0.0, 0.04, 0.0), "compute", "turned-slow", "What grew is the step itself"),
    ],
)
def test_when_and_why(slow, cause, name, words):
    report = judged((137, 0.0, 0.01, 0.0), slow)
    [finding] = report.findings
    assert (report.cause, finding.id, finding.since_step) == (cause, name, 137)
    assert finding.since_s == pytest.approx(1.37, rel=0.05)
    assert (
        "turned slow at step 137, after 1.4 s: steps went from 10 ms to 40 ms." in finding.summary
    )
    assert words in finding.summary


def test_a_slow_spell_that_is_over_and_long_summarised(monkeypatch):
    monkeypatch.setattr(ageing, "HELD_STEPS", 2000)
    report = judged((9000, 0.0, 0.1, 0.0), (3000, 0.3, 0.1, 0.0), (20_000, 0.0, 0.1, 0.0))
    [finding] = report.findings
    assert (report.cause, finding.id) == ("input", "turned-slow")
    assert finding.since_step == pytest.approx(9000, abs=32)
    assert "until step 12,0" in finding.summary or "until step 11,9" in finding.summary


def test_a_wait_that_only_grew_is_saved_in_all_of_the_run():
    [finding] = judged((200, 0.03, 0.01, 0.0), (100, 0.09, 0.01, 0.0)).findings
    assert finding.since_step == 200
    assert finding.estimated_speedup == pytest.approx(6, rel=0.05)


def test_a_late_turn_is_not_lost_in_the_long_run_before_it():
    report = judged((40_000, 0.0, 0.1, 0.0), (200, 0.4, 0.1, 0.0))
    assert (report.cause, report.findings[0].since_step) == ("input", 40_000)


@pytest.mark.parametrize("epochs", [4, 6, 9, 20])
def test_a_pause_after_each_epoch_is_no_turn(epochs):
    later = [(1, 0.0, 0.002, 0.4), (59, 0.0, 0.0026, 0.0)]  # its caches are colder
    report = judged((60, 0.0, 0.002, 0.0), *later * epochs)
    assert report.cause == "host" and "turned slow" not in str(report)


@pytest.mark.parametrize("seed", range(12))
def test_noise_pauses_and_speeding_up_are_no_turn(seed):
    chance = np.random.default_rng(seed)
    count = int(chance.choice([30, 200, 3000]))
    compute_s = made_up.steady(count, 0.05, chance.uniform(0.02, 0.6), seed)
    compute_s[chance.integers(count)] += 5
    compute_s[:: int(chance.integers(7, 90))] *= 4
    compute_s[: count // 3] *= chance.choice([1, 3])
    report = uplift_nb.diagnose(made_up.Clockwork().train(0.0, compute_s).recording())
    assert [finding.since_step for finding in report.findings] == []


def test_larger_batches_are_no_turn():
    clock = made_up.Clockwork().train(0.0, made_up.steady(100, 0.02))
    clock.train(0.0, made_up.steady(100, 0.07), examples=128)
    assert not uplift_nb.diagnose(clock.recording()).findings


@pytest.mark.parametrize("per_call", [1, 4])
@pytest.mark.slow
def test_a_real_fit_is_summarised_across_epochs_and_validation(monkeypatch, per_call):
    monkeypatch.setattr(ageing, "HELD_STEPS", 100)
    monkeypatch.setattr(ageing, "STEPS_AT_ONCE", 50)
    data, model = batches(203).map(slowly(0.004)), compiled(steps_per_execution=per_call)
    recording = recorded(fit, model, data, epochs=4, validation_data=batches(3))
    steps, report = recording.steps, uplift_nb.diagnose(recording)
    assert len(recording._runs[0].steps) < 400
    assert (steps["count"].sum(), (steps["count"] * steps["examples"]).sum()) == (812, 812 * 16)
    assert not steps["input_wait_s"].isna().any()
    assert report.to_dict()["validation_s"] > 0
    expect(report, "input", "map")


def late(action, after):
    calls = itertools.count()

    def fetch_remote():
        if next(calls) >= after:
            action()
        return np.float32(0)

    return lambda x, y: (x + tf.reshape(tf.numpy_function(fetch_remote, [], tf.float32), ()), y)


@pytest.mark.slow
def test_the_stage_that_turned_slow_is_named_and_not_the_slowest_overall():
    data = batches(190).map(slowly(0.011), 1).prefetch(1).map(late(lambda: time.sleep(0.07), 170))
    top = expect(
        diagnosed(fit, compiled(step_s=0.015), data), "input", "map", "late.<locals>.fetch_remote"
    )
    assert top.since_step == pytest.approx(170, abs=5)


class Frames:
    """Holds training up until a live frame has shown that."""

    def __init__(self, monkeypatch, shortest_s=0.3):
        monkeypatch.setattr(watch, "SHORTEST_STALL_S", shortest_s)
        monkeypatch.setattr(live, "SHORTEST_STALL_S", shortest_s)
        self.cards, self._shown = [], threading.Event()
        self._shortest_s, self._shows_at, self._stall = shortest_s, math.inf, None

    def paint(self, page):
        self.cards.append(page.headline)
        # On a busy machine, a garbage collection before the hold is as long as such a stall.
        if "o step for" in page.headline.title and time.monotonic() >= self._shows_at:
            self._stall = self._stall or page.headline
            self._shown.set()

    def hold(self):
        self._shows_at = min(self._shows_at, time.monotonic() + self._shortest_s)
        assert self._shown.wait(30)

    def watch(self, job, *arguments, from_training=False, **options):
        views = []
        runs = process.Runs(
            lambda: views.append(live.LiveView(runs, self.paint, from_training=from_training))
        )
        with process.hooks():
            runs.start()
            try:
                job(*arguments, **options)
            finally:
                runs.stop(None)
                views[0].stop()
            views[0].refresh()
        assert "o step for" not in self.cards[-1].title
        return self._stall


@pytest.mark.parametrize("on_colab", [False, True])
def test_a_stalled_pipeline_shows_while_it_lasts(monkeypatch, on_colab):
    frames = Frames(monkeypatch)
    data = batches(30).map(late(frames.hold, 20))
    card = frames.watch(loop, graph_step(), data, from_training=on_colab)
    assert card.title.startswith("Stalled")
    assert "waiting for its next batch, at `loop`, jobs.py" in card.summary
    assert "running your code at `" in card.summary
    assert "hold`, test_turning_slow.py" in card.summary


def test_a_stall_does_not_wait_for_a_frame_that_is_far_off(monkeypatch):
    monkeypatch.setattr(live, "pause_after", lambda *_: 600.0)
    frames = Frames(monkeypatch, shortest_s=1.0)
    card = frames.watch(loop, graph_step(), batches(30).map(late(frames.hold, 20)))
    assert card.title.startswith("Stalled")


def test_a_stalled_callback_is_named(monkeypatch):
    frames = Frames(monkeypatch)
    upload = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: frames.hold())
    card = frames.watch(fit, compiled(), batches(15), callbacks=[upload])
    assert "Since step 15, the run has been outside the step, at `" in card.summary
