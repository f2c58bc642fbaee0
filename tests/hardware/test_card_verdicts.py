"""One scenario for each finding on a card, and one for each thing that only looks like it."""

import os
import subprocess
import sys
import time

import pytest
import replay
from nvidia_driver import BRAKE, GPM, IDLE, NVLINK, POWER_CAP, SLOWDOWN, SOFT_HEAT
from scenarios import expect, expect_no_fault, expect_nothing, found, train

import uplift_nb
from uplift_nb._samplers import nvidia as nvidia_sampler

# No process has these numbers, as with a host's processes seen from a container.
STRANGER, ANOTHER = 2**22 + 1, 2**22 + 2


def verdict(*arguments, **options):
    return uplift_nb.diagnose(replay.obtain(lambda: train(*arguments, **options)))


def every_other_stretch(change, quick_s=0.015, slow_s=0.03):
    """A step that turns a fault on and off, and is slow meanwhile."""

    def step(sample):
        is_on = sample // 5 % 2 == 1
        change(is_on)
        return slow_s if is_on else quick_s

    return step


@pytest.mark.replayed
def test_heat_that_comes_and_goes(nvidia):
    nvidia.add(max_clock=2100)

    def change(is_hot):
        nvidia.set(
            0,
            reasons=SOFT_HEAT * is_hot,
            clock=705 if is_hot else 1410,
            temperature=88 if is_hot else 70,
        )

    report = verdict(samples=15, step=every_other_stretch(change))
    says = "705 MHz instead of 1,410 MHz", "88 °C", "a step takes"
    assert 1.1 < expect(report, "throttling", "thermal-throttling", *says).estimated_speedup < 1.6
    [lane] = [lane for lane in report._page().measurements.timeline.lanes if lane.warning]
    assert (lane.label, lane.warning) == ("GPU 0 · Simulated A", "too hot")
    assert lane.marks.any() and not lane.marks[0]


@pytest.mark.parametrize(
    ("values", "finding", "says"),
    [
        ({"reasons": SOFT_HEAT, "clock": 900, "temperature": 87}, "thermal-throttling", "900 MHz"),
        ({"reasons": BRAKE | SLOWDOWN, "clock": 350}, "power-brake", "350 MHz"),
        (
            {"reasons": POWER_CAP, "clock": 1100, "power_mw": 199e3, "power_limit_mw": 200e3},
            "power-throttling",
            "below the maker's 400 W",
        ),
    ],
)
@pytest.mark.replayed
def test_constant_throttling(nvidia, values, finding, says):
    nvidia.add(**values)
    expect(verdict(), "throttling", finding, says)


@pytest.mark.replayed
def test_the_makers_own_power_limit_is_only_advice(nvidia):
    nvidia.add(reasons=POWER_CAP, clock=1000, power_mw=398e3)
    assert found(verdict()) == {"power-throttling": "advice"}


@pytest.mark.parametrize(
    "values",
    [
        pytest.param(IDLE | {"generation": 1}, id="an idle card drops to PCIe 1"),
        pytest.param({"width": 8}, id="half the lanes"),
        pytest.param(IDLE | {"reasons": POWER_CAP}, id="the power-cap bit while idle"),
        pytest.param({"reasons": POWER_CAP, "clock": 900}, id="that bit far below the limit"),
        pytest.param({"reasons": POWER_CAP, "power_mw": 396e3, "clock": 1200}, id="flat out"),
        pytest.param({"temperature": 88}, id="hot at full clock"),
        pytest.param({"reasons": SOFT_HEAT}, id="the heat bit at full clock"),
        pytest.param({"used": 39.9e9}, id="memory that the framework has reserved"),
        pytest.param({"replays": 67_000}, id="replays from before the run"),
        pytest.param({"rx_kb": 24e6}, id="a full link behind a busy card"),
        pytest.param({"utilization": 30}, id="a calm card and nothing else"),
        pytest.param({"utilization": None}, id="no utilization, as under WSL or MIG"),
    ],
)
@pytest.mark.replayed
def test_false_alarms(nvidia, values):
    nvidia.add(**values)
    report = verdict(samples=4)
    expect_no_fault(report)
    assert report.cause == ("unknown" if "utilization" in values else "compute")


@pytest.mark.replayed
def test_a_fault_on_a_card_that_is_not_ours_costs_nothing(nvidia):
    nvidia.add()
    nvidia.add(ours=False, reasons=SOFT_HEAT, clock=500, generation=1)
    nvidia.add(ours=False, **IDLE | {"reasons": BRAKE})
    assert found(verdict("gpu:2")) == {"power-brake": "advice"}


@pytest.mark.all_rules
def test_a_full_pcie_link(nvidia):
    nvidia.add(utilization=40, rx_kb=23e6)
    expect(verdict(), "interconnect", "pcie-saturated", "generation 4 x16", "uint8")


@pytest.mark.replayed
def test_a_degraded_pcie_link_is_a_problem_once_it_is_full(nvidia):
    nvidia.add(utilization=45, generation=1, width=4, rx_kb=20e3)
    assert found(verdict()) == {"idle-device": "problem", "pcie-degraded": "advice"}
    nvidia.set(0, rx_kb=780e3)
    expect(verdict(), "interconnect", "pcie-degraded", "generation 1 x4", "generation 4 x16")


@pytest.mark.replayed
def test_pcie_replays_that_slow_the_steps(nvidia):
    nvidia.add()
    step = every_other_stretch(lambda is_on: nvidia.count(0, replays=900 * is_on))
    expect(verdict(samples=15, step=step), "interconnect", "pcie-replays", "a step takes")


@pytest.mark.replayed
def test_nvlink_errors(nvidia, monkeypatch):
    monkeypatch.setattr(nvidia_sampler, "SELDOM_S", 0.1)
    nvidia.add(**NVLINK)
    nvidia.count(0, link_errors=300)
    assert found(verdict()) == {"link-errors": "advice"}


@pytest.mark.replayed
def test_a_card_that_is_busy_waiting_for_the_others(nvidia):
    nvidia.add(**NVLINK, utilization=100, power_mw=110e3)
    nvidia.count(0, link_rx_kib=240e6)
    expect(verdict(), "interconnect", "link-saturated", "28% of its power limit")
    nvidia.set(0, **GPM)
    expect_nothing(verdict())


@pytest.mark.all_rules
def test_another_process_on_the_card_is_named_and_left_alone(nvidia):
    # Its parent ends at once, so that it is no child of ours.
    start = "import subprocess as s; print(s.Popen(['sleep', '60'], stdout=s.DEVNULL).pid)"
    pid = int(subprocess.check_output([sys.executable, "-c", start]))
    try:
        nvidia.add(utilization=100, sm_0=45, ours=False, pid_0=os.getpid(), held_0=9e9)
        nvidia.process(0, 1, pid, 12e9, 55)
        top = expect(verdict(), "contention", "shared-gpu", f"`sleep` (process {pid})")
        assert top.estimated_speedup == pytest.approx(2.2, abs=0.25)
    finally:
        os.kill(pid, 9)  # raises if it is gone


@pytest.mark.replayed
def test_a_child_of_ours_is_no_stranger(nvidia):
    with subprocess.Popen(["sleep", "60"]) as child:
        nvidia.add()
        nvidia.process(0, 1, child.pid, 5e9, 50)
        report = verdict()
        child.kill()
    expect_nothing(report)


@pytest.mark.replayed
def test_a_process_that_holds_memory_and_does_nothing(nvidia):
    nvidia.add()
    nvidia.process(0, 1, STRANGER, 11e9, 0)
    report = verdict()
    assert (report.cause, found(report)) == ("compute", {"idle-process": "advice"})
    assert "11 GB of the 40 GB" in str(report)


@pytest.mark.replayed
def test_in_a_container_one_unknown_process_is_taken_for_this_run(nvidia):
    nvidia.add(ours=False)
    nvidia.process(0, 0, STRANGER, 30e9, 96)
    expect_nothing(verdict())
    nvidia.process(0, 0, STRANGER, 20e9, 56)
    nvidia.process(0, 1, ANOTHER, 10e9, 40)
    top = expect(verdict(), "contention", "shared-gpu", "1 other program", "container")
    assert "process 4" not in top.summary


@pytest.mark.all_rules
def test_a_leak_on_the_card(nvidia):
    nvidia.add(used=0)
    held = [10e9]

    def step(_):
        held[0] += 20e6
        nvidia.set(0, used=held[0], held_0=held[0])
        return 0.02

    top = expect(verdict(samples=12, step=step), "memory", "device-memory-growth", "GPU 0")
    left = int(top.summary.split("full in ")[1].split()[0].replace(",", ""))
    assert left == pytest.approx((40e9 - held[0]) / 20e6, rel=0.35)


@pytest.mark.replayed
def test_memory_that_swings_or_grows_once_is_no_leak(nvidia):
    nvidia.add()

    def step(sample):
        nvidia.set(0, held_0=10e9 + 8e9 * (sample > 5) + 4e9 * (time.monotonic() * 37 % 1))
        return 0.02

    expect_nothing(verdict(samples=12, step=step))
