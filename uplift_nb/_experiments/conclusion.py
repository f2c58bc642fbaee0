"""Puts the outcomes of an experiment into one sentence."""

from collections.abc import Sequence

from uplift_nb._core import units
from uplift_nb._core.outcome import Outcome, Tone


def fastest(outcomes: Sequence[Outcome]) -> Outcome | None:
    """Of those that were shown to be faster than the baseline."""
    faster = [outcome for outcome in outcomes if outcome.verdict == "faster"]
    return max(faster, key=lambda outcome: outcome.speedup, default=None)


def named(outcomes: Sequence[Outcome], name: str) -> Outcome:
    return next(outcome for outcome in outcomes if outcome.name == name)


def as_fast(outcome: Outcome) -> str:
    return f"`{outcome.name}` is {outcome.gain} as fast as your set-up."


def general(outcomes: Sequence[Outcome]) -> str:
    arms = outcomes[1:]
    if best := fastest(arms):
        return as_fast(best)
    ran = [arm for arm in arms if arm.verdict != "failed"]
    if not ran:
        return "No arm could be run" + (f": {arms[0].note}" if arms else ".")
    unclear = [arm for arm in ran if arm.verdict == "inconclusive"]
    if not unclear:
        if len(ran) == 1:
            return f"Keep your set-up: `{ran[0].name}` is {ran[0].gain} as fast."
        return "Keep your set-up: nothing that was tried is faster."
    if any(not arm.high > 0 for arm in unclear):
        return "Cannot tell: the budget allowed too few rounds. Raise `budget_s`."
    most = units.speedup(max(arm.high for arm in unclear))
    return f"Nothing was shown to be faster; the noise leaves room for at most {most}."


def tone_of(outcomes: Sequence[Outcome]) -> Tone:
    verdicts = {outcome.verdict for outcome in outcomes[1:]}
    if "faster" in verdicts:
        return "gain"
    return (
        "healthy" if verdicts & {"same", "slower"} and "inconclusive" not in verdicts else "unknown"
    )
