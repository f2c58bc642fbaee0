"""`MirroredStrategy` on two logical CPU devices, which need a process of their own."""

import importlib.util

import loopback
import numpy as np
import pytest
from naming import is_named

import uplift_nb

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("tensorflow"), reason="no TensorFlow")

GLOBAL_BATCH = 24
SLOW = {"input_s": 0.12, "steps": 20}
QUICK = {
    "next": {"input_s": 0.08},
    "in the graph": {"style": "in_graph", "input_s": 0.08},
}
STARVED = {
    "for": {"style": "for", "ends": True, **SLOW},
    "captured": {"style": "captured", **SLOW},
    "in a loop": {"style": "in_graph", "per_call": 4, "ends": True, **SLOW},
    "from a function": {"style": "from_function", **SLOW},
    "traced before": {"style": "in_graph", "traced_before": True, **SLOW},
    "keras": {"style": "keras", "ends": True, **SLOW},
}
if importlib.util.find_spec("tf_keras"):
    STARVED["tf_keras"] = {"style": "tf_keras", **SLOW}
    STARVED["tf_keras, in a loop"] = {"style": "tf_keras", "per_call": 4, **SLOW}
FED = {
    f"fed {style}": {"style": style, "compute_s": 0.1} for style in ("next", "in_graph", "keras")
}
FURTHER = {
    **STARVED,
    **FED,
    "eager": {"style": "eager", "compute_s": 0},
    "unwatched": {"style": "in_graph", "watched": False},
    "unwatched keras": {"style": "keras", "watched": False},
    "experiments": {"input_s": 0.03, "experiments": ["prefetch", "read-vs-decode"]},
}


@pytest.fixture(scope="module")
def quick(tmp_path_factory):
    return loopback.trained(1, QUICK, tmp_path_factory.mktemp("quick"))


@pytest.fixture(scope="module")
def further(tmp_path_factory):
    return loopback.trained(1, FURTHER, tmp_path_factory.mktemp("further"))


def verdict(result):
    return uplift_nb.diagnose(uplift_nb.Recording(result.runs))


def check_starved(result, steps):
    [run], report = result.runs, verdict(result)
    assert run.step_count == steps
    assert set(run.steps.examples) == {GLOBAL_BATCH}
    assert np.isnan(run.steps.sync_s).all()
    assert (run.steps.compute_s[~run.steps.warmup] >= 0.019).all()
    assert report.cause == "input"
    assert is_named(report.findings[0], "dataset_of.<locals>.load_batch")
    assert "read-vs-decode" in report.to_dict()["unavailable"]["stages"]


@pytest.mark.parametrize("name", QUICK)
def test_a_loop_has_its_steps_its_examples_and_its_slow_stage(quick, name):
    check_starved(quick[name], 16)


@pytest.mark.slow
@pytest.mark.parametrize("name", STARVED)
def test_so_has_every_other_way_to_train(further, name):
    check_starved(further[name], 20)


@pytest.mark.slow
@pytest.mark.parametrize("name", FED)
def test_input_from_memory_is_no_wait(further, name):
    report = verdict(further[name])
    assert report.cause == "compute"
    assert report.to_dict()["steps"]["input_wait_fraction"] < 0.08


@pytest.mark.slow
def test_the_replicas_threads_make_one_eager_run(further):
    assert [run.step_count for run in further["eager"].runs] == [16]
    assert "eager-step" in [finding.id for finding in verdict(further["eager"]).findings]


@pytest.mark.slow
def test_the_weights_are_those_of_a_run_that_nobody_watched(further):
    assert further["fed in_graph"].digests == further["unwatched"].digests
    assert further["fed keras"].digests == further["unwatched keras"].digests


@pytest.mark.slow
def test_a_loops_pipeline_is_measured_alone_and_its_step_is_not_replayed(further):
    answers = further["experiments"].answers
    assert answers["prefetch"].startswith("Refused: The last run's step takes batches that")
    assert "measured alone" in answers["read-vs-decode"]


@pytest.mark.parametrize("name", QUICK)
def test_one_worker_gets_no_ops_added_to_its_graph(quick, name):
    assert quick[name].answers["has markers"] is False
