"""A pipeline that takes the GIL or the cores from running steps, on made-up measurements."""

from dataclasses import replace

import numpy as np
import pytest
from test_properties import run_of

import uplift_nb
from uplift_nb._core.hardware import Placement
from uplift_nb._core.measurements import Stage, Work
from uplift_nb._core.source import Source
from uplift_nb._diagnosis.interference import charge_to_input

pytestmark = pytest.mark.all_rules


def python_stage(cpu_s):
    timings = dict.fromkeys(("per_element_s", "per_batch_s", "python_per_batch_s"), cpu_s)
    source = Source("tokenize", "train.py", 3)
    return Stage(
        "map", "map(f)", "map", source, python=True, python_cpu_per_batch_s=cpu_s, **timings
    )


def judged(rows, stage, **more):
    run = run_of(rows, stages=(stage,), cores=2, **more)
    return uplift_nb.diagnose(uplift_nb.Recording([run]))


def test_steps_that_queue_for_the_gil_are_input_bound_and_their_wait_stays_as_measured():
    report = judged([(0.0, 0.022, 0.0)] * 40, python_stage(0.02), gil_wait_s=0.003)
    assert (report.cause, report.findings[0].function) == ("input", "tokenize")
    assert report.findings[0].estimated_speedup == pytest.approx(22 / 7, rel=0.01)
    assert "wait for input 0% of the time, and lose about" in report.findings[0].summary
    assert report.to_dict()["steps"]["input_wait_fraction"] == 0


@pytest.mark.parametrize(
    ("step_s", "python_s", "gil_wait_s"),
    [
        pytest.param(0.022, 0.02, 2e-4, id="NumPy, which lets the GIL go"),
        pytest.param(0.022, 0.001, 0.005, id="the step's own Python"),
        pytest.param(0.3, 0.2, 0.004, id="a long step on a device"),
        pytest.param(0.022, 0.02, np.nan, id="not sampled"),
    ],
)
def test_python_that_costs_the_step_little_is_no_fault(step_s, python_s, gil_wait_s):
    report = judged([(0.0, step_s, 0.0)] * 40, python_stage(python_s), gil_wait_s=gil_wait_s)
    assert (report.cause, report.findings) == ("compute", [])


def test_steps_that_are_quick_once_the_pipeline_is_idle_were_slowed_by_it():
    stage = Stage("map", "map(f)", "map", per_element_s=0.03, per_batch_s=0.03)
    epoch = [(0.0, 0.04, 0.0)] * 13 + [(0.0, 0.02, 0.0)]
    run = run_of(epoch * 4, stages=(stage,), cores=2)
    run = replace(run, steps=replace(run.steps, epoch=np.arange(56) // len(epoch)))
    report = uplift_nb.diagnose(uplift_nb.Recording([run]))
    assert (report.cause, report.findings[0].stage) == ("input", "map")
    assert report.to_dict()["steps"]["input_wait_fraction"] == 0


def test_an_estimate_that_a_file_holds_is_not_counted_twice():
    rows, stage = [(0.015, 0.007, 0.0)] * 40, python_stage(0.02)
    report = judged(rows, stage, gil_wait_s=0.005, interference_s=39 * 0.015)
    assert report.findings[0].estimated_speedup == pytest.approx(22 / 7, rel=0.01)
    assert report.to_dict()["steps"]["input_wait_fraction"] == pytest.approx(15 / 22)


@pytest.mark.parametrize(
    ("kind", "each_s", "cause"),
    [("cpu", 0.015, "unknown"), ("cpu", 0.008, "compute"), ("gpu", 0.015, None)],
)
def test_a_model_on_the_cpu_is_not_healthy_beside_a_pipeline_that_takes_its_cores(
    kind, each_s, cause
):
    stage = Stage("map", "map(f)", "map", per_element_s=each_s, per_batch_s=each_s, parallelism=2)
    report = judged([(0.0, 0.01, 0.0)] * 40, stage, placement=Placement("TensorFlow", kind))
    assert ("takes 75% of the cores" in str(report).replace("\n ", "")) == (cause == "unknown")
    assert cause in (None, report.cause)


def test_a_pipeline_that_takes_turns_with_the_step_takes_nothing_from_it():
    rows = [(0.02, 0.004, 0.0), *[(0.02, 0.008, 0.0)] * 9] * 4
    run = replace(run_of(rows, stages=(python_stage(0.02),), cores=2), overlaps_input=False)
    assert charge_to_input(run).interference_s == 0
    assert charge_to_input(replace(run, overlaps_input=True)).interference_s > 0


@pytest.mark.parametrize(
    ("kind", "host_s", "cause"),
    [("loop", 0.0015, "unknown"), ("loop", 0.0005, "compute"), ("fit", 0.0015, "compute")],
)
def test_a_loop_is_not_healthy_while_unseen_code_takes_much_of_its_time(kind, host_s, cause):
    run = replace(run_of([(0.0, 1.5 * host_s, host_s)] * 40), kind=kind)
    assert uplift_nb.diagnose(uplift_nb.Recording([run])).cause == cause


@pytest.mark.parametrize(("host_s", "cause"), [(0.0005, "small_batch"), (0.0019, "unknown")])
def test_unseen_code_is_not_taken_for_the_fixed_cost_of_a_small_batch(host_s, cause):
    run = replace(run_of([(0.0, 0.0002, host_s)] * 40), kind="loop", work=Work(1e3, 0, 1e2, 9, 1e2))
    run = replace(run, steps=replace(run.steps, examples=np.full(40, 8.0)))
    assert uplift_nb.diagnose(uplift_nb.Recording([run])).cause == cause


def test_the_bar_agrees_with_a_verdict_on_time_that_was_measured_as_compute():
    time = judged([(0.0, 0.022, 0.0)] * 40, python_stage(0.02), gil_wait_s=0.003).to_dict()["time"]
    assert time["input_wait_s"] / time["compute_s"] == pytest.approx(15 / 7, rel=0.01)
    assert sum(time.values()) == pytest.approx(2 * time["total_s"])
