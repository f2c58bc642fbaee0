"""The handover of a ready batch is in the measured wait, and in no verdict."""

from dataclasses import replace
from math import nan

import made_up
import numpy as np
import pytest

import uplift_nb
from uplift_nb._core.measurements import Stage
from uplift_nb._core.slimming import slim
from uplift_nb._core.summary import summarise_runs
from uplift_nb._diagnosis.handover import discount_handover


def run_of(wait_s, count=60, compute_s=0.001, **options):
    return made_up.Clockwork().train(wait_s, np.full(count, compute_s), **options).run()


@pytest.mark.parametrize("batches", [1, 4])
@pytest.mark.parametrize(
    ("fetch_s", "stage_s", "handover_s"),
    [(1e-3, 5e-5, 1e-3), (1e-3, 9e-4, 3e-4), (1e-3, nan, 3e-4), (0.05, 5e-5, 3e-4)],
)
def test_a_slow_handover_is_no_wait_where_the_stages_are_quick(
    fetch_s, stage_s, handover_s, batches
):
    stages = (Stage("batch", "batch(1)", "batch", per_batch_s=stage_s),)
    run = replace(run_of(fetch_s, batches=batches), stages=stages, batches_per_call=batches)
    run = discount_handover(run)
    assert run.steps.input_wait_s * batches == pytest.approx(fetch_s - handover_s, abs=1e-9)
    assert run.steps.compute_s * batches == pytest.approx(0.001 + handover_s)


def test_a_file_holds_the_measured_wait_and_the_verdict_leaves_the_handover_out(tmp_path):
    uplift_nb.Recording([run_of(0.00025)]).save(tmp_path / "a")
    recording = uplift_nb.load(tmp_path / "a")
    assert recording.steps["input_wait_s"].to_numpy() == pytest.approx(0.00025)
    report = uplift_nb.diagnose(recording).to_dict()
    assert report["steps"]["input_wait_fraction"] == pytest.approx(0.2)
    assert (
        report["summary"] == "Steps spend 100% of their time computing, and 0% waiting for input."
    )


@pytest.mark.parametrize("waits_s", [[0.00025], [0.002, 0, 0, 0]])
def test_summarised_steps_lose_as_much_as_they_would_one_by_one(waits_s):
    run = run_of(np.resize(waits_s, 4000), 4000)
    summarised = slim(run)
    assert len(summarised.steps) < 1000
    shares = [summarise_runs([discount_handover(r)]).input_wait_fraction for r in (summarised, run)]
    assert shares[0] == pytest.approx(shares[1], abs=1e-9)
    assert uplift_nb.diagnose(uplift_nb.Recording([summarised])).cause == (
        uplift_nb.diagnose(uplift_nb.Recording([run])).cause
    )
