"""Finds the stage that holds a pipeline back, and what holds that stage back."""

from math import nan
from typing import Literal, NamedTuple

from uplift_nb._core import usage
from uplift_nb._core.measurements import Stage
from uplift_nb._core.source import GIL_WAIT_S
from uplift_nb._core.summary import leads
from uplift_nb._diagnosis.advice.stages import Mechanism
from uplift_nb._diagnosis.evidence import Evidence

# With Python running for this part of the time, Python stages mostly queue for the GIL.
SATURATED_GIL = 0.5
# Below this, an element's time is mostly that of calling the function at all.
CALL_OVERHEAD_S = 1e-4
PYTHON_CALL_OVERHEAD_S = 5e-4
# There is little to compute on an element this small, so a slow machine gets more leeway.
TINY_ELEMENT_BYTES = 1024
# The timed stages must account for this part of the wait to explain it, or for the larger
# part where another stage could not be timed.
EXPLAINED, MOSTLY_EXPLAINED = 0.3, 0.7
# Passing an element on to the next stage takes about this long, and is in no stage's own time.
PASSING_S = 1e-5

_WORKING_KINDS = {"map", "filter", "interleave", "reader", "generator", "helper", "window", "other"}
_WORKING_KINDS |= {"pydataset", "loader", "dataset", "stream"}


class Blame(NamedTuple):
    stage: int
    basis: Literal["timed", "python", "elimination"]
    cost_s: float = nan  # wall time for each batch
    runner_up: int | None = None
    runner_up_s: float = 0.0


def blame(evidence: Evidence, wait_s: float) -> Blame | None:
    """`wait_s` is the mean wait of a step. None if the evidence singles out no stage."""
    stages = evidence.run.stages
    active = [index for index in range(len(stages)) if _is_active(evidence, index)]
    # A prefetch only hands batches over, which no change to it would spare.
    working = [i for i in active if leads(stages, i) and stages[i].kind != "prefetch"]
    costs = {i: _cost_s(evidence, stages[i]) for i in working}
    timed = sorted((i for i in costs if costs[i] >= 0), key=lambda i: -costs[i])
    own_s = sum(max(costs[i], stages[i].per_batch_s) for i in timed)
    untimed = [i for i in active if stages[i].hides_work or not _cost_s(evidence, stages[i]) >= 0]
    candidates = [i for i in untimed if stages[i].kind in _WORKING_KINDS]
    if not candidates:
        own_s += PASSING_S * sum(_count_per_batch(stages[i]) for i in timed)
    if timed and own_s >= (MOSTLY_EXPLAINED if candidates else EXPLAINED) * wait_s:
        top, second = timed[0], timed[1] if len(timed) > 1 else None
        basis: Literal["timed", "python"] = "timed" if stages[top].per_batch_s >= 0 else "python"
        second_s = 0.0 if second is None else costs[second]
        return Blame(_worker_of(evidence, top), basis, costs[top], second, second_s)
    return Blame(candidates[0], "elimination") if len(candidates) == 1 else None


def mechanism(evidence: Evidence, stage: Stage, wait_s: float) -> Mechanism:
    cores_used = evidence.mean("process", "utilization") * evidence.run.cores
    if stage.python:
        cpu_s, wall_s = stage.python_cpu_per_batch_s, stage.python_per_batch_s
        if stage.in_processes and cpu_s >= 0:  # each has a GIL of its own
            # On cores that are all busy, the rest of their time is a wait for a core.
            is_crowded = stage.parallel and evidence.cpu_is_saturated and cpu_s >= 0.15 * wall_s
            return "cpu" if is_crowded or cpu_s >= 0.5 * wall_s else "waiting"
        if stage.per_element_s < PYTHON_CALL_OVERHEAD_S and stage.per_batch_s > stage.per_element_s:
            return "python calls"
        if cpu_s >= 0:
            computes = cpu_s >= 0.5 * wall_s or cpu_s >= 0.4 * wait_s
            return "gil" if computes else "waiting"
        if stage.parallel or not cores_used >= 0:
            return "unknown"  # the workers may be other processes
        share = wait_s / evidence.mean_step_s
        if cores_used < 0.7 * share:
            return "waiting"
        # The model may be what keeps a core busy, unless samples had to wait for the GIL.
        is_held = evidence.run.gil_wait_s >= GIL_WAIT_S
        by_model = (1 - share) * (1 if usage.in_use(evidence.run) else evidence.run.cores)
        is_busy = share >= 0.5 and cores_used - by_model >= 0.7 * share
        return "gil" if is_held or is_busy else "unknown"
    if stage.reads_files and cores_used < 0.7:
        return "storage"
    overhead_s = CALL_OVERHEAD_S * (3 if stage.element_bytes <= TINY_ELEMENT_BYTES else 1)
    return "calls" if stage.per_element_s < overhead_s else "cpu"


def _count_per_batch(stage: Stage) -> float:
    """The elements that it gives out for each batch that a step takes."""
    return stage.per_batch_s / stage.per_element_s if stage.per_element_s > 0 else 0.0


def _is_active(evidence: Evidence, index: int) -> bool:
    """False for a stage whose work was over by the end of warm-up, or is served from a cache."""
    stage, first_s = evidence.run.stages[index], evidence.steps.start_s[0]
    if stage.active_until_s < first_s:
        return False
    cached = any(later.kind == "cache" for later in evidence.run.downstream(index))
    # The last poll of a cache's first pass may come a moment after it.
    return not (cached and stage.active_until_s < first_s + 0.1 * evidence.summary.total_s)


def _cost_s(evidence: Evidence, stage: Stage) -> float:
    """The wall time that the stage needs for a batch."""
    if stage.in_processes and stage.per_batch_s >= 0:
        return stage.per_batch_s / max(1.0, stage.parallelism)
    python_cpu_s = sum(max(0.0, s.python_cpu_per_batch_s) for s in evidence.run.stages)
    several = sum(other.python for other in evidence.run.stages) > 1
    gil_is_saturated = python_cpu_s >= SATURATED_GIL * evidence.mean_step_s
    if several and gil_is_saturated and stage.python_cpu_per_batch_s >= 0:
        return stage.python_cpu_per_batch_s  # the rest is time spent queueing behind the others
    if not stage.per_batch_s >= 0:
        return stage.python_per_batch_s
    if evidence.cpu_is_saturated:
        # Threads are no help then: what counts is each stage's part of all the work.
        total_s = sum(max(0.0, s.per_batch_s) for s in evidence.run.stages)
        return stage.per_batch_s * min(1.0, evidence.mean_step_s / max(total_s, 1e-12))
    return max(stage.per_batch_s / max(1.0, stage.parallelism), stage.python_cpu_per_batch_s)


def _worker_of(evidence: Evidence, index: int) -> int:
    """Of stages that share a figure, the one that runs Python, or else the first that works."""
    stages = evidence.run.stages
    group = [i for i, stage in enumerate(stages) if i == index or stage.fused_with == index]
    return min(group, key=lambda i: (not stages[i].python, stages[i].kind not in _WORKING_KINDS))
