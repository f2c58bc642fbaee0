"""The wizard's work on real jobs, with no widget."""

import signal
from contextlib import suppress

import keras
import numpy as np
import pytest
import tensorflow as tf
from jobs import batches, compiled, examples, fit, graph_step, loop, recorded, slowly, table

import uplift_nb
from uplift_nb._api import experimenting, process
from uplift_nb._core.outcome import Outcome
from uplift_nb._core.risks import Question
from uplift_nb._frontends.wizard.choices import EXAMPLE, LAST_DATA, LAST_MODEL
from uplift_nb._frontends.wizard.guide import Answer, Path
from uplift_nb._frontends.wizard.screens import screen
from uplift_nb._frontends.wizard.session import Session
from uplift_nb._views import wizard as render
from uplift_nb._views.comparison import Comparison, Tuning
from uplift_nb._views.view import Card


@pytest.fixture(autouse=True)
def no_last_run(monkeypatch):
    monkeypatch.setattr(process.session, "last_job", None)


def at_baseline(namespace, *names):
    session = Session(namespace)
    session.pick(*(names or session.names))
    session.skip()
    return session


def test_what_the_notebook_has_is_offered_likeliest_first():
    x, y = table(64)
    names = {"old": compiled(), "model": compiled(), "raw": keras.Sequential(), "_5": compiled()}
    names |= {"train_ds": batches(12), "val_ds": batches(2), "X_test": x, "y_test": y, "x_odd": x}
    choices = Session(names).choices
    assert choices.models == ["model", "old", EXAMPLE]
    assert choices.data == ["train_ds", "val_ds", "X_test, y_test"]
    assert Session({}).names == (EXAMPLE, None)
    recorded(fit, names["model"], names["train_ds"])
    assert Session(names).names == (LAST_MODEL, LAST_DATA)


def test_a_baseline_leaves_the_model_and_the_latest_recording_alone():
    def crop(x, y):
        return slowly(0.002)(x, y)

    recorded(fit, compiled(), batches(3))
    latest, model = uplift_nb.current().steps, compiled()
    weights = model.get_weights()
    session = at_baseline(
        {"model": model, "data": examples(4000).shuffle(50).map(crop).batch(16)}, "model", "data"
    )
    with uplift_nb.record() as outer:
        session.run(None)
    report = session.path.result("baseline")
    assert (report.cause, report.findings[0].stage) == ("input", "map")
    assert [stage.method for stage in report._runs[0].stages][1:] == [
        "shuffle",
        "map",
        "batch",
        "repeat",
    ]
    assert outer.snapshot().steps.empty and uplift_nb.current().steps.equals(latest)
    assert all(map(np.array_equal, model.get_weights(), weights))


def test_the_last_loop_is_its_own_baseline_until_another_run_is_made():
    step, data = graph_step(0.01), batches(20)
    recorded(loop, step, data)
    session = at_baseline({})
    assert "It takes no time" in screen(session).question.proof
    session.run(None)
    assert session.path.result("baseline").cause == "compute"
    recorded(fit, compiled(), data)
    assert not session.attempt(lambda: session.run(None))
    assert "Another run has been made" in session.trouble.summary
    assert session.path.step == "synthetic-input"


def test_bad_input_is_shown_as_text_and_changes_nothing():
    session = Session({"model": compiled(), "data": examples(64)})
    session.pick("model", "data")
    assert not session.attempt(lambda: session.aim({"speedup": "<b>fast", "p95_s": ""}))
    assert "&lt;b&gt;fast" in render.messages(screen(session))
    session.aim({"speedup": "2", "p95_s": "50"})
    assert session.path.targets == uplift_nb.Targets(speedup=2, p95_s=0.05)
    assert not session.attempt(lambda: session.run(None))
    assert "not batched" in session.trouble.summary and session.path.step == "baseline"


def test_no_variable_is_replaced_unasked():
    names = {"tuned_ds": "mine"}
    session = Session(names)
    comparison = Comparison(
        "gain", Card("", ""), [Outcome(name="baseline", verdict="baseline")], ()
    )
    tuning = Tuning(dataset="faster", code="", comparison=comparison)
    session.path = type(session.path)(answers=(Answer("tune", tuning),))
    assert session.unused_name() == "tuned_ds2"
    for name in ("tuned_ds", "other", "tuned_ds"):
        session.keep(name)
    assert names == {"tuned_ds": "mine", "other": "faster"}
    session.keep("tuned_ds")
    assert names["tuned_ds"] == "faster"
    assert not session.attempt(lambda: session.keep("class"))


def test_an_interrupt_that_something_swallows_still_cancels():
    def swallow(*_):
        with suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)

    session = at_baseline({"model": compiled(), "data": batches(30)})
    assert not session.attempt(lambda: session.run(swallow))
    assert (session.trouble.title, session.path.step) == ("Interrupted", "baseline")


def at_profile(model, data):
    session = at_baseline({"model": model, "data": data}, "model", "data")
    while session.path.step != "profile":
        session.skip()
    return session


def test_a_slow_layer_is_shown_and_stands_on_the_last_screen():
    session = at_profile(compiled(step_s=0.03), batches(30))
    assert screen(session).question.title == "Which layer is slow?"
    session.run(None)
    assert "Takes.call" in screen(session).history[-1].headline.summary
    assert "Time by layer" in render.live(screen(session))
    while session.path.step != "end":
        session.skip()
    assert "Takes.call" in screen(session).ending[0].others[0].summary


def test_the_profile_is_passed_over_while_the_users_profiler_runs(tmp_path):
    session = at_profile(compiled(), batches(30))
    with tf.profiler.experimental.Profile(str(tmp_path)):
        assert session.attempt(lambda: session.run(None))
    assert "Not run. TensorFlow's profiler" in screen(session).history[-1].headline.summary
    assert session.path.step == "batch-size"


def test_a_question_is_shown_and_a_yes_repeats_the_test_with_it(monkeypatch):
    def tune(model, dataset, budget_s, namespace, pure, show):
        arms = [Outcome(name=name, verdict="baseline") for name in ("baseline", "tuned")]
        question = None if pure else Question("Does `load` keep nothing?", "", ("load",))
        tone = "gain" if pure == ["load"] else "unknown"
        comparison = Comparison(tone, Card("", ""), arms, (), _question=question)
        return Tuning(dataset=tone, code="", comparison=comparison)

    monkeypatch.setattr(experimenting, "tune", tune)
    monkeypatch.setattr(Path, "is_input_bound", True)
    session = at_baseline({"model": compiled(), "data": batches(9)})
    while session.path.step != "tune":
        session.skip()
    session.run(None)
    assert session.tuning is None
    assert "Does `load` keep nothing?" in screen(session).ending[-1].headline.summary
    session.say_yes(None)
    assert (session.path.step, session.question, session.tuning.dataset) == ("end", None, "gain")
