"""Tells a wait for input that only the first pass over the data has from one that recurs."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from uplift_nb._core import units
from uplift_nb._core.findings import Finding
from uplift_nb._core.measurements import Flags, Run
from uplift_nb._core.source import Source
from uplift_nb._diagnosis.account import SHORTEST_LOSS_S, Account
from uplift_nb._diagnosis.evidence import Evidence, at_stage
from uplift_nb._diagnosis.kinds import make_finding

# When a stage last worked is known only this closely.
POLL_LAG_S = 0.5
# Later epochs that wait less than this part of the first one's wait find their data in memory.
WARM_WAIT = 0.2
# Starting any iterator takes up to this long, which is a part of a call's set-up.
STARTING_S = 0.05


def count_first_waits(account: Account) -> Iterator[Run]:
    """In a loop of `fit` calls, a long wait for the first batch comes back. So it is no warm-up."""
    repeated, seen = {run.source for run, _ in account.repeated}, set[Source]()
    for run in account.runs:
        steps, calls = run.steps, run.batches_per_call
        is_again = run.kind == "fit" and run.source in seen and run.source in repeated
        is_whole = len(steps) > calls and not (run.first_step or run.compiles)
        seen.add(run.source)
        if is_again and is_whole and steps.input_wait_s[:calls].sum() > STARTING_S:
            yield replace(run, steps=replace(steps, warmup=np.zeros_like(steps.warmup)))
        else:
            yield run


def set_first_pass_apart(evidence: Evidence) -> tuple[Evidence | None, list[Finding]]:
    """The later steps, if the first pass waited far longer, and what to say of that pass."""
    if later := _after_cache_fill(evidence):
        return later, [_cache_fill(evidence, later)]
    if later := _after_cold_epoch(evidence):
        return later, list(_cold_epoch(evidence, later))
    return None, []


def _after_cache_fill(evidence: Evidence) -> Evidence | None:
    """The steps that a cache served, if filling it was what the earlier ones waited for."""
    run, steps = evidence.run, evidence.run.steps
    feeding = [s for s in run.stages if s.consumer is not None]
    ends = [s.active_until_s for s in feeding if run.stages[s.consumer or 0].kind == "cache"]
    if not ends:
        return None
    filling = steps.start_s <= max(ends)
    second_epoch = steps.start_s[steps.epoch == 1]
    if len(second_epoch) and abs(max(ends) - second_epoch[0]) < POLL_LAG_S:
        filling = steps.epoch == 0
    later = _leave_out(run, filling)
    enough = later.summary.count >= 5
    if enough and later.steps.input_wait_s.mean() < 0.7 * evidence.steps.input_wait_s.mean():
        return later
    return None


def _leave_out(run: Run, early: Flags) -> Evidence:
    steps = replace(run.steps, warmup=run.steps.warmup | early)
    return Evidence(replace(run, steps=steps, interference_s=0.0))


def _after_cold_epoch(evidence: Evidence) -> Evidence | None:
    """The later epochs, if the first waited far longer, as it does for files not yet in memory."""
    run, steps = evidence.run, evidence.run.steps
    is_first = steps.epoch == 0
    if run.first_step:
        return None
    later = _leave_out(run, is_first)
    first = steps.input_wait_s[is_first & ~steps.warmup]
    if later.summary.count < 5 or not len(first):
        return None
    return later if later.steps.input_wait_s.mean() < WARM_WAIT * first.mean() else None


def _cold_epoch(evidence: Evidence, later: Evidence) -> Iterator[Finding]:
    waited_s = evidence.steps.input_wait_s.sum() - later.steps.input_wait_s.sum()
    if waited_s < SHORTEST_LOSS_S:
        return
    yield make_finding(
        "cold-first-epoch",
        severity="advice",
        summary=f"The first epoch waited {units.seconds(waited_s)} for input, once. Later ones "
        f"wait {units.percent(later.summary.input_wait_fraction)} of the time.",
        fix="None is needed for a long run. Files that were read once usually stay in memory.",
    )


def _cache_fill(evidence: Evidence, later: Evidence) -> Finding:
    index = next(i for i, stage in enumerate(evidence.run.stages) if stage.kind == "cache")
    waited_s = evidence.steps.input_wait_s.sum() - later.steps.input_wait_s.sum()
    return make_finding(
        "cache-filling",
        severity="advice",
        summary=f"The first pass waited {units.seconds(waited_s)} for input while `cache()` "
        f"filled. Later steps wait {units.percent(later.summary.input_wait_fraction)} of the time.",
        fix=f"None is needed, unless you restart often: {evidence.advice.file_cache} keeps it "
        "between runs.",
        **at_stage(evidence.run, index),
    )
