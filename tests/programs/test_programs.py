"""Programs that know nothing of the kit give the same results with it, and a verdict that holds."""

import os
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import uplift_nb

SCRIPTS = Path(__file__).parent / "scripts"
# Where a program waits for its input: the stage, and the function if it is one of its own.
WAITS_FOR = {
    "csv_columns": ("make_csv_dataset", None),
    "keras2_augmentation": (None, "NumpyArrayIterator"),
    "pair_generator": (None, "pairs"),
    "photo_folders": ("image_dataset_from_directory", None),
    "plain_tensorflow": ("map", "rotate"),
    "ragged_baskets": ("map", None),
    "scan_loader": (None, "Scans"),
    "sharded_records": ("map", "decode"),
    "weather_windows": ("timeseries_dataset_from_array", None),
}
NEEDS = {
    "keras2_augmentation": "tf_keras",
    "keras2_recommender": "tf_keras",
    "rare_fraud": "tensorboard",
}
# Between these gains from synthetic input, either verdict can be defended.
NO_GAIN, CLEAR_GAIN = 1.15, 1.5
PAIRS = ((tf.TensorSpec((None, 33)),) * 2, tf.TensorSpec((None,)))


def run(name, folder):
    """Runs the script as Python would, and returns its names."""
    path = SCRIPTS / f"{name}.py"
    names = {"__name__": "__main__", "__file__": str(path)}
    folder.mkdir()
    os.chdir(folder)
    exec(compile(path.read_text(), str(path), "exec"), names)
    return names


def results(names):
    """Every weight, state of an optimizer or a metric, history and number that it left behind."""
    found = {}
    for name, value in names.items():
        if isinstance(value, type):
            continue
        if isinstance(getattr(value, "history", None), dict):
            found[name] = list(value.history.values())
        elif hasattr(value, "variables"):
            owners = filter(None, [value, getattr(value, "optimizer", None)])
            lists = [o.variables() if callable(o.variables) else o.variables for o in owners]
            found[name] = [v.numpy().tobytes() for variables in lists for v in variables]
        elif isinstance(value, np.ndarray):
            found[name] = value.tobytes()
        elif isinstance(value, list) and all(isinstance(item, float) for item in value):
            found[name] = value
    return found


def synthetic_gain(names):
    """The speedup from synthetic input, and its interval."""
    dataset = None
    if "pairs" in names:  # a generator that has started cannot be borrowed
        dataset = tf.data.Dataset.from_generator(names["pairs"], output_signature=PAIRS)
    frame = uplift_nb.experiment("synthetic-input", None, dataset, budget_s=20).to_frame()
    assert "failed" not in set(frame.verdict), frame.note.tolist()
    return frame.loc["synthetic"]


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.stem for path in SCRIPTS.glob("*.py")))
def test_results_are_identical_and_the_verdict_holds(name, tmp_path, monkeypatch, capsys):
    pytest.importorskip(NEEDS.get(name, "tensorflow"))
    monkeypatch.chdir(tmp_path)
    alone = results(run(name, tmp_path / "alone"))
    with uplift_nb.record() as recorder:
        names = run(name, tmp_path / "watched")
    assert any(len(value) > 1 for value in alone.values() if isinstance(value, list))
    assert [key for key, value in results(names).items() if value != alone[key]] == []

    report = uplift_nb.diagnose(recorder.snapshot())
    gain = synthetic_gain(names)
    assert [key for key, value in results(names).items() if value != alone[key]] == []
    assert "uplift_nb:" not in capsys.readouterr().err

    both = f"{report}\n{gain}"
    assert report.cause != "unknown", both
    assert (report.cause == "input") == (name in WAITS_FOR), both
    if report.cause == "input":
        assert gain.speedup > NO_GAIN, both
        top, (stage, function) = report.findings[0], WAITS_FOR[name]
        assert top.stage == stage, both
        assert function in (None, top.function), both
    else:
        assert gain.speedup < CLEAR_GAIN or gain.low < NO_GAIN, both
