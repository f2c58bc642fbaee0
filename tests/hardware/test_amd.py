"""AMD cards: the real amdsmi on a simulated library, and a tree of the driver's files."""

import os
import subprocess
import sys

import pytest
from amd_driver import add_to_sysfs
from scenarios import expect, expect_nothing, latest, train, unavailable, verdict

import uplift_nb
from uplift_nb._samplers import amd as amd_sampler

HEALTHY = {
    "label": "Simulated Instinct",
    "utilization": 0.95,
    "memory_bytes": 20 * 2**30,
    "memory_limit_bytes": 64 * 2**30,
    "temperature_c": 70,
    "temperature_limit_c": 100,
    "power_w": 400,
    "power_limit_w": 560,
    "clock_mhz": 1700,
    "max_clock_mhz": 1700,
    "pcie_generation": 4,
    "pcie_max_generation": 4,
    "pcie_width": 16,
    "pcie_replays_per_s": 0,
}


@pytest.fixture
def sysfs(no_nvidia, root):
    return root


def test_readings_through_amdsmi(amd):
    amd.add(megabits=8000, link_kb_per_s=1e6, processes=[(os.getpid(), "/bin/python", 10**9, 0.9)])
    recording = train()
    gpu = latest(recording).loc["gpu:0"]
    assert gpu[list(HEALTHY)].to_dict() == pytest.approx(HEALTHY)
    assert gpu.pcie_in_bytes_per_s == 1e9
    assert recording.devices.link_in_bytes_per_s.median() == pytest.approx(1e9, rel=0.2)
    assert latest(recording, "pid").loc[f"pid:{os.getpid()}@gpu:0"].memory_bytes == 1e9
    assert gpu[["dram_activity", "throttled_heat"]].isna().all()
    reasons = unavailable(recording)
    assert reasons["gpu:0 DRAM activity"] == "amdsmi says: N/A"
    assert reasons["gpu:0 throttle reasons"] == "amdsmi says: Feature not supported"
    expect_nothing(uplift_nb.diagnose(recording))


def test_readings_through_sysfs(sysfs):
    add_to_sysfs(sysfs, 0, vendor="0x8086")
    folder = add_to_sysfs(sysfs, 1)
    (folder / "mem_busy_percent").mkdir()  # reading it fails, as during a reset
    recording = train()
    assert latest(recording).loc["gpu:0"][list(HEALTHY)].to_dict() == pytest.approx(HEALTHY)
    assert len(latest(recording)) == 1
    reasons = unavailable(recording)
    assert "amdsmi" in reasons["gpu:0 processes"]
    assert "failed" in reasons["gpu:0 DRAM activity"]
    assert reasons["gpu:0 memory clock"] == "the driver has no file for it"
    expect_nothing(uplift_nb.diagnose(recording))


def test_throttling_that_amdsmi_reports(amd):
    amd.add(violations=(1, 0), clock=1000, power=300, cap=300, default_cap=560)
    expect(verdict(), "throttling", "power-throttling", "1,000 MHz instead of 1,700")


def test_throttling_is_inferred_from_sysfs(sysfs):
    add_to_sysfs(sysfs, 0, temperature=99, clock=900)
    expect(verdict(), "throttling", "thermal-throttling", "99 °C", "inferred")


def test_contention_where_the_driver_counts_each_process(amd):
    amd.add(use=100, processes=[(os.getpid(), "", 10**9, 0.4), (2**22 + 1, "render", 10**9, 0.6)])
    expect(verdict(), "contention", "shared-gpu", "`render`")


def test_a_process_whose_use_is_not_counted_is_not_called_idle(amd):
    amd.add(processes=[(os.getpid(), "", 10**9, 0), (2**22 + 1, "python", 10**10, 0)])
    expect_nothing(verdict())


def test_visible_devices_count_in_hips_order(amd, monkeypatch):
    for hip_id in (2, 0, 1):
        amd.add(hip_id=hip_id)
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "0,2")
    assert [card.name for card in amd_sampler.cards({})] == ["gpu:1", "gpu:0"]
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "1")
    assert [(c.name, c.about.ordinal) for c in amd_sampler.cards({})] == [("gpu:0", 0)]


def test_amdsmi_without_rocm_prints_nothing():
    script = "from uplift_nb._samplers import amd; amd.cards({})"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert not result.stdout + result.stderr
