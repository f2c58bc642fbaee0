"""Cause `input`: the step waits for its batch."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from uplift_nb._core import units
from uplift_nb._core.findings import Finding, Severity
from uplift_nb._core.measurements import Run, Stage
from uplift_nb._core.summary import (
    busy_per_batch_s,
    fused_label,
    ratio,
    stage_shares,
)
from uplift_nb._diagnosis.advice.stages import Mechanism, SlowStage, move_shuffle
from uplift_nb._diagnosis.blame import Blame, blame, mechanism
from uplift_nb._diagnosis.evidence import Evidence, at, at_stage, is_one_off, named, speedup_without
from uplift_nb._diagnosis.first_pass import set_first_pass_apart
from uplift_nb._diagnosis.kinds import make_finding
from uplift_nb._diagnosis.layers import Limit, limit_on_input
from uplift_nb._diagnosis.lines import name_loading_function, point_at_line

PROBLEM_SHARE = 0.15
ADVICE_SHARE = 0.08
# The time that a pipeline takes from a running step is measured less exactly than a stall.
INDIRECT_PROBLEM_SHARE = 0.3
NOTABLE_INTERFERENCE = 0.03
# Up to this share, overlapping the loading with the step removes most of the wait.
PREFETCH_CURES = 0.6
# A pipeline that takes this part of the cores slows a model on the CPU by more than can be seen.
CROWDING = 0.2
# A `skip` that drops this much of a slow stage's work is what has to move.
SKIPPED = 0.5
# Starting a loader's workers has to take this part of the wait to be its cause.
STARTING = 0.4

_MECHANISMS = {
    "gil": ": Python code under the GIL",
    "python calls": ": every example makes its own trip through Python, under the GIL",
    "waiting": ": Python code that mostly waits, as for storage or a network",
    "storage": ": it waits for storage",
    "calls": ": CPU time, spent on one call for each example",
    "cpu": ": CPU work",
    "unknown": "",
}


def findings(evidence: Evidence) -> Iterator[Finding]:
    restart = _restarts(evidence)
    if restart:
        yield restart
        return
    if not evidence.summary.input_wait_fraction >= ADVICE_SHARE:
        return
    later, once_only = set_first_pass_apart(evidence)
    yield from once_only
    evidence = later or evidence
    share = evidence.summary.input_wait_fraction
    if not share >= ADVICE_SHARE:
        return
    finding = explain_wait(evidence, share)
    if later:
        gain = 1 - 1 / (finding.estimated_speedup or 1)
        finding = replace(finding, estimated_saving_s=gain * later.summary.total_s)
    if is_one_off(evidence.steps.input_wait_s) and not evidence.waits_at_epoch_starts:
        once = f"Most of it was one stall of {units.seconds(evidence.steps.input_wait_s.max())}."
        severity: Severity = "problem" if share >= 0.5 else "advice"
        finding = replace(finding, severity=severity, evidence=(once, *finding.evidence))
    yield finding


def _restarts(evidence: Evidence) -> Finding | None:
    summary = evidence.summary
    for cost in evidence.run.host_costs:
        # The same line also pays for tearing each iterator down.
        seconds = sum(c.seconds for c in evidence.run.host_costs if c.source == cost.source)
        share = summary.input_wait_fraction + ratio(seconds, summary.total_s)
        if cost.kind == "restart" and cost.steps > 0.6 * summary.count and share >= PROBLEM_SHARE:
            return make_finding(
                "iterator-per-step",
                severity="problem",
                summary=f"Steps wait for input {units.percent(share)} of the time, because the "
                f"pipeline is started anew for each of them, at {cost.source}.",
                fix=evidence.input_advice.reuse_iterator,
                evidence=(f"{cost.steps:,} of {summary.count:,} steps made a new iterator.",),
                estimated_speedup=speedup_without(share),
                **at(cost.source),
            )
    return None


def explain_wait(evidence: Evidence, share: float) -> Finding:
    run, step_s = evidence.run, evidence.mean_step_s
    opening = _opening(evidence)
    culprit = blame(evidence, share * step_s)
    stage = run.stages[culprit.stage] if culprit else None
    why: Mechanism = mechanism(evidence, stage, share * step_s) if stage else "unknown"
    limit = limit_on_input(evidence, stage, why)
    if limit and limit.is_io and stage:
        why = "waiting" if stage.python else "storage"
    # A used-up quota stops every thread at once, so most of what the pipeline costs is no stall.
    takes_quota = busy_per_batch_s(run.stages) / step_s >= evidence.mean("cpu", "quota_cores") / 2
    direct = share - evidence.interference_fraction
    is_problem = direct >= PROBLEM_SHARE or share >= INDIRECT_PROBLEM_SHARE
    is_problem |= bool(limit and limit.layer == "quota" and takes_quota)
    severity: Severity = "problem" if is_problem else "advice"
    finding = make_finding(
        "input-wait",
        severity=severity,
        summary=f"{opening} The timings do not point to one stage.",
        fix="Take the stages away one at a time, last first, and see when the wait ends.",
        evidence=tuple(_facts(evidence, culprit)),
        estimated_speedup=speedup_without(share),
    )
    if between := _worker_start(evidence, finding, opening) or _passing(evidence, finding, opening):
        return between
    if culprit:
        finding = _slow_stage(evidence, finding, culprit, opening, why, limit)
        if _is_outside_pipeline(run, run.stages[culprit.stage]):
            # No prefetch reaches it, and an experiment would leave it out of both arms.
            return replace(finding, experiment=None)
    elif "stages" in run.unavailable:
        reason = f"{opening} No stage can be named: {run.unavailable['stages']}."
        fix = evidence.advice.time_stages
        if run.is_distributed:
            fix = 'Time the stages apart from training: `uplift_nb.experiment("read-vs-decode")`.'
        finding = replace(finding, summary=reason, fix=fix)
    has_stages = any(stage.method for stage in run.stages)
    if run.worker or (run.kind == "loop" and run.is_distributed):  # no other can run there
        finding = replace(finding, experiment="read-vs-decode" if has_stages else None)

    if has_stages and not run.overlaps_input and share <= PREFETCH_CURES:
        slow = f" The time goes to {named(run.stages[culprit.stage])}." if culprit else ""
        return replace(
            finding,
            id="no-prefetch",
            summary=f"{opening} Nothing prefetches, so loading and training take turns.{slow}",
            fix=evidence.input_advice.prefetch(run),
            experiment="prefetch",
            estimated_speedup=speedup_without(min(share, 1 - share)),
        )
    if refill := _refill(evidence, finding, culprit, opening):
        return refill
    if limit is None:
        return finding
    summary, facts = f"{finding.summary} {limit.sentence}", (*finding.evidence, limit.fact)
    return replace(finding, summary=summary, evidence=facts, layer=limit.layer)


def _opening(evidence: Evidence) -> str:
    lost = evidence.interference_fraction
    waited = units.percent(max(evidence.summary.input_wait_fraction - lost, 0))
    least = "at least " if evidence.run.wait_is_lower_bound else ""
    sentence = f"Steps wait for input {least}{waited} of the time"
    if lost < NOTABLE_INTERFERENCE:
        return f"{sentence}."
    why = "because the pipeline competes for the CPU"
    if evidence.run.has_pydataset_workers and evidence.waits_at_epoch_starts:
        why = "while the loader's workers stop and start"
    return f"{sentence}, and lose about {units.percent(lost)} more {why}."


def _slow_stage(
    evidence: Evidence,
    finding: Finding,
    culprit: Blame,
    opening: str,
    why: Mechanism,
    limit: Limit | None,
) -> Finding:
    step_s, share = evidence.mean_step_s, evidence.summary.input_wait_fraction
    run = name_loading_function(evidence.run, culprit.stage)
    stage = run.stages[culprit.stage]
    if culprit.runner_up_s < 0.6 * min(culprit.cost_s, step_s):
        share = min(share, 1 - culprit.runner_up_s / step_s)  # the next stage sets the pace then
    slow = SlowStage(run, culprit.stage, why, evidence.cpu_is_saturated, limit.fix if limit else "")
    slow = replace(slow, at_epoch_starts=evidence.waits_at_epoch_starts)
    noun = "stage" if stage.method else "part"
    finding = replace(
        finding,
        id="slow-stage",
        summary=f"{opening} The slow {noun} is {named(stage)}{_MECHANISMS[why]}.",
        fix=evidence.advice.prepare_ahead
        if _is_outside_pipeline(run, stage)
        else evidence.input_advice.slow_stage(slow),
        estimated_speedup=speedup_without(share),
        # The next stage was timed beside this one, and may be quicker by itself.
        _best_case=speedup_without(evidence.summary.input_wait_fraction) / speedup_without(share),
        **at_stage(run, culprit.stage),
    )
    if stage.python:
        finding = point_at_line(finding, run.profile, stage.source, evidence.advice)
    return _skipped(run, finding, culprit.stage, opening) or finding


def _is_outside_pipeline(run: Run, stage: Stage) -> bool:
    """Such as a generator that takes each batch from a DataLoader, and works on it."""
    has_pipeline = any(each.method or each.arguments for each in run.stages)
    return has_pipeline and stage.kind == "loader" and not (stage.method or stage.arguments)


def _skipped(run: Run, finding: Finding, index: int, opening: str) -> Finding | None:
    stage, consumer = run.stages[index], run.stages[index].consumer
    while consumer is not None and run.stages[consumer].kind != "skip":
        index, consumer = consumer, run.stages[consumer].consumer
    if consumer is None:
        return None
    skip = run.stages[consumer]
    dropped = 1 - ratio(skip.elements, run.stages[index].elements)
    if not dropped >= SKIPPED:
        return None
    return replace(
        finding,
        summary=f"{opening} {named(skip)}, throws away {units.percent(dropped)} of what "
        f"`{stage.label}` has loaded.",
        fix=f"Split first: apply `{skip.label}` to the file names or indices, and only then "
        f"`{stage.label}`.",
        **at_stage(run, consumer),
    )


def _worker_start(evidence: Evidence, finding: Finding, opening: str) -> Finding | None:
    """A loader starts new workers for each epoch, and training waits for them."""
    run = evidence.run
    index = next((i for i, stage in enumerate(run.stages) if stage.kind == "start-up"), None)
    if index is None or not run.stages[index].per_batch_s > 0:
        return None
    stage = run.stages[index]
    if stage.per_batch_s / stage.parallelism < STARTING * evidence.mean_wait_s:
        return None
    where = f" Each one runs {stage.source}." if stage.source.file else ""
    finding = make_finding(
        "worker-startup",
        severity=finding.severity,
        summary=f"{opening} The loader starts {units.count(int(stage.parallelism), 'new worker')} "
        f"for every epoch, and training waits for that.{where}",
        fix=evidence.input_advice.keep_workers(stage),
        evidence=finding.evidence,
        estimated_speedup=speedup_without(evidence.summary.input_wait_fraction),
        **at_stage(run, index),
    )
    return point_at_line(finding, run.profile, stage.source, evidence.input_advice)


def _passing(evidence: Evidence, finding: Finding, opening: str) -> Finding | None:
    """A loader's worker processes keep up, and steps still wait for each batch to come across."""
    run, steps = evidence.run, evidence.steps
    loading = [stage for stage in run.stages if stage.kind != "start-up"]
    if not (loading and all(s.arguments and s.in_processes and s.parallel for s in loading)):
        return None
    load_s = sum(s.per_batch_s for n, s in enumerate(loading) if s.fused_with is None or not n)
    every_step_waits = np.median(steps.input_wait_s) >= np.mean(steps.input_wait_s) / 2
    workers_keep_up = load_s / loading[0].parallelism <= evidence.mean_busy_s / 2
    if not (every_step_waits and workers_keep_up):
        return None
    is_quicker_here = load_s < evidence.mean_wait_s
    return replace(
        finding,
        summary=f"{opening} The loader's workers keep up, so the time goes to passing each batch "
        "from their process to this one.",
        fix=evidence.input_advice.pass_batches(loading[0], is_quicker_here=is_quicker_here),
        **at(loading[0].written_at),
    )


def _refill(
    evidence: Evidence, finding: Finding, culprit: Blame | None, opening: str
) -> Finding | None:
    """A shuffle makes a stage that could keep up work in one burst, while the model stands."""
    run = evidence.run
    if not culprit or not evidence.waits_at_epoch_starts:
        return None
    shuffle = next((s for s in evidence.run.downstream(culprit.stage) if s.kind == "shuffle"), None)
    stage = run.stages[culprit.stage]
    keeps_up = stage.per_batch_s / max(1.0, stage.parallelism) <= evidence.mean_busy_s
    if shuffle is None or not keeps_up:
        return None
    index = next(i for i, s in enumerate(run.stages) if s is shuffle)
    return replace(
        finding,
        id="shuffle-refill",
        summary=f"{opening} Each epoch begins by filling {named(shuffle)}, from `{stage.label}`.",
        fix=move_shuffle(run, index, stage)
        or "If a weaker shuffle will do, give it a smaller buffer.",
        **at_stage(run, index),
    )


def _facts(evidence: Evidence, culprit: Blame | None) -> Iterator[str]:
    run, step_s = evidence.run, evidence.mean_step_s
    lost_s = step_s * evidence.interference_fraction
    wait_s = max(step_s * evidence.summary.input_wait_fraction - lost_s, 0)
    yield f"A step takes {units.seconds(step_s)} on average, {units.seconds(wait_s)} of it waiting."
    if evidence.interference_fraction >= NOTABLE_INTERFERENCE:
        lost = units.seconds(lost_s)
        why = "inside the step, while the pipeline has the GIL or cores"
        if run.has_pydataset_workers:
            why = "while the loader's workers stop, start or hold the GIL"
        yield f"About {lost} more is lost {why}."
    if culprit and culprit.basis == "elimination":
        yield "This stage could not be timed, but no other one could take this long."
    elif culprit:
        yield _stage_fact(evidence, culprit.stage)
        if culprit.runner_up is not None and culprit.runner_up_s > 0.25 * culprit.cost_s:
            yield "The next slowest: " + _stage_fact(evidence, culprit.runner_up)
        yield from _line_fact(run.stages[culprit.stage])
    if evidence.accelerator_use >= 0:
        use = units.percent(evidence.accelerator_use)
        yield f"The {evidence.accelerator} was busy {use} of the time."
    elif not lost_s and busy_per_batch_s(run.stages) > CROWDING * run.cores * step_s:
        cores = units.count(int(run.cores), "core")
        yield f"The model shares {cores} with the pipeline, so the true wait may be higher."


def _stage_fact(evidence: Evidence, index: int) -> str:
    stages = evidence.run.stages
    stage, label = stages[index], f"`{fused_label(stages, index)}`"
    if not stage.per_batch_s >= 0:
        return (
            f"The Python code of {label} takes {units.seconds(stage.python_per_batch_s)} a batch."
        )
    fused = (
        "" if stage.fused_with is None else f", which {stage.framework or 'the framework'} fused,"
    )
    noun = "workers" if stage.in_processes else "threads"
    threads = f" summed over {stage.parallelism:.0f} {noun}" if stage.parallelism > 1 else ""
    return (
        f"{label}{fused} takes {units.seconds(stage.per_batch_s)} a batch{threads}, "
        f"{units.percent(stage_shares(stages)[index])} of the pipeline's time."
    )


def _line_fact(stage: Stage) -> Iterator[str]:
    if stage.busiest_line:
        place = replace(stage.source, line=stage.busiest_line).place
        yield f"`{stage.source.name}` was found most often at {place}."
