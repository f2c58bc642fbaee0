"""Cause `memory`, on an accelerator: a leak, little room, or the error that ended the run.

A framework reserves most of a card ahead, so its allocator is asked, and not the driver.
"""

from collections.abc import Iterator
from math import isnan, nan

import numpy as np

from uplift_nb._core import units, usage
from uplift_nb._core.findings import Finding
from uplift_nb._core.hardware import Device
from uplift_nb._core.measurements import Run
from uplift_nb._diagnosis.evidence import Evidence, at
from uplift_nb._diagnosis.kinds import make_finding
from uplift_nb._diagnosis.neighbours import on_card
from uplift_nb._diagnosis.signals import correlates, rising_floor

LEAK_BYTES, LEAK_SHARE = 50e6, 0.01
NEAR_LIMIT, USUALLY_FULL = 0.95, 0.8
# A request that failed though this much more than its size was free points to fragmentation.
SPARE = 0.1
# A new shape or the first validation can cause one or two.
FEWEST_RETRIES = 3

_IS_IT_MEANT = (
    "Check that you meant to make a tensor this large: broadcasting can make one by accident."
)
_SMALLER = "Train on smaller batches, and make up for it with"


def findings(evidence: Evidence) -> Iterator[Finding]:
    run = evidence.run
    for title, meter, limit in _meters(run):
        leak = _leak(evidence, title, meter, limit)
        peak, usual = meter.latest("peak_bytes"), usage.mean(run, meter, "memory_bytes")
        if leak:
            yield leak
        elif fragmented := _fragmentation(evidence, title, meter):
            yield fragmented
        elif peak >= NEAR_LIMIT * limit and usual >= USUALLY_FULL * limit:
            yield make_finding(
                "device-memory-limit",
                severity="advice",
                summary=f"{title} is nearly full: {units.size(peak, 3)} of {units.size(limit, 3)} "
                "at the peak. One larger batch may not fit.",
                fix=f"{_SMALLER} {evidence.advice.accumulation}, or use mixed precision.",
                evidence=(f"It usually holds {units.size(usual, 3)}, and that is not rising.",),
            )


def _fragmentation(evidence: Evidence, title: str, allocator: Device) -> Finding | None:
    """An allocator that finds no room waits for the GPU, frees its cache and tries again."""
    counts = allocator["retries"][allocator.time_s >= evidence.steady_since_s]
    retries = counts[-1] - counts[0] if len(counts) else nan
    reserved, held, stranded = (
        usage.mean(evidence.run, allocator, metric)
        for metric in ("reserved_bytes", "memory_bytes", "stranded_bytes")
    )
    if not (retries >= FEWEST_RETRIES and stranded >= SPARE * reserved):
        return None
    return make_finding(
        "allocator-retries",
        severity="advice",
        summary=f"Memory on {title} is fragmented. The allocator found no room {retries:,.0f} "
        "times, and had to free its cache and try again.",
        fix=evidence.advice.defragment,
        evidence=(
            f"It has reserved {units.size(reserved)}, and tensors use {units.size(held)}. "
            f"{units.size(stranded)} are free only in pieces between them.",
        ),
    )


def _card_of(run: Run, allocator: Device) -> Device | None:
    return next(
        (d for d in run.devices_of("gpu") if d.about.ordinal == allocator.about.ordinal), None
    )


def _title(run: Run, allocator: Device) -> str:
    kind = run.placement.kind.upper() if run.placement else "GPU"
    card = _card_of(run, allocator)
    return card.title if card else f"{kind} {allocator.about.ordinal}"


def _meters(run: Run) -> Iterator[tuple[str, Device, float]]:
    """What best tells this run's own use of each accelerator, with the most that it can reach."""
    allocators = [a for a in run.devices_of("allocator") if a.latest("memory_bytes") >= 0]
    for allocator in allocators:
        card = _card_of(run, allocator)
        whole = card.latest("memory_limit_bytes") if card else nan
        yield (
            _title(run, allocator),
            allocator,
            np.fmin(allocator.latest("memory_limit_bytes"), whole),
        )
    for device in [] if allocators else usage.in_use(run):
        limit = device.latest("memory_limit_bytes")
        if device.kind == "tpu":
            yield device.title, device, limit
        for client in usage.clients_on(run, device):
            if client.about.is_ours:
                others = device.latest("memory_bytes") - client.latest("memory_bytes")
                yield device.title, client, limit - max(others, 0)


def _leak(evidence: Evidence, title: str, meter: Device, limit: float) -> Finding | None:
    """Use swings within a step, so the floor's rise has to show in the peak or the trend too."""
    start, end = evidence.steady_since_s, usage.steady_span(evidence.run)[1]
    during = (meter.time_s >= start) & (meter.time_s <= end) & (meter["memory_bytes"] >= 0)
    times, held, peaks = (
        x[during] for x in (meter.time_s, meter["memory_bytes"], meter["peak_bytes"])
    )
    rise = rising_floor(times, held)
    if rise is None or rise.grown_bytes < np.fmax(LEAK_BYTES, LEAK_SHARE * limit):
        return None
    if not (correlates(times, held) or rising_floor(times, peaks)):
        return None
    each = rise.bytes_per_s * evidence.mean_step_s
    left = max(limit - held.max(), 0) / each
    end_of_it = (
        f" At this rate it is full in {units.count(int(left), 'step')}." if left >= 0 else ""
    )
    return make_finding(
        "device-memory-growth",
        severity="problem",
        summary=f"Memory in use on {title} grew steadily by {units.size(rise.grown_bytes)}, about "
        f"{units.size(each)} a step.{end_of_it}",
        fix="Look for a list or dict that keeps a tensor from every step, such as losses or "
        f"predictions. {evidence.advice.keep_numbers}",
        **at(evidence.run.source),
    )


def after_error(evidence: Evidence) -> Iterator[Finding]:
    run, error = evidence.run, evidence.run.out_of_memory
    if error is None:
        return
    request = error.request_bytes
    asked = f", asking for {units.size(request)}" if request > 0 else ""
    asked += f" for a tensor of {error.tensor}" if error.tensor else ""
    when = f"after {units.count(error.steps, 'step')}" if error.steps else "in the first step"
    if error.on_host:
        limit = max(
            (heap.latest("memory_limit_bytes") for heap in run.devices_of("heap")), default=nan
        )
        yield make_finding(
            "out-of-memory",
            severity="problem",
            summary=f"The host ran out of memory {when}{asked}.",
            fix=f"{_IS_IT_MEANT} If you did, use smaller batches, buffers and caches.",
            evidence=(f"This process may have {units.size(limit)} in all.",) if limit > 0 else (),
            **at(run.source),
        )
        return

    allocators = [
        a
        for a in run.devices_of("allocator")
        if error.allocator in (None, int(a.name.partition(":")[2]))
    ]
    allocator = max(allocators, key=lambda a: np.nan_to_num(a.latest("peak_bytes")), default=None)
    title, peak, limit, card = "The accelerator", nan, nan, None
    if allocator:
        title, card = _title(run, allocator), _card_of(run, allocator)
        peak, limit = allocator.latest("peak_bytes"), allocator.latest("memory_limit_bytes")
    facts = [f"Its allocator held up to {units.size(peak, 3)}, of {units.size(limit, 3)}."] * (
        peak >= 0
    )
    neighbours, is_recognised = on_card(run, card) if card else ([], True)
    others = [other for other in neighbours if other.memory_bytes > 0]
    foreign = sum(other.memory_bytes for other in others)
    is_crowded = bool(card and foreign >= 0.1 * card.latest("memory_limit_bytes"))
    leaks = evidence.summary.count and allocator and _leak(evidence, title, allocator, limit)
    name, why = "out-of-memory", ""
    fix = f"{_SMALLER} {evidence.advice.accumulation}. "
    fix += "Mixed precision roughly halves what activations take."
    if leaks:
        why, fix = " Memory had been growing with every step.", leaks.fix
    elif is_crowded:
        amount = f"{'' if is_recognised else 'at least '}{units.size(foreign)}"
        why = f" Others hold {amount} of it: {units.listed(other.name for other in others)}."
        fix = "Use a free GPU, or shut those down if they are yours. Then restart the kernel."
    elif request > limit:
        why = " That alone is more than there is."
        fix = f"{_IS_IT_MEANT} If you did, train on smaller batches."
    elif error.unused_bytes > max(request, SPARE * np.nan_to_num(limit)):
        name, fix = "fragmentation", evidence.advice.defragment
        why = f" {units.size(error.unused_bytes)} were reserved and free, but in smaller pieces."
    elif error.steps and peak + request < (1 - SPARE) * limit and isnan(error.unused_bytes):
        name = "fragmentation"
        why = f" At least {units.size(limit - peak)} were free, so they are likely in small pieces."
        fix = evidence.advice.defragment
    elif error.steps:
        why = " Earlier steps fitted in memory, so a larger batch or validation needed more."
    yield make_finding(
        name,
        severity="problem",
        summary=f"{title} ran out of memory {when}{asked}.{why}",
        fix=fix,
        evidence=tuple(facts),
        **at(run.source),
    )
