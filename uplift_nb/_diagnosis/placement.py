"""Cause `placement`: there is an accelerator, and the model trains on the CPU."""

from collections.abc import Iterator

from uplift_nb._core import units, usage
from uplift_nb._core.findings import Finding
from uplift_nb._core.hardware import Device
from uplift_nb._diagnosis.advice import advice_for
from uplift_nb._diagnosis.evidence import Evidence
from uplift_nb._diagnosis.kinds import make_finding
from uplift_nb._diagnosis.neighbours import titles

# A model whose step computes for less than this gains little from an accelerator.
WORTH_MOVING_S = 0.01
# An AMD processor's own graphics have less memory, and no framework trains on them.
SMALLEST_AMD_BYTES = 4e9
TAKEN = 0.7


def findings(evidence: Evidence) -> Iterator[Finding]:
    run, placement = evidence.run, evidence.run.placement
    if placement is None or placement.kind != "cpu" or usage.in_use(run):
        return
    if run.reason_codes.get("gpu") == "gpu-hidden":
        yield make_finding(
            "gpu-hidden",
            severity="advice",
            summary=f"The model trains on the CPU, because {run.unavailable.get('gpu')}.",
            fix="If you did not mean that, unset it and restart the kernel. On a cluster, the job "
            "has to ask for a GPU.",
        )
        return
    present = [device for device in usage.accelerators(run) if can_train(device)]
    # A TPU's runtime answers only once a framework has started it.
    has_tpu = "tpu" in run.unavailable or bool(run.devices_of("tpu"))
    is_mismatched = run.reason_codes.get("gpu") == "driver-mismatch"
    if not (present or has_tpu or placement.seen or is_mismatched):
        return
    maker = "tpu" if has_tpu else (present[0].about.vendor if present else None) or "nvidia"
    what = titles(present) if present else "a TPU" if has_tpu else "an accelerator"
    why, fix = advice_for(placement.framework).explain_cpu(placement, maker)
    if is_mismatched:
        why, fix = "its driver was updated while in use, and no longer starts", "Reboot."
    compute_s = evidence.mean_step_s * evidence.computing
    is_taken = bool(present) and all(usage.mean(run, d, "utilization") >= TAKEN for d in present)
    is_worth_it = compute_s >= WORTH_MOVING_S and evidence.computing >= 0.5 and not is_taken
    facts = [
        f"Its weights are in the host's memory, and a step computes for {units.seconds(compute_s)}."
    ]
    yield make_finding(
        "gpu-unused" if placement.obstacle == "scope" else "gpu-unseen",
        severity="problem" if is_worth_it and placement.obstacle != "setting" else "advice",
        summary=f"The model trains on the CPU, though this machine has {what}: {why}.",
        fix=fix,
        evidence=(*facts, *(["Other work keeps every GPU busy."] if is_taken else [])),
    )


def can_train(device: Device) -> bool:
    return device.about.vendor != "amd" or device.latest("memory_limit_bytes") >= SMALLEST_AMD_BYTES
