"""What format 2 added is derived from a file of format 1, whose figures stay as they were."""

import gzip
import json
from pathlib import Path

import made_up
import pytest

import uplift_nb
from uplift_nb._diagnosis.handover import discount_handover

FIXTURE = Path(__file__).with_name("version-1.uplift")
COMPILE = {
    **{"time_s": 0.0, "kind": "xla", "source": {}, "cause": "first"},
    **{"change": "", "argument": None, "call_s": 1.0},
}
BARE_LOOP = {"kind": "loop", "placement": None, "compiles": [], "work": None}


@pytest.fixture
def opened(tmp_path):
    """Opens the fixture's last run, with these keys changed in the file."""

    def open_with(**changes):
        records = [json.loads(line) for line in made_up.lines_of(FIXTURE.read_bytes())]
        for record in records:
            if record.get("record") == "run":
                record["value"] |= changes
        text = "".join(f"{json.dumps(record)}\n" for record in records)
        (tmp_path / "old").write_bytes(gzip.compress(text.encode()))
        return uplift_nb.load(tmp_path / "old")._runs[-1]

    return open_with


@pytest.mark.parametrize(
    ("changes", "framework"),
    [
        ({}, "TensorFlow"),
        ({"placement": {"framework": "JAX", "kind": "cpu"}}, "JAX"),
        (BARE_LOOP, ""),
        (BARE_LOOP | {"kind": "fit"}, "TensorFlow"),
        (BARE_LOOP | {"compiles": [COMPILE]}, "TensorFlow"),
        (BARE_LOOP | {"compiles": [COMPILE | {"by_jax": True}]}, "JAX"),
        (
            {
                "placement": None,
                "unavailable": {"input_wait": "steps are not split on Keras's torch backend"},
            },
            "Keras",
        ),
    ],
)
def test_the_framework(opened, changes, framework):
    assert opened(**changes).framework == framework


@pytest.mark.parametrize(
    ("reasons", "is_distributed", "codes"),
    [
        ({"stages": "autotuning is off", "gpu": "no NVIDIA or AMD driver found"}, False, {}),
        ({"stages": "TensorFlow gives none under tf.distribute, so only ..."}, True, {}),
        ({"gpu": "CUDA_VISIBLE_DEVICES='' hides every GPU"}, False, {"gpu": "gpu-hidden"}),
        ({"gpu": "NVML says: Driver/library version mismatch"}, False, {"gpu": "driver-mismatch"}),
    ],
)
def test_what_only_a_reason_said(opened, reasons, is_distributed, codes):
    run = opened(unavailable=reasons)
    assert (run.is_distributed, run.reason_codes) == (is_distributed, codes)
    assert run.unavailable == reasons


def test_what_only_an_arms_name_said(opened):
    def trial(experiment, *names):
        arms = [{"name": name, "verdict": "same"} for name in names]
        return {"experiment": experiment, "arms": arms, "is_complete": True}

    trials = [
        trial("callbacks", "without Saver", "without any"),
        trial("synthetic-input", "synthetic", "pipeline"),
    ]
    arms = [arm for trial in opened(trials=trials).trials for arm in trial.arms]
    assert [arm.is_reference for arm in arms] == [False, True, False, True]
    assert [arm.without_callback for arm in arms] == ["Saver", "", "", ""]


def test_a_loader_of_keras_2(opened):
    loader = {"method": None, "label": "Pairs", "kind": "pydataset"}
    stages = opened(stages=[loader, loader | {"written_at": {"file": "train.py"}}]).stages
    assert [stage.fit_starts_workers for stage in stages] == [False, True]


def test_the_handover_is_not_taken_out_twice_even_after_saving_again(tmp_path):
    old = uplift_nb.load(FIXTURE)
    old.save(tmp_path / "new")
    for recording in (old, uplift_nb.load(tmp_path / "new")):
        assert [discount_handover(run) is run for run in recording._runs] == [True, True]
