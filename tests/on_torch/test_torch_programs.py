"""Whole programs: under the command, under `torchrun`, and with trainers and other frameworks."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from naming import is_named
from torch.utils.data import DataLoader
from torch_jobs import WIDTH, Rows, only_run, table, top_finding, train

import uplift_nb
from uplift_nb._core.cluster import Worker
from uplift_nb._frameworks.launchers import read_worker
from uplift_nb._frameworks.modules import MODULES
from uplift_nb._frameworks.registry import FRAMEWORKS

HERE = Path(__file__).parent
HOOK = "build.<locals>.Augmenting.on_after_batch_transfer"
CASES = HERE.parents[1] / "benchmarks" / "cases"


def test_the_command_waits_for_every_framework():
    assert {each.modules[0] for each in FRAMEWORKS} <= set(MODULES)


@pytest.mark.parametrize(
    ("rank", "size", "worker"),
    [("1", "4", Worker(1, 4)), ("0", "1", None), ("4", "4", None), ("", "2", None)],
)
def test_torchruns_environment_is_read(monkeypatch, rank, size, worker):
    monkeypatch.setenv("RANK", rank)
    monkeypatch.setenv("WORLD_SIZE", size)
    assert read_worker() == worker


def test_recording_does_not_import_torch():
    code = "import sys, uplift_nb\nwith uplift_nb.record(): pass\nassert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["input", "compute", "host", "none"])
def test_a_straggler_under_torchrun(tmp_path, fault):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launch = ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    watch = ["-m", "uplift_nb", "run", "--save", f"{tmp_path}/", str(HERE / "ddp_job.py"), fault]
    subprocess.run(
        [sys.executable, "-m", *launch, f"--master-port={port}", *watch],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        check=True,
    )
    report = uplift_nb.diagnose(uplift_nb.load(tmp_path))
    blamed = [(f.worker, f.worker_cause) for f in report.findings if f.id == "straggler"]
    assert blamed == ([] if fault == "none" else [(1, fault)]), str(report)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "cause", "function", "steps", "fix"),
    [
        ("healthy_lightning", "compute", None, 180, ""),
        ("lightning_checkpoint_each_step", "host", "ModelCheckpoint", 100, "every_n_train_steps"),
        ("lightning_augments_in_a_hook", "host", HOOK, 120, "collate_fn"),
        ("lightning_validates_on_grain", "validation", "look_up", 100, "`look_up`"),
        ("trainer_slow_collator", "input", "Tokenizing", 20, "dataloader_num_workers"),
        ("under_keras_metric_in_step", "host", "area_under_curve", 150, "once an epoch"),
        ("under_keras_layer_loops", "compute", "EachRow.call", 80, "whole batch"),
        ("under_keras_slow_stream", "input", "Rows", 100, "num_workers"),
        ("under_keras_tf_data_waits", "input", "download", 60, "num_parallel_calls"),
        ("under_keras_tiny_batches", "small_batch", None, 2048, "jit_compile=True"),
        ("healthy_train_on_batch", "compute", None, 100, ""),
    ],
)
def test_trainers_under_the_command(tmp_path, case, cause, function, steps, fix):
    shutil.copy(CASES / "_torch_parts.py", tmp_path)
    script = (CASES / f"torch_{case}.py").read_text() + "\nbuild('.')()\n"
    (tmp_path / "train.py").write_text(script)
    command = ["run", "--json", "report.json", "--save", "saved.uplift", "train.py"]
    subprocess.run([sys.executable, "-m", "uplift_nb", *command], cwd=tmp_path, check=True)
    report = json.loads((tmp_path / "report.json").read_text())
    [run] = uplift_nb.load(tmp_path / "saved.uplift")._runs
    assert (run.framework, run.step_count) == ("PyTorch", steps)
    findings = [
        f for f in report["findings"] if f["severity"] == "problem" and f["cause"] != "contention"
    ]
    assert [finding["cause"] for finding in findings] == [cause] * bool(fix)
    assert not function or all(is_named(SimpleNamespace(**each), function) for each in findings)
    assert all(fix in finding["fix"] for finding in findings)


def test_a_loader_that_fetches_ahead_loses_no_step():
    accelerate = pytest.importorskip("accelerate")
    loader = accelerate.data_loader.prepare_data_loader(table(6), torch.device("cpu"))
    run = only_run(train, loader, 0.001, epochs=3)
    assert (run.step_count, run.validation_steps, run.steps.epoch[-1]) == (18, 0, 2)


def test_a_loader_that_feeds_jax():
    jax = pytest.importorskip("jax")
    descend = jax.jit(lambda w, x: w - 0.1 * jax.grad(lambda w: ((x @ w) ** 2).mean())(w))

    def job():
        weights = jax.numpy.ones(WIDTH)
        for x, _ in DataLoader(Rows(80, 0.005), 4):
            weights = descend(weights, x.numpy())

    finding = top_finding("input", job)
    assert (finding.function, "num_workers" in finding.fix) == ("Rows", True)


@pytest.mark.slow
def test_a_loader_that_feeds_keras_and_then_pytorch():
    keras = pytest.importorskip("keras")
    model = keras.Sequential([keras.Input((WIDTH,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse", jit_compile=False)
    loader = DataLoader(Rows(80, 0.008), 4)
    with uplift_nb.record() as recorder:
        model.fit(loader, shuffle=False, verbose=0)
        train(loader)
    runs = recorder.snapshot()._runs
    assert [(run.framework, run.step_count) for run in runs] == [
        ("TensorFlow", 20),
        ("PyTorch", 20),
    ]
    for run in runs:
        finding = uplift_nb.diagnose(uplift_nb.Recording([run])).findings[0]
        assert (finding.function, "num_workers" in finding.fix) == ("Rows", True)
