"""Cause `placement`: there is an accelerator, and the model trains on the CPU."""

from collections.abc import Iterator

from uplift_nb._core import units, usage
from uplift_nb._core.findings import Finding
from uplift_nb._core.hardware import Device, Placement
from uplift_nb._diagnosis.evidence import Evidence
from uplift_nb._diagnosis.kinds import make_finding
from uplift_nb._diagnosis.neighbours import titles

# A model whose step computes for less than this gains little from an accelerator.
WORTH_MOVING_S = 0.01
# An AMD processor's own graphics have less memory, and no framework trains on them.
SMALLEST_AMD_BYTES = 4e9
TAKEN = 0.7

_INSTALL = {
    ("TensorFlow", "nvidia"): 'pip install "tensorflow[and-cuda]"',
    ("TensorFlow", "amd"): "pip install tensorflow-rocm",
    ("TensorFlow", "tpu"): "pip install tensorflow-tpu",
    ("JAX", "nvidia"): 'pip install "jax[cuda12]"',
    ("JAX", "amd"): 'pip install "jax[rocm]"',
    ("JAX", "tpu"): 'pip install "jax[tpu]"',
}
_SETTINGS = {"TensorFlow": "`tf.config.set_visible_devices`", "JAX": "`JAX_PLATFORMS`"}
_SCOPES = {"TensorFlow": '`tf.device("CPU")`', "JAX": "`jax.default_device`"}


def findings(evidence: Evidence) -> Iterator[Finding]:
    run, placement = evidence.run, evidence.run.placement
    if placement is None or placement.kind != "cpu" or usage.in_use(run):
        return
    if run.reason_codes.get("gpu") == "gpu-hidden":
        yield make_finding(
            "gpu-hidden",
            severity="advice",
            summary=f"The model trains on the CPU, because {run.unavailable.get('gpu')}.",
            fix="If that is not meant, unset it and restart the kernel. A job must ask for one.",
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
    why, fix = explained(placement, maker)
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
        evidence=(*facts, *(["Other work keeps every card busy."] if is_taken else [])),
    )


def can_train(device: Device) -> bool:
    return device.about.vendor != "amd" or device.latest("memory_limit_bytes") >= SMALLEST_AMD_BYTES


def explained(placement: Placement, maker: str) -> tuple[str, str]:
    """Why the framework is on the CPU, and the fix. `maker` is "nvidia", "amd" or "tpu"."""
    name = placement.framework
    install = f"Install this, and restart the kernel:\n    {_INSTALL[name, maker]}"
    if placement.obstacle == "setting":
        return (
            f"{_SETTINGS[name]} hides it",
            "If that is not meant, remove it and restart the kernel.",
        )
    if (name, maker) == ("TensorFlow", "tpu"):
        return "the model was not built in a `TPUStrategy`", (
            "Build and compile it inside `tf.distribute.TPUStrategy(resolver).scope()`, with "
            "`tensorflow-tpu`. Or use Keras's JAX backend."
        )
    if placement.obstacle == "scope":
        return f"{name} sees it, but the model was built on the CPU", (
            f"Build the model outside any {_SCOPES[name]} block."
        )
    if placement.obstacle == "build" or (name, maker) == ("TensorFlow", "amd"):
        return f"this build of {name} cannot use it", install
    return (
        f"{name} did not start it, most often for want of a library that suits the driver",
        install,
    )
