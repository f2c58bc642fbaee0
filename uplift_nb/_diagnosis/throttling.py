"""Cause `throttling`: heat or a power limit lowers a GPU's clock."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from uplift_nb._core import units, usage
from uplift_nb._core.findings import Finding
from uplift_nb._core.hardware import Device
from uplift_nb._core.measurements import Flags
from uplift_nb._diagnosis.evidence import Evidence, speedup_without
from uplift_nb._diagnosis.kinds import make_finding
from uplift_nb._diagnosis.neighbours import titles
from uplift_nb._diagnosis.signals import lasts, slowdown

SHORTEST_SHARE, PROBLEM_SHARE = 0.15, 0.1
_AT_OWN_LIMIT = (
    "That is how this GPU works at its maker's limit. Mixed precision does more work for each watt."
)

_KINDS = {
    "brake": (
        "power-brake",
        "a hardware brake",
        "Tell whoever runs the machine: a power supply or a cable has made the GPU protect "
        "itself. Until then, use another GPU.",
    ),
    "heat": (
        "thermal-throttling",
        "heat",
        "Improve the cooling: check fans and dust, and leave room between GPUs. A laptop needs "
        "its vents free.",
    ),
    "power": (
        "power-throttling",
        "the power limit",
        "An administrator can raise the limit, with `nvidia-smi -pl` or `amd-smi set`. Mixed "
        "precision does more work for each watt.",
    ),
}


class _Case(NamedTuple):
    share: float  # of the run's time that it costs
    gpu: Device
    when: Flags
    clock_mhz: float
    full_mhz: float
    is_problem: bool


def findings(evidence: Evidence) -> Iterator[Finding]:
    for kind, (name, reason, fix) in _KINDS.items():
        cases = [c for gpu in evidence.run.devices_of("gpu") if (c := _case(evidence, gpu, kind))]
        if not cases:
            continue
        worst = max(cases, key=lambda case: (case.is_problem, case.share))
        verb = "is" if len(cases) == 1 else "are"
        yield make_finding(
            name,
            severity="problem" if worst.is_problem else "advice",
            summary=f"{titles([case.gpu for case in cases])} {verb} slowed by {reason}, "
            f"{units.percent(lasts(evidence, worst.gpu, worst.when))} of the time: its clock runs "
            "at "
            f"{worst.clock_mhz:,.0f} MHz instead of {worst.full_mhz:,.0f} MHz.",
            fix=_AT_OWN_LIMIT if kind == "power" and not _is_lowered(worst.gpu) else fix,
            evidence=tuple(_facts(evidence, worst, kind)),
            estimated_speedup=speedup_without(worst.share) if worst.share else None,
        )


def _is_lowered(gpu: Device) -> bool:
    return bool(usage.is_power_lowered(gpu).any())


def _case(evidence: Evidence, gpu: Device, kind: str) -> _Case | None:
    """A GPU that the run does not use costs it nothing, but a braked one is broken."""
    is_ours = usage.is_in_use(evidence.run, gpu)
    held = usage.throttled(gpu)
    when = getattr(held, kind) & (usage.weights(evidence.run, gpu) > 0)
    duration = lasts(evidence, gpu, when)
    if duration < SHORTEST_SHARE or not (is_ours or kind == "brake"):
        return None
    clock_mhz = float(np.median(gpu["clock_mhz"][when]))
    loss = 1 - clock_mhz / held.full_mhz
    share = duration * loss * evidence.computing * is_ours
    is_problem = share >= PROBLEM_SHARE and (kind != "power" or _is_lowered(gpu))
    return _Case(share, gpu, when, clock_mhz, held.full_mhz, is_problem)


def _facts(evidence: Evidence, case: _Case, kind: str) -> Iterator[str]:
    gpu = case.gpu

    def meanwhile(metric: str) -> float:
        return usage.mean(evidence.run, gpu, np.where(case.when, gpu[metric], np.nan))

    for metric, unit, limit in (
        ("temperature_c", "°C", "temperature_limit_c"),
        ("power_w", "W", "power_limit_w"),
    ):
        if meanwhile(metric) >= 0:
            bound = f"; its limit is {meanwhile(limit):.0f} {unit}" if meanwhile(limit) > 0 else ""
            yield f"{gpu.title} was at {meanwhile(metric):.0f} {unit}{bound}."
    if kind == "power" and _is_lowered(gpu):
        yield f"That limit is below the maker's {gpu.latest('default_power_limit_w'):.0f} W."
    if (slower := slowdown(evidence, gpu, case.when)) > 1:
        yield f"While it is slowed, a step takes {units.factor(slower)} as long."
    if np.isnan(gpu[f"throttled_{kind}"]).all():
        yield "The driver gives no reason. It is inferred from the low clock at that limit."
    if not case.share:
        yield "This run does not train on it."
