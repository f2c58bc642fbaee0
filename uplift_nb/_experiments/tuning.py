"""What the proof of a tuning adds up to, for any kind of input."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from uplift_nb._core import units
from uplift_nb._core.edits import Fix
from uplift_nb._core.outcome import Outcome, Tone
from uplift_nb._core.risks import Question
from uplift_nb._experiments.arms import Plan
from uplift_nb._experiments.conclusion import MORE_TIME, named
from uplift_nb._experiments.harness import Harness
from uplift_nb._experiments.rounds import compare

TUNED, FIRST_EPOCH, EVERYWHERE = "tuned", "tuned, first epoch", "AUTOTUNE everywhere"
# A smaller gain is not worth an edit, and a smaller further gain is not worth a question.
SMALLEST_GAIN, WORTH_ASKING = 1.05, 1.1
# With room for more than this, a pipeline is not called good.
GOOD_WITHIN = 1.2

_GOOD, _NO_GAIN = "Already good", "No safe gain"
_NO_TIME = f"Time ran out before a change could be proved, so nothing changes. {MORE_TIME}"
UNCHANGED = "# No change: keep the pipeline as it is.\n"


class Candidate(Protocol):
    """The user's input with some changes."""

    @property
    def changes(self) -> Sequence[str]:
        """Each in a few words. There are none in the input as it stands."""

    @property
    def assumes(self) -> str:
        """A sentence on what the changes take for granted, or nothing."""

    @property
    def fills_cache(self) -> bool:
        """Whether it adds a cache, so that the arm `FIRST_EPOCH` was measured too."""


@dataclass(frozen=True)
class Offer:
    """A candidate that rests on the user's answer. With `functions`, `pure=` gives that answer."""

    arm: str
    candidate: Candidate
    question: str
    note: str
    functions: Sequence[str] = ()


@dataclass(frozen=True)
class Tuned:
    tone: Tone
    title: str
    summary: str
    outcomes: Sequence[Outcome]
    notes: Sequence[str]
    question: Question | None = None
    dataset: Any = None  # None if the user's pipeline stays
    code: str = UNCHANGED
    fix: Fix = field(default_factory=Fix)


def conclude(
    best: Candidate,
    offers: Sequence[Offer],
    outcomes: Sequence[Outcome],
    notes: list[str],
    vetoes: Sequence[str],
    *,
    is_thorough: bool,
) -> Tuned:
    tuned = _of_safe_changes(best, outcomes, notes)
    is_gain = tuned.tone == "gain"
    floor = named(outcomes, TUNED).speedup if is_gain else 1.0
    measured = [(offer, named(outcomes, offer.arm)) for offer in offers]
    gains = [(f, o) for f, o in measured if o.low > floor and o.speedup > WORTH_ASKING * floor]
    if is_gain and not is_thorough:
        early = f"Time ran out before every change was tried. {MORE_TIME}"
        tuned = replace(tuned, notes=[*notes, early])
    if gains:
        return _asking(tuned, *gains[0])
    if is_gain:
        return tuned
    if not is_thorough:
        return replace(tuned, tone="unknown", title="Cannot tell", summary=_NO_TIME)
    other = next((outcome for outcome in outcomes if outcome.name == EVERYWHERE), None)
    if tuned.title != _GOOD:
        return tuned
    if vetoes:
        return replace(tuned, title=_NO_GAIN, summary=f"{tuned.summary} {vetoes[0]}")
    if other and other.verdict == "faster" and other.speedup > WORTH_ASKING:
        tip = f" `{EVERYWHERE}`, which is not known to be safe here, is {other.pace}."
        return replace(tuned, title=_NO_GAIN, summary=tuned.summary + tip)
    is_open = any(not outcome.high < GOOD_WITHIN for _, outcome in measured)
    return replace(tuned, title=_NO_GAIN) if is_open else tuned


def check_room(tuned: Tuned, harness: Harness) -> Tuned:
    """Where no setting helps, the input is good only if batches from memory gain little either."""
    if tuned.tone != "healthy":
        return tuned
    doubted = replace(tuned, title=_NO_GAIN) if tuned.title == _GOOD else tuned
    if not harness.context.budget.left_s:
        return doubted
    _, best = compare(Plan([harness.baseline(), harness.synthetic()]), harness.context)
    if best.verdict == "faster" and best.speedup > GOOD_WITHIN:
        room = f"With batches that are already in memory, training is {best.pace}."
        title = f"{_NO_GAIN}, but input is the limit"
        return replace(tuned, tone="problem", title=title, summary=f"{tuned.summary} {room}")
    return tuned if best.high < GOOD_WITHIN else doubted


def _of_safe_changes(best: Candidate, outcomes: Sequence[Outcome], notes: list[str]) -> Tuned:
    tuned = named(outcomes, TUNED) if best.changes else None
    if tuned and tuned.verdict == "faster" and tuned.speedup >= SMALLEST_GAIN:
        cold = named(outcomes, FIRST_EPOCH) if best.fills_cache else None
        first = f" The first epoch is {cold.pace}." if cold and cold.verdict == "slower" else ""
        if cold and first and 1 / cold.high + 1 / tuned.speedup > 2:
            summary = (
                f"With a full cache, training is {tuned.pace}. That is too little to make up for "
                "filling it within two epochs."
            )
            return Tuned("healthy", "No clear gain", summary + first, outcomes, notes)
        summary = f"Training is {tuned.pace}{_with_changes(best)}{first}"
        return Tuned(
            "gain", f"Tuned: {units.speedup(tuned.speedup)} as fast", summary, outcomes, notes
        )
    judged = tuned or outcomes[-1]
    if not judged.high > 0 and judged.verdict != "failed":
        return Tuned("unknown", "Cannot tell", _NO_TIME, outcomes, notes)
    if tuned and tuned.high > GOOD_WITHIN:
        summary = "The timings were too noisy to show whether a change helps, so nothing changes."
        return Tuned("unknown", "Cannot tell", summary, outcomes, notes)
    summary = "No safe change of its settings makes training faster, so your pipeline stays."
    return Tuned("healthy", _GOOD, summary, outcomes, notes)


def _with_changes(found: Candidate) -> str:
    when = " from the second epoch on" if found.fills_cache else ""
    changes = units.listed(found.changes, most=len(found.changes))
    return f"{when}, with {changes}. {found.assumes}".rstrip()


def _asking(tuned: Tuned, offer: Offer, outcome: Outcome) -> Tuned:
    gain = f"training can be {units.speedup(outcome.speedup)} as fast"
    asked = f"{offer.question} Then {gain}{_with_changes(offer.candidate)}"
    names = ", ".join(f'"{name}"' for name in offer.functions)
    how = f"If so, run `tune(pure=[{names}])`." if names else "If so, make that change yourself."
    question = Question(asked, how, tuple(offer.functions))
    if tuned.tone == "gain":
        return replace(tuned, question=question)
    summary = "A change is faster, but it may alter your data, so it was not made."
    return replace(tuned, tone="unknown", title="One question", summary=summary, question=question)
