"""The rules for a cluster, on simulated workers."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up_workers import BATCH, HOT, workers

import uplift_nb
from uplift_nb._core.cluster import Cluster, Worker
from uplift_nb._core.hardware import Device, OutOfMemory
from uplift_nb._core.measurements import Setting, Stage, Steps
from uplift_nb._core.slimming import slim
from uplift_nb._core.windows import cut
from uplift_nb._core.workers import WorkerRow
from uplift_nb._diagnosis.stragglers import pick
from uplift_nb._views.workers import WorkerTable


def verdict(runs, size=None, **cluster):
    known = Cluster(size or runs[0].worker.count, **cluster)
    return uplift_nb.diagnose(uplift_nb.Recording(runs, None, known))


def problems(report):
    return [(f.id, f.worker, f.worker_cause) for f in report.findings if f.severity == "problem"]


def with_steps(run, **columns):
    return replace(run, steps=replace(run.steps, **columns))


@given(st.integers(2, 12), st.sampled_from(["input", "host", "compute"]), st.integers(0, 999))
@settings(max_examples=25)
def test_a_straggler_is_found_with_its_host_and_its_own_cause(count, part, seed):
    slow = seed % count
    report = verdict(workers(count, more={(slow, part): 0.1}, seed=seed))
    assert problems(report) == [("straggler", slow, part)]
    assert report.cause == "straggler"
    assert report.findings[0].host == f"node-{slow}"
    assert f"node-{slow}" in report.findings[0].summary
    assert report.findings[0].estimated_speedup == pytest.approx(0.213 / 0.113, rel=0.05)
    assert report.to_dict()["workers"][0]["name"] == f"worker {slow}"


@given(st.integers(2, 40), st.integers(12, 80), st.floats(0, 0.5), st.integers(0, 999))
@settings(max_examples=40)
def test_noise_makes_no_straggler(count, steps, noise, seed):
    assert problems(verdict(workers(count, steps, noise=noise, seed=seed))) == []


def test_a_healthy_cluster_counts_each_step_once_and_the_examples_of_all():
    runs = workers()
    report = json.loads(json.dumps(verdict(runs).to_dict(), allow_nan=False))
    assert report["cause"] == "compute"
    assert report["steps"]["count"] == 59
    mean_s = runs[0].steps.duration_s[1:].mean()
    assert report["steps"]["examples_per_s"] == pytest.approx(3 * BATCH / mean_s)
    for row in report["workers"]:
        assert row["local_s"] + row["sync_s"] == pytest.approx(row["step_s"])


def test_workers_that_are_all_slow_get_the_ordinary_verdict():
    report = verdict(workers(more={(index, "input"): 0.2 for index in range(3)}))
    assert problems(report) == [("input-wait", None, None)]
    assert report.findings[0].experiment is None


def test_two_of_three_can_be_stragglers():
    report = verdict(workers(more={(0, "compute"): 0.1, (2, "input"): 0.2}))
    assert problems(report) == [("straggler", 2, "input"), ("straggler", 0, "compute")]


def test_one_fast_machine_makes_no_stragglers_of_the_rest():
    assert verdict(workers(16, more={(3, "compute"): -0.06})).cause == "compute"


def test_a_hot_card_is_its_workers_own_cause():
    runs = workers(4, more={(2, "compute"): 0.1}, gpus=2, cards={2: HOT})
    report = verdict(runs)
    assert problems(report) == [("straggler", 2, "throttling")]
    assert "heat" in report.findings[0].summary


def test_a_shared_card_is_its_workers_own_cause():
    runs = workers(4, more={(1, "compute"): 0.1}, gpus=1)
    [card] = runs[1].devices

    def client(pid, is_ours):
        about = replace(card.about, label="python", on=card.name, pid=pid, is_ours=is_ours)
        metrics = {"utilization": np.full(len(card.time_s), 0.45)}
        return Device(f"pid:{pid}@gpu:0", "client", card.time_s, card.span_s, metrics, about)

    runs[1] = replace(runs[1], devices=(card, client(10, True), client(11, False)))
    assert problems(verdict(runs)) == [("straggler", 1, "contention")]


def test_one_stall_is_no_straggler_but_regular_ones_are():
    numbers = np.arange(120)
    once = verdict(workers(3, 120, more={(1, "input"): 8.0 * (numbers == 50)}))
    assert "straggler" not in [finding.id for finding in once.findings]
    often = verdict(workers(3, 120, more={(1, "host"): 0.6 * (numbers % 8 == 0)}))
    assert problems(often) == [("straggler", 1, "host")]


def test_stalls_that_take_turns_are_no_one_workers():
    more = {(index, "input"): 0.3 * (np.arange(96) % 16 == index) for index in range(16)}
    assert problems(verdict(workers(16, 96, more=more))) == [("uneven-workers", None, None)]


def test_workers_whose_compute_takes_turns_at_being_slow_are_not_healthy():
    more = {(index, "compute"): 0.1 * (np.arange(96) % 16 == index) for index in range(16)}
    assert "The workers are uneven" in str(verdict(workers(16, 96, more=more))).splitlines()[0]


def test_a_worker_that_turns_slow_late_is_found_and_dated():
    report = verdict(workers(3, 400, more={(2, "compute"): 0.25 * (np.arange(400) >= 360)}))
    assert problems(report) == [("straggler", 2, "compute")]
    assert report.findings[0].since_step == 360


def test_time_that_goes_to_the_exchange_is_not_called_healthy():
    report = verdict(workers(exchange_s=0.3))
    assert (report.cause, [f.id for f in report.findings]) == ("unknown", ["slow-exchange"])


def test_without_timed_collectives_only_input_and_host_are_judged():
    def untimed(runs):
        return [with_steps(run, sync_s=run.steps.sync_s * np.nan) for run in runs]

    slow_input = verdict(untimed(workers(more={(1, "input"): 0.1})))
    assert problems(slow_input) == [("straggler", 1, "input")]
    assert verdict(untimed(workers(more={(1, "compute"): 0.1}))).cause == "unknown"


def test_workers_that_hold_different_steps_are_joined_by_number():
    # All are slow early on, and only one still holds those steps.
    early = {(index, "compute"): 0.3 * (np.arange(3000) < 2500) for index in range(3)}
    runs = workers(3, 3000, more=early)
    report = verdict([runs[0], slim(runs[1]), slim(runs[2], 100_000)])
    assert (report.cause, report.to_dict()["steps"]["count"]) == ("compute", 2999)
    report = verdict([slim(run) for run in runs]).to_dict()["steps"]
    assert report["examples_per_s"] * report["total_s"] == pytest.approx(2999 * 3 * BATCH)


def test_runs_are_joined_in_order_but_for_one_that_a_worker_trained_alone():
    first, second = workers(), workers(more={(1, "input"): 0.1})
    own = with_steps(first[0], sync_s=np.full(60, np.nan))
    report = verdict([own, *(run for pair in zip(first, second, strict=True) for run in pair)])
    assert problems(report) == [("straggler", 1, "input")]
    assert report.to_dict()["steps"]["count"] == 2 * 59


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda run: replace(cut(run, 0, 40), is_cut_short=True), "dead or unfinished after 40"),
        (lambda run: replace(run, ended_by="ValueError"), "ValueError after 60"),
        (lambda run: cut(run, 0, 2), "stopped after 2 of 60"),
        (lambda run: replace(run, steps=Steps.join([]), step_count=0), "stopped after 0 of 60"),
    ],
)
def test_a_dead_worker_is_named_and_not_those_that_it_took_down(change, words):
    runs = workers()
    runs = [replace(runs[0], ended_by="UnavailableError"), change(runs[1]), runs[2]]
    report = verdict(runs)
    assert (report.cause, problems(report)) == ("unknown", [("lost-worker", 1, None)])
    assert words in report.findings[0].summary
    assert words in report._repr_html_()


def test_a_missing_worker_is_reported_beside_a_straggler():
    runs = workers(4, more={(1, "compute"): 0.1})
    report = verdict(runs[:3], absent={"worker 3": "it left no file"}, notes=("A note.",))
    assert problems(report) == [("straggler", 1, "compute"), ("lost-worker", 3, None)]
    assert report.to_dict()["steps"]["examples_per_s"] is None
    assert "it left no file" in report.to_dict()["summary"]
    assert "A note." in str(report)


def test_a_missing_straggler_shows_in_how_long_the_others_wait():
    report = verdict(workers(more={(2, "input"): 0.2})[:2], absent={"worker 2": "it left no file"})
    assert (report.cause, problems(report)) == ("unknown", [("lost-worker", 2, None)])
    assert "a missing worker may be" in " ".join(str(report).split())


def test_files_that_are_all_unfinished_blame_no_one():
    report = verdict([replace(run, is_cut_short=True) for run in workers()])
    assert (report.cause, problems(report)) == ("unknown", [("lost-worker", None, None)])


def test_a_death_outranks_what_slows_all_but_a_job_that_still_runs_does_not():
    runs = workers(more={(index, "input"): 0.2 for index in range(3)})
    unfinished = [replace(run, is_cut_short=True) for run in runs]
    assert verdict([*runs[:2], unfinished[2]]).findings[0].id == "lost-worker"
    assert verdict(unfinished).cause == "input"


def test_an_interrupt_of_all_loses_no_one():
    runs = [replace(run, ended_by="KeyboardInterrupt") for run in workers()]
    assert verdict(runs).cause == "compute"


def test_running_out_of_memory_outranks_the_loss_that_it_caused():
    runs = workers()
    error = OutOfMemory(60, on_host=True)
    runs[2] = replace(runs[2], ended_by="ResourceExhaustedError", out_of_memory=error)
    assert problems(verdict(runs)) == [("out-of-memory", 2, None), ("lost-worker", 2, None)]


@pytest.mark.parametrize("steps", [1, 2, 5])
def test_too_few_steps_give_no_verdict(steps):
    assert verdict(workers(3, steps, more={(1, "input"): 0.1})).cause == "unknown"


def test_a_folder_without_steps_names_its_workers():
    report = verdict([], 1, absent={"worker 0": "it ended before its first step"})
    assert report.cause == "unknown"
    assert "before its first step" in str(report)


def test_a_chief_is_told_from_worker_0():
    tasks = [Worker(0, 3, "chief", True), *(Worker(i, 3, "worker", True) for i in range(2))]
    runs = workers(more={(0, "host"): 0.1})
    report = verdict([replace(run, worker=task) for run, task in zip(runs, tasks, strict=True)])
    assert report.findings[0].summary.startswith("Chief")
    assert {row["name"] for row in report.to_dict()["workers"]} == {task.name for task in tasks}


def test_one_workers_own_report_does_not_call_waiting_healthy():
    waits = workers(more={(1, "input"): 0.2})[0]
    report = uplift_nb.diagnose(uplift_nb.Recording([waits]))
    assert report.cause == "unknown"
    assert "--save" in report.to_dict()["summary"]
    assert uplift_nb.diagnose(uplift_nb.Recording(workers()[:1])).cause == "compute"


def test_256_workers_of_8_gpus_make_a_small_page():
    runs = workers(256, 30, more={(77, "input"): 0.1}, gpus=8)
    report = verdict(runs[:-1], absent={"worker 255": "it left no file"})
    page, lines = report._repr_html_(), str(report).splitlines()
    assert problems(report)[0] == ("straggler", 77, "input")
    assert len(page) < 200_000
    assert len(lines) < 80
    assert "Simulated" in lines[0]
    assert "worker 255: missing" in page
    assert len(report.to_dict()["workers"]) == 256


def test_names_stay_text():
    runs = workers(12, more={(1, "input"): 0.1})
    report = verdict([replace(run, setting=Setting(host="<i>\x1b[2J")) for run in runs])
    rows = (WorkerRow("<i>", remark="<i>", extras={"<i>": "<i>"}),) * 12
    assert "<i>" not in report._repr_html_() + WorkerTable(rows, ("<i>",)).html()
    assert "\x1b" not in str(report)


def test_a_worker_without_figures_is_not_picked_nor_compared_with():
    assert pick([0.2] * 3, [np.nan, 0.19, np.nan]) == []
    assert [found.position for found in pick([0.2] * 3, [np.nan, 0.19, 0.1])] == [1]


@pytest.mark.parametrize(("first_s", "expected"), [(0.13, []), (0.2, [("straggler", 0, "input")])])
def test_equally_slow_pipelines_make_no_straggler(first_s, expected):
    runs = [
        replace(run, stages=(Stage("map", "map(load)", "map", per_batch_s=seconds),))
        for run, seconds in zip(
            workers(more={(0, "input"): 0.035, (1, "input"): 0.025}),
            (first_s, 0.13, 0.13),
            strict=True,
        )
    ]
    assert [p for p in problems(verdict(runs)) if p[:2] == ("straggler", 0)] == expected
