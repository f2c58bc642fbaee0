"""Cause `memory`: host memory leaks, is held by a needless buffer, or nears its limit."""

from collections.abc import Iterator

import numpy as np

from uplift_nb._core import units
from uplift_nb._core.findings import Finding
from uplift_nb._core.hardware import Device
from uplift_nb._core.measurements import Stage
from uplift_nb._diagnosis.advice.stages import move_shuffle
from uplift_nb._diagnosis.evidence import Evidence, at, at_stage, named, speedup_without
from uplift_nb._diagnosis.kinds import make_finding
from uplift_nb._diagnosis.signals import rising_floor

NEEDLESS_BUFFER_BYTES = 200e6
# A buffer that could not simply be moved is a problem from this part of the limit on.
LARGE_BUFFER_SHARE = 0.25
# From this part of the input wait on, the wait at the start of each epoch is the buffer's refill.
REFILL_SHARE = 0.3
DEEP_PREFETCH = 8
LEAK_BYTES = 150e6
NEAR_LIMIT = 0.9


def buffers(evidence: Evidence) -> Iterator[Finding]:
    for index, stage in enumerate(evidence.run.stages):
        if stage.buffer_bytes >= NEEDLESS_BUFFER_BYTES:
            rule = {"shuffle": _shuffle, "prefetch": _prefetch, "cache": _cache}.get(stage.kind)
            if rule:
                yield from rule(evidence, index, stage)


def growth(evidence: Evidence) -> Iterator[Finding]:
    for heap in evidence.run.devices_of("heap"):
        yield from _leak(evidence, heap)
        if _is_near_limit(evidence, heap):
            yield _near_limit(evidence, heap)


def _is_near_limit(evidence: Evidence, heap: Device) -> bool:
    """Forked workers share pages, so their sum counts only if the container is full as well."""
    limit, own = heap.latest("memory_limit_bytes"), heap["memory_bytes"].max(initial=0)
    if evidence.mean("memory", "memory_bytes") >= NEAR_LIMIT * limit:
        own += np.nan_to_num(evidence.mean("children", "memory_bytes"))
    return bool(own >= NEAR_LIMIT * limit)


def _holds(stage: Stage) -> str:
    comma = "," if stage.written_at.file else ""
    return f"{named(stage)}{comma} holds {units.size(stage.buffer_bytes)}"


def _shuffle(evidence: Evidence, index: int, stage: Stage) -> Iterator[Finding]:
    earlier = list(evidence.run.upstream(index, stop_at="cache"))
    makers = [s for s in earlier if s.kind in ("map", "batch", "interleave")]
    if not makers and any(s.kind == "cache" for s in earlier):
        return  # the buffer shares its elements with the cache
    smallest = min((s.element_bytes for s in earlier if s.element_bytes > 0), default=np.inf)
    # A stage that ran out before it could be timed still shows by its types that it decodes.
    decodes = not stage.encoded and any(s.encoded and not s.element_bytes > 0 for s in earlier)
    movable = [
        s
        for s in makers
        if s.kind != "interleave"
        and (decodes or not s.element_bytes < 2 * smallest)
        and (decodes or stage.element_bytes >= 2 * smallest)
    ]
    limit = min(
        (d.latest("memory_limit_bytes") for d in evidence.run.devices_of("heap")), default=np.inf
    )
    move = move_shuffle(evidence.run, index, movable[-1]) if movable else None
    fix = "If another order will do, shuffle file names or indices first, and shrink this buffer."
    fix = f"Shuffle first, while elements are still small. {move}" if move else fix
    wait_s, starts = evidence.steps.input_wait_s, evidence.epoch_starts
    refill_s = wait_s[starts].sum()
    stands_out = refill_s > max(REFILL_SHARE, 2 * starts.mean()) * wait_s.sum()
    refills = stands_out and evidence.summary.input_wait_fraction > 0.02
    is_problem = bool(movable) or stage.buffer_bytes >= LARGE_BUFFER_SHARE * limit
    yield make_finding(
        "shuffle-buffer",
        severity="problem" if is_problem else "advice",
        summary=f"{_holds(stage)}, in elements of {units.size(stage.element_bytes)}."
        + (f" Refilling it for each epoch took {units.seconds(refill_s)}." if refills else ""),
        fix=fix,
        evidence=(f"Earlier in the pipeline, an element has {units.size(smallest)}.",)
        if movable and not decodes
        else (),
        estimated_speedup=speedup_without(refill_s / evidence.summary.total_s) if refills else None,
        **at_stage(evidence.run, index),
    )


def _prefetch(evidence: Evidence, index: int, stage: Stage) -> Iterator[Finding]:
    earlier = [s.kind for s in evidence.run.upstream(index, stop_at="cache")]
    shares_cache = "cache" in earlier and not {"map", "batch"} & set(earlier)
    if stage.size > DEEP_PREFETCH and not shares_cache:
        yield make_finding(
            "prefetch-buffer",
            severity="problem",
            summary=f"{_holds(stage)}. Its size counts elements, which here are "
            f"{units.size(stage.element_bytes)} each.",
            fix=f"Two batches ahead are enough. In place of `{stage.label}`:\n    "
            f".{stage.method}(2)",
            **at_stage(evidence.run, index),
        )


def _cache(evidence: Evidence, index: int, stage: Stage) -> Iterator[Finding]:
    earlier = list(evidence.run.upstream(index))
    if any(source.kind == "repeat" for source in earlier):
        risks = earlier[0].risks
        moved = " and ".join(f"`{method}`" for method in risks.behind_cache)
        fix = f"Cache one pass only: move {moved} behind the cache. {risks.assumes}".rstrip()
        if risks.cache:
            fix = f"Remove the cache. Before `repeat` it would not be safe: {risks.cache.reason}."
        yield make_finding(
            "cache-after-repeat",
            severity="problem",
            summary=f"{_holds(stage)}. It comes after `repeat()`, so it keeps every repetition.",
            fix=fix,
            **at_stage(evidence.run, index),
        )


def _leak(evidence: Evidence, heap: Device) -> Iterator[Finding]:
    run, steps = evidence.run, evidence.steps
    during = (heap.time_s >= evidence.steady_since_s) & (heap.time_s <= steps.start_s[-1])
    times, held = heap.time_s[during], heap["memory_bytes"][during]
    if run.buffered_bytes is not None:
        # Freed buffers are reused, not given back, so their peak is what the process keeps.
        held = held - np.interp(
            times, run.buffered_bytes[0], np.maximum.accumulate(run.buffered_bytes[1])
        )
    elif any(stage.kind in ("cache", "shuffle", "prefetch") for stage in run.stages):
        return  # a buffer that fills looks just the same
    rise = rising_floor(times, held)
    if rise is None or rise.grown_bytes < LEAK_BYTES:
        return
    rate, grown = rise
    left_s = max(heap.latest("memory_limit_bytes") - heap["memory_bytes"][-1], 0) / rate
    yield make_finding(
        "memory-growth",
        severity="problem",
        summary=f"This process grew steadily by {units.size(grown)} after warm-up, about "
        f"{units.size(rate * evidence.mean_step_s)} a step. At this rate memory is full in "
        f"{units.duration(left_s)}.",
        fix="Look for a list or dict that keeps something from every step, such as batches, "
        "predictions or tensors, in the loop, a callback or the loader.",
        evidence=(
            f"What {evidence.advice.pipeline}'s own buffers and caches hold is not counted.",
        ),
        **at(run.source),
    )


def _near_limit(evidence: Evidence, heap: Device) -> Finding:
    held = [stage for stage in evidence.run.stages if stage.buffer_bytes >= NEEDLESS_BUFFER_BYTES]
    who, used = "This process uses", heap["memory_bytes"].max()
    if used < NEAR_LIMIT * heap.latest("memory_limit_bytes"):
        who, used = "This process and its workers fill", evidence.mean("memory", "memory_bytes")
    return make_finding(
        "memory-limit",
        severity="problem",
        summary=f"{who} {units.size(used)} of the "
        f"{units.size(heap.latest('memory_limit_bytes'))} that it may have.",
        fix="Delete arrays that are no longer needed, keep images as uint8, make buffers smaller, "
        f"or cache to a file with {evidence.advice.file_cache}.",
        evidence=tuple(f"{_holds(stage)}." for stage in held),
    )
