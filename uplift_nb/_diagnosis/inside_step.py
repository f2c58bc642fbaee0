"""Waste inside the step, from what was read of its graph and its layers."""

from collections.abc import Iterator
from dataclasses import replace
from math import nan
from typing import Any

import numpy as np

from uplift_nb._core import units, usage
from uplift_nb._core.findings import Finding
from uplift_nb._core.ledger import time_python
from uplift_nb._core.observations import LARGE_TABLE, StepPart
from uplift_nb._core.summary import ratio
from uplift_nb._diagnosis.evidence import CALLING_S, Evidence, as_subject, at, speedup_without
from uplift_nb._diagnosis.idle_device import COPY_BYTES_PER_S, MOSTLY
from uplift_nb._diagnosis.kinds import make_finding
from uplift_nb._diagnosis.lines import hottest

PROBLEM_SHARE, ADVICE_SHARE = 0.2, 0.1
# What it usually takes to run one small op of a loop, and to update one weight.
OP_S = {"cpu": 1.5e-6, "accelerator": 8e-6}
WEIGHT_S = {"cpu": 6e-9, "accelerator": 5e-11}
# What it takes to start an op from Python. A debugging mode checks it, and may keep its stack.
EAGER_OP_S, CHECKED_OP_S, TRACED_OP_S = 4e-6, 1.5e-5, 6e-5
# These parts are not timed. So their gain is a bound, for a machine that is this much quicker.
QUICKER = 4
# A step that is shorter than this has too little arithmetic for its precision to matter.
SHORTEST_FLOAT16_S = 3e-3
# Arithmetic takes this many times as long in float64: on a CPU or the best GPUs, and on most GPUs.
FLOAT64_SLOWING = (2, 32)
# Whatever a part is estimated to take, the step has some other work.
LARGEST_PART = 0.8
# Work on the host that takes less of a step than this is hidden behind the step before.
UNHIDDEN_SHARE = 0.4
# Python in a step is timed at no less than this share of its cost. Stack samples miss some of it,
# and no timing has the framework's code around the call, or the caches that it leaves cold.
TIMED_OF_PYTHON = 0.75


def findings(evidence: Evidence) -> Iterator[Finding]:
    run = evidence.run
    device = "accelerator" if usage.in_use(run) else "cpu"
    for part in run.step_parts:
        if part.kind == "python":
            yield from _python(evidence, part)
        elif part.kind == "loading":
            yield from _loading(evidence, part)
        elif part.kind == "example loop":
            yield from _example_loop(evidence, part, max(OP_S[device], EAGER_OP_S * part.is_eager))
        elif part.kind == "conversion":
            yield from _conversion(evidence, part)
        elif part.kind == "debugging":
            yield from _debugging(evidence, part)
        elif part.kind == "dense update" and part.size >= LARGE_TABLE:
            yield from _dense_update(evidence, part, WEIGHT_S[device])
        elif part.kind == "float16" and run.placement and run.placement.kind == "cpu":
            yield from _float16(evidence, part)
        elif part.kind == "float64":
            yield from _float64(evidence)
    yield from _queued_work(evidence)
    yield from _timed_copies(evidence)
    yield from _compile_limit(evidence)


def _untimed_shares(evidence: Evidence, usual_s: float) -> tuple[float, float]:
    """The likely share of the time, and the least."""
    share, most = usual_s / evidence.mean_step_s, LARGEST_PART * evidence.computing
    beyond_call = evidence.computing - CALLING_S / evidence.mean_step_s  # which no fix removes
    return min(share, most), min(share / QUICKER, most, max(beyond_call, most / QUICKER))


def _make(
    id: str, share: float, least: float | None = None, most: float = 0.0, **fields: Any
) -> Iterator[Finding]:
    """Takes the likely share of the time, and where it is in doubt, the least or the most."""
    if share >= ADVICE_SHARE:
        yield make_finding(
            id,
            severity="problem" if share >= PROBLEM_SHARE else "advice",
            estimated_speedup=speedup_without(least or share),
            _bound="at least" if least else "up to",
            _best_case=speedup_without(max(share, most)) / speedup_without(least or share),
            **fields,
        )


def _python(evidence: Evidence, part: StepPart) -> Iterator[Finding]:
    each_s, usual_s = time_python(evidence.run, part), evidence.summary.median_s
    share = min(each_s / evidence.mean_step_s, evidence.computing)
    hot = hottest(evidence.run.profile, part.source)  # for a function that was timed whole
    line = hot[0].source.line if hot and hot[0].within[0] == part.source else part.source.line
    yield from _make(
        "python-in-step",
        share,
        # A few long steps may be its doing too, as when its garbage is collected.
        most=(each_s / usual_s if each_s < usual_s else share) / TIMED_OF_PYTHON,
        summary=f"{as_subject(part.source)} runs on the host inside the step, and takes "
        f"{units.percent(share)} of the time.",
        fix="If it is a metric or a log, do it once an epoch, for all predictions together. "
        "If it is the same in every step, do it before the loop. Otherwise write it with "
        f"{evidence.advice.native_ops}, on whole batches.",
        evidence=(f"It takes {units.seconds(part.wall_s)} a step.",),
        **at(replace(part.source, line=line)),
    )


def _share_on_host(evidence: Evidence, part: StepPart) -> float:
    """At most that of the steps' compute in which the accelerator idles."""
    idle = evidence.computing - float(np.nan_to_num(evidence.accelerator_use))
    return min(part.wall_s / evidence.mean_step_s, idle)


def _loading(evidence: Evidence, part: StepPart) -> Iterator[Finding]:
    share = _share_on_host(evidence, part)
    yield from _make(
        "loading-in-step",
        share,
        summary=f"{as_subject(part.source)} loads the next batch inside the step, and takes "
        f"{units.percent(share)} of the time.",
        fix=evidence.advice.prepare_ahead,
        evidence=(f"It takes {units.seconds(part.wall_s)} a step.",),
        _hidden_in={"compute_s": ratio(share, evidence.computing)},
        **at(part.source),
    )


def _queued_work(evidence: Evidence) -> Iterator[Finding]:
    parts = [part for part in evidence.run.step_parts if part.kind in ("queued", "queued input")]
    if not parts:
        return
    top, queued_s = max(parts, key=lambda part: part.wall_s), sum(part.wall_s for part in parts)
    # Spare cores may do that work beside a step, which then loses less by it.
    step_s, is_input = evidence.mean_step_s, top.kind == "queued input"
    share = min(queued_s / step_s, evidence.computing - top.step_s / step_s)
    work = "makes the next batch" if is_input else "runs other work between the steps"
    yield from _make(
        "queued-work",
        share,
        cause="input" if is_input else "host",
        summary=f"For {units.percent(share)} of the time the device {work}, above all for "
        f"{top.source}.",
        fix="Make it lighter. What need not be new in each step, such as an order of all the "
        "examples, can be made once an epoch."
        if is_input
        else "If training does not need its result in each step, do it less often.",
        evidence=(
            f"Timed one by one, that work takes {units.seconds(queued_s)}, and the step "
            f"{units.seconds(top.step_s)}.",
        ),
        _hidden_in={"compute_s": ratio(share, evidence.computing)},
        **at(top.source),
    )


def _conversion(evidence: Evidence, part: StepPart) -> Iterator[Finding]:
    share = min(_share_on_host(evidence, part), LARGEST_PART)
    if share >= UNHIDDEN_SHARE:
        wide, narrow = part.settings
        yield from _make(
            "batch-conversion",
            share,
            summary=f"Each step is given {part.size:,.0f} numbers as {wide}, and converting them "
            f"to {narrow} takes about {units.percent(share)} of the time.",
            fix=f"Convert the data once, before the loop, with `.astype(np.{narrow})`. The step "
            "then gets the same numbers. Pass it only its own batch, or else arrays that are "
            "already on the device.",
            evidence=(f"That is {units.seconds(part.wall_s)} a step.",),
            _hidden_in={"compute_s": ratio(share, evidence.computing)},
            **at(replace(evidence.run.source, function=None)),
        )


def _example_loop(evidence: Evidence, part: StepPart, op_s: float) -> Iterator[Finding]:
    examples = evidence.batch_size
    if not examples * part.ops > 0:
        return
    yield from _make(
        "per-example-loop",
        *_untimed_shares(evidence, examples * part.ops * op_s),
        summary=f"{as_subject(part.source)} works on one example at a time, inside every step.",
        fix=f"{evidence.advice.whole_batch}. {evidence.advice.look_inside}",
        evidence=(f"Its loop runs {part.ops:.0f} ops for each of {examples:,.0f} examples.",),
        **at(part.source),
    )


def _debugging(evidence: Evidence, part: StepPart) -> Iterator[Finding]:
    """Nobody means to leave it on, so it is worth advice however little it costs."""
    share, least = _untimed_shares(
        evidence, part.ops * (TRACED_OP_S if part.is_eager else CHECKED_OP_S)
    )
    yield from _make(
        "debug-mode",
        max(share, ADVICE_SHARE),
        least,
        summary=f"`{', '.join(part.settings)}` has the step's results checked one by one.",
        fix="Turn it off, unless you are looking for a NaN. That does not change what is learnt.",
        evidence=(f"A step has at least {part.ops:,.0f} such checks.",),
    )


def _dense_update(evidence: Evidence, part: StepPart, weight_s: float) -> Iterator[Finding]:
    source = part.source
    table = f"the table that is read at {source.place}" if source.file else f"`{source.name}`"
    yield from _make(
        "dense-embedding",
        *_untimed_shares(evidence, part.size * weight_s),
        summary=f"Every step updates all {part.size:,.0f} weights of {table}, though "
        "a batch uses few of its rows.",
        fix=evidence.advice.sparse_update,
        **at(
            source if source.file else replace(evidence.run.compiled_at, function=source.function)
        ),
    )


def _timed_copies(evidence: Evidence) -> Iterator[Finding]:
    """The time before the forward pass, if a batch is large enough for its copy to explain it."""
    run, step_s = evidence.run, evidence.mean_step_s
    copy_s = run.phases.get("copy", nan)
    size = next((s.element_bytes for s in reversed(run.stages) if s.element_bytes > 0), nan)
    if size / COPY_BYTES_PER_S >= MOSTLY * copy_s:
        yield from _make(
            "host-copies",
            copy_s / step_s,
            summary=f"Copying each batch of {units.size(size)} to the GPU takes "
            f"{units.percent(copy_s / step_s)} of the time.",
            fix=evidence.advice.copy_less,
            evidence=(f"That is {units.seconds(copy_s)} a step, timed on the GPU.",),
            **at(replace(run.source, function=None)),
        )


def _compile_limit(evidence: Evidence) -> Iterator[Finding]:
    for event in [event for event in evidence.run.compiles if event.gave_up][:1]:
        yield make_finding(
            "compile-limit",
            severity="advice",
            summary=f"{as_subject(event.source)} was compiled so often that the compiler gave up, "
            f"and now runs it uncompiled: {event.change}.",
            fix=evidence.advice.stop_recompiling(evidence.run, event),
            **at(event.source),
        )


def _float16(evidence: Evidence, part: StepPart) -> Iterator[Finding]:
    compute_s = evidence.mean_step_s * evidence.computing
    is_felt = compute_s >= SHORTEST_FLOAT16_S and evidence.computing >= 0.5
    finding = make_finding(
        "float16-on-cpu",
        severity="problem" if is_felt else "advice",
        summary="The model computes in float16 on a CPU, where that is often many times slower "
        "than float32.",
        fix=evidence.advice.full_precision,
        evidence=(f"A step computes for {units.seconds(compute_s)}.",),
    )
    if (slowing := ratio(part.wall_s, part.step_s)) > 1:
        # A model has other ops than that layer's, and larger layers, which lose more.
        arithmetic = evidence.computing - CALLING_S / evidence.mean_step_s
        least, most = (speedup_without(arithmetic * (1 - slowing**-power)) for power in (0.5, 2))
        fact = f"Here, a small layer takes {units.number(slowing)} times as long as in float32."
        facts = (*finding.evidence, fact)
        finding = replace(finding, evidence=facts, estimated_speedup=least, _best_case=most / least)
    yield finding


def _float64(evidence: Evidence) -> Iterator[Finding]:
    work, step_s = evidence.run.work, evidence.mean_step_s
    least, most = (1 - 1 / slowing for slowing in FLOAT64_SLOWING)
    arithmetic = evidence.computing - CALLING_S / step_s
    if is_accelerated := evidence.accelerator_use > 0:
        arithmetic = min(arithmetic, evidence.accelerator_use)
    if work:  # a small model's time goes to starting its ops, in any precision
        counted_s = work.seconds(on_gpu=is_accelerated) * FLOAT64_SLOWING[is_accelerated]
        arithmetic = min(arithmetic, counted_s / step_s)
    yield from _make(
        "float64",
        least * arithmetic,
        least * arithmetic if is_accelerated else None,
        most * arithmetic * is_accelerated,
        summary="The model computes in float64. That takes twice as long as float32 on a CPU, and "
        "32 times or more on most GPUs.",
        fix=f"Unless your problem needs that precision, {evidence.advice.single_precision} "
        "Rounding then differs, so check the results.",
        evidence=(f"A step computes for {units.seconds(step_s * evidence.computing)}.",),
    )
