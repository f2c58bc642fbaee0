"""Replays output of real cards through the simulated drivers. It is not part of the repository."""

import json
import os
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
from amd_driver import add_to_sysfs
from nvidia_driver import FIRST_INSTANCE
from scenarios import expect, expect_no_fault, found, latest, train_with_gpus

import uplift_nb

DATA = Path(__file__).parents[3] / "shared" / "device-data"
pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="needs ../shared/device-data")

# For each of the driver's values: its scale, and where nvidia-smi's text and its XML have it.
VALUES = {
    "utilization": (1, r"Utilization/gpu", r"utilization/gpu_util"),
    "used": (2**20, r"FB Memory Usage/Used", r"fb_memory_usage/used"),
    "total": (2**20, r"FB Memory Usage/Total", r"fb_memory_usage/total"),
    "temperature": (1, r"Temperature/GPU Current Temp", r"temperature/gpu_temp"),
    "power_mw": (1e3, r"GPU Power Readings/.*Power Draw", r"(gpu_)?power_readings/.*power_draw"),
    "power_limit_mw": (
        1e3,
        r"GPU Power .*/Current Power Limit",
        r".*/(current|enforced)_power_limit",
    ),
    "default_power_limit_mw": (1e3, r"GPU Power .*/Default Power Limit", r".*/default_power_limit"),
    "clock": (1, r"Clocks/SM", r"clocks/sm_clock"),
    "max_clock": (1, r"Max Clocks/SM", r"max_clocks/sm_clock"),
    "generation": (1, r".*/PCIe Generation/Current", r".*/current_link_gen"),
    "max_generation": (1, r".*/PCIe Generation/Max", r".*/max_link_gen"),
    "width": (1, r".*/Link Width/Current", r".*/current_link_width"),
    "max_width": (1, r".*/Link Width/Max", r".*/max_link_width"),
    "replays": (1, r"PCI/Replays Since Reset", r"pci/replay_counter"),
    "rx_kb": (1, r"PCI/Rx Throughput", r"pci/rx_util"),
    "tx_kb": (1, r"PCI/Tx Throughput", r"pci/tx_util"),
}
REASONS = {
    "idle": 0x1,
    "sw.power.cap": 0x4,
    "hw.slowdown": 0x8,
    "sw.thermal.slowdown": 0x20,
    "hw.thermal.slowdown": 0x40,
    "hw.power.brak.*": 0x80,
}


def cards_in_text(text):
    """Each card as a list of paths and values. Indentation is what nests them."""
    for block in re.split(r"^GPU \w{8}:\S+$", text, flags=re.M)[1:]:
        pairs, above = [], {}
        for indent, key, value in re.findall(r"^( +)(.+?)(?: +: (.*))?$", block, flags=re.M):
            above = {depth: name for depth, name in above.items() if depth < len(indent)}
            pairs.append(("/".join([*above.values(), key]), value))
            above |= {} if value else {len(indent): key}
        yield pairs


def cards_in_xml(text):
    def walk(element, above):
        for child in element:
            yield above + child.tag, (child.text or "").strip()
            yield from walk(child, f"{above}{child.tag}/")

    return [list(walk(gpu, "")) for gpu in ElementTree.fromstring(text).iter("gpu")]


def every(pairs, *patterns):
    return [value for path, value in pairs if re.fullmatch("|".join(patterns), path, flags=re.I)]


def numbers(pairs, *patterns):
    return [float(m[0]) for value in every(pairs, *patterns) if (m := re.match(r"[\d.]+", value))]


def replay(nvidia, name, section=None):
    """The process that holds most on the first card with any plays the part of this run."""
    text = (DATA / name).read_text()
    if section:
        text = text.split(f"# {section} :: query (-q)")[1].split(f"# {section} :: query-gpu")[0]
    is_cast = False
    cards = list(cards_in_xml(text) if name.endswith(".xml") else cards_in_text(text))
    for pairs in cards:
        values = {
            key: found[0] * scale
            for key, (scale, *patterns) in VALUES.items()
            if (found := numbers(pairs, *patterns))
        }
        assert len(values) >= len(VALUES) - 4, set(VALUES) - set(values)
        values["reasons"] = sum(
            bit for key, bit in REASONS.items() if "Active" in every(pairs, f".*reasons/.*{key}")
        )
        [model] = every(pairs, "product.name")
        card = home = nvidia.add(f"Replayed {model}", base=values, ours=False)
        if sizes := numbers(pairs, r"MIG Device/Shared FB Memory Usage/(Total|Used)"):
            nvidia.set(card, instances=7)
            sizes = {"total": sizes[0] * 2**20, "used": sizes[1] * 2**20}
            home = nvidia.add(f"Replayed {model} MIG", base=sizes, at=FIRST_INSTANCE, ours=False)
        kinds = every(pairs, "processes/(.*/)?type")
        held = numbers(pairs, "processes/.*used.(gpu.)?memory")
        held = sorted(
            (size for size, kind in zip(held, kinds, strict=True) if kind == "C"), reverse=True
        )
        for slot, size in enumerate(held):
            pid, is_cast = 2**22 + 1 + slot if is_cast else os.getpid(), True
            nvidia.process(home, slot, pid, size * 2**20, 0 if slot else values.get("utilization"))
    return train_with_gpus(len(cards))


@pytest.mark.parametrize(
    ("name", "section", "count"),
    [
        ("smi-capture-h100.txt", "idle", 1),
        ("smi-capture-h100-mig.txt", "idle", 1),
        ("smi-capture-h100-mig.txt", "load", 1),
        ("smi-capture-rtx2080s.txt", "idle", 1),
        ("smi-capture-rtx2080s.txt", "load", 1),
        ("smi-q-8gpu-sw-power-cap.txt", None, 8),
        ("smi-qx-8xh100-idle.xml", None, 8),
        ("smi-qx-t4-idle.xml", None, 1),
        ("smi-qx-t4-processes.xml", None, 1),
        ("smi-qx-a10g-driver515.xml", None, 1),
    ],
)
def test_healthy_cards_raise_nothing(nvidia, name, section, count):
    recording = replay(nvidia, name, section)
    assert latest(recording).memory_limit_bytes.gt(8e9).sum() == count
    expect_no_fault(uplift_nb.diagnose(recording))


def test_the_stress_test_is_healthy_and_its_two_idle_processes_are_noted(nvidia):
    report = uplift_nb.diagnose(replay(nvidia, "smi-capture-h100.txt", "load"))
    assert (report.cause, found(report)) == ("compute", {"idle-process": "advice"})
    assert "4.3 GB" in report.findings[0].summary


def test_the_power_brake_is_found(nvidia):
    report = uplift_nb.diagnose(replay(nvidia, "smi-q-8gpu-hw-power-brake.txt"))
    says = "GPUs 0, 1, 2, 3, 4, 5, 6 and 7", "86 MHz instead of 1,980"
    expect(report, "throttling", "power-brake", *says)


@pytest.mark.parametrize("name", ["rocm-smi-mi100.json", "rocm-smi-rx6700xt.json"])
@pytest.mark.parametrize("through", ["amdsmi", "sysfs"])
def test_healthy_amd_cards_raise_nothing(amd, root, name, through):
    cards = [card for key, card in json.loads((DATA / name).read_text()).items() if key != "system"]
    keys = {
        "use": "GPU use (%)",
        "used": "VRAM Total Used Memory (B)",
        "total": "VRAM Total Memory (B)",
        "temperature": "Temperature (Sensor junction) (C)",
        "power": "Average Graphics Package Power (W)",
        "cap": "Max Graphics Package Power (W)",
        "clock": "sclk clock speed:",
        "replays": "PCIe Replay Count",
    }
    for number, card in enumerate(cards):
        values = {key: int(re.search(r"\d+", card[field])[0]) for key, field in keys.items()}
        values["name"] = "Replayed AMD"
        amd.add(**values) if through == "amdsmi" else add_to_sysfs(root, number, **values)
    recording = train_with_gpus(len(cards))
    assert len(latest(recording)) == len(cards)
    expect_no_fault(uplift_nb.diagnose(recording))


def test_dcgm_figures_of_an_idle_node_raise_nothing(nvidia):
    names = {
        "GPU_UTIL": ("utilization", 1),
        "GPU_TEMP": ("temperature", 1),
        "POWER_USAGE": ("power_mw", 1e3),
    }
    cards = [{} for _ in range(8)]
    lines = re.findall(
        r'DEV_(\w+)\{gpu="(\d)".* (\S+)', (DATA / "dcgm-8xh100-excerpt.prom").read_text()
    )
    for name, card, value in lines:
        if name in names:
            cards[int(card)][names[name][0]] = float(value) * names[name][1]
    for values in cards:
        nvidia.add("Replayed H100", base=values, ours=False)
    recording = train_with_gpus(8)
    assert latest(recording).temperature_c.notna().all()
    expect_no_fault(uplift_nb.diagnose(recording))
