"""The wizard's work on real jobs, with no widget."""

import runpy
import signal
import time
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
from uplift_nb._experiments.conclusion import MORE_TIME
from uplift_nb._frontends.wizard import screens
from uplift_nb._frontends.wizard.choices import EXAMPLE, LAST_DATA, LAST_MODEL
from uplift_nb._frontends.wizard.guide import Answer, Path
from uplift_nb._frontends.wizard.screens import screen
from uplift_nb._frontends.wizard.session import Session
from uplift_nb._frontends.wizard.typed import read_targets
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


def test_results_stay_while_the_job_is_the_same_and_a_new_job_is_offered():
    model, data = compiled(step_s=0.01), batches(20)
    recorded(fit, model, data.repeat(2))
    session = at_baseline({})
    assert "It takes no time" in screen(session).question.proof
    session.run(None)
    recorded(fit, model, data.repeat(2), steps_per_epoch=3)
    assert not session.check_job() and screen(session).warning is None

    recorded(fit, other := compiled(), data)
    assert not session.attempt(lambda: session.run(None)) and session.trouble is None
    assert "The job has changed" in render.warning(screen(session))
    assert session.path.result("baseline").cause == "compute"
    session.follow_job()
    assert (session.path.step, screen(session).warning) == ("baseline", None)
    other.compile("sgd", "mse", steps_per_execution=4)
    assert session.check_job()


def test_a_loop_that_runs_again_is_the_same_job_and_a_name_that_is_bound_anew_is_not():
    step, data = graph_step(0.01), batches(20)
    recorded(loop, step, data)
    session = at_baseline({})
    recorded(loop, step, data)
    assert not session.check_job()
    recorded(loop, graph_step(0.01), data)
    assert session.check_job()
    names = {"model": compiled(), "data": data}
    session = at_baseline(names, "model", "data")
    names["data"] = batches(20, size=8)
    assert session.check_job()
    del names["data"]
    assert not session.attempt(session.follow_job) and session.path.step == "pick"


def test_bad_input_is_shown_as_text_and_changes_nothing():
    session = Session({"model": compiled(), "data": examples(64)})
    session.pick("model", "data")
    assert not session.attempt(lambda: read_targets({"speedup": "<b>fast", "p95_s": ""}))
    assert "&lt;b&gt;fast" in render.messages(screen(session))
    session.skip()
    assert not session.attempt(lambda: session.run(None))
    assert "not batched" in session.trouble.summary and session.path.step == "baseline"


def comparison(tone, summary="", notes=(), question=None):
    arms = [Outcome(name="baseline", verdict="baseline"), Outcome(name="tuned", verdict="faster")]
    return Comparison(tone, Card("", summary), arms, notes, _question=question)


def test_no_variable_is_replaced_unasked():
    names = {"tuned_ds": "mine"}
    session = Session(names)
    session.path = Path(answers=(Answer("tune", comparison("gain"), dataset="faster"),))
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
    session.skip_the_rest()
    assert "Takes.call" in screen(session).ending[-1].headline.summary


def test_the_profile_is_passed_over_while_the_users_profiler_runs(tmp_path):
    session = at_profile(compiled(), batches(30))
    with tf.profiler.experimental.Profile(str(tmp_path)):
        assert session.attempt(lambda: session.run(None))
    assert "Not run. TensorFlow's profiler" in screen(session).history[-1].headline.summary
    assert session.path.step == "batch-size"


def at_tune(monkeypatch, tune):
    monkeypatch.setattr(experimenting, "tune", tune)
    monkeypatch.setattr(Path, "is_input_bound", True)
    session = at_baseline({"model": compiled(), "data": batches(9)})
    while session.path.step != "tune":
        session.skip()
    session.run(None)
    return session


def test_a_question_is_shown_and_a_yes_repeats_the_test_with_it(monkeypatch):
    def tune(model, dataset, budget_s, namespace, pure, show):
        question = None if pure else Question("Does `load` keep nothing?", "", ("load",))
        tone = "gain" if pure == ["load"] else "unknown"
        return Tuning(dataset=tone, code="", comparison=comparison(tone, question=question))

    session = at_tune(monkeypatch, tune)
    assert session.dataset is None
    assert render.text(screen(session)).count("Does `load` keep nothing?") == 1
    session.say_yes(lambda: session.run(None))
    assert (session.path.step, session.path.asking, session.dataset) == ("end", None, "gain")


def test_a_test_that_ran_out_of_time_can_be_given_more(monkeypatch):
    budgets = []

    def tune(model, dataset, budget_s, namespace, pure, show):
        budgets.append(budget_s)
        if len(budgets) == 2:
            raise KeyboardInterrupt
        found = comparison("unknown", f"Cannot tell. {MORE_TIME}")
        return Tuning(dataset=1, code="", comparison=comparison("gain") if budgets[1:] else found)

    def longer():
        session.measure_longer(screens.short_of_time(session), lambda: session.run(None))

    session = at_tune(monkeypatch, tune)
    assert "budget_s" not in render.text(screen(session))
    monkeypatch.setattr(screens, "can_click", lambda: True)
    assert 'Press "Measure for longer"' in render.text(screen(session))
    assert not session.attempt(longer) and session.path.result("tune")._tone == "unknown"
    assert session.attempt(longer) and not screens.short_of_time(session)
    assert budgets == [35, 105, 315] and session.path.step == "end"


def test_a_caveat_stands_once():
    session, caveat = Session({}), "Files may be in memory by now."
    results = [comparison("healthy", f"Result {n}. {caveat}", [caveat]) for n in range(2)]
    session.path = Path(answers=tuple(map(Answer, ("prefetch", "cache"), results)))
    assert render.saved(screen(session), is_open=True).count(caveat) == 1


def run_all(session, *skipped):
    while (step := session.path.step) != "end":
        session.skip() if step in skipped else session.run(lambda *_: None)
    return screen(session)


@pytest.mark.slow
def test_slow_input_and_one_of_two_like_callbacks_end_in_two_fixes_and_their_combined_gain():
    quick, slow = (
        keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs, s=s: time.sleep(s))
        for s in (0.0002, 0.03)
    )
    model, data = compiled(), examples(320).map(slowly(0.012)).batch(8)
    recorded(fit, model, data, epochs=2, callbacks=[quick, slow])
    session = at_baseline({"model": model, "data": data})
    gain, *fixes = run_all(session, "read-vs-decode", "prefetch", "parallelism", "cache").ending
    assert gain.headline.title.startswith("With both fixes"), render.text(screen(session))
    assert [fix.headline.title for fix in fixes] == [
        "Waiting for input",
        "Losing time between steps",
    ]
    assert "`LambdaCallback` number 2" in fixes[1].fix.steps[0] and len(fixes[1].fix.steps) == 1
    # A step waits 96 ms for its batch and 30 ms for the callback, so one fix gives 4.2x at most.
    assert session.path.answer("before-after").arms[0].speedup > 20
    assert "These are from `tune` and `callbacks`." in " ".join(str(uplift_nb.diagnose()).split())


@pytest.mark.slow
def test_the_example_runs_as_pasted_and_is_faster(tmp_path):
    session = at_baseline({})
    view = run_all(session, "read-vs-decode", "prefetch", "parallelism", "cache")
    assert view.ending[1].fix.diff, render.text(view)
    with uplift_nb.record() as recorder:
        (tmp_path / "pasted.py").write_text(view.script)
        runpy.run_path(str(tmp_path / "pasted.py"), run_name="__main__")
    before = session.path.result("baseline").to_dict()["steps"]["median_s"]
    assert recorder.snapshot().steps.duration_s.median() < before / 2
