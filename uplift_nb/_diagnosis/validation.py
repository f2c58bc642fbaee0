"""Cause `validation`: it takes much of the run. Its steps say why."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from math import ceil

import numpy as np

from uplift_nb._core import units
from uplift_nb._core.findings import Finding
from uplift_nb._core.ledger import time_closing, time_python
from uplift_nb._core.measurements import Run
from uplift_nb._core.past import whole
from uplift_nb._core.summary import ratio
from uplift_nb._diagnosis import input_wait
from uplift_nb._diagnosis.account import SHORTEST_LOSS_S, Account
from uplift_nb._diagnosis.busy_device import measure_idle_share
from uplift_nb._diagnosis.evidence import Evidence, at
from uplift_nb._diagnosis.first_pass import WARM_WAIT
from uplift_nb._diagnosis.handover import discount_handover
from uplift_nb._diagnosis.interference import charge_to_input
from uplift_nb._diagnosis.kinds import make_finding

# Shares of the run: of validation as a whole, and of a part of it that a fix would remove.
PROBLEM_SHARE, ADVICE_SHARE, WASTE_SHARE = 0.4, 0.3, 0.2
# A part of validation that explains it.
MOSTLY = 0.4
# Going through the held-out data this often in one pass is no rounding of its last batch.
FEWEST_ROUNDS = 1.8
# A forward step this short, on a batch this small, is mostly the fixed cost of calling it.
SHORT_STEP_S, SMALL_BATCH, LARGE_BATCH = 3e-3, 64, 512
FEW_STEPS = 20
# No model runs this quickly from Python. Passes that spend this share on such batches only read.
SHORTEST_MODEL_S, ONLY_READING = 1e-4, 0.7
# From this share of the run on, the pauses set the verdict's figures apart from the bar's.
NOTABLE_PAUSES = 0.05
# Of a training step's compute: a third of its arithmetic, and all of the cost of calling it.
FORWARD_SHARE = 0.5


def findings(account: Account) -> Iterator[Finding]:
    run, entry = max(
        zip(account.runs, account.entries, strict=True), key=lambda p: p[1].validation_s
    )
    seconds, evidence = account.ledger.validation_s, Evidence(run)
    # Pauses to close an iterator strike at random, and the next run need not have them.
    seconds -= time_closing(each.validation for each in account.runs)
    found: Finding | None = None
    if entry.validation_s > 0 and (inner := _look_inside(run)):
        seconds *= 1 - _cold_share(inner.run)
        rules = (_repeats, _waits, _between_steps)
        found = _only_reads(run.validation, seconds) if run.validation else None
        found = found or _saves_most(rule(evidence, inner, seconds) for rule in rules)
    share = account.share(seconds)
    opening = f"Validation takes {units.duration(seconds)}, {units.percent(share)} of the time"
    if account.closing_s >= max(SHORTEST_LOSS_S, NOTABLE_PAUSES * account.ledger.running_s):
        opening += f", without {units.duration(account.closing_s)} of pauses to close iterators"
    opening += "."
    if found and found.cause != "validation":
        opening = f"{units.percent(share)} of the time goes to further passes over the data."
    if found and account.share(saving_s := found.estimated_saving_s or 0) >= WASTE_SHARE:
        yield replace(found, severity="problem", summary=f"{opening} {found.summary}")
        if saving_s >= MOSTLY * seconds:
            return
        seconds -= saving_s
    if share >= ADVICE_SHARE:
        calls = [each for each in run.profile_before.calls if each.method == "evaluate"]
        steps = sum(each.validation_steps for each in account.runs)
        trained = sum(each.step_count for each in account.runs)
        fix = evidence.advice.validate_less(run)
        if run.kind == "loop" and run.validation and run.validation.eager:
            opening += " Its step runs op by op from Python."
            fix = f"{evidence.advice.compile_validation(run)} Or {fix[0].lower()}{fix[1:]}"
        yield make_finding(
            "long-validation",
            severity="problem" if share >= PROBLEM_SHARE else "advice",
            summary=opening,
            fix=fix,
            evidence=(f"It has {units.count(steps, 'step')}, and training {trained:,}.",)
            if steps
            else (),
            estimated_saving_s=seconds,
            **at(calls[0].source if calls else (run.validation or run).source),
        )


def _look_inside(run: Run) -> Evidence | None:
    """Its first step waits for input as that of any later pass does, so it counts too."""
    inner = run.validation
    if inner is None or not len(inner.steps):
        return None
    steps = inner.steps
    usual_s = np.median(steps.compute_s[~steps.warmup]) if not steps.warmup.all() else 0.0
    compiling_s = np.nan_to_num(np.maximum(steps.compute_s - usual_s, 0)) * steps.warmup
    steps = replace(
        steps,
        duration_s=steps.duration_s - compiling_s,
        compute_s=steps.compute_s - compiling_s,
        warmup=np.zeros(len(steps), dtype=bool),
    )
    inner = replace(inner, steps=steps, devices=(), cores=run.cores, profile=run.profile)
    # Its advice is in the terms of the training around it.
    kind = run.kind if run.kind == "loop" else inner.kind
    inner = replace(inner, framework=run.framework, compiled_at=run.compiled_at, kind=kind)
    return Evidence(charge_to_input(replace(discount_handover(inner), gil_wait_s=run.gil_wait_s)))


def _part(run: Run, column: str) -> float:
    rows = whole(run)
    return ratio(
        rows.total(np.nan_to_num(getattr(rows.means, column))), rows.total(rows.means.duration_s)
    )


def _passes(run: Run) -> int:
    return int(run.steps.epoch.max()) + 1


def _cold_share(run: Run) -> float:
    """The share that only the first pass waited, as for a cache to fill."""
    rows, passes = whole(run), _passes(run)
    wait = np.nan_to_num(rows.means.input_wait_s)
    first_s = rows.total(wait * (rows.means.epoch == 0))
    later_s = ratio(rows.total(wait) - first_s, passes - 1)
    is_cold = later_s < WARM_WAIT * first_s
    return ratio(first_s - later_s, rows.total(rows.means.duration_s)) if is_cold else 0.0


def _only_reads(inner: Run, seconds: float) -> Finding | None:
    """A loop's pass over other data is recorded as validation, even `len(list(data))`."""
    steps = inner.steps
    is_unused = (steps.compute_s == 0) & (steps.host_s < SHORTEST_MODEL_S)
    if not ratio(steps.duration_s[is_unused].sum(), steps.duration_s.sum()) >= ONLY_READING:
        return None
    return make_finding(
        "idle-pass",
        severity="problem",
        summary=f"They begin at {inner.source}, and no model runs in them.",
        fix="If that counts the batches or gathers the labels, do it once, before the loop.",
        evidence=(f"{_passes(inner):,} passes read {inner.step_count:,} batches.",),
        estimated_saving_s=seconds,
        _hidden_in={"validation_s": 1.0},
        **at(inner.source),
    )


def _repeats(training: Evidence, inner: Evidence, seconds: float) -> Finding | None:
    run = inner.run
    steps = run.step_count / _passes(run)
    for index, stage in enumerate(run.stages):
        if stage.kind != "repeat" or not stage.size > 0:
            continue
        each = np.prod([later.size for later in run.downstream(index) if later.kind == "batch"])
        is_plain = all(
            s.kind not in ("filter", "other", "interleave") for s in run.downstream(index)
        )
        if is_plain and (rounds := steps * each / stage.size) >= FEWEST_ROUNDS:
            needed = ceil(stage.size / each)
            return make_finding(
                "repeated-validation",
                severity="problem",
                summary=f"Each pass goes through the same data {units.number(rounds)} times.",
                fix=training.advice.validate_once(training.run, needed),
                evidence=(f"A pass has {steps:,.0f} steps, and the data fills {needed:,}.",),
                estimated_saving_s=seconds * (1 - needed / steps),
                _bound="about",
                **at(run.source),
            )
    return None


def _waits(training: Evidence, inner: Evidence, seconds: float) -> Finding | None:
    cold = _cold_share(inner.run)
    share = ratio(_part(inner.run, "input_wait_s") - cold, 1 - cold)
    if not (share >= WASTE_SHARE and inner.summary.input_wait_fraction > 0):
        return None
    found = input_wait.explain_wait(inner, inner.summary.input_wait_fraction)
    return replace(
        found,
        id="validation-input",
        cause="validation",
        summary=f"Its {found.summary[0].lower()}{found.summary[1:]}",
        experiment=None,
        estimated_speedup=None,
        _best_case=1.0,
        estimated_saving_s=seconds * share,
    )


def _between_steps(training: Evidence, inner: Evidence, seconds: float) -> Finding | None:
    """Code that was seen to take the time is neither eager ops nor a fixed cost.

    None of them costs more than the time for which the GPU idles.
    """
    others = (rule(training, inner, seconds) for rule in (_runs_eagerly, _fixed_cost))
    found = _slow_code(training, inner, seconds) or _saves_most(others)
    idle_s = seconds * measure_idle_share(replace(training.run, steps=inner.run.steps))
    if found and idle_s < (found.estimated_saving_s or 0):
        return replace(found, estimated_saving_s=idle_s)
    return found


def _saves_most(found: Iterable[Finding | None]) -> Finding | None:
    return max(filter(None, found), key=lambda each: each.estimated_saving_s or 0, default=None)


def _slow_code(training: Evidence, inner: Evidence, seconds: float) -> Finding | None:
    """Such as a metric. Ops of the framework's own are left to the other rules."""
    libraries = (*training.advice.model_libraries, inner.run.framework.lower())
    ops = {line.source for line in inner.run.profile.lines if line.library in libraries}
    between = [cost for cost in inner.host_costs if cost.source.line and cost.source not in ops]
    each_s = [(cost.source, cost.seconds / inner.summary.count) for cost in between]
    each_s += [(part.source, time_python(inner.run, part)) for part in inner.run.step_parts]
    for source, step_s in each_s:
        if (share := ratio(step_s, inner.mean_step_s)) >= MOSTLY:
            return make_finding(
                "validation-code",
                severity="problem",
                summary=f"{units.percent(share)} of that goes to {source}, beside the model.",
                fix="If it is a metric, compute it once for each pass, on whole arrays, or in "
                "another process. Or do it in fewer passes.",
                evidence=(f"A batch takes {units.seconds(inner.mean_step_s)}.",),
                estimated_saving_s=seconds * min(share, 1.0),
                **at(source),
            )
    return None


def _runs_eagerly(training: Evidence, inner: Evidence, seconds: float) -> Finding | None:
    run = training.run
    share = run.eager.overhead_fraction if run.eager and run.kind == "fit" else 0.0
    if run.kind == "loop":  # whose ops pass as host time, along with their arithmetic
        share = _part(inner.run, "host_s") - ratio(_forward_s(training, inner), inner.mean_step_s)
    if not (share >= MOSTLY and (fix := training.advice.compile_validation(run))):
        return None
    return make_finding(
        "eager-validation",
        severity="problem",
        summary="Its step runs op by op from Python, outside any compiled function.",
        fix=fix,
        evidence=(f"A step takes {units.seconds(inner.mean_step_s)}.",),
        estimated_saving_s=seconds * share,
        **at(inner.run.source),
    )


def _forward_s(training: Evidence, inner: Evidence) -> float:
    """What a compiled validation step would take, going by the training step."""
    overhead = training.run.eager.overhead_fraction if training.run.eager else 0.0
    compute_s = training.mean_step_s * training.computing * (1 - overhead)
    return float(
        np.nan_to_num(FORWARD_SHARE * compute_s * ratio(inner.batch_size, training.batch_size))
    )


def _fixed_cost(training: Evidence, inner: Evidence, seconds: float) -> Finding | None:
    run, batch = inner.run, inner.batch_size
    step_s, passes = inner.summary.median_s, _passes(inner.run)
    is_brief = run.kind != "loop" and run.step_count <= FEW_STEPS * passes  # a loop sets nothing up
    if (share := _part(run, "host_s")) >= MOSTLY and is_brief:
        summary = f"Most of that is the set-up of {passes:,} passes, each with few steps."
        fix = training.advice.validate_less(training.run)
    elif batch <= SMALL_BATCH and step_s <= SHORT_STEP_S:
        share = (1 - batch / LARGE_BATCH) * (1 - _part(run, "input_wait_s"))
        summary = f"With {units.count(round(batch), 'example')} in a batch, its steps are mostly "
        summary += "the fixed cost of calling them."
        fix = training.advice.validate_in_batches(run, LARGE_BATCH)
    else:
        return None
    return make_finding(
        "validation-overhead",
        severity="problem",
        summary=summary,
        fix=fix,
        evidence=(f"It has {units.count(run.step_count, 'step')} of {units.seconds(step_s)}.",),
        estimated_saving_s=seconds * share,
        **at(run.source),
    )
