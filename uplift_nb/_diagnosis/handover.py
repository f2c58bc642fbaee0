"""Estimates the part of the measured input wait that is only the handing over of a ready batch.

A job on in-memory input pays it too, so the rules count it as a fixed cost of the step.
"""

from dataclasses import replace

import numpy as np

from uplift_nb._core.measurements import FetchTimes, Floats, Run, Steps

# Handing over a batch that is ready takes up to this long.
HANDOVER_S = 3e-4
# A slow or busy machine takes up to this long, which shows when the stages take far less.
SLOW_HANDOVER_S = 3e-3


def discount_handover(run: Run) -> Run:
    """The run with the handover moved from its input wait to its compute."""
    if run.fetch_times is None:
        return run
    each_s = _estimate_handover_s(run, run.fetch_times) / run.batches_per_call
    past = run.past
    if past:
        rows = past.stretches
        means = _move_to_compute(rows.means, each_s * rows.waiting_count / rows.count)
        past = replace(past, stretches=replace(rows, means=means))
    # Without its fetch times, the run cannot be discounted a second time.
    return replace(run, steps=_move_to_compute(run.steps, each_s), past=past, fetch_times=None)


def _move_to_compute(steps: Steps, seconds: Floats | float) -> Steps:
    moved = np.fmax(np.minimum(steps.input_wait_s, seconds), 0)
    return replace(
        steps, input_wait_s=steps.input_wait_s - moved, compute_s=steps.compute_s + moved
    )


def _estimate_handover_s(run: Run, fetches: FetchTimes) -> float:
    # A loader that was found between the steps has no part in these fetches.
    between_steps = {cost.source for cost in run.host_costs if cost.kind == "loader"}
    stages = [stage for stage in run.stages if stage.source not in between_steps]
    stages_s = sum(np.inf if stage.hides_work else stage.per_batch_s for stage in stages)
    if len(stages) == 1 and stages[0].kind == "arrays":
        stages_s = 0.0  # this is the input from memory that any other is compared with
    if stages and 3 * stages_s < fetches.median_s <= SLOW_HANDOVER_S:
        return min(fetches.upper_quartile_s, 1.5 * fetches.median_s)
    # Even where nearly every step waits, the quickest fetch tends to have found its batch ready.
    return min(HANDOVER_S, fetches.median_s, 1.5 * fetches.shortest_s)
