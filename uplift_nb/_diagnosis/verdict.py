"""Runs the rules, ranks what they find, and says when the evidence is not enough."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import inf
from typing import NamedTuple

import numpy as np

from uplift_nb._core import units
from uplift_nb._core.findings import Diagnosis, Finding
from uplift_nb._core.ledger import time_all_python
from uplift_nb._core.measurements import Run
from uplift_nb._core.past import whole
from uplift_nb._core.source import Source
from uplift_nb._core.summary import busy_per_batch_s, ratio
from uplift_nb._core.windows import window
from uplift_nb._core.workers import UNTIMED_SYNC
from uplift_nb._diagnosis import (
    between_runs,
    configuration,
    contention,
    device_memory,
    eager,
    host,
    idle_device,
    input_wait,
    inside_step,
    interconnect,
    memory,
    placement,
    rare,
    retracing,
    slowdown,
    small_batch,
    stalls,
    throttling,
    validation,
)
from uplift_nb._diagnosis.account import Account, saving_of, steady_s
from uplift_nb._diagnosis.advice import NO_TRAINING
from uplift_nb._diagnosis.evidence import Evidence
from uplift_nb._diagnosis.first_pass import count_first_waits
from uplift_nb._diagnosis.handover import discount_handover
from uplift_nb._diagnosis.interference import charge_to_input, find_charged_shares
from uplift_nb._diagnosis.kinds import INSIDE_THE_STEP, KINDS
from uplift_nb._diagnosis.pooling import pooled
from uplift_nb._diagnosis.trials import share_trials, tested

FEWEST_STEPS = 10
# Fewer will do where they are long, or where each of them compiles.
FEWEST_LONG_STEPS, LONG_RUN_S = 5, 10.0
# Of several runs, these many are judged: the longest, down to this share of the very longest.
MOST_RUNS, SHORTEST_RUN_SHARE = 8, 0.1
# A fault of only the shorter runs is no problem if it costs less than this part of all steps.
SLIGHT_SHARE = 0.1
WAITING_SHARE = 0.25
MOST_OF_THE_CORES = 0.6
# Without any one of these, some kind of waste passes as compute.
_VITAL_PROBES = (
    "step timing",
    "device timing",
    "compile tracking",
    "eager timing",
    "reading the step",
    "work estimate",
    "stack sampling",
    "placement",
)

_RULES = (
    retracing.findings,
    input_wait.findings,
    eager.findings,
    host.findings,
    inside_step.findings,
    idle_device.findings,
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
_RULES_ON_ALL_RUNS = (
    stalls.findings,
    retracing.outside_steady_steps,
    validation.findings,
    between_runs.findings,
)


class _Ranked(NamedTuple):
    finding: Finding
    run: int  # the index of the run that it was found in
    weight_s: float  # the time that it costs, or that it ranks like


def judge(runs: Sequence[Run], turned_off: Mapping[str, str] | None = None) -> Diagnosis:
    """`turned_off` are the probes that had a fault, which may be why there is no run."""
    if not runs:
        return Diagnosis("unknown", _blind(turned_off or {}, ["step timing"]) or NO_TRAINING)
    account, measured = Account.of(runs), pooled(runs, _has_few_steps)
    runs = pooled([discount_handover(run) for run in count_first_waits(account)], _has_few_steps)
    runs = share_trials(runs)
    seconds = [rows.total(rows.means.duration_s) for rows in map(whole, runs)]
    longest, *others = sorted(range(len(runs)), key=lambda index: -seconds[index])[:MOST_RUNS]
    shortest_s = SHORTEST_RUN_SHARE * steady_s(runs[longest])
    others = [index for index in others if steady_s(runs[index]) >= shortest_s]
    latest = {index: _latest(runs[index]) for index in (longest, *others)}

    found = _in_steps(account, runs, latest, longest)
    for finding in (finding for rule in _RULES_ON_ALL_RUNS for finding in rule(account)):
        saving_s, is_fatal = finding.estimated_saving_s, KINDS[finding.id].is_fatal
        index, weight_s = (len(runs) - 1, inf) if is_fatal else (longest, saving_s or 0.0)
        found.append(_Ranked(account.with_gain(finding, saving_s), index, weight_s))
    found.sort(key=lambda each: (each.finding.severity != "problem", -each.weight_s))
    # An error that a later run got past is no longer the problem.
    errors = device_memory.after_error(Evidence(runs[-1]))
    found[:0] = [_Ranked(finding, len(runs) - 1, inf) for finding in errors]
    findings = [each.finding for each in found]
    if not runs[-1].trains:  # every experiment trains
        findings = [replace(finding, experiment=None) for finding in findings]

    evidence, title, shown = latest[longest], "", longest
    doubt = _blind(evidence.run.unavailable) or _too_short(evidence)
    doubt = doubt or _unseen(evidence) or _refuted(findings)
    # Waste in the model is not the limit of an accelerator that idles.
    idle = idle_device.doubt(evidence)
    if (
        findings
        and findings[0].severity == "problem"
        and not (idle and findings[0].cause == "compute")
    ):
        cause, summary, shown = findings[0].cause, findings[0].summary, found[0].run
        account = account.rebook(findings[0], runs[shown])
    elif doubt := doubt or idle:
        cause, summary = "unknown", doubt
    else:
        cause, (title, summary) = "compute", _without_problem(evidence, findings)
    calls = account.runs, account.entries
    return Diagnosis(cause, summary, findings, measured, measured[shown], title, *calls)


def _in_steps(
    account: Account, runs: Sequence[Run], latest: dict[int, Evidence], longest: int
) -> list[_Ranked]:
    """A finding that several runs share stands once, with what it costs in all of them."""
    # The runs that were judged also stand for the others from their line.
    judged_s, all_s = defaultdict[Source, float](float), defaultdict[Source, float](float)
    for index, run in enumerate(runs):
        all_s[run.source] += (run_s := steady_s(run))
        judged_s[run.source] += run_s * (index in latest)

    alike: dict[object, list[_Ranked]] = {}
    for index, evidence in latest.items():
        run = runs[index]
        scale = all_s[run.source] / judged_s[run.source] if judged_s[run.source] else 1.0
        for finding, basis in _over_time(run, evidence):
            if finding.cause == "input" and evidence.run.interference_s > run.interference_s:
                shares = {**find_charged_shares(run, evidence.run), **finding._hidden_in}
                finding = replace(finding, _hidden_in=shares)
            saving_s = saving_of(finding, run)
            like_s = steady_s(run) * (1 - 1 / KINDS[finding.id].ranks_like(finding, basis))
            finding = replace(finding, estimated_saving_s=saving_s and saving_s * scale)
            key = finding.id, finding.stage, finding.function, finding.line
            alike.setdefault(key, []).append(
                _Ranked(finding, index, scale * max(saving_s or 0.0, like_s))
            )

    found = []
    for cases in alike.values():
        finding, index, _ = min(cases, key=lambda c: (c.finding.severity != "problem", -c.weight_s))
        each = {case.run: case for case in sorted(cases, key=lambda c: c.weight_s)}.values()
        if len(runs) > 1:
            where = f"Found in run {index + 1} of {len(runs)} ({runs[index].source.place})."
            finding = replace(finding, evidence=(*finding.evidence, where))
        saving_s = finding.estimated_saving_s and sum(
            c.finding.estimated_saving_s or 0 for c in each
        )
        weight_s = sum(case.weight_s for case in each)
        is_measured = saving_s and finding._bound != "at least"
        is_slight = is_measured and weight_s < SLIGHT_SHARE * sum(all_s.values())
        if is_slight and longest not in (case.run for case in each):
            finding = replace(finding, severity="advice")
        found.append(_Ranked(account.with_gain(finding, saving_s), index, weight_s))
    return found


def has_enough_steps(run: Run) -> bool:
    return not _too_short(Evidence(run))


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
        dated = slow.dated(cause, run)
        # A fault that was there before the turn costs the earlier steps too.
        alike = (f for f, _ in found if (f.id, f.line) == (cause.id, cause.line))
        savings = filter(None, (saving_of(finding, run) for finding in (dated, *alike)))
        return [(replace(dated, estimated_saving_s=max(savings, default=None)), basis), *others]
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


def _blind(unavailable: Mapping[str, str], probes: Sequence[str] = _VITAL_PROBES) -> str | None:
    off = next((probe for probe in probes if probe in unavailable), None)
    return off and f"{off.capitalize()} was {unavailable[off]}."


def _unseen(evidence: Evidence) -> str | None:
    """Why a run in which nothing was found still cannot be called healthy."""
    run, summary = evidence.run, evidence.summary
    if run.wait_is_lower_bound:
        return "Only part of the input wait could be measured, and that part is small."
    # A loop that loads its batches unseen does so between steps, in what counts as host time.
    named = ratio(sum(cost.seconds for cost in evidence.host_costs), summary.total_s)
    if "input_wait" in run.unavailable and not summary.compute_fraction + named >= 0.8:
        return f"The input wait could not be measured: {run.unavailable['input_wait']}."
    return _waits_for_others(evidence) or _crowded_out(evidence) or host.doubt(evidence)


def _crowded_out(evidence: Evidence) -> str | None:
    """A model on the CPU waits for a core inside its step, where no wait is measured."""
    run = evidence.run
    share = ratio(busy_per_batch_s(run.stages), evidence.mean_step_s * run.cores)
    share = float(np.fmin(share, evidence.of_family("utilization"))) if share > 0 else 0.0
    is_on_cpu = run.placement is not None and run.placement.kind == "cpu"
    if not (is_on_cpu and run.overlaps_input and share >= MOST_OF_THE_CORES):
        return None
    return (
        f"Steps seldom wait for input, but the pipeline takes {units.percent(min(share, 1))} of "
        'the cores that the model runs on. `uplift_nb.experiment("synthetic-input")` shows what '
        "that costs."
    )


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


def _without_problem(evidence: Evidence, advice: list[Finding]) -> tuple[str, str]:
    """A title in place of "Healthy" where the evidence for that is missing, and a summary."""
    run, summary = evidence.run, _healthy(evidence, advice)
    if any(finding.id == "turned-slow" for finding in advice):
        return str(KINDS["turned-slow"].title), summary
    loops = [part for part in run.step_parts if part.kind in ("loop", "example loop")]
    if evidence.accelerator_use >= idle_device.BUSY or not (run.is_step_opaque or loops):
        return "", summary
    unseen = "The kit cannot see inside this step."
    if loops:
        unseen = f"The step holds a loop ({loops[0].source}), whose time the kit cannot see."
    return INSIDE_THE_STEP, f"{summary} {unseen} {evidence.advice.look_inside}"


def _healthy(evidence: Evidence, advice: list[Finding]) -> str:
    summary = evidence.summary
    if any(finding.id == "cache-filling" for finding in advice):
        return "Once the cache is full, steps no longer wait long for their input."
    if any(finding.id == "cold-first-epoch" for finding in advice):
        return "After the first epoch, steps no longer wait for their input."
    if slow := next((finding for finding in advice if finding.id == "turned-slow"), None):
        return f"No fault was found, but steps became slower at step {slow.since_step:,}."
    lost = evidence.interference_fraction  # the panel shows it as it was measured: as compute
    python_s = time_all_python(evidence.run)
    computing = float(
        np.clip(summary.compute_fraction + lost - python_s / evidence.mean_step_s, 0, 1)
    )
    sentence = f"Steps spend {units.percent(computing)} of their time computing"
    if summary.input_wait_fraction >= 0:
        sentence += f", and {units.percent(summary.input_wait_fraction - lost)} waiting for input"
    use = evidence.accelerator_use
    busy = f" The {evidence.accelerator} is {units.percent(use)} busy." if use >= 0 else ""
    once = next((f" {f.summary}" for f in advice if f.id == "single-pause"), "")
    return f"{sentence}.{busy}{once}"
