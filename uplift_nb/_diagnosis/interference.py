"""Estimates the time that steps lose to their own pipeline, which takes the GIL or the cores.

No step waits for a batch meanwhile, so none of it is in the measured input wait. But the same job
on in-memory input would not lose it, so the rules count it against the input.
"""

from dataclasses import replace

import numpy as np

from uplift_nb._core.measurements import Flags, Floats, Run
from uplift_nb._core.summary import busy_per_batch_s, ratio
from uplift_nb._diagnosis.evidence import FRAMEWORK_S

FEWEST_STEPS = 10
# The quickest step may be quick by chance, so it is used only in a run that stalls this much.
STALLED_SHARE = 0.15
# From this part of the time on, Python in the pipeline may keep the step from the GIL.
MUCH_PYTHON = 0.15
# A step gives the GIL up, and has to get it back, about this often: to fetch, to run and to read a
# result. `fit` also unwraps each batch, and hands the results to its callbacks.
GIL_HANDOVERS = {"loop": 3, "fit": 5}
# By default, Python takes the GIL from a busy thread after this long.
SWITCH_INTERVAL_S = 0.005
# However the estimate comes out, a step has some work of its own.
LARGEST_LOSS = 0.9


def charge_to_input(run: Run) -> Run:
    """The run as the rules see it: with that time in its input wait, and in `interference_s`."""
    steps, steady = run.steps, ~run.steps.warmup
    is_split = not np.isnan(steps.input_wait_s + steps.compute_s).any()
    # A file of format 1 may have the estimate in its wait already.
    if run.interference_s or not is_split or steady.sum() < FEWEST_STEPS:
        return run
    busy_s = steps.compute_s + steps.host_s
    gil_share = min(ratio(_lost_to_gil(run, steady), np.median(busy_s[steady])), LARGEST_LOSS)
    from_host = _share_of_usual(steps.host_s, steady, gil_share)
    from_host = np.maximum(from_host, _lost_to_workers(run, steady))
    from_compute = np.maximum(
        _share_of_usual(steps.compute_s, steady, gil_share),
        _share_of_usual(steps.compute_s, steady, _share_lost_in_compute(run, steady)),
    )
    charged = replace(
        steps,
        input_wait_s=steps.input_wait_s + from_compute + from_host,
        compute_s=steps.compute_s - from_compute,
        host_s=steps.host_s - from_host,
    )
    lost_s = float((from_compute + from_host)[steady].sum())
    return replace(run, steps=charged, interference_s=lost_s)


def find_charged_shares(measured: Run, charged: Run) -> dict[str, float]:
    """How much of the compute and of the host time `charge_to_input` took."""
    before, after = (run.steps.where(~run.steps.warmup) for run in (measured, charged))
    return {
        part: 1 - float(getattr(after, part).sum() / total_s)
        for part in ("compute_s", "host_s")
        if (total_s := getattr(before, part).sum()) > 0
    }


def _share_of_usual(seconds: Floats, steady: Flags, share: float) -> Floats:
    """That share of each step, but not of an outlier's excess, which has a cause of its own."""
    if not share > 0:
        return 0 * seconds
    return np.asarray(np.minimum(seconds, 1.5 * np.median(seconds[steady])) * share)


def _lost_to_workers(run: Run, steady: Flags) -> Floats:
    """Between steps, a loader's workers are stopped and started, and its threads take the GIL."""
    host_s = run.steps.host_s
    if not run.has_pydataset_workers:
        return 0 * host_s
    beyond = np.maximum(host_s - FRAMEWORK_S, 0)
    named_s = sum(cost.seconds for cost in run.host_costs)
    return beyond * max(1 - np.nan_to_num(ratio(named_s, beyond[steady].sum()), nan=1.0), 0)


def _lost_to_gil(run: Run, steady: Flags) -> float:
    """Seconds a step: its waits to get the GIL back, for as long as the pipeline runs Python."""
    if not run.gil_wait_s > 0:
        return 0.0
    step_s = float(run.steps.duration_s[steady].mean())
    python_s = float(
        np.nansum([s.python_cpu_per_batch_s for s in run.stages if not s.in_processes])
    )
    if run.has_pydataset_workers:
        # Its workers are not timed. They hold the GIL whenever the code between steps does not.
        held = min(run.gil_wait_s / SWITCH_INTERVAL_S, 1.0)
        python_s = held * step_s - float(run.steps.host_s[steady].mean())
    if not run.overlaps_input or python_s < MUCH_PYTHON * step_s:
        return 0.0
    # What the pipeline does while a step waits for it is in the measured wait.
    beside_s = max(python_s - float(run.steps.input_wait_s[steady].mean()), 0.0)
    return min(
        beside_s,
        GIL_HANDOVERS["loop" if run.kind == "loop" else "fit"]
        * run.gil_wait_s
        / run.batches_per_call,
    )


def _share_lost_in_compute(run: Run, steady: Flags) -> float:
    """The part of a usual step's compute that a step beside an idle pipeline does not need.

    The pipeline is idle in the last step of an epoch. An endless dataset has no such step. There
    the quickest step stands in, as far as the pipeline's share of the cores can explain its lead.
    """
    steps, pipeline_s = run.steps, busy_per_batch_s(run.stages)
    low_s, usual_s = np.quantile(steps.compute_s[steady], [0.15, 0.5])
    if not (run.overlaps_input and pipeline_s > 0 and usual_s > 0):
        return 0.0
    fullness = np.nan_to_num(steps.examples / max(1.0, *steps.examples[:2]), nan=1.0)
    is_last = np.append(np.diff(steps.epoch) > 0, not (run.ended_by or run.is_cut_short))
    quiet = is_last & steady & (fullness > 0.5) & (run.batches_per_call == 1)
    quiet_s = np.median(steps.compute_s[quiet] / fullness[quiet].clip(max=1)) if quiet.any() else 0

    total_s, alone_s = steps.duration_s[steady].sum(), usual_s
    is_on_cpu = run.placement is None or run.placement.kind == "cpu"
    if 0 < quiet_s < min(low_s, 0.85 * usual_s):
        alone_s = quiet_s
    elif is_on_cpu and steps.input_wait_s[steady].sum() > STALLED_SHARE * total_s:
        cores_taken = min(0.5, np.nan_to_num(pipeline_s * steady.sum() / total_s / run.cores))
        quickest_s = steps.compute_s[steady & (fullness >= 1)].min(initial=usual_s)
        alone_s = max(quickest_s, usual_s * (1 - cores_taken))
    return float(min(usual_s - alone_s, pipeline_s) / usual_s)
