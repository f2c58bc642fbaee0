"""Turns the speedup of an arm's steps into a gain of the run that was recorded."""

from collections.abc import Collection, Sequence

from uplift_nb._api import process
from uplift_nb._core.ledger import ledger_of
from uplift_nb._core.measurements import Run
from uplift_nb._core.outcome import Outcome, WholeGain
from uplift_nb._core.summary import known_median, ratio
from uplift_nb._diagnosis.interference import charge_to_input
from uplift_nb._experiments import recorded
from uplift_nb._experiments.harness import Harness

# These change the model or its batch size, which validation may share.
_REACH_VALIDATION = {"batch-size", "graph", "xla", "steps-per-execution", "mixed-precision"}
# A gain in what no arm runs is mentioned if it would make the run this much faster again. A part of
# it is named if it saves this share of the time that is left.
NOTABLE, NAMED_SHARE = 1.15, 0.05


def gain_of_run(
    harness: Harness, arm: Outcome | None, changes: Collection[str], cold: Outcome | None = None
) -> WholeGain | None:
    """The arm has the changes of these experiments. `cold` is the arm while its cache fills."""
    if arm is None or harness.run is None or harness.run.steps.warmup.all():
        return None
    # What steps lose to their pipeline is in the baseline's steps too.
    runs = [charge_to_input(run) for run in _recorded_runs(harness)]
    first = None
    if cold:
        is_shared = process.session.last_job.has_earlier_data
        first = recorded.FirstPass(
            cold.speedup if cold.speedup > 0 else 1, harness.data.length, is_shared
        )
    with_host = "callbacks" in changes
    gain, saving_s = recorded.in_whole_run(runs, arm.speedup, with_host=with_host, first=first)
    ledger = ledger_of(runs)
    further_s, largest = dict[str, float](), arm.speedup
    if not _REACH_VALIDATION.isdisjoint(changes):
        further_s["validation"] = ledger.validation_s * (1 - 1 / arm.speedup)
    growth = ratio(arm.examples_per_s * arm.step_s, known_median(harness.run.steps.examples))
    if "batch-size" in changes and growth > 1 and not with_host:
        further_s["the code between steps"] = recorded.time_between_steps(runs) * (1 - 1 / growth)
        largest = max(largest, growth)
    left_s = ledger.running_s - saving_s
    # No run gains more than the part of it that gains most.
    least_s = max(left_s - sum(further_s.values()), ledger.running_s / largest)
    most = ratio(ledger.running_s, least_s)
    if not (further_s and most >= NOTABLE * gain):
        return WholeGain(arm.name, gain, saving_s)
    untested = tuple(part for part, seconds in further_s.items() if seconds >= NAMED_SHARE * left_s)
    return WholeGain(arm.name, gain, saving_s, most, untested)


def _recorded_runs(harness: Harness) -> Sequence[Run]:
    """The run that had this job, with those that were recorded along with it."""
    latest = process.latest
    is_latest = latest and latest.logs[-1:] == (process.session.last_job.log,)
    return latest.snapshot() if latest and is_latest else list(filter(None, [harness.run]))
