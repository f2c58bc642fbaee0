"""The wizard's decisions, on made-up answers and with no widget."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from test_properties import run_of

from uplift_nb._core.measurements import Compile, Eager, Work
from uplift_nb._core.outcome import Outcome
from uplift_nb._core.source import Source
from uplift_nb._diagnosis.verdict import judge
from uplift_nb._experiments.conclusion import tone_of
from uplift_nb._frontends.wizard import script
from uplift_nb._frontends.wizard.guide import END, PICK, Job, Path
from uplift_nb._views.comparison import Comparison
from uplift_nb._views.report import Report
from uplift_nb._views.view import Card

HEALTHY = run_of([(0, 0.05, 0)] * 30)
TINY = run_of([(0, 0.003, 0)] * 30, work=Work(1e3, 0, 1e3, 50, 100))
RECOMPILES = tuple(
    Compile(n / 2 + 0.1, "xla", Source(), "shape", "", "x", 0.5, 0.45, framework="TensorFlow")
    for n in range(30)
)
BASELINES = {
    "input": Report(judge([run_of([(0.04, 0.01, 0)] * 30)])),
    "compute": Report(judge([HEALTHY])),
    "small_batch": Report(judge([TINY])),
    "eager": Report(judge([replace(HEALTHY, eager=Eager(200, 0.8))])),
    "retracing": Report(judge([run_of([(0, 0.5, 0)] * 30, compiles=RECOMPILES)])),
}
INPUT_STEPS = ("read-vs-decode", "prefetch", "parallelism", "cache", "tune", END)


def measured(**speedups):
    """A speedup alone is known closely. With it may come its interval."""
    arms = [Outcome(name="baseline", verdict="baseline")]
    for name, value in speedups.items():
        speedup, low, high = (
            value if isinstance(value, tuple) else (value, value * 0.97, value * 1.03)
        )
        verdict = "faster" if low > 1 else "same" if high < 1.05 else "inconclusive"
        arms.append(Outcome(name=name, speedup=speedup, low=low, high=high, verdict=verdict))
    return Comparison(tone_of(arms), Card("", ""), arms, ())


def after_synthetic(cause, speedup, job=None):
    assert BASELINES[cause].cause == cause
    path = Path().picked(job or Job("pipeline")).skipped().answered(BASELINES[cause])
    return path.skipped() if speedup is None else path.answered(measured(synthetic=speedup))


@pytest.mark.parametrize(
    ("cause", "speedup", "job", "ahead"),
    [
        ("input", 4, None, INPUT_STEPS),
        ("input", None, None, INPUT_STEPS),
        ("input", (2, 0.8, 5), None, INPUT_STEPS),
        ("compute", 1.5, None, INPUT_STEPS),
        ("input", 4, Job("loader"), ("parallelism", END)),
        ("input", 1, None, ("recompiles", "profile", "batch-size", "xla", "hardware", END)),
        ("compute", 1, Job("loader", on_jax=True), ("recompiles", "hardware", END)),
        (
            "small_batch",
            1.2,
            None,
            ("recompiles", "profile", "batch-size", "xla", "steps-per-execution", "hardware", END),
        ),
        ("eager", 1, None, ("recompiles", "profile", "batch-size", "graph", "hardware", END)),
        ("retracing", 30, None, ("recompiles", "xla", "hardware", END)),
    ],
)
def test_the_route_follows_the_evidence(cause, speedup, job, ahead):
    path = after_synthetic(cause, speedup, job)
    assert path.route == (PICK, "targets", "baseline", "synthetic-input", *ahead)
    assert path.step == ahead[0]


def test_an_experiment_overrules_the_baseline():
    assert after_synthetic("input", 4).verdict.findings[0].outcome == "confirmed"
    assert after_synthetic("input", 1).verdict.cause == "unknown"


def through(path, **answers):
    while path.step not in ("before-after", END):
        path = path.answered(answers.get(path.step.replace("-", "_")))
    return path


def test_the_cure_comes_before_a_larger_gain_and_the_mildest_setting_is_taken():
    sweep = measured(**{"batch 16": 0.5, "batch 128": 3.6, "batch 256": 4.0})
    calls = measured(**{"16 per call": 6.0})
    path = through(after_synthetic("small_batch", 1), batch_size=sweep, steps_per_execution=calls)
    assert (path.step, path.setting[:2]) == ("before-after", ("batch-size", 128))


def test_a_healthy_job_keeps_its_batch_unless_the_gain_is_large():
    path = after_synthetic("compute", 1)
    assert through(path, batch_size=measured(**{"batch 64": 1.3})).step == END
    both = through(path, batch_size=measured(**{"batch 64": 2}), xla=measured(**{"xla on": 1.2}))
    assert both.setting[:2] == ("xla", True)
    assert "jit_compile=True" in script.code_for(both.setting, both.job)


def test_going_back_forgets_one_answer_and_can_change_the_route():
    path = after_synthetic("input", 4).back()
    assert (path.step, path.result("baseline")) == ("synthetic-input", BASELINES["input"])
    assert path.answered(measured(synthetic=1)).step == "recompiles"


MOVES = st.lists(st.sampled_from(["answer", "answer", "answer", "skip", "back"]), max_size=40)


@given(MOVES, st.builds(Job, st.sampled_from(["pipeline", "loader", "arrays"])), st.data())
def test_any_clicks_lead_on_to_the_end(moves, job, data):
    arms = {"synthetic-input": "synthetic", "batch-size": "batch 64", "xla": "xla on"}
    arms |= {"parallelism": "workers 4", "graph": "graph", "steps-per-execution": "4 per call"}
    path = Path()
    for move in [*moves, *["answer"] * 20]:
        if move != "answer":
            path = path.skipped() if move == "skip" else path.back()
        elif path.step == PICK:
            path = path.picked(job)
        elif path.step == "baseline":
            path = path.answered(BASELINES[data.draw(st.sampled_from(list(BASELINES)))])
        else:
            speedup = data.draw(st.sampled_from([1, 3]))
            path = path.answered(
                measured(**{arms[path.step]: speedup}) if path.step in arms else None
            )
        assert len(set(path.route)) == len(path.route) and path.route[-1] == END
        assert path.setting is None or script.code_for(path.setting, job)
    assert path.step == END


def test_every_step_says_two_sentences_and_a_slow_pipeline_takes_two_minutes():
    for step, lines in script.STEPS.items():
        sentences = [lines.what, lines.why]
        assert step == END or all(s.endswith(".") and ". " not in s for s in sentences)
    path = after_synthetic("input", 4)
    assert sum(script.lines(path, step).budget_s for step in path.route) <= 110
