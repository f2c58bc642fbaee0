"""TPUs: tpu-info's own stubs, against a simulated runtime on loopback."""

import importlib.util
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import tpu_info.device
import tpu_info.metrics
from amd_driver import write_files
from scenarios import expect, expect_nothing, latest, samples_of, train, unavailable, verdict
from tpu_runtime import DUTY, PCI_IDS, TOTAL, USED, Runtime

import uplift_nb
from uplift_nb._api import process
from uplift_nb._core.hardware import Placement
from uplift_nb._diagnosis.verdict import judge
from uplift_nb._samplers import tpu
from uplift_nb._views.report import Report

# Beside workers that are forked again and again.
FORKING = """
import json, multiprocessing, pathlib, sys
from scenarios import latest, train
from uplift_nb._samplers import counters

def step(sample):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(abs, [0.01])

counters.ROOT = pathlib.Path(sys.argv[1])
recording = train("tpu:0", 4, step=step)
loaded = [name for name in sys.modules if name.startswith(("grpc", "tpu_info", "libtpu"))]
print(json.dumps([latest(recording, "tpu").utilization.tolist(), loaded]))
"""


@pytest.fixture
def chips(root, no_nvidia, monkeypatch):
    """Puts chips on the PCI bus, and gives their runtime."""
    runtime = Runtime()
    monkeypatch.setenv("TPU_RUNTIME_METRICS_PORTS", f"{runtime.port},1")

    def chips(kind, duty, used, total=16e9):
        for number in range(len(duty)):
            files = dict(zip(("device", "subsystem_device"), PCI_IDS[kind], strict=True))
            write_files(
                root / f"sys/bus/pci/devices/0000:00:0{number}.0", files | {"vendor": "0x1ae0"}
            )
        runtime.metrics = {DUTY: duty, USED: used, TOTAL: [total] * len(used)}
        return runtime

    yield chips
    runtime.stop()


def has_reason(words):
    return lambda: words in str(process.session.recorders[-1].logs[-1].facts.unavailable.get("tpu"))


def test_the_chips_are_those_that_tpu_info_knows():
    ours = {pci_id: devices for pci_id, (_, devices) in tpu._CHIPS.items()}
    theirs = {
        pci_id: chip.value.devices_per_chip
        for pci_id in (f"{number:#06x}" for number in range(0x100))
        if (chip := tpu_info.device.TpuChip.from_pci_device_id(pci_id, "0x004f"))
    }
    assert theirs.items() <= ours.items()


@pytest.mark.parametrize(
    ("kind", "duty", "used", "expected"),
    [
        ("v5e", [90, 0], [1e9, 2e9], [(0.9, 1e9, 16e9), (0, 2e9, 16e9)]),
        ("v3", [90, 50], [1e9, 2e9, 3e9, 4e9], [(0.9, 3e9, 32e9), (0.5, 7e9, 32e9)]),
        ("7x", [90, 70, 50, 30], [1e9, 2e9, 3e9, 4e9], [(0.8, 3e9, 32e9), (0.4, 7e9, 32e9)]),
    ],
)
def test_duty_cycle_and_memory_of_each_chip(chips, kind, duty, used, expected):
    chips(kind, duty, used)
    recording = train("tpu:1", 3)
    rows = latest(recording, "tpu")[["utilization", "memory_bytes", "memory_limit_bytes"]]
    assert list(rows.itertuples(index=False, name=None)) == expected
    report = uplift_nb.diagnose(recording)
    expect_nothing(report)
    assert f"The TPU is {expected[0][0]:.0%} busy" in str(report)
    assert "no NVIDIA" not in str(report)


def test_tpu_infos_own_client_reads_the_simulated_runtime(chips):
    runtime = chips("v3", [90], [1e9, 2e9])
    usage = tpu_info.metrics.get_chip_usage(tpu_info.device.TpuChip.V3, f"localhost:{runtime.port}")
    assert usage == [(0, 1e9, 16e9, 90), (1, 2e9, 16e9, 90)]


def test_a_duty_cycle_that_is_not_there_yet_is_missing(chips):
    chips("v5e", [90], [1e9]).metrics[DUTY] = []
    recording = train("tpu:0", 3)
    assert latest(recording, "tpu").utilization.isna().all()
    assert "has not reported" in unavailable(recording)["tpu duty cycle"]


def test_a_runtime_that_hangs_meets_its_deadline(chips, monkeypatch):
    monkeypatch.setattr(tpu, "DEADLINE_S", 0.2)
    runtime = chips("v5e", [90], [1e9])

    def step(_):
        if samples_of("tpu:0"):
            runtime.awake.clear()
        return 0.02

    recording = train("tpu:0", 4, step=step, until=has_reason("DEADLINE"))
    assert "DEADLINE_EXCEEDED" in unavailable(recording)["tpu"]
    assert recording.devices[recording.devices.device == "tpu:0"].utilization.isna().any()


def test_a_runtime_that_has_not_started(chips):
    chips("v5e", [90], [1e9]).stop()
    assert "UNAVAILABLE" in unavailable(train("cpu", until=has_reason("did not")))["tpu"]


def test_without_tpu_info_it_says_so(chips, monkeypatch):
    chips("v5e", [90], [1e9])
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda n: None if n == "tpu_info" else find(n))
    assert (
        unavailable(train("cpu", until=has_reason("tpu-info")))["tpu"]
        == "tpu-info is not installed"
    )


def test_a_leak_in_hbm(chips):
    runtime = chips("v5e", [90], [1e9])

    def step(_):
        runtime.metrics[USED] = [runtime.metrics[USED][0] + 10e6]
        return 0.02

    expect(verdict("tpu:0", 10, step=step), "memory", "device-memory-growth", "TPU 0", "full in")


@pytest.mark.parametrize(
    ("placement", "cause", "finding", "says"),
    [
        (Placement("JAX", "cpu", obstacle="build"), "placement", "gpu-unseen", "jax[tpu]"),
        (
            Placement("TensorFlow", "cpu", obstacle="build"),
            "placement",
            "gpu-unseen",
            "TPUStrategy",
        ),
        (Placement("JAX", "tpu", (0,), 4), "configuration", "idle-accelerators", "TPU 1 idle"),
    ],
)
def test_chips_that_the_framework_leaves_idle(chips, placement, cause, finding, says):
    chips("v3", [90 * (placement.kind == "tpu"), 0], [1e9] * 4)
    [run] = train("tpu:1", 3)._runs
    expect(Report(judge([replace(run, placement=placement)])), cause, finding, says)


def test_it_prints_nothing_loads_no_grpc_and_survives_forks(chips, root):
    chips("v5e", [90], [1e9])
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}
    command = [sys.executable, "-W", "ignore", "-c", FORKING, str(root)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")
    assert json.loads(result.stdout) == [[0.9], []]
