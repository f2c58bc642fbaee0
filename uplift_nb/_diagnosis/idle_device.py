"""An accelerator that idles inside the steps, where no wait for input or the host explains it."""

from collections.abc import Iterator
from dataclasses import replace
from math import nan

from uplift_nb._core import units, usage
from uplift_nb._core.capture import Layer
from uplift_nb._core.findings import Finding
from uplift_nb._core.hardware import READING_S
from uplift_nb._core.measurements import Work
from uplift_nb._diagnosis import small_batch
from uplift_nb._diagnosis.evidence import Evidence, as_subject, at, speedup_without
from uplift_nb._diagnosis.kinds import make_finding

# Below this use, the model is not the limit.
BUSY, AT_WORK = 0.5, 0.05
IDLE_IN_STEP = 0.25
# What a copy from the host's ordinary, pageable memory reaches at best.
COPY_BYTES_PER_S = 8e9
# A cause has to account for this part of the idle time.
MOSTLY = 0.4


def _has_accelerator(evidence: Evidence) -> bool:
    """Where no framework says so, this process has to be on a GPU, or some work at least."""
    run = evidence.run
    if run.placement:
        return run.placement.kind != "cpu" or bool(usage.in_use(run))
    clients = (client for card in usage.in_use(run) for client in usage.clients_on(run, card))
    return any(client.about.is_ours for client in clients) or evidence.accelerator_use >= AT_WORK


def doubt(evidence: Evidence) -> str | None:
    """Why a run on an accelerator, in which nothing was found, still cannot be called healthy."""
    use, name = evidence.accelerator_use, evidence.accelerator
    if use >= BUSY or not _has_accelerator(evidence):
        return None
    if use >= 0:
        return f"The {name} is only {units.percent(use)} busy, and no one cause stands out."
    return f"No fault was found in the steps, but how busy the {name} is could not be read."


def findings(evidence: Evidence) -> Iterator[Finding]:
    use, name, step_s = evidence.accelerator_use, evidence.accelerator, evidence.mean_step_s
    idle = evidence.computing - use
    if not (use < BUSY and idle >= IDLE_IN_STEP and _has_accelerator(evidence)):
        return
    opening = f"The {name} is only {units.percent(use)} busy."
    split = (
        f"Of a step's {units.seconds(step_s)}, it works for {units.seconds(use * step_s)}, and "
        f"idles for {units.seconds(idle * step_s)} while the step runs."
    )
    is_read = evidence.summary.total_s >= READING_S[name.lower()]  # and not of the warm-up
    found = next(_causes(evidence, idle * step_s), None) if is_read else None
    if found:
        yield replace(
            found,
            summary=f"{opening} {found.summary}",
            evidence=(split, *found.evidence),
            estimated_speedup=found.estimated_speedup or speedup_without(idle),
        )
    else:
        yield make_finding(
            "idle-device",
            severity="problem",
            summary=f"{opening} It idles inside the steps, and what was measured does not say why.",
            fix="If larger batches are much faster, the steps are too small for it. "
            + evidence.advice.look_inside,
            evidence=(split,),
        )


def _causes(evidence: Evidence, idle_s: float) -> Iterator[Finding]:
    """The likeliest first."""
    run, advice = evidence.run, evidence.advice
    for part in run.step_parts:
        if part.kind == "unfused rnn":
            layer = Layer("", part.source.name or "", unfused_by=part.settings)
            id, what = (
                "idle-in-rnn",
                "does not use a fused kernel, so each time step starts its own kernels",
            )
            fix = advice.fuse_rnn(layer, evidence.accelerator)
        elif part.kind in ("example loop", "loop"):
            id, what = "idle-in-loop", "runs a loop, whose tiny kernels start one after another"
            fix = f"{advice.whole_batch}. " * (part.kind == "example loop") + advice.look_inside
        elif part.kind == "string ops":
            id, what = "cpu-ops-in-step", "works on text inside the step, which only the CPU can"
            fix = "Move that work into the input pipeline, where it runs beside the step."
        else:
            continue
        summary = f"{as_subject(part.source)} {what}."
        yield make_finding(id, severity="problem", summary=summary, fix=fix, **at(part.source))

    batch_bytes = run.stages[-1].element_bytes if run.stages else nan
    sent = usage.mean_of(run, "gpu", "pcie_in_bytes_per_s") * evidence.mean_step_s
    batch_bytes = batch_bytes if batch_bytes > 0 else sent
    if (copy_s := batch_bytes / COPY_BYTES_PER_S) >= MOSTLY * idle_s and "copy" not in run.phases:
        yield make_finding(
            "host-copies",
            severity="problem",
            summary=f"It waits while each batch of {units.size(batch_bytes)} is copied to it.",
            fix=advice.copy_less,
            evidence=(f"Such a copy takes {units.seconds(copy_s)} or more.",),
            estimated_speedup=speedup_without(min(copy_s, idle_s) / evidence.mean_step_s),
            _bound="about",
            **at(replace(run.source, function=None)),
        )

    batch = evidence.batch_size
    python_s = sum(part.wall_s for part in run.step_parts if part.kind == "python")
    is_seen = not run.is_step_opaque and python_s < MOSTLY * idle_s
    if (
        is_seen
        and batch > 0
        and idle_s <= small_batch.most_fixed_s(run.work or Work(0, 0, 0, 0, 0))
    ):
        yield make_finding(
            "small-batch",
            severity="problem",
            summary=f"With {units.count(round(batch), 'example')} in a batch, its kernels end "
            "sooner than the host can start the next ones.",
            fix=small_batch.enlarge(evidence, max(small_batch.TARGET_BATCH, 8 * int(batch))),
            **at(replace(run.source, function=None)),
        )
