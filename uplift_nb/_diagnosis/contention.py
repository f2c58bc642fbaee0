"""Cause `contention`: another process takes the GPU or the cores."""

from collections.abc import Iterator

import numpy as np

from uplift_nb._core import units, usage
from uplift_nb._core.findings import Finding
from uplift_nb._core.hardware import Device
from uplift_nb._core.summary import busy_per_batch_s, ratio
from uplift_nb._diagnosis.evidence import SATURATED_CPU, Evidence, speedup_without
from uplift_nb._diagnosis.kinds import make_finding
from uplift_nb._diagnosis.neighbours import IDLE, described, on_card
from uplift_nb._diagnosis.signals import lasts, slowdown

CORES_PROBLEM_SHARE, CARD_PROBLEM_SHARE, ADVICE_SHARE = 0.3, 0.2, 0.15
FOREIGN_CORES = 0.3
BUSY_CARD = 0.7
HELD_BYTES = 1e9

_IN_A_CONTAINER = (
    "The driver does not give this process's figures under its own number, as happens in a "
    "container. So others are not named, and take at least this much."
)


def findings(evidence: Evidence) -> Iterator[Finding]:
    yield from _cores(evidence)
    for gpu in usage.in_use(evidence.run):
        yield from _card(evidence, gpu)


def _cores(evidence: Evidence) -> Iterator[Finding]:
    """Others fill the cores, and this run's threads queue for them."""
    run, queued = evidence.run, evidence.mean("scheduler", "queued_threads")
    if not (queued > 0 and run.devices_of("cpu")):
        return
    [cpu], [process] = run.devices_of("cpu"), run.devices_of("process")
    count = min(len(cpu.time_s), len(process.time_s))
    children = np.nan_to_num(evidence.mean("children", "utilization"))
    ours = np.full(len(cpu.time_s), np.nan)
    ours[:count] = (process["utilization"][:count] + children) * run.cores
    theirs = cpu["utilization"] * run.cores - ours
    crowded = (theirs >= FOREIGN_CORES) & (cpu["utilization"] >= SATURATED_CPU)
    own, others = (usage.mean(run, cpu, np.where(crowded, x, np.nan)) for x in (ours, theirs))
    if not own > 0:
        return
    # A pipeline that keeps ahead of the model can be held up at no cost.
    pipeline = ratio(busy_per_batch_s(run.stages), evidence.mean_step_s) * run.overlaps_input
    exposed = 1 - min(pipeline / own, 1) * (1 - np.nan_to_num(evidence.summary.input_wait_fraction))
    delayed = min(exposed * (own + queued), 1) * queued / (own + queued)
    share = min(delayed, others / (own + others)) * lasts(evidence, cpu, crowded)
    share = float(np.fmin(share, 1 - evidence.accelerator_use))
    if not share >= ADVICE_SHARE:
        return
    named = [
        described(run, client, run.devices_of("children")[0])
        for client in usage.clients_on(run, cpu)
    ]
    named = sorted((n for n in named if n.use * run.cores >= 0.1), key=lambda n: -n.use)
    who = units.listed(n.name for n in named) or "processes that cannot be seen from here"
    yield make_finding(
        "shared-cores",
        severity="problem" if share >= CORES_PROBLEM_SHARE else "advice",
        summary=f"Other work takes {units.number(round(others, 1))} of {units.cores(run.cores)}, "
        f"and this run has to queue for them: {who}.",
        fix="Stop that work if it is yours, or wait for it. On a cluster, reserve your cores.",
        evidence=(
            f"This run got {units.cores(own)}, while on average {units.number(round(queued, 1))} "
            "of its threads were ready and had no core.",
        ),
        estimated_speedup=speedup_without(share),
    )


def _card(evidence: Evidence, gpu: Device) -> Iterator[Finding]:
    run = evidence.run
    others, is_recognised = on_card(run, gpu)
    doubt = () if is_recognised else (_IN_A_CONTAINER,)
    busy = [other for other in others if other.use > IDLE]
    taken, use = sum(other.use for other in busy), usage.mean(run, gpu, "utilization")
    share = min(taken / use if use > 0 else 0.0, 0.9) * evidence.computing
    slower = _slower_beside(evidence, gpu) if is_recognised else np.nan
    if taken >= 0.1 and share >= ADVICE_SHARE and (use >= BUSY_CARD or slower > 1):
        facts = [f"The GPU was {units.percent(use)} busy in all."]
        facts += (
            [f"Beside that work, a step takes {units.factor(slower)} as long."]
            if slower > 1
            else []
        )
        yield make_finding(
            "shared-gpu",
            severity="problem" if share >= CARD_PROBLEM_SHARE else "advice",
            summary=f"{gpu.title} spends {units.percent(min(taken, 1))} of its time on other work: "
            f"{units.listed(other.name for other in busy)}.",
            fix="Choose a free GPU before the framework starts, with `CUDA_VISIBLE_DEVICES`, or "
            "agree on times with whoever runs the other program.",
            evidence=(*facts, *doubt),
            estimated_speedup=speedup_without(share),
            _bound="up to" if is_recognised else "at least",
        )
    idle = [other for other in others if other.use <= IDLE and other.memory_bytes > 0]
    held = sum(other.memory_bytes for other in idle)
    # Unless the busy processes account for the card's use, one that seems idle may not be.
    clients = usage.clients_on(run, gpu)
    accounted = np.nansum([usage.mean(run, client, "utilization") for client in clients])
    if held >= HELD_BYTES and not accounted < 0.5 * use:
        yield make_finding(
            "idle-process",
            severity="advice",
            summary=f"{units.size(held)} of the {units.size(gpu.latest('memory_limit_bytes'))} on "
            f"{gpu.title} are held by a program that does no work there: "
            f"{units.listed(other.name for other in idle)}.",
            fix="That is often a forgotten notebook. If it is yours, shut its kernel down. The kit "
            "never stops a process.",
        )


def _slower_beside(evidence: Evidence, gpu: Device) -> float:
    active = np.zeros(len(gpu.time_s), dtype=bool)
    for client in usage.clients_on(evidence.run, gpu):
        if not client.about.is_ours:
            active |= np.isin(gpu.time_s, client.time_s[client["utilization"] >= 0.1])
    return slowdown(evidence, gpu, active)
