"""Cause `interconnect`: a GPU's PCIe link, or its links to other GPUs, are full or faulty."""

from collections.abc import Iterator

import numpy as np

from uplift_nb._core import units, usage
from uplift_nb._core.findings import Finding
from uplift_nb._core.hardware import Device, Floats
from uplift_nb._diagnosis.evidence import Evidence, speedup_without
from uplift_nb._diagnosis.kinds import make_finding
from uplift_nb._diagnosis.signals import lasts, slowdown

# Headers take a part of any link, so this much of its raw rate is all that it can carry.
FULL = 0.65
# While kernels run this much of the time, copies hide behind them.
BUSY = 0.85
MOSTLY = 0.5
# A healthy link repeats a packet now and then.
ERRORS_PER_S = 5.0

_SEATING = (
    "Have the GPU and its riser reseated, and check that its slot has all its lanes and that the "
    "BIOS does not cap it."
)
_FEWER_BYTES = (
    "Send fewer bytes: keep pictures as uint8 and convert them in the model's first layer, and "
    "keep large results on the GPU."
)


def findings(evidence: Evidence) -> Iterator[Finding]:
    for gpu in usage.in_use(evidence.run):
        yield from _pcie(evidence, gpu)
        yield from _between_cards(evidence, gpu)
        for name, metric, link in (
            ("pcie-replays", "pcie_replays_per_s", "PCIe link of {}"),
            ("link-errors", "link_errors_per_s", "link from {} to the other GPUs"),
        ):
            yield from _errors(evidence, gpu, name, metric, link)


def _capacity(generation: Floats, width: Floats) -> Floats:
    """Bytes a second in each direction. The first two generations spend a fifth on coding."""
    return np.asarray(
        width * np.where(generation < 3, 0.25e9 * generation, 0.985e9 * 2 ** (generation - 3))
    )


def _pcie(evidence: Evidence, gpu: Device) -> Iterator[Finding]:
    run = evidence.run
    traffic = np.fmax(gpu["pcie_in_bytes_per_s"], gpu["pcie_out_bytes_per_s"])
    now = _capacity(gpu["pcie_generation"], gpu["pcie_width"])
    best = _capacity(gpu["pcie_max_generation"], gpu["pcie_max_width"])
    fill, use = usage.mean(run, gpu, traffic / now), usage.mean(run, gpu, "utilization")
    is_full = lasts(evidence, gpu, traffic > 0) and fill >= FULL
    is_limit = bool(is_full and (use < BUSY or slowdown(evidence, gpu, traffic >= FULL * now) > 1))
    # An idle card slows its link to save power, and many are built with half the lanes.
    slow = usage.is_loaded(gpu) & (gpu["pcie_generation"] < gpu["pcie_max_generation"])
    if not is_limit and lasts(evidence, gpu, slow) < MOSTLY:
        return

    def link(prefix: str) -> str:
        generation, width = (usage.mean(run, gpu, f"{prefix}_{k}") for k in ("generation", "width"))
        return f"generation {generation:.0f} x{width:.0f}"

    room = usage.mean(run, gpu, now / best)
    is_degraded = room < 0.3 or lasts(evidence, gpu, slow) >= MOSTLY
    share = min(fill / 0.85, 1 - np.nan_to_num(use)) if is_limit else 0.0
    facts = [f"The GPU computed {units.percent(use)} of the time."] if use >= 0 else []
    if fill >= 0:
        carried = units.rate(usage.mean(run, gpu, traffic))
        facts.append(f"The link carried {carried}, {units.percent(fill)} of its raw rate.")
    yield make_finding(
        "pcie-degraded" if is_degraded else "pcie-saturated",
        severity="problem" if is_limit else "advice",
        summary=f"Under load, the PCIe link of {gpu.title} runs at {link('pcie')}, and could run "
        f"at {link('pcie_max')}.{' It is full.' if is_limit else ''}"
        if is_degraded
        else f"The PCIe link of {gpu.title} ({link('pcie')}) is full, and the GPU waits for it.",
        fix=_SEATING if is_degraded else _FEWER_BYTES,
        evidence=tuple(facts),
        estimated_speedup=speedup_without(share * (1 - room if is_degraded else 1))
        if share
        else None,
    )


def _between_cards(evidence: Evidence, gpu: Device) -> Iterator[Finding]:
    """A GPU that waits in an all-reduce counts as busy, but draws little power."""
    run = evidence.run
    traffic = np.fmax(gpu["link_in_bytes_per_s"], gpu["link_out_bytes_per_s"])
    fill = usage.mean(run, gpu, traffic / gpu["link_limit_bytes_per_s"])
    working = usage.mean(run, gpu, "sm_activity")
    sign = f"Its cores were at work {units.percent(working)} of the time."
    if np.isnan(working):
        working = usage.mean(run, gpu, gpu["power_w"] / gpu["power_limit_w"])
        sign = f"It drew {units.percent(working)} of its power limit."
    if fill >= FULL and working < 0.6 and lasts(evidence, gpu, traffic > 0):
        yield make_finding(
            "link-saturated",
            severity="problem",
            summary=f"The NVLink of {gpu.title} is {units.percent(fill)} full, and the GPU mostly "
            "waits for the others.",
            fix="Exchange gradients less often or in fewer bytes: a larger batch for each GPU, "
            f"{evidence.advice.accumulation} in the optimizer, or mixed precision.",
            evidence=(sign,),
            estimated_speedup=speedup_without(min(fill, 1 - working)),
        )


def _errors(
    evidence: Evidence, gpu: Device, name: str, metric: str, link: str
) -> Iterator[Finding]:
    """What the counter held before the run says nothing about it."""
    rising = gpu[metric] >= ERRORS_PER_S
    slower, duration = slowdown(evidence, gpu, rising), lasts(evidence, gpu, rising)
    if slower > 1 or lasts(evidence, gpu, rising & usage.is_loaded(gpu)) >= MOSTLY / 2:
        rate = usage.mean(evidence.run, gpu, metric)
        yield make_finding(
            name,
            severity="problem" if slower > 1 else "advice",
            summary=f"The {link.format(gpu.title)} has errors: {units.number(rate)} a second.",
            fix="Tell whoever runs the machine: a GPU, riser, bridge or cable is badly seated.",
            evidence=(f"While they occur, a step takes {units.factor(slower)} as long.",)
            if slower > 1
            else ("They keep occurring under load. It is not known whether they slow the steps.",),
            estimated_speedup=speedup_without(duration * (1 - 1 / slower) * evidence.computing)
            if slower > 1
            else None,
        )
