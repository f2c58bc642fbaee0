"""What is read from NVIDIA cards: the real pynvml, on a simulated driver library."""

import os
import subprocess
import threading

import nvidia_driver
import pytest
from nvidia_driver import DRIVER, FIRST_INSTANCE, GPM, NVLINK, POWER_CAP, SOFT_HEAT
from scenarios import latest, samples_of, train, unavailable
from system import program

import uplift_nb
from uplift_nb._core.hardware import METRICS
from uplift_nb._recorder import sampling
from uplift_nb._samplers import card, cuda_order
from uplift_nb._samplers import nvidia as nvidia_sampler

FAKE_CUDA = """
#include <string.h>
int cuInit(unsigned flags) { return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = 1 - ordinal; return 0; }
int cuDeviceGetUuid(unsigned char *uuid, int device) {
    memset(uuid, 0, 16);
    uuid[0] = 0xab, uuid[1] = 0xc0, uuid[2] = device << 4;
    return 0;
}
"""


def test_every_reading_in_its_unit(nvidia, monkeypatch):
    monkeypatch.setattr(nvidia_sampler, "SELDOM_S", 0.1)
    nvidia.add(**GPM, **NVLINK, reasons=POWER_CAP | SOFT_HEAT, reserved=1e9, width=8)
    nvidia.count(0, link_rx_kib=1e6, link_tx_kib=2e6, link_errors=1e4, replays=2e4)
    recording = train()
    gpu = recording.devices[recording.devices.device == "gpu:0"][list(METRICS["gpu"])].median()
    assert gpu.to_dict() == pytest.approx(
        {
            "utilization": 0.96,
            "memory_bytes": 30e9,
            "memory_limit_bytes": 40e9,
            "sm_activity": 0.8,
            "tensor_activity": 0.12,
            "dram_activity": 0.4,
            "temperature_c": 64,
            "temperature_limit_c": 89,
            "power_w": 310,
            "power_limit_w": 400,
            "default_power_limit_w": 400,
            "clock_mhz": 1410,
            "max_clock_mhz": 1410,
            "memory_clock_mhz": 1215,
            "throttled_heat": 1,
            "throttled_power": 1,
            "throttled_brake": 0,
            "pcie_in_bytes_per_s": 1000 * 2**20,
            "pcie_out_bytes_per_s": 100 * 2**20,
            "pcie_replays_per_s": pytest.approx(2e4, rel=0.2),
            "pcie_generation": 4,
            "pcie_max_generation": 4,
            "pcie_width": 8,
            "pcie_max_width": 16,
            "link_in_bytes_per_s": pytest.approx(1024e6, rel=0.2),
            "link_out_bytes_per_s": pytest.approx(2048e6, rel=0.2),
            "link_limit_bytes_per_s": 300e9,
            "link_errors_per_s": pytest.approx(1e4, rel=0.2),
        }
    )
    ours = latest(recording, "pid").loc[f"pid:{os.getpid()}@gpu:0"]
    assert (ours.utilization, ours.memory_bytes) == (0.96, 30e9)
    assert not [key for key in unavailable(recording) if key.startswith("gpu")]


def test_what_a_card_lacks_is_missing_with_its_reason(nvidia):
    nvidia.add(utilization=None, power_mw=None, links=4, held_0=None, pid_0=os.getpid(), ours=False)
    recording = train()
    gpu, reasons = latest(recording).loc["gpu:0"], unavailable(recording)
    # A field that fails gives no error, only a zero beside its own status.
    assert gpu[["utilization", "power_w", "link_in_bytes_per_s", "sm_activity"]].isna().all()
    assert gpu.pcie_in_bytes_per_s == 900e3 * 1024
    for what in ("utilization", "power", "NVLink throughput", "GPM metrics", "process use"):
        assert reasons[f"gpu:0 {what}"] == "NVML says: Not Supported"
    assert "gpu:0 process memory" in reasons
    assert str(uplift_nb.diagnose(recording)).count("Not Supported") == 1


def test_an_old_driver_is_read_through_its_older_functions(load_driver, tmp_path):
    load_driver(nvidia_driver.build(tmp_path, "-DOLD_DRIVER")).add(reasons=POWER_CAP)
    recording = train()
    gpu = latest(recording).loc["gpu:0"]
    assert (gpu.temperature_c, gpu.throttled_power, gpu.memory_bytes) == (64, 1, 30e9)
    assert unavailable(recording)["gpu:0 GPM metrics"] == "NVML says: Function Not Found"


def ordinals(unavailable=None):
    return [card.name for card in nvidia_sampler.cards({} if unavailable is None else unavailable)]


@pytest.mark.parametrize(
    ("visible", "names"),
    [
        ("1", ["gpu:1"]),
        ("2,0", ["gpu:2", "gpu:0"]),
        ("GPU-abc01, 2", ["gpu:1", "gpu:2"]),
        ("0,9,1", ["gpu:0"]),
        ("1,GPU-abc,0", ["gpu:1"]),
    ],
)
def test_only_visible_cards_are_sampled(nvidia, monkeypatch, visible, names):
    for _ in range(3):
        nvidia.add()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert ordinals() == names


def test_unlike_cards_are_numbered_as_cuda_does(nvidia, monkeypatch, tmp_path):
    nvidia.add("Simulated slow")
    nvidia.add("Simulated fast")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.setattr(cuda_order, "_cuda_order", cuda_order._cuda_order.__wrapped__)
    build = [program("gcc", "cc", package="gcc"), "-shared", "-fPIC", "-xc", "-", "-o"]
    subprocess.run([*build, tmp_path / "libcuda.so.1"], input=FAKE_CUDA.encode(), check=True)
    assert ordinals() == ["gpu:1"]

    broken, reasons = FAKE_CUDA.replace("{ return 0; }", "{ return 100; }"), {}
    subprocess.run([*build, tmp_path / "libcuda.so.1"], input=broken.encode(), check=True)
    assert ordinals(reasons) == ["gpu:0"]
    assert "gpu order" in reasons
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert (ordinals(reasons := {}), reasons) == (["gpu:0"], {})


@pytest.mark.parametrize(
    ("visible", "total"),
    [
        ("MIG-abc11000", 10e9),
        ("MIG-GPU-abc00000-0000-0000-0000-000000000000/5/0", 10e9),
        ("0", 20e9),
    ],
)
def test_a_mig_instance_has_its_own_memory(nvidia, monkeypatch, visible, total):
    nvidia.add(**GPM, instances=7, utilization=None, ours=False)
    for number, size in enumerate((20e9, 10e9)):
        values = {"total": size, "used": 1e9, "gpu_instance": 4 + number, "compute_instance": 0}
        nvidia.add("Simulated MIG", base=values, at=FIRST_INSTANCE + number, gpm_sm=size / 1e9)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    recording = train()
    gpu = latest(recording).loc["gpu:0"]
    assert (gpu.memory_limit_bytes, gpu.sm_activity, gpu.power_w) == (total, total / 100e9, 310)
    assert unavailable(recording)["gpu:0 utilization"] == "NVML says: Not Supported"
    assert "how busy the GPU is could not be read" in str(uplift_nb.diagnose(recording))


@pytest.mark.parametrize(
    ("visible", "error", "reason"),
    [
        ("-1", 0, "hides every GPU"),
        ("", 0, "hides every GPU"),
        ("0", 9, "no NVIDIA or AMD driver found"),
        ("0", 18, "version mismatch"),
    ],
)
def test_without_a_card_the_report_says_why(nvidia, root, monkeypatch, visible, error, reason):
    nvidia.add()
    nvidia.set(DRIVER, error=error)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    recording = train("cpu", 3)
    assert latest(recording).empty
    assert reason in unavailable(recording)["gpu"]


def test_a_card_that_is_lost_leaves_the_others(nvidia):
    nvidia.add()
    nvidia.add()

    def step(_):
        nvidia.set(0, error=15 if samples_of("gpu:0") >= 2 else 0)
        return 0.02

    recording = train(step=step, until=lambda: samples_of("gpu:1") >= 6)
    use = recording.devices.groupby("device").utilization
    assert use.count()["gpu:0"] < use.size()["gpu:0"] and use.min()["gpu:0"] == 0.96
    assert unavailable(recording)["gpu:0"] == "NVML says: GPU is lost"


@pytest.mark.parametrize("hung", [0, DRIVER], ids=["a card", "the driver"])
def test_a_hang_holds_nothing_up_and_takes_one_thread(nvidia, monkeypatch, hung):
    monkeypatch.setattr(sampling, "STOP_TIMEOUT_S", 0.3)
    nvidia.add()
    nvidia.add()
    alive, name = ("cpu", "gpu") if hung == DRIVER else ("gpu:1", "gpu:0")
    began = hung == DRIVER

    def step(sample):
        nonlocal began
        began = began or sample >= 1
        nvidia.set(hung, hangs=began)
        return 0.02

    nvidia.set(DRIVER, hangs=hung == DRIVER)
    try:
        for _ in range(2):
            recording = train(alive, step=step)
            assert "has not answered" in unavailable(recording)[name]
        stuck = [t for t in threading.enumerate() if t.name.startswith("uplift-")]
        assert len(stuck) == 1
    finally:
        nvidia.set(hung, hangs=0)
    stuck[0].join()


def test_all_cards_together_keep_to_their_budget(nvidia):
    from uplift_nb._samplers import open_gpus

    for _ in range(8):
        nvidia.add()
    assert sum(sampler.budget for sampler in open_gpus({})) == pytest.approx(card.BUDGET)
    assert card.BUDGET < 0.01
