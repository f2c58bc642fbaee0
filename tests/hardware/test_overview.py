"""The timeline, and `uplift-nb doctor`."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import nvidia_driver
import pytest
from amd_driver import write_files
from nvidia_driver import DRIVER
from scenarios import train_with_gpus

from uplift_nb._diagnosis.verdict import judge
from uplift_nb._frontends.cli import doctor
from uplift_nb._views.report import Report
from uplift_nb._views.timeline import timeline

SCRIPT = """
from nvidia_driver import SOFT_HEAT, Driver
from scenarios import train_with_gpus, train
Driver().add(reasons=SOFT_HEAT, clock=600)
train()
"""
DRIVER_SET_UP = (
    "import nvidia_driver; driver = nvidia_driver.Driver(); driver.add(memory_clock=None)"
)
SMI = "0, 96, 28610, 38147, 80, 310.00, 400.00, 1410, 1410, [N/A], 4, 4, 16, 16"


def with_cores(run, count, pinned):
    core = run.devices_of("core")[0]
    random = np.random.default_rng(0)
    uses = [random.uniform(0, 0.1, len(core.time_s)) + 0.9 * (n == pinned) for n in range(count)]
    cores = [
        replace(core, name=f"core:{n}", metrics={"utilization": u}) for n, u in enumerate(uses)
    ]
    others = [device for device in run.devices if device.kind != "core"]
    return replace(run, devices=(*others, *cores), cores=count)


def test_8_cards_and_128_cores_fit_on_a_screen(nvidia):
    for _ in range(8):
        nvidia.add("Simulated <b>&")
    run = with_cores(train_with_gpus(8)._runs[0], 128, pinned=77)
    view = timeline(run)
    assert [lane.label[:5] for lane in view.lanes[1:9]] == [f"GPU {n}" for n in range(8)]
    [cores] = [lane for lane in view.lanes if lane.bands is not None]
    assert len(cores.bands) == 16 and "1 of 128 above" in cores.figure
    assert np.nanmin(cores.bands[0]) > 0.89 > 0.11 > np.nanmax(cores.bands[1:])
    assert sum(lane.height_px for lane in view.lanes) < 300
    page = Report(judge([run]))._repr_html_()
    assert "Simulated &lt;b&gt;&amp;" in page and len(page) < 100_000


def test_the_command_reports_a_card(nvml_library, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    environment = nvidia_driver.environment(nvml_library)
    command = [sys.executable, "-m", "uplift_nb", "run", "--json", "out.json", "train.py"]
    text = subprocess.check_output(command, env=environment, cwd=tmp_path, text=True)
    assert json.loads((tmp_path / "out.json").read_text())["cause"] == "throttling"
    assert "GPU 0 · Simulated A" in text and "too hot" in text


def says(capsys):
    assert doctor.doctor() == 0
    return " ".join(capsys.readouterr().out.split())


def test_doctor_lists_what_is_read_and_what_is_not(nvidia, capsys):
    nvidia.add(power_mw=None)
    readable, rest = says(capsys).split("Cannot be read")
    assert "gpu:0 (Simulated A): utilization, memory_bytes" in readable
    assert "power_w" not in readable
    assert "power): NVML says: Not Supported. Fix:" in rest
    assert "TensorFlow would train on the CPU" in rest and "tensorflow[and-cuda]" in rest


def test_doctor_explains_a_broken_driver(nvidia, capsys):
    nvidia.set(DRIVER, error=18)
    assert "version mismatch. Fix: The driver was updated while in use." in says(capsys)


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["keras", "torch", "jax"])
def test_the_check_for_real_gpus_compares_with_nvidia_smi(nvml_library, tmp_path, framework):
    """On a CPU its verdicts must fail, and its readings hold but for the one that differs."""
    pytest.importorskip(framework)
    write_files(
        tmp_path, {"nvidia-smi": f"#!/bin/sh\necho '{SMI}'", "sitecustomize.py": DRIVER_SET_UP}
    )
    (tmp_path / "nvidia-smi").chmod(0o755)
    folder = Path(__file__).parent
    path = f"{tmp_path}:{os.environ['PATH']}"
    environment = nvidia_driver.environment(nvml_library, tmp_path, PATH=path)
    command = [
        sys.executable,
        folder.parents[1] / "benchmarks/real_gpu.py",
        framework,
        "--seconds=2",
        "--width=32",
    ]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    readings = [line for line in result.stdout.splitlines() if ", nvidia-smi " in line]
    assert (result.returncode, len(readings)) == (1, 13), result.stderr
    assert "FAIL the model is on the cpu" in result.stdout
    assert re.search(r"^ok +\d+ steps are recorded", result.stdout, re.M), result.stdout
    assert [line for line in readings if not line.startswith("ok")] == [
        "FAIL gpu:0 temperature_c: 64, nvidia-smi 80"
    ]
