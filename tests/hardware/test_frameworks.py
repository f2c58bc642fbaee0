"""Findings on what the framework does with the cards."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import nvidia_driver
import pytest
import tensorflow as tf
from amd_driver import add_to_sysfs
from jobs import batches, compiled, diagnosed, fit, graph_step, loop
from nvidia_driver import DRIVER, GPM, IDLE
from scenarios import expect, expect_nothing, found, train
from system import program

from uplift_nb._core.hardware import About, Device, Placement
from uplift_nb._diagnosis.verdict import judge
from uplift_nb._frameworks.registry import FRAMEWORKS
from uplift_nb._views.report import Report

HERE = Path(__file__).parent
ON_GPU = Placement("TensorFlow", "gpu", (0,), 1, reserves_all=True)


@pytest.fixture(autouse=True, scope="module")
def tensorflow_has_looked_for_gpus():
    tf.config.list_logical_devices()


@pytest.mark.parametrize("way", ["fit", "loop"])
def test_a_gpu_that_tensorflow_does_not_see(nvidia, way):
    nvidia.add(ours=False, **IDLE)
    job = (fit, compiled(step_s=0.02)) if way == "fit" else (loop, graph_step(0.02))
    why = "did not start it" if tf.test.is_built_with_cuda() else "this build"
    expect(diagnosed(*job, batches(30)), "placement", "gpu-unseen", why, "tensorflow[and-cuda]")


def test_a_gpu_that_is_hidden_is_only_advice(nvidia, monkeypatch):
    nvidia.add(ours=False, **IDLE)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    assert found(diagnosed(fit, compiled(step_s=0.02), batches(30))) == {"gpu-hidden": "advice"}


def test_a_driver_that_no_longer_matches_its_library(nvidia):
    nvidia.set(DRIVER, error=18)
    expect(diagnosed(fit, compiled(step_s=0.02), batches(30)), "placement", "gpu-unseen", "Reboot")


def test_an_amd_card_but_not_a_processors_graphics(no_nvidia, root):
    model = compiled(step_s=0.02)
    add_to_sysfs(root, 0, use=0, total=2**29, used=0)
    expect_nothing(diagnosed(fit, model, batches(30)))
    add_to_sysfs(root, 1, use=0)
    expect(diagnosed(fit, model, batches(30)), "placement", "gpu-unseen", "tensorflow-rocm")


@pytest.fixture(scope="module")
def reports(nvml_library, tmp_path_factory):
    if tf.test.is_built_with_gpu_support():
        pytest.skip("needs tensorflow-cpu: any other build would run its CUDA kernels")
    home, plugin = tf.sysconfig.get_lib(), tmp_path_factory.mktemp("plugin") / "plugin.so"
    command = [program("gcc", "cc", package="gcc"), "-shared", "-fPIC", HERE / "fake_accelerator.c"]
    command += [f"-I{home}/include", f"-L{home}", "-l:libtensorflow_framework.so.2", "-o", plugin]
    subprocess.run(command, check=True)
    settings = {"FAKE_GPUS": "2", "TF_PLUGGABLE_DEVICE_LIBRARY_PATH": str(plugin)}
    environment = nvidia_driver.environment(nvml_library, **settings)
    script = [sys.executable, HERE / "on_simulated_gpus.py", "150"]
    reports = json.loads(subprocess.check_output(script, env=environment).splitlines()[-1])
    assert "internal error" not in str(reports)
    return reports


@pytest.mark.parametrize(
    ("scenario", "cause", "findings", "says"),
    [
        ("one_of_two", "configuration", ["idle-accelerators", "float32"], "MirroredStrategy"),
        ("on_the_cpu", "placement", ["gpu-unused"], "was built on the CPU"),
        ("shared_card", None, ["memory-growth-off"], "TF_FORCE_GPU_ALLOW_GROWTH"),
        ("crowded_out", "memory", ["out-of-memory"], "Others hold 200 MB"),
        ("leak", "memory", ["device-memory-growth", "float32"], "it is full in"),
    ],
)
def test_real_tensorflow_on_simulated_gpus(reports, scenario, cause, findings, says):
    report = reports[scenario]
    ids = [finding["id"] for finding in report["findings"]]
    assert cause in (None, report["cause"]) and set(findings) <= set(ids), report
    assert says in str(report["findings"])
    assert ("idle-accelerators" in ids) == (scenario == "one_of_two")
    assert scenario != "shared_card" or "float32" not in ids


def test_tensorflows_allocator_is_read(reports):
    assert 6e8 < reports["leak"]["memory_limit_bytes"]["allocator:0"] < 1e9
    assert 2e8 < reports["leak"]["memory_bytes"]["allocator:0"] < 3.2e8


def judged(placement=ON_GPU, *, held=4e9, peak=8e9, device="gpu:0", **changes):
    """A run on simulated cards, with what a framework would have said of it."""
    [run] = train(device, 4)._runs
    card = run.devices[0]
    values = {"memory_bytes": held, "peak_bytes": peak, "memory_limit_bytes": 38e9}
    metrics = {name: np.full(len(card.time_s), value) for name, value in values.items()}
    allocator = Device("allocator:0", "allocator", card.time_s, card.span_s, metrics, About("", 0))
    return Report(
        judge([replace(run, placement=placement, devices=(*run.devices, allocator), **changes)])
    )


def test_idle_cards_count_only_beside_a_busy_one(nvidia):
    nvidia.add()
    nvidia.add(**IDLE)
    expect(judged(replace(ON_GPU, seen=2)), "configuration", "idle-accelerators", "GPU 1 idle")
    expect_nothing(judged(replace(ON_GPU, seen=2, used=(0, 1))))
    nvidia.set(0, utilization=60)
    expect_nothing(judged(replace(ON_GPU, seen=2)))


def test_float32_counts_only_on_idle_tensor_cores(nvidia):
    in_float32 = replace(ON_GPU, is_float32=True)
    nvidia.add(**GPM)
    assert found(judged(in_float32)) == {"float32": "advice"}
    nvidia.set(0, gpm_tensor=55)
    expect_nothing(judged(in_float32))
    nvidia.set(0, capability=6)
    expect_nothing(judged(in_float32))


def test_reserved_memory_counts_only_on_a_shared_card(nvidia):
    nvidia.add()
    expect_nothing(judged())
    assert found(judged(held=33e9, peak=37.5e9)) == {"device-memory-limit": "advice"}
    nvidia.process(0, 1, 2**22 + 1, 5e8, 0)
    assert found(judged()) == {"memory-growth-off": "advice"}


class XlaRuntimeError(RuntimeError):
    """Only its name matters."""


def read_error(error, on_cpu=False):
    return next(filter(None, (f.read_out_of_memory(error, on_cpu) for f in FRAMEWORKS)), None)


def exhausted(message):
    return tf.errors.ResourceExhaustedError(None, None, message)


ON_CARD = "on /job:localhost/replica:0/task:0/device:GPU:0 by allocator GPU_0_bfc"


@pytest.mark.parametrize(
    ("error", "peak", "finding", "says"),
    [
        (
            exhausted(
                f"OOM when allocating tensor with shape[500,1000,1000] and type float {ON_CARD}"
            ),
            20e9,
            "fragmentation",
            "2 GB for a tensor of float (500, 1000, 1000). At least 18 GB were free",
        ),
        (
            exhausted(
                f"OOM when allocating tensor with shape[500,1000,1000] and type int64 {ON_CARD}"
            ),
            36e9,
            "out-of-memory",
            "asking for 4 GB",
        ),
        (
            XlaRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 64.00GiB."),
            1e9,
            "out-of-memory",
            "69 GB. That alone is more",
        ),
        (
            XlaRuntimeError(
                "RESOURCE_EXHAUSTED: Attempting to allocate 9.50G. That was not possible."
            ),
            35e9,
            "out-of-memory",
            "asking for 10 GB",
        ),
    ],
)
def test_an_out_of_memory_error_is_explained(nvidia, error, peak, finding, says):
    nvidia.add()
    report = judged(peak=peak, out_of_memory=replace(read_error(error), steps=25))
    expect(report, "memory", finding, "GPU 0 ran out of memory", says)


def test_other_exhausted_resources_are_not_memory():
    assert not read_error(exhausted("checkpoint; No space left on device"))


def test_jax_on_a_card_is_not_taken_for_the_host_beside_tensorflow_on_the_cpu():
    on_card = XlaRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8 bytes.")
    assert not read_error(on_card, on_cpu=True).on_host
    on_host = XlaRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 8 bytes.")
    assert read_error(on_host).on_host
