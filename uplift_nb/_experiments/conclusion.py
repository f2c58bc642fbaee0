"""Puts the outcomes of an experiment into one sentence."""

from collections.abc import Sequence

from uplift_nb._core import units
from uplift_nb._core.outcome import Outcome, Tone

# A sentence of its own, so that each front end can put its own way of doing that in its place.
MORE_TIME = "Raise `budget_s`."
# A bound on the gain that is above this tells the reader nothing.
LARGEST_BOUND = 1.5


def fastest(outcomes: Sequence[Outcome]) -> Outcome | None:
    """Of those that were shown to be faster than the baseline."""
    faster = [outcome for outcome in outcomes if outcome.verdict == "faster"]
    return max(faster, key=lambda outcome: outcome.speedup, default=None)


def named(outcomes: Sequence[Outcome], name: str) -> Outcome:
    return next(outcome for outcome in outcomes if outcome.name == name)


def as_fast(outcome: Outcome) -> str:
    return f"With `{outcome.name}`, training is {outcome.pace}."


def general(outcomes: Sequence[Outcome]) -> str:
    arms = outcomes[1:]
    if best := fastest(arms):
        return as_fast(best)
    ran = [arm for arm in arms if arm.verdict != "failed"]
    if not ran:
        return "None of the changes could be run" + (f": {arms[0].note}" if arms else ".")
    unclear = [arm for arm in ran if arm.verdict == "inconclusive"]
    if not unclear:
        if len(ran) == 1:
            return f"Keep your set-up: with `{ran[0].name}`, training is {ran[0].pace}."
        return "Keep your set-up: nothing that was tried is faster."
    if any(not arm.high > 0 for arm in unclear):
        return f"Cannot tell: time ran out before there were enough measurements. {MORE_TIME}"
    if (most := max(arm.high for arm in unclear)) > LARGEST_BOUND:
        return f"Cannot tell: the timings were too noisy. {MORE_TIME}"
    return f"Nothing was clearly faster. At best, a change is {units.speedup(most)} as fast."


def tone_of(outcomes: Sequence[Outcome]) -> Tone:
    verdicts = {outcome.verdict for outcome in outcomes[1:]}
    if "faster" in verdicts:
        return "gain"
    return (
        "healthy" if verdicts & {"same", "slower"} and "inconclusive" not in verdicts else "unknown"
    )
