"""Turns the speedup of an arm's steps into a gain of the run that was recorded."""

from collections.abc import Sequence
from typing import NamedTuple

from uplift_nb._api import process
from uplift_nb._core import units
from uplift_nb._core.ledger import ledger_of
from uplift_nb._core.measurements import Run
from uplift_nb._core.outcome import Outcome
from uplift_nb._diagnosis.interference import charge_to_input
from uplift_nb._experiments import recorded
from uplift_nb._experiments.harness import Harness

# From this share of the run that a change leaves, its gain depends on validation.
NOTABLE_VALIDATION = 0.25


class WholeGain(NamedTuple):
    speedup: float | None = None
    saved: str = ""  # words to follow the speedup
    caveat: str = ""  # and those to follow them


def gain_of_run(
    harness: Harness, arm: Outcome | None, *, with_host: bool = False, cold: Outcome | None = None
) -> WholeGain:
    """What the recorded run would gain from the arm. `cold` is the arm while its cache fills."""
    if arm is None or harness.run is None or harness.run.steps.warmup.all():
        return WholeGain()
    # What steps lose to their pipeline is in the baseline's steps too.
    runs = [charge_to_input(run) for run in _recorded_runs(harness)]
    first = None
    if cold:
        is_shared = process.session.last_job.has_earlier_data
        first = recorded.FirstPass(
            cold.speedup if cold.speedup > 0 else 1, harness.data.length, is_shared
        )
    gain, saving_s = recorded.in_whole_run(runs, arm.speedup, with_host=with_host, first=first)
    saved = f" (saves {units.duration(saving_s)})" if saving_s > 0 else ""
    return WholeGain(gain, saved, _caveat_on_validation(runs, gain))


def _recorded_runs(harness: Harness) -> Sequence[Run]:
    """The run that had this job, with those that were recorded along with it."""
    latest = process.latest
    is_latest = latest and latest.logs[-1:] == (process.session.last_job.log,)
    return latest.snapshot() if latest and is_latest else list(filter(None, [harness.run]))


def _caveat_on_validation(runs: Sequence[Run], gain: float) -> str:
    """No arm validates, though a change such as a larger batch may speed that up too."""
    ledger = ledger_of(runs)
    if ledger.validation_s < NOTABLE_VALIDATION * ledger.running_s / gain:
        return ""
    return f", if validation still takes {units.duration(ledger.validation_s)}"
