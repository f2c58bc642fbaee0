"""A stall that lasted until the user interrupted the run."""

from collections.abc import Iterator

from uplift_nb._core import units
from uplift_nb._core.findings import Finding
from uplift_nb._core.measurements import Run
from uplift_nb._core.observations import Stall
from uplift_nb._core.summary import summarise
from uplift_nb._diagnosis.account import Account
from uplift_nb._diagnosis.evidence import at
from uplift_nb._diagnosis.kinds import make_finding

# A stall lasts this many times as long as the slow ones among the steps before.
STALL_FACTOR = 5

# By activity: the cause, what the run was doing, and what to look for.
_ACTIVITIES = {
    "input": ("input", "waiting for its next batch", "a read that hangs, or one huge example"),
    "step": ("unknown", "inside one call of the step", "a new shape, or a worker that is gone"),
    "validation": ("validation", "in validation", "endless data, or a read that hangs"),
    "host": ("host", "outside the step", "a call that waits for a disk, a network or a lock"),
}


def is_stalled(run: Run, stall: Stall) -> bool:
    """During warm-up, compiling may take any time. A wait for input is never that."""
    slow_call_s = summarise(run.steps).p95_s * run.batches_per_call
    is_first_batch = not run.step_count and stall.activity == "input"
    return is_first_batch or stall.seconds >= STALL_FACTOR * slow_call_s


def describe(run: Run, stall: Stall, verb: str) -> str:
    sentence = f"Since step {run.step_count:,}, the run {verb} {_ACTIVITIES[stall.activity][1]}"
    sentence += f", at {stall.source}." if stall.source.file else "."
    if stall.elsewhere:
        sentence += f" Another thread {verb} running your code at {stall.elsewhere}."
    return sentence


def findings(account: Account) -> Iterator[Finding]:
    run = account.runs[-1]
    if (stall := run.stall) is None or not is_stalled(run, stall):
        return
    cause, _, suspects = _ACTIVITIES[stall.activity]
    source = stall.elsewhere or stall.source
    # A graph that fetches its own batches waits for them inside the step.
    is_loading = any(s.python and s.source.file == source.file for s in run.stages)
    if stall.activity == "step" and stall.elsewhere and is_loading:
        cause, _, suspects = _ACTIVITIES["input"]
    yield make_finding(
        "interrupted-stall",
        cause=cause,
        severity="problem",
        summary=f"No step finished for {units.duration(stall.seconds)}, until the run was "
        f"interrupted. {describe(run, stall, 'had been')}",
        fix=f"Look at that line for {suspects}.",
        estimated_saving_s=stall.seconds,
        _bound="at least",
        **at(source),
    )
