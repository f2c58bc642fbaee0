"""Three worker processes on loopback. Lengths come from sleeps, since they share the cores."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import loopback
import numpy as np
import pytest
from naming import is_named

import uplift_nb
from uplift_nb._core.cluster import Cluster

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("tensorflow"), reason="no TensorFlow")
HAS_TF_KERAS = bool(importlib.util.find_spec("tf_keras"))

GLOBAL_BATCH = 24
# The buffers fill during the first step, and last for several more.
SLOW_INPUT = {"input_s": [0, 0.2, 0], "steps": 24}
SLOW_COMPUTE = {"compute_s": [0.02, 0.02, 0.15]}
ENDING = {"input_s": [0, 0.35, 0], "steps": 24, "ends": True}

QUICK = {"input": SLOW_INPUT, "compute": {**SLOW_COMPUTE, "early_collective": True}, "none": {}}
FURTHER = {
    "input: for": {"style": "for", **ENDING},
    "input: in the graph": {"style": "in_graph", **ENDING},
    "input: from a function": {"style": "from_function", **SLOW_INPUT},
    "input: eager": {"style": "eager", **SLOW_INPUT},
    "input: traced before": {"traced_before": True, **SLOW_INPUT},
    "compute: in a loop": {"style": "in_graph", "per_call": 3, "steps": 30, **SLOW_COMPUTE},
    "compute: XLA": {"xla": True, **SLOW_COMPUTE},
    "host": {"host_s": [0.15, 0, 0], "compute_s": 0.05, "side_collective": True},
    "watched": {"style": "in_graph", "ends": True, "early_collective": True},
    "unwatched": {"style": "in_graph", "ends": True, "early_collective": True, "watched": False},
    "experiments": {"input_s": 0.03, "experiments": ["synthetic-input", "read-vs-decode"]},
}
if HAS_TF_KERAS:
    FURTHER |= {
        "input: fit": {"style": "tf_keras", **SLOW_INPUT},
        "compute: fit": {"style": "tf_keras", **SLOW_COMPUTE},
        "unwatched fit": {"style": "tf_keras", "watched": False},
    }


@pytest.fixture(scope="module")
def quick(tmp_path_factory):
    return loopback.trained(3, QUICK, tmp_path_factory.mktemp("quick"))


@pytest.fixture(scope="module")
def further(tmp_path_factory):
    return loopback.trained(3, FURTHER, tmp_path_factory.mktemp("further"))


def verdict(result):
    return uplift_nb.diagnose(uplift_nb.Recording(result.runs, None, Cluster(3)))


def stragglers(report):
    return [(f.worker, f.worker_cause) for f in report.findings if f.cause == "straggler"]


def by_name(report):
    return {row["name"]: row for row in report.to_dict()["workers"]}


def check_slow_input(result):
    report = verdict(result)
    assert stragglers(report) == [(1, "input")]
    finding, steps = report.findings[0], report.to_dict()["steps"]
    assert finding.stage == "map" and is_named(finding, "dataset_of.<locals>.load_batch")
    assert finding.file.endswith("strategy_jobs.py")
    assert finding.host in finding.summary
    assert steps["count"] == 23
    assert steps["examples_per_s"] * steps["total_s"] == pytest.approx(23 * GLOBAL_BATCH)
    # A healthy worker's wait for the others is not its own wait for input.
    rows = by_name(report)
    assert rows["worker 0"]["input_wait_s"] < 0.25 * rows["worker 1"]["input_wait_s"]


def check_slow_compute(result):
    report = verdict(result)
    assert stragglers(report) == [(2, "compute")]
    rows = by_name(report)
    assert rows["worker 2"]["compute_s"] >= 0.15
    assert 0.02 <= rows["worker 0"]["compute_s"] < rows["worker 2"]["compute_s"] - 0.08


def test_a_worker_with_slow_input_is_found(quick):
    check_slow_input(quick["input"])


def test_a_worker_that_computes_slowly_is_found_past_early_collectives(quick):
    check_slow_compute(quick["compute"])


def test_equal_workers_raise_no_alarm(quick):
    report = verdict(quick["none"])
    assert [f.id for f in report.findings if f.severity == "problem"] == []
    assert all(row["sync_s"] > 0 for row in by_name(report).values())


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in FURTHER if name.startswith("input")])
def test_slow_input_is_found_however_it_is_fetched(further, name):
    if "eager" in name and pytest.importorskip("tensorflow").__version__.startswith("2.20."):
        pytest.skip("with or without the kit, this release stalls for seconds in eager collectives")
    check_slow_input(further[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in FURTHER if name.startswith("compute")])
def test_slow_compute_is_found_however_it_is_run(further, name):
    check_slow_compute(further[name])


@pytest.mark.slow
def test_work_that_overlaps_a_collective_stays_the_workers_own(further):
    report = verdict(further["host"])
    assert stragglers(report) == [(0, "host")]
    assert is_named(report.findings[0], "loop.<locals>.write_log")
    assert all(row["compute_s"] >= 0.045 for row in by_name(report).values())


@pytest.mark.slow
def test_a_step_that_was_traced_before_says_that_its_wait_is_unknown(further):
    for run in further["input: traced before"].runs:
        assert np.isnan(run.steps.sync_s).all()
        assert "traced before" in run.unavailable["waiting for other workers"]


@pytest.mark.slow
def test_the_weights_are_those_of_a_run_that_nobody_watched(further):
    assert further["watched"].digests == further["unwatched"].digests
    if HAS_TF_KERAS:
        assert further["compute: fit"].digests == further["unwatched fit"].digests


@pytest.mark.slow
def test_one_worker_measures_its_pipeline_alone_and_refuses_to_train(further):
    answers = further["experiments"].answers
    assert answers["synthetic-input"].startswith("Refused: This process is one of several")
    assert "measured alone" in answers["read-vs-decode"]


@pytest.mark.slow
def test_unusual_graphs_train_and_save_as_they_do_unwatched(tmp_path):
    script = Path(__file__).with_name("odd_steps.py")
    with loopback.started(2, [script, tmp_path], tmp_path) as workers:
        for index, worker in enumerate(workers):
            worker.wait(loopback.TIMEOUT_S)
            log = (tmp_path / f"worker-{index}.log").read_text()
            assert "internal error" not in log and "Traceback" not in log, log[-4000:]
    results = [json.loads((tmp_path / f"odd-{index}.json").read_text()) for index in range(2)]
    for name in results[0]:
        assert sum(each[name].pop("examples") for each in results) == 41, name
        for index, each in enumerate(results):
            assert each[name] == {"same": True, "steps": 6, "timed": True, "worker": index}, name


def saving(folder, job):
    command = ["-m", "uplift_nb", "run", "--save", f"{folder}/saved/", loopback.JOBS, folder]
    return loopback.started(3, [*command, json.dumps({"job": {**job, "watched": False}})], folder)


@pytest.mark.slow
def test_the_commands_find_the_straggler_in_a_folder(tmp_path):
    with saving(tmp_path, SLOW_COMPUTE) as workers:
        for worker in workers:
            worker.wait(loopback.TIMEOUT_S)
    command = ["-m", "uplift_nb", "report", "--json", tmp_path / "report.json", tmp_path / "saved"]
    printed = subprocess.run([sys.executable, *command], capture_output=True, text=True, check=True)
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["cause"], report["findings"][0]["worker"]) == ("straggler", 2)
    assert "3 workers, slowest first" in printed.stdout


@pytest.mark.slow
def test_a_killed_worker_is_reported(tmp_path):
    with saving(tmp_path, {"dies": 1, "steps": 3000}) as workers:
        assert workers[1].wait(loopback.TIMEOUT_S) == -9
        for index in (0, 2):
            loopback.wait_for(tmp_path / f"worker-{index}.log", "after warm-up")
    report = uplift_nb.diagnose(uplift_nb.load(tmp_path / "saved"))
    assert (report.findings[0].id, report.findings[0].worker) == ("lost-worker", 1)
    assert stragglers(report) == []
