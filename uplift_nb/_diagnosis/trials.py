"""Holds findings against the experiments that were run on them."""

from collections.abc import Sequence
from dataclasses import replace

from uplift_nb._core.findings import Finding
from uplift_nb._core.measurements import Run
from uplift_nb._core.outcome import Outcome, Trial
from uplift_nb._core.source import Source

# A cause that costs less than this was not worth a finding.
SMALLEST_GAIN = 1.1


def share_trials(runs: Sequence[Run]) -> list[Run]:
    """An experiment is on the last run, and holds for the others that its line started alike."""

    def likeness(run: Run) -> object:
        return run.source, [stage.label for stage in run.stages]

    last = runs[-1]
    return [replace(r, trials=last.trials) if likeness(r) == likeness(last) else r for r in runs]


def tested(finding: Finding, trials: Sequence[Trial]) -> Finding:
    """The latest experiment that gives an answer counts. What it refutes is no longer a problem."""
    for trial in reversed(trials):
        if trial.experiment == finding.experiment and (answer := _answer(finding, trial)):
            is_confirmed, arm = answer
            word = "Confirmed" if is_confirmed else "Refuted"
            proof = f"{word} by the `{trial.experiment}` experiment: `{arm.name}` is {arm.pace}."
            finding = replace(finding, _proof=proof)
            if is_confirmed:
                return replace(finding, outcome="confirmed")
            return replace(finding, outcome="refuted", severity="advice", estimated_speedup=None)
    return finding


def _answer(finding: Finding, trial: Trial) -> tuple[bool, Outcome] | None:
    arms = [arm for arm in trial.arms if _bears_on(finding, arm)]
    if finding.cause == "memory":
        # The claim is that a short buffer does as well.
        harmless = [arm for arm in arms if arm.low >= 1 / SMALLEST_GAIN]
        return (True, harmless[0]) if harmless else None
    gains = [arm for arm in arms if arm.verdict == "faster" and arm.speedup >= SMALLEST_GAIN]
    if gains:
        return True, max(gains, key=lambda arm: arm.speedup)
    if arms and trial.is_complete and all(arm.high < SMALLEST_GAIN for arm in arms):
        # A turn may meet only shapes that are compiled already, so it cannot clear recompiles.
        return None if finding.cause == "retracing" else (False, max(arms, key=lambda a: a.speedup))
    return None


def _bears_on(finding: Finding, arm: Outcome) -> bool:
    if arm.without_callback:
        return arm.without_callback == Source(finding.function).name
    return not arm.is_reference
