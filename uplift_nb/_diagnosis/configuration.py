"""Cause `configuration`: a setting wastes the hardware."""

from collections.abc import Iterator

from uplift_nb._core import units, usage
from uplift_nb._core.findings import Finding
from uplift_nb._core.hardware import Placement
from uplift_nb._diagnosis.evidence import Evidence, speedup_without
from uplift_nb._diagnosis.kinds import make_finding
from uplift_nb._diagnosis.layers import quota_fact
from uplift_nb._diagnosis.neighbours import on_card, titles

BUSY, IDLE = 0.75, 0.05
# What each further accelerator adds, as a part of the first.
SCALING = 0.8
# Tensor cores that are at work for this part of the time are in use, as with TensorFloat-32.
TENSOR_CORES_AT_WORK = 0.3


def findings(evidence: Evidence) -> Iterator[Finding]:
    yield from _quota(evidence)
    placement = evidence.run.placement
    if placement and placement.kind != "cpu":
        yield from _idle(evidence, placement)
        yield from _reserved(evidence, placement)
        yield from _precision(evidence, placement)


def _quota(evidence: Evidence) -> Iterator[Finding]:
    if (fact := quota_fact(evidence)) and not evidence.accelerator_use >= BUSY:
        quota = units.cores(evidence.mean("cpu", "quota_cores"))
        yield make_finding(
            "cpu-quota",
            severity="advice",
            summary=f"This process sees {units.cores(evidence.run.cores)}, but its quota is "
            f"{quota}, and it uses that up.",
            fix="Raise the container's or the job's CPU limit. More threads will not help.",
            evidence=(fact,),
            layer="quota",
        )


def _idle(evidence: Evidence, placement: Placement) -> Iterator[Finding]:
    """More accelerators help only if the one in use is the limit."""
    run, ours = evidence.run, usage.in_use(evidence.run)
    idle = [
        device
        for device in run.devices_of(placement.kind)
        if not usage.is_in_use(run, device)
        and usage.mean(run, device, "utilization") < IDLE
        and not on_card(run, device)[0]
    ][: placement.seen - len(placement.used)]
    if not (idle and evidence.accelerator_use >= BUSY and evidence.computing >= BUSY):
        return
    gain = 1 + SCALING * len(idle) / len(ours)
    # Cards that the run has not reserved may be left to others on purpose.
    is_wasted = placement.reserves_all or placement.kind == "tpu"
    yield make_finding(
        "idle-accelerators",
        severity="problem" if is_wasted else "advice",
        summary=f"The model keeps {titles(ours)} {units.percent(evidence.accelerator_use)} busy, "
        f"and leaves {titles(idle)} idle.",
        fix=evidence.advice.use_all_accelerators(placement.kind),
        evidence=(f"{placement.framework} sees {placement.seen} of them.",),
        estimated_speedup=speedup_without(evidence.computing * (1 - 1 / gain)),
    )


def _reserved(evidence: Evidence, placement: Placement) -> Iterator[Finding]:
    run = evidence.run
    for gpu in usage.in_use(run) if placement.reserves_all else ():
        others = on_card(run, gpu)[0]
        for allocator in run.devices_of("allocator"):
            peak, limit = allocator.latest("peak_bytes"), allocator.latest("memory_limit_bytes")
            if others and allocator.about.ordinal == gpu.about.ordinal and peak < 0.5 * limit:
                yield make_finding(
                    "memory-growth-off",
                    severity="advice",
                    summary=f"{placement.framework} has reserved {units.size(limit)} of "
                    f"{gpu.title} and needs {units.size(peak)}, on a GPU that it shares with "
                    f"{units.listed(other.name for other in others)}.",
                    fix=evidence.advice.grow_memory,
                )


def _precision(evidence: Evidence, placement: Placement) -> Iterator[Finding]:
    run = evidence.run
    cards = [gpu for gpu in usage.in_use(run) if gpu.about.has_tensor_cores]
    if not (placement.is_float32 and cards and evidence.accelerator_use >= BUSY):
        return
    active = usage.mean(run, cards[0], "tensor_activity")
    if not active >= TENSOR_CORES_AT_WORK:
        yield make_finding(
            "float32",
            severity="advice",
            summary=f"The model keeps {titles(cards)} busy in float32. Tensor cores are fastest on "
            "16 bits.",
            fix=evidence.advice.mixed_precision,
            evidence=(f"They were at work {units.percent(active)} of the time.",)
            if active >= 0
            else (),
            experiment="mixed-precision" if run.kind == "fit" else None,
        )
