import pytest
from jobs import batches, compiled, fit, recorded, slowly

import uplift_nb
from uplift_nb import Targets, UpliftError, diagnose


def statuses(report):
    return {target["name"]: target["status"] for target in report.to_dict()["targets"]}


@pytest.fixture(scope="module")
def model():
    return compiled(step_s=0.005)


def test_met_missed_and_not_measured(model):
    targets = Targets(
        median_s=0.02,
        p95_s=30,
        examples_per_s=1,
        variation=9,
        input_wait_fraction=0.1,
        utilization=0.8,
    )
    with uplift_nb.record(targets=targets):
        fit(model, batches(14).map(slowly(0.05)))
    report = diagnose()
    assert statuses(report) == {
        "median_s": "missed",
        "p95_s": "met",
        "examples_per_s": "met",
        "variation": "met",
        "input_wait_fraction": "missed",
        "utilization": "unknown",
    }
    median, *_, utilization = report.to_dict()["targets"]
    assert (median["target"], median["value"]) == (0.02, report.to_dict()["steps"]["median_s"])
    assert utilization["value"] is None
    assert utilization["reason"] == report.to_dict()["unavailable"]["gpu"]
    assert "Target missed: median step" in str(report)
    assert "Target met:" in report._repr_html_()
    assert [level.value for level in report._page().measurements.charts[1].levels] == [20]
    assert statuses(diagnose(targets=Targets(median_s=5))) == {"median_s": "met"}


def test_speedup_is_over_the_run_before(model):
    slow = batches(12).map(slowly(0.08))
    recorded(fit, model, slow)
    quick = recorded(fit, model, batches(12))
    both = recorded(lambda: [fit(model, data) for data in (batches(12), slow)])
    assert statuses(diagnose(quick, targets=Targets(speedup=2))) == {"speedup": "met"}
    assert statuses(diagnose(both, targets=Targets(speedup=1))) == {"speedup": "missed"}


def test_without_steps_no_target_is_met():
    report = diagnose(recorded(lambda: None), targets=Targets(median_s=1))
    assert statuses(report) == {"median_s": "unknown"}
    assert "Target unknown" in str(report)


@pytest.mark.parametrize(
    "wrong", [{"median_s": -1}, {"p95_s": "1"}, {"speedup": float("nan")}, {"utilization": 80}]
)
def test_wrong_targets_are_named(wrong):
    with pytest.raises(UpliftError, match=next(iter(wrong))):
        Targets(**wrong)


def test_targets_are_values():
    assert repr(Targets(p95_s=2)) == "Targets(p95_s=2.0)"
    assert "p95 step at most 2.0 s" in Targets(p95_s=2)._repr_html_()
    with pytest.raises(UpliftError, match="Targets, not dict"):
        uplift_nb.record(targets={"p95_s": 2})
