"""Cause `host`: time goes to work between the steps."""

from collections.abc import Iterator
from dataclasses import replace
from math import nan

import numpy as np

from uplift_nb._core import units
from uplift_nb._core.findings import Finding
from uplift_nb._core.measurements import HostCost
from uplift_nb._core.source import Source
from uplift_nb._core.summary import ratio
from uplift_nb._diagnosis.busy_device import LEEWAY, measure_idle_share
from uplift_nb._diagnosis.evidence import (
    CALLING_S,
    FRAMEWORK_S,
    Evidence,
    at,
    at_stage,
    is_one_off,
    speedup_without,
)
from uplift_nb._diagnosis.kinds import make_finding
from uplift_nb._diagnosis.layers import writes_between_steps
from uplift_nb._diagnosis.lines import hottest, point_at_line

PROBLEM_SHARE = 0.2
ADVICE_SHARE = 0.1
DOUBT_SHARE = 0.3
# A named culprit is a problem from this share on, where host time as a whole is one.
CULPRIT_SHARE = 0.15
# Code ran once if one step holds this much of its time. That is a problem only from this share.
ONCE, ONE_OFF_SHARE = 0.8, 0.5
FEWEST_EPOCHS = 4  # of which a loop shows the ends of all but the last
# Fewer pauses to close an iterator than this may be bad luck that the next run does not have.
FEWEST_CLOSINGS, FEWEST_FOR_ADVICE = 8, 3
# What another thread costs is the least of several noisy bounds, and may be only this part of it.
SEEN_OF_A_RIVAL = 0.8


def findings(evidence: Evidence) -> Iterator[Finding]:
    found = sorted(_between_steps(evidence), key=lambda finding: -(finding.estimated_speedup or 1))
    if found and (fact := writes_between_steps(evidence)):
        found[0] = replace(found[0], layer="storage", evidence=(*found[0].evidence, fact))
    yield from found
    yield from _closing(evidence)
    yield from _rival_thread(evidence)


def _between_steps(evidence: Evidence) -> Iterator[Finding]:
    run, summary = evidence.run, evidence.summary
    explained = 0.0
    for cost in evidence.host_costs:
        share = ratio(cost.seconds, summary.total_s)
        explained += share
        if cost.kind == "restart" or not share >= ADVICE_SHARE:
            continue
        # A callback is timed whole, and answers for what it runs on the GPU. A line does not.
        idle = measure_idle_share(run) if cost.kind in ("code", "preparing") else nan
        if share - idle > max(idle, LEEWAY):
            yield _on_device(evidence, cost, share - idle)
        else:
            yield _named(evidence, cost, idle if share - idle > LEEWAY else share)

    rest = summary.host_fraction - explained
    is_large = rest >= PROBLEM_SHARE and rest * evidence.mean_step_s > FRAMEWORK_S
    if is_large and not is_one_off(evidence.steps.host_s):
        epochs = evidence.steps.host_s[:-1][evidence.epoch_starts[1:]].sum()
        short_epochs = epochs > 0.6 * evidence.steps.host_s.sum()
        yield (short_epochs and _loader_at_epoch_end(evidence, rest)) or make_finding(
            "short-epochs" if short_epochs else "host-time",
            severity="problem",
            summary=f"{units.percent(rest)} of the time passes "
            + ("in ending one epoch and starting the next." if short_epochs else "between steps.")
            + " No callback or function of yours was seen to take it.",
            fix=evidence.advice.longer_epochs(run)
            if short_epochs
            else "Look for other threads that hold the GIL, and for work between the steps.",
            estimated_speedup=speedup_without(rest),
            **at(run.source),
        )


def doubt(evidence: Evidence) -> str | None:
    """A custom loop has no framework's code between its steps that would account for that time."""
    run, summary = evidence.run, evidence.summary
    named_s = sum(cost.seconds for cost in run.host_costs if cost.kind != "loader")
    rest = summary.host_fraction - ratio(named_s, summary.total_s)
    if not (run.kind == "loop" and rest >= DOUBT_SHARE and rest * evidence.mean_step_s > CALLING_S):
        return None
    return f"{units.percent(rest)} of the time passes between steps, in code that was not seen."


def _loader_at_epoch_end(evidence: Evidence, share: float) -> Finding | None:
    """A loader's own work between epochs, such as shuffling its files, is a wait for input."""
    run = evidence.run
    lines = (line for line in run.profile.lines if any(map(_is_epoch_hook, line.within)))
    profile = replace(run.profile, lines=tuple(lines))
    for index, stage in enumerate(run.stages):
        if stage.kind == "pydataset" and hottest(profile, stage.source):
            finding = make_finding(
                "loader-epoch-end",
                severity="problem",
                summary=f"{units.percent(share)} of the time passes between epochs, in "
                f"`{stage.label}`.",
                fix="Do there only what has to change, such as shuffling an array of indices.",
                estimated_speedup=speedup_without(share),
                **at_stage(run, index),
            )
            return point_at_line(finding, profile, stage.source, evidence.advice)
    return None


def _is_epoch_hook(function: Source) -> bool:
    return str(function.function).endswith(("on_epoch_begin", "on_epoch_end"))


def _closing(evidence: Evidence) -> Iterator[Finding]:
    pauses = evidence.steps.closing_s[evidence.steps.closing_s > 0]
    share = ratio(pauses.sum(), pauses.sum() + evidence.summary.total_s)
    if share >= ADVICE_SHARE and len(pauses) >= FEWEST_FOR_ADVICE:
        is_problem = share >= PROBLEM_SHARE and len(pauses) >= FEWEST_CLOSINGS
        yield make_finding(
            "iterator-closing",
            severity="problem" if is_problem else "advice",
            summary=f"Training paused for {units.seconds(pauses.sum())} while "
            f"{evidence.advice.closing_pause}",
            fix=evidence.advice.keep_iterator(evidence.run),
            evidence=(f"Pauses: {len(pauses)}. The longest: {units.seconds(pauses.max())}.",),
            estimated_saving_s=float(pauses.sum()),
            **at(evidence.run.source),
        )


def _rival_thread(evidence: Evidence) -> Iterator[Finding]:
    run = evidence.run
    stages = run.stages + (run.validation.stages if run.validation else ())
    if any(stage.python and not stage.in_processes for stage in stages):
        return  # that thread is likely the loader's, which the rules about input answer for
    idle = evidence.idle_share
    for part in (part for part in run.step_parts if part.kind == "rival thread"):
        if (share := min(part.wall_s / evidence.mean_step_s, idle)) >= ADVICE_SHARE:
            is_own = bool(part.source.file)
            yield make_finding(
                "rival-thread",
                severity="problem" if share >= PROBLEM_SHARE else "advice",
                summary=f"Training waits {units.percent(share)} of the time for the GIL, which "
                f"another thread holds: {'it runs' if is_own else 'one of'} {part.source}.",
                fix="Move that thread's work to another process. If it only polls, have it sleep."
                if is_own
                else f"Give `{part.source.name}` less to do. If it is a logger, send it pictures "
                "and histograms less often.",
                _hidden_in=dict.fromkeys(("compute_s", "input_wait_s"), share),
                estimated_speedup=speedup_without(share),
                _best_case=speedup_without(min(share / SEEN_OF_A_RIVAL, idle))
                / speedup_without(share),
                **at(part.source if is_own else replace(run.source, function=part.source.name)),
            )


def _fix_line(evidence: Evidence, source: Source) -> str | None:
    lines = (line for line in evidence.run.profile.lines if line.source == source)
    busiest = max(lines, key=lambda line: line.samples, default=None)
    return evidence.advice.fix_line(busiest) if busiest else None


def _on_device(evidence: Evidence, cost: HostCost, share: float) -> Finding:
    return make_finding(
        "gpu-work-between-steps",
        severity="problem" if share >= PROBLEM_SHARE else "advice",
        summary=f"For {units.percent(share)} of the time, the GPU works on something other than "
        f"the training step. The loop waits for that at {cost.source}.",
        fix="Look at what this line and those before it run on the GPU, such as augmentation, a "
        "metric or an average of the weights, and make it lighter or rarer. Reading results less "
        "often gains little.",
        evidence=(f"The GPU is {units.percent(evidence.accelerator_use)} busy.",),
        estimated_speedup=speedup_without(share),
        **at(cost.source),
    )


def _ran_once(evidence: Evidence, cost: HostCost) -> bool:
    """What follows an epoch may follow each, unless several others had none of it."""
    steps = evidence.steps
    own_s = steps.host_s * (steps.host_cost == evidence.run.host_costs.index(cost))
    ends_epoch = np.append(evidence.epoch_starts[1:], True)[own_s.argmax()]
    may_recur = ends_epoch and evidence.run.steps.epoch.max() + 1 < FEWEST_EPOCHS
    return own_s.max() > ONCE * cost.seconds and not (may_recur or evidence.run.past)


def _save_with_warmup(evidence: Evidence, cost: HostCost, share: float) -> float | None:
    """What follows a step that compiled, such as an epoch's short last one, is no start-up.

    As in the ledger, what follows the very first step counts as far as a later one has as much.
    """
    run, steps = evidence.run, evidence.run.steps
    is_own = steps.warmup & (steps.host_cost == run.host_costs.index(cost))
    longest_s = steps.host_s[run.batches_per_call :].max(initial=0)
    also_s = np.minimum(steps.host_s[is_own], longest_s).sum()
    return float(share * evidence.summary.total_s + also_s) if also_s and not run.past else None


def _named(evidence: Evidence, cost: HostCost, share: float) -> Finding:
    summary, source = evidence.summary, cost.source
    is_problem = share >= CULPRIT_SHARE and summary.host_fraction >= PROBLEM_SHARE
    if cost.kind == "callback":
        subject = f"the callback {source}"
        fix = evidence.advice.fix_callback(evidence.run, source.function or "") or (
            "Have your code in it work less often, or hand that work to another thread."
            if replace(source, function=None) != replace(evidence.run.source, function=None)
            else f"See whether `{source.name}` has a setting to work less often, or leave it out."
        )
        each = f"It ran in {cost.steps:,} of {summary.count:,} steps"
        each += f", for {units.seconds(cost.seconds / cost.steps)} on average."
    elif cost.kind == "predict":
        subject = f"`predict`, at {source}"
        fix = evidence.advice.predict_less
        each = f"It ran in {cost.steps:,} of {summary.count:,} steps."
    else:
        subject = str(source)
        fix = (
            evidence.advice.fix_callback(evidence.run, source.function or "")
            or _fix_line(evidence, source)
            or (
                evidence.advice.prepare_ahead
                if cost.kind == "preparing"
                else evidence.advice.host_code
            )
        )
        each = (
            f"It takes {units.seconds(cost.seconds / summary.count)} a step, estimated by sampling."
        )
    finding = make_finding(
        "slow-callback" if cost.kind == "callback" else "slow-host-code",
        severity="problem" if is_problem else "advice",
        summary=f"The model waits {units.percent(share)} of the time for {subject}.",
        fix=fix,
        evidence=(each,),
        estimated_speedup=speedup_without(share),
        estimated_saving_s=_save_with_warmup(evidence, cost, share),
        **at(source),
    )
    if _ran_once(evidence, cost):
        finding = replace(
            finding,
            id="single-pause",
            severity="problem" if share >= ONE_OFF_SHARE else "advice",
            summary=f"The model waited once, {units.seconds(cost.seconds)}, for {subject}.",
            fix=f"None is needed if a longer run would not repeat it. {fix}",
            evidence=(f"That is {units.percent(share)} of the time.",),
        )
    if cost.kind != "callback":
        return finding
    return point_at_line(finding, evidence.run.profile, source, evidence.advice)
