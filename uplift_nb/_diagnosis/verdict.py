"""Runs the rules, ranks what they find, and says when the evidence is not enough."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from uplift_nb._core import units
from uplift_nb._core.findings import Diagnosis, Finding
from uplift_nb._core.measurements import Run
from uplift_nb._core.past import whole
from uplift_nb._core.summary import ratio, summarise_runs
from uplift_nb._core.windows import window
from uplift_nb._core.workers import UNTIMED_SYNC
from uplift_nb._diagnosis import (
    configuration,
    contention,
    device_memory,
    eager,
    host,
    input_wait,
    interconnect,
    memory,
    placement,
    rare,
    retracing,
    slowdown,
    small_batch,
    throttling,
)
from uplift_nb._diagnosis.advice import NO_TRAINING
from uplift_nb._diagnosis.evidence import Evidence
from uplift_nb._diagnosis.handover import discount_handover
from uplift_nb._diagnosis.interference import charge_to_input
from uplift_nb._diagnosis.kinds import KINDS
from uplift_nb._diagnosis.pooling import pooled
from uplift_nb._diagnosis.trials import tested

FEWEST_STEPS = 10
# Fewer will do where they are long, or where each of them compiles.
FEWEST_LONG_STEPS, LONG_RUN_S = 5, 10.0
# Of several runs, these many are judged: the longest, down to this share of the very longest.
MOST_RUNS, SHORTEST_RUN_SHARE = 8, 0.1
WAITING_SHARE = 0.25

_RULES = (
    retracing.findings,
    input_wait.findings,
    eager.findings,
    host.findings,
    small_batch.findings,
    memory.buffers,
    memory.growth,
    device_memory.findings,
    placement.findings,
    configuration.findings,
    interconnect.findings,
    throttling.findings,
    contention.findings,
)


def judge(runs: Sequence[Run]) -> Diagnosis:
    if not runs:
        return Diagnosis("unknown", NO_TRAINING)
    measured = pooled(runs, _has_few_steps)
    runs = pooled([discount_handover(run) for run in runs], _has_few_steps)
    seconds = [rows.total(rows.means.duration_s) for rows in map(whole, runs)]
    longest, *others = sorted(range(len(runs)), key=lambda index: -seconds[index])[:MOST_RUNS]
    shortest_s = SHORTEST_RUN_SHARE * summarise_runs([runs[longest]]).total_s
    others = [index for index in others if summarise_runs([runs[index]]).total_s >= shortest_s]
    latest = {index: _latest(runs[index]) for index in (longest, *others)}
    found = [
        (finding, basis, index)
        for index, evidence in latest.items()
        for finding, basis in _over_time(runs[index], evidence)
    ]
    found.sort(key=lambda item: _rank(*item[:2]))
    # An error that a later run got past is no longer the problem.
    last = Evidence(runs[-1])
    found[:0] = [(finding, last, len(runs) - 1) for finding in device_memory.after_error(last)]
    distinct: dict[object, Finding] = {}
    for finding, _, index in found:
        if len(runs) > 1:
            where = f"Found in run {index + 1} of {len(runs)} ({runs[index].source.place})."
            finding = replace(finding, evidence=(*finding.evidence, where))
        distinct.setdefault((finding.id, finding.stage, finding.function, finding.line), finding)
    findings = list(distinct.values())
    if findings and findings[0].severity == "problem":
        shown = measured[found[0][2]]
        return Diagnosis(findings[0].cause, findings[0].summary, findings, measured, shown)
    evidence = latest[longest]
    doubt = _too_short(evidence) or _unseen(evidence) or _refuted(findings)
    cause, summary = ("unknown", doubt) if doubt else ("compute", _healthy(evidence, findings))
    return Diagnosis(cause, summary, findings, measured, measured[longest])


def _has_few_steps(run: Run) -> bool:
    return int((~run.steps.warmup).sum()) < FEWEST_STEPS


def _latest(run: Run) -> Evidence:
    """The rules judge a long run by the steps that are still held."""
    held = replace(window(run, run.first_step), past=run.past) if run.past else run
    return Evidence(charge_to_input(held))


def _over_time(run: Run, evidence: Evidence) -> list[tuple[Finding, Evidence]]:
    """Each finding, with the evidence that it rests on."""
    found = _dated(run, evidence)
    return found + [(finding, evidence) for finding in rare.findings(run, [f for f, _ in found])]


def _dated(run: Run, evidence: Evidence) -> list[tuple[Finding, Evidence]]:
    """A run that has turned slow is also judged from then on, since its start dilutes the cause."""
    found = [(finding, evidence) for finding in _findings(evidence)]
    slow = slowdown.find(run) if run.pooled == 1 and not _too_short(evidence) else None
    if slow is None:
        return found
    later = evidence if slow.has_ended else Evidence(charge_to_input(window(run, slow.first)))
    candidates = [] if slow.has_ended else [(finding, later) for finding in _findings(later)]
    causes = [
        p for p in candidates or found if p[0].severity == "problem" and p[0].cause in slow.causes
    ]
    if causes:
        cause, basis = min(causes, key=lambda pair: _rank(*pair))
        others = [pair for pair in found if not _is_same_fault(pair[0], cause)]
        return [(slow.dated(cause, run), basis), *others]
    finding = slowdown.unexplained(run, slow)
    return [(finding, later), *found] if finding else found


def _is_same_fault(first: Finding, second: Finding) -> bool:
    """There is only one wait for input, whichever stage is blamed for it."""
    return first.cause == second.cause and (first.cause == "input" or first.line == second.line)


def _findings(evidence: Evidence) -> list[Finding]:
    if _too_short(evidence):
        enough = evidence.summary.count >= FEWEST_LONG_STEPS
        return list(retracing.findings(evidence)) if enough else []
    findings = [tested(f, evidence.run.trials) for rule in _RULES for f in rule(evidence)]
    problems = [finding for finding in findings if finding.severity == "problem"]
    return [f for f in findings if not any(_explains(cause, f, evidence) for cause in problems)]


def _explains(problem: Finding, symptom: Finding, evidence: Evidence) -> bool:
    holds = KINDS[problem.id].explains.get(symptom.id)
    return holds is not None and holds(problem, symptom, evidence)


def _rank(finding: Finding, evidence: Evidence) -> tuple[bool, float]:
    """Problems first, and then by the time that is lost."""
    speedup = max(finding.estimated_speedup or 1.0, KINDS[finding.id].ranks_like(finding, evidence))
    return finding.severity != "problem", -evidence.summary.total_s * (1 - 1 / speedup)


def _too_short(evidence: Evidence) -> str | None:
    calls = evidence.summary.count // evidence.run.batches_per_call
    if evidence.summary.count >= FEWEST_STEPS and calls >= 2:
        return None
    if calls >= FEWEST_LONG_STEPS and evidence.summary.total_s >= LONG_RUN_S:
        return None
    if evidence.run.pooled > 1 and not calls:
        return (
            f"Each of {evidence.run.pooled:,} `fit` calls ended with its first step, which is "
            "warm-up. `fit` sets itself up anew each time; for one batch, "
            f"{evidence.advice.train_one_batch}."
        )
    needed = max(FEWEST_STEPS, 2 * evidence.run.batches_per_call)
    return (
        f"Too few steps to judge: {evidence.summary.count} after warm-up, and a verdict needs "
        f"{needed}."
    )


def _unseen(evidence: Evidence) -> str | None:
    """Why a run in which nothing was found still cannot be called healthy."""
    run, summary = evidence.run, evidence.summary
    if "step timing" in run.unavailable:
        return f"Step timing was {run.unavailable['step timing']}."
    if run.wait_is_lower_bound:
        return "Only part of the input wait could be measured, and that part is small."
    # A loop that loads its batches unseen does so between steps, in what counts as host time.
    if "input_wait" in run.unavailable and not summary.compute_fraction >= 0.8:
        return f"The input wait could not be measured: {run.unavailable['input_wait']}."
    return _waits_for_others(evidence)


def _waits_for_others(evidence: Evidence) -> str | None:
    """For one worker of a cluster, seen alone."""
    run = evidence.run
    if run.worker is None or run.worker.count == 1:
        return None
    together = "Run each worker with `uplift-nb run --save DIR/`, then `uplift-nb report DIR`."
    share = ratio(np.nansum(evidence.steps.sync_s), evidence.summary.total_s)
    if share >= WAITING_SHARE:
        return (
            f"This worker spends {units.percent(share)} of the time in collectives, where it may "
            f"be waiting for a slower one. {together}"
        )
    if UNTIMED_SYNC in run.unavailable:
        return f"This worker's compute includes any wait for the others. {together}"
    return None


def _refuted(findings: list[Finding]) -> str | None:
    if any(finding.outcome == "refuted" for finding in findings):
        return "An experiment refuted what the measurements pointed to, and nothing else was found."
    return None


def _healthy(evidence: Evidence, advice: list[Finding]) -> str:
    summary = evidence.summary
    if any(finding.id == "cache-filling" for finding in advice):
        return "Once the cache is full, steps no longer wait long for their input."
    if slow := next((finding for finding in advice if finding.id == "turned-slow"), None):
        return (
            f"No fault was found, but steps became slower at step {slow.since_step:,}: see below."
        )
    lost = evidence.interference_fraction  # the panel shows it as it was measured: as compute
    computing = min(summary.compute_fraction + lost, 1.0)
    sentence = f"The model computes {units.percent(computing)} of the time"
    if summary.input_wait_fraction >= 0:
        sentence += f", and waits for input {units.percent(summary.input_wait_fraction - lost)}"
    use = evidence.accelerator_use
    busy = f" The {evidence.accelerator} is {units.percent(use)} busy." if use >= 0 else ""
    return f"{sentence}.{busy}"
