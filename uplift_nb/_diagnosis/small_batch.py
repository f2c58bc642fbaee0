"""Cause `small_batch`: the fixed cost of a step outweighs the work in it."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from uplift_nb._core import units
from uplift_nb._core.findings import Finding
from uplift_nb._core.ledger import time_all_python
from uplift_nb._core.measurements import Work
from uplift_nb._diagnosis.advice.stages import spell_call
from uplift_nb._diagnosis.evidence import CALLING_S, Evidence, at
from uplift_nb._diagnosis.kinds import make_finding

# Batch size changes what is learnt, so only a small one is a fault, and only for a large gain.
PROBLEM_BATCH, ADVICE_BATCH, TARGET_BATCH = 32, 128, 256
PROBLEM_SPEEDUP, ADVICE_SPEEDUP = 3.0, 1.7
BUSY_GPU = 0.6


def findings(evidence: Evidence) -> Iterator[Finding]:
    run, steps = evidence.run, evidence.steps
    batch = evidence.batch_size
    if run.work is None or not 0 < batch <= ADVICE_BATCH:
        return
    if evidence.accelerator_use >= BUSY_GPU:
        return
    compute_s = float(np.median(steps.compute_s))
    work_s = run.work.seconds(on_gpu=evidence.accelerator_use > 0.02)
    # Python in the step has a finding of its own, and may grow with the batch.
    fixed_s = compute_s - work_s - time_all_python(run)
    if not 0 < fixed_s <= most_fixed_s(run.work):
        return  # the step holds something that the count of its arithmetic does not see

    # A busy machine's delays strike once a step, so larger batches spread them too.
    fixed_s += max(float(np.minimum(steps.compute_s, 5 * compute_s).mean()) - compute_s, 0.0)
    # The framework's own time between steps is a fixed cost too. A wait grows with the batch.
    named_s = sum(cost.seconds for cost in evidence.host_costs) / len(steps)
    most_s = CALLING_S if run.kind == "loop" else np.inf  # the rest is code that was not seen
    fixed_s += float(np.clip(np.median(steps.host_s) - named_s, 0.0, most_s))
    target = min(TARGET_BATCH, 32 * int(batch))
    step_s = evidence.mean_step_s
    fixed_s = min(fixed_s, step_s - work_s)  # medians can add up to more than the mean
    speedup = step_s / (step_s - fixed_s * (1 - batch / target))
    if not speedup >= ADVICE_SPEEDUP:
        return
    # The count errs toward too much work, and a batch may grow beyond the size that is suggested.
    least_s = work_s + evidence.mean_wait_s
    best = step_s / (least_s + max(step_s - least_s, 0) * batch / TARGET_BATCH)
    yield make_finding(
        "small-batch",
        severity="problem" if batch <= PROBLEM_BATCH and speedup >= PROBLEM_SPEEDUP else "advice",
        summary=f"With {units.count(round(batch), 'example')} in a batch, about "
        f"{units.percent(fixed_s / step_s)} of a step is the fixed cost of running it at all.",
        fix=enlarge(evidence, target),
        evidence=(
            f"A step takes {units.seconds(step_s)}. Its arithmetic, counted from the graph, needs "
            f"about {units.seconds(work_s)}.",
        ),
        estimated_speedup=round(speedup, 2),
        _best_case=max(best / speedup, 1.0),
        **at(replace(run.source, function=None)),
    )


def most_fixed_s(work: Work) -> float:
    """What the call, its ops and the optimizer's update cost on a slow and busy machine."""
    return (7e-3 if work.calls else 2e-4) + 20e-6 * work.ops + 10e-9 * work.parameters


def enlarge(evidence: Evidence, target: int) -> str:
    run = evidence.run
    stage = next((s for s in reversed(run.stages) if s.kind == "batch"), None)
    if stage and (call := spell_call(stage, first=str(target))):
        change = f"Change `{stage.label}` to:\n    {call}"
    elif stage:
        change = f"Change `{stage.label}` to a size of {target}."
    else:
        change = evidence.advice.larger_batches(run, target)
    if not run.trains:
        return change
    return (
        f"{change}\nBatch size changes learning, so check the learning rate. To keep the size, "
        f"try {evidence.advice.cheaper_calls(run)}."
    )
