"""Other libraries do not notice the kit, and what it saves gives nobody away."""

import functools
import gc
import gzip
import json
import os
import subprocess
import time
import weakref

import cloudpickle
import keras
import pytest
import tensorflow as tf
from jobs import batches, compiled, fit, recorded

import uplift_nb
from uplift_nb._core import privacy
from uplift_nb._frameworks.keras_versions import method_cell
from uplift_nb._samplers import processes

TRAINER = next(kind for kind in keras.Model.__mro__ if "fit" in vars(kind))


def test_bound_methods_can_be_sent_to_a_worker():
    model = compiled()
    with uplift_nb.record():
        for method in (model.predict, model.fit, model.optimizer.apply):
            assert cloudpickle.loads(cloudpickle.dumps(method.__func__)) is method.__func__
        assert cloudpickle.loads(cloudpickle.dumps(model.predict))(tf.ones((2, 8))).shape == (2, 1)


def test_locals_that_a_stack_sample_saw_are_freed_without_the_garbage_collector():
    """They may be a batch on the GPU, or an object whose finaliser cannot run just anywhere."""
    seen = []

    def plot(batch, logs):
        local = set()
        seen.append(weakref.ref(local))
        time.sleep(0.06)

    callback = keras.callbacks.LambdaCallback(on_train_batch_end=plot)
    gc.disable()
    try:
        recorded(fit, compiled(), batches(8), callbacks=[callback])
        assert [ref() for ref in seen] == [None] * 8
    finally:
        gc.enable()


def autolog(monkeypatch, kind, *, has_wraps=False):
    calls, original = [], kind.fit

    def wrapper(*args, run_name=None, **kwargs):
        calls.append(run_name)
        return original(*args, **kwargs)

    monkeypatch.setattr(kind, "fit", functools.wraps(original)(wrapper) if has_wraps else wrapper)
    method_cell.cache_clear()
    return calls


@pytest.mark.parametrize("kind", [TRAINER, keras.Model, keras.Sequential])
@pytest.mark.parametrize(("is_first", "has_wraps"), [(True, False), (True, True), (False, False)])
def test_another_librarys_wrapper_of_fit_works(monkeypatch, kind, is_first, has_wraps):
    model = compiled()
    calls = autolog(monkeypatch, kind, has_wraps=has_wraps) if is_first else None
    with uplift_nb.record() as recorder:
        calls = calls if is_first else autolog(monkeypatch, kind)
        fit(model, batches(3), run_name="mine")
    assert recorder.snapshot().stages.stage.tolist() == ["from_tensor_slices", "batch"]
    assert calls == ["mine"]


def test_an_experiment_opens_no_run_of_an_autologger(monkeypatch):
    calls = autolog(monkeypatch, TRAINER)
    result = uplift_nb.experiment("synthetic-input", compiled(), batches(9), budget_s=5)
    assert result.to_frame().step_s["baseline"] > 0
    assert not calls


def test_files_and_reports_hold_no_argument_value_and_no_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", os.path.dirname(os.path.dirname(__file__)))
    weight = tf.Variable(0.0)

    @tf.function
    def learn(x, patient):
        weight.assign_sub(tf.reduce_mean(x))

    def train():
        for number, (x, _) in enumerate(batches(12)):
            learn(x, f"confidential-{number}")

    recording = recorded(train)
    recording.save(tmp_path / "run")
    report = uplift_nb.diagnose(recording)
    assert "`patient`" in report.findings[0].summary
    assert report.findings[0].file == "~/recording/test_invisible.py"
    saved = gzip.decompress((tmp_path / "run").read_bytes()).decode()
    for text in (saved, report._repr_html_(), json.dumps(report.to_dict())):
        assert "confidential" not in text
        assert os.environ["HOME"] not in text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/home/ada/job/train.py", "~/job/train.py"),
        ("cannot read '/home/ada'", "cannot read '~'"),
        ("/scratch/ada/runs-ada_1/ada.py", "/scratch/USER/runs-USER_1/ada.py"),
        ("/home/adam/canada/train.py", "/home/adam/canada/train.py"),
    ],
)
def test_the_login_is_taken_out_of_paths(monkeypatch, text, expected):
    monkeypatch.setenv("HOME", "/home/ada")
    assert privacy.anonymise(text) == expected


@pytest.mark.skipif(not hasattr(os, "geteuid") or os.geteuid(), reason="needs a second user")
def test_only_the_users_own_programs_are_named():
    for user, name in ((0, "cat"), (65534, "")):
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE, user=user) as process:
            assert processes.name_of(process.pid) == name
