"""The wizard's decisions, on made-up answers and with no widget."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from test_properties import run_of

from uplift_nb._core.errors import UpliftError
from uplift_nb._core.measurements import Compile, Eager, HostCost, Work
from uplift_nb._core.observations import StepPart
from uplift_nb._core.outcome import Outcome
from uplift_nb._core.source import Source
from uplift_nb._diagnosis.verdict import judge
from uplift_nb._experiments.conclusion import tone_of
from uplift_nb._frontends.wizard import script
from uplift_nb._frontends.wizard.ending import ending
from uplift_nb._frontends.wizard.guide import END, INPUT_TESTS, PICK, Answer, Job, Path
from uplift_nb._frontends.wizard.typed import read_targets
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
STEP_TESTS = {"profile", "batch-size", "xla", "graph", "steps-per-execution", "callbacks"}
PIPELINE = Job("pipeline", frozenset({"synthetic-input", *INPUT_TESTS, *STEP_TESTS}))
LOADER = Job("loader", frozenset({"synthetic-input", "parallelism"}))
DATA_LOADER = Job(
    "dataloader", frozenset({"synthetic-input", "prefetch", "parallelism", "tune", "batch-size"})
)
FOR_INPUT = ("synthetic-input", *INPUT_TESTS)


def two_causes(wait_s, callback_s):
    cost = HostCost(Source("Upload", "cell 2", 3), "callback", 30 * callback_s, 30)
    return Report(judge([run_of([(wait_s, 0.01, callback_s)] * 30, host_costs=(cost,))]))


def measured(**speedups):
    """A speedup alone is known closely. With it may come its interval."""
    arms = [Outcome(name="baseline", verdict="baseline", examples_per_s=100)]
    for name, value in speedups.items():
        speedup, low, high = (
            value if isinstance(value, tuple) else (value, value * 0.97, value * 1.03)
        )
        verdict = "faster" if low > 1 else "same" if high < 1.05 else "inconclusive"
        arm = Outcome(name=name, speedup=speedup, low=low, high=high, verdict=verdict)
        callback = name.removeprefix("without ") * name.startswith("without ")
        arms.append(replace(arm, examples_per_s=100 * speedup, without_callback=callback))
    return Comparison(tone_of(arms), Card("", ""), arms, ())


def answer(path, result):
    return path.answered(Answer(path.step, result))


def walk(baseline, job=PIPELINE, until=END, **results):
    """Steps that have no result here are skipped."""
    path = answer(Path().picked(job).skipped(), BASELINES.get(baseline, baseline))
    while path.step not in (until, END):
        result = results.get(path.step.replace("-", "_"))
        path = answer(path, result) if result else path.skipped()
    return path


def titles(path):
    return [view.headline.title for view in ending(path)]


@pytest.mark.parametrize(
    ("cause", "speedup", "job", "route"),
    [
        ("input", 4, PIPELINE, " ".join(FOR_INPUT)),
        ("input", None, PIPELINE, " ".join(FOR_INPUT)),
        ("input", (2, 0.8, 5), PIPELINE, " ".join(FOR_INPUT)),
        ("compute", 1.5, PIPELINE, " ".join(FOR_INPUT)),
        ("input", 4, LOADER, "synthetic-input parallelism"),
        ("input", 4, DATA_LOADER, "synthetic-input prefetch parallelism tune"),
        ("compute", 1, DATA_LOADER, "synthetic-input recompiles batch-size hardware"),
        ("input", 1, PIPELINE, "synthetic-input recompiles profile batch-size xla hardware"),
        (
            "small_batch",
            1.2,
            PIPELINE,
            "batch-size synthetic-input recompiles profile xla steps-per-execution hardware",
        ),
        ("eager", 1, PIPELINE, "graph synthetic-input recompiles profile batch-size hardware"),
        ("retracing", 30, PIPELINE, "recompiles xla synthetic-input hardware"),
    ],
)
def test_the_route_follows_the_evidence(cause, speedup, job, route):
    assert BASELINES[cause].cause == cause
    path = walk(cause, job, synthetic_input=speedup and measured(synthetic=speedup))
    assert path.route == (PICK, "targets", "baseline", *route.split(), END)


def test_an_experiment_overrules_the_baseline():
    confirmed = walk("input", synthetic_input=measured(synthetic=4))
    assert confirmed.verdict.findings[0].outcome == "confirmed"
    assert walk("input", synthetic_input=measured(synthetic=1)).verdict.cause == "unknown"


BOTH = {"tune": measured(tuned=2), "callbacks": measured(**{"without Upload": 1.5})}


def test_causes_are_treated_in_the_order_of_their_cost_and_end_with_their_combined_gain():
    both = {**BOTH, "before_after": measured(fixed=6)}
    path = walk(two_causes(0.06, 0.03), **both)
    assert path.route[3:] == (*FOR_INPUT, "callbacks", "before-after", END)
    assert titles(path) == [
        "With both fixes, steps are 6.0x as fast",
        "Waiting for input",
        "Losing time between steps",
    ]
    path = walk(two_causes(0.03, 0.06), **both)
    assert path.route[3:] == ("callbacks", *FOR_INPUT, "before-after", END)
    assert titles(path)[1:] == ["Losing time between steps", "Waiting for input"]


def test_without_the_last_test_the_ending_has_the_best_that_was_measured():
    path = walk(two_causes(0.06, 0.03), **BOTH)
    assert titles(path)[0] == "With the best of 2 fixes, steps are 2.0x as fast"
    path = walk("compute", xla=measured(**{"xla on": 1.3}))
    assert titles(path)[0] == "With the fix, steps are 1.30x as fast"
    path = walk("input", prefetch=measured(**{"prefetch 4": 1.2}), parallelism=measured(wide=3))
    assert titles(path) == [
        "The best that was measured: steps are 3.0x as fast",
        "Waiting for input",
    ]
    assert ending(path)[1].headline.fix


def with_host_code(wait_s, host_s):
    cost = HostCost(Source("save", "cell 2", 3), "code", 30 * host_s, 30)
    return Report(judge([run_of([(wait_s, 0.01, host_s)] * 30, host_costs=(cost,))]))


def test_a_small_gain_does_not_lead_while_a_costlier_cause_has_no_test():
    assert titles(walk(with_host_code(0.02, 0.07), tune=measured(tuned=1.25))) == [
        "Losing time between steps: up to 3.4x faster once fixed (saves 2.1 s)",
        "With the tested change, steps are 1.25x as fast",
        "Waiting for input",
    ]
    assert titles(walk(with_host_code(0.06, 0.03), tune=measured(tuned=2.5))) == [
        "With the tested change, steps are 2.5x as fast",
        "Waiting for input",
        "Losing time between steps: up to 1.4x faster once fixed (saves 900 ms)",
    ]


def test_a_cause_keeps_its_own_fix_unless_a_setting_cures_it():
    cause, gain = ending(walk("input", tune=measured(tuned=1.1)))
    assert cause.headline.fix and "up to 5.0x" in cause.headline.title
    assert gain.headline.title == "With the tested change, steps are 1.10x as fast"
    assert ending(walk("input", tune=measured(tuned=2)))[1].headline.fix
    assert not ending(walk("input", tune=measured(tuned=4)))[1].headline.fix
    # Leaving a callback out shows its cost, but its own fix is the one that keeps its work.
    *_, callback = ending(walk(two_causes(0.06, 0.03), **BOTH))
    assert callback.headline.fix == two_causes(0.06, 0.03).findings[1].fix


def test_each_slow_callback_keeps_its_own_fix():
    names = ("Upload", "Plot")
    costs = tuple(HostCost(Source(name, "cell 2", 3), "callback", 0.9, 30) for name in names)
    baseline = Report(judge([run_of([(0, 0.01, 0.06)] * 30, host_costs=costs)]))
    path = walk(baseline, callbacks=measured(**{f"without {name}": 1.7 for name in names}))
    cards = [view.headline for view in ending(path)[1:]]
    assert [card.fix for card in cards] == [finding.fix for finding in baseline.findings]
    assert len(cards) == 2 and all(name in str(cards) for name in names)


def test_xla_is_not_tried_on_a_step_that_holds_python():
    part = StepPart("python", Source("score", "cell 2", 3), wall_s=0.03, cpu_s=0.03)
    assert "xla" not in walk(Report(judge([replace(HEALTHY, step_parts=(part,))]))).route
    assert "xla" in walk("compute").route


def test_a_larger_batch_is_no_answer_to_another_fault():
    assert not walk(with_host_code(0, 0.03), batch_size=measured(**{"batch 256": 6})).remedies


def test_a_setting_that_does_not_win_again_is_not_recommended():
    path = walk("compute", xla=measured(**{"xla on": 1.3}), before_after=measured(fixed=1))
    assert not path.remedies and len(ending(path)) == 1


def chosen(path):
    return [(remedy.step, *remedy.values) for remedy in path.remedies]


def test_the_cure_comes_before_a_larger_gain_and_the_mildest_setting_is_taken():
    sweep = measured(**{"batch 16": 0.5, "batch 128": 3.6, "batch 256": 4.0})
    calls = measured(**{"16 per call": 6.0})
    path = walk("small_batch", batch_size=sweep, steps_per_execution=calls)
    assert chosen(path) == [("batch-size", 128)]


def test_a_healthy_job_keeps_its_batch_unless_the_gain_is_large():
    assert not chosen(walk("compute", batch_size=measured(**{"batch 64": 1.3})))
    large = measured(**{"batch 64": 2})
    assert chosen(walk("compute", batch_size=large)) == [("batch-size", 64)]
    path = walk("compute", batch_size=large, xla=measured(**{"xla on": 1.2}))
    assert chosen(path) == [("xla", True)]


def test_going_back_forgets_one_answer_and_can_change_the_route():
    path = walk("input", until="read-vs-decode", synthetic_input=measured(synthetic=4)).back()
    assert (path.step, path.result("baseline")) == ("synthetic-input", BASELINES["input"])
    assert answer(path, measured(synthetic=1)).step == "recompiles"


MOVES = st.lists(st.sampled_from(["answer", "answer", "answer", "skip", "back"]), max_size=40)


@given(MOVES, st.sampled_from([PIPELINE, LOADER, DATA_LOADER]), st.data())
def test_any_clicks_lead_on_to_an_ending(moves, job, data):
    arms = {"synthetic-input": "synthetic", "batch-size": "batch 64", "xla": "xla on"}
    arms |= {"parallelism": "workers 4", "graph": "graph", "steps-per-execution": "4 per call"}
    arms |= {"tune": "tuned", "before-after": "fixed"}
    path = Path()
    for move in [*moves, *["answer"] * 20]:
        if move != "answer":
            path = path.skipped() if move == "skip" else path.back()
        elif path.step == PICK:
            path = path.picked(job)
        elif path.step == "baseline":
            path = answer(path, BASELINES[data.draw(st.sampled_from(list(BASELINES)))])
        else:
            speedup = data.draw(st.sampled_from([1, 3]))
            path = answer(
                path, measured(**{arms[path.step]: speedup}) if path.step in arms else None
            )
        assert len(set(path.route)) == len(path.route) and path.route[-1] == END
    assert path.step == END and titles(path)
    assert not path.remedies or any("3.0x as fast" in title for title in titles(path))


def test_every_step_says_two_sentences_and_a_slow_pipeline_takes_two_minutes():
    for step, lines in script.STEPS.items():
        sentences = [lines.what, lines.why]
        assert step == END or all(s.endswith(".") and ". " not in s for s in sentences)
    path = walk("input")
    assert sum(script.lines(path, step).budget_s for step in path.route) <= 110


@pytest.mark.parametrize(
    ("name", "words", "value"),
    [
        *(("examples_per_s", words, 1000) for words in ("1,000", " 1 000", "1_000", "1e3", "1k")),
        ("examples_per_s", "12,345.5", 12345.5),
        *(("speedup", words, 1.5) for words in ("1.5", "1,5", "1.5x", "1.5 X")),
        *(("p95_s", words, 0.5) for words in ("500", "500 ms", "0.5s", "0,500 s")),
    ],
)
def test_targets_are_read_as_people_type_them(name, words, value):
    assert getattr(read_targets({name: words}), name) == pytest.approx(value)


@pytest.mark.parametrize("words", ["fast", "0", "-2", "1,2,3", "nan", "1e999", "2 ms"])
def test_what_is_no_number_is_refused(words):
    with pytest.raises(UpliftError, match="needs a number above 0"):
        read_targets({"speedup": words})
