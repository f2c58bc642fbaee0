"""The wizard's last screen: what all the fixes gain, and then each cause with its fix."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from uplift_nb._api.front_end import can_click
from uplift_nb._core import units
from uplift_nb._core.findings import Finding
from uplift_nb._core.outcome import UNSAFE, Outcome, WholeGain
from uplift_nb._diagnosis.kinds import KINDS
from uplift_nb._experiments.conclusion import fastest
from uplift_nb._experiments.plans.input import cheapest_of_the_fastest
from uplift_nb._frontends.wizard import guide, script
from uplift_nb._frontends.wizard.guide import Answer, Path, Remedy
from uplift_nb._views.comparison import Comparison
from uplift_nb._views.finding import headline_of, title_of
from uplift_nb._views.target_checks import check_outcome
from uplift_nb._views.view import Card, Result
from uplift_nb._views.wizard import Section

# The experiments that can show a gain, but not that it keeps the data.
_LEADS = ("prefetch", "parallelism", "cache")
# The first note of these says what else their setting changes.
_WITH_SIDE_EFFECTS = ("batch-size", "steps-per-execution", "mixed-precision")
_AGAIN = "Apply the fix, train, and start the wizard again."
# Of what a cause costs: a change that saves the first share is its fix, and one that saves the
# second leaves no need for the cause's own. So does one that leaves less than this factor to gain.
MOST, NEARLY_ALL, WORTH_MORE = 0.5, 0.85, 1.3

_Cards = list[tuple[Finding | None, Card]]


def ending(path: Path) -> list[Result | Section]:
    """The measured gain leads, unless a cause that no test could treat costs more."""
    cards = _cards(path)
    causes = list(_causes(path, cards))
    sections = [*(section for _, section in causes), *_others(path, cards), *_question(path)]
    if proof := proof_of(path):
        speedup = _measured_speedup(*proof)
        untested = [each for each in _findings(path) if not _is_tested(path, each)]
        first = [each for f, each in causes if f and f in untested and _speedup_of(f) > speedup]
        gain = _gain(path, *proof, is_all=all(each.severity != "problem" for each in untested))
        return [*first, gain, *(each for each in sections if each not in first)]
    # The targets are then held against the set-up as it stands.
    arms = (
        a.result._outcomes[0] for a in reversed(path.answers) if isinstance(a.result, Comparison)
    )
    goals = check_outcome(path.targets, next(arms, None))
    return [replace(sections[0], goals=goals), *sections[1:]]


def proof_of(path: Path) -> tuple[Answer, Outcome] | None:
    """The best that was measured: all the fixes together, or else the best one alone."""
    together = path.answer(guide.CONFIRM)
    if arm := fastest(together.arms):
        return together, arm
    found = [(remedy.answer, remedy.outcome) for remedy in path.remedies]
    if not (found or path.asking or _has_tune_decided(path)):
        leads = (a for a in path.answers if a.step in _LEADS and _tone_of(a) == "gain")
        safe = ((a, cheapest_of_the_fastest(_without_unsafe(a.arms))) for a in leads)
        found = [(answer, arm) for answer, arm in safe if arm]
    return max(found, key=lambda pair: pair[1].speedup, default=None)


def _whole_gain(answer: Answer, arm: Outcome) -> WholeGain | None:
    whole = answer.result._whole_gain if isinstance(answer.result, Comparison) else None
    return whole if whole and whole.arm == arm.name else None


def _measured_speedup(answer: Answer, arm: Outcome) -> float:
    return (_whole_gain(answer, arm) or arm).speedup


def _gain(path: Path, answer: Answer, arm: Outcome, *, is_all: bool) -> Result:
    """`is_all` says that it treats every problem."""
    count, one, many = len(path.remedies), "fix", "fixes"
    if not is_all:
        one, many = "tested change", "tested changes"
    comparison: Comparison = path.result(answer.step)
    slow, quick = (units.number(each.examples_per_s) for each in (comparison._outcomes[0], arm))
    if whole := _whole_gain(answer, arm):
        gain, subject = f"the whole run is {whole.pace}", "The training steps alone go"
    else:
        gain, subject = f"steps are {units.speedup(arm.speedup)} as fast", "Training goes"
    summary = f"{subject} from {slow} to {quick} examples a second."
    if not count:
        lead = "The best that was measured:"
        summary = f"{comparison._headline.summary} {summary}"
        if path.job and guide.TUNE in path.job.tests:
            title = script.STEPS[guide.TUNE].title
            summary += f' Only the test "{title}" checks a change, and writes it into your code.'
    elif count == 1:
        lead = f"With the {one},"
    elif answer.step == guide.CONFIRM:
        lead = f"With both {many}," if count == 2 else f"With all {count} {many},"
    else:
        lead = f"With the best of {count} {many},"
        summary += " They were not shown to be faster together, so this is the best one alone."
    shown = Comparison("gain", Card("", ""), (comparison._outcomes[0], arm), comparison._notes)
    headline = Card(f"{lead} {gain}", summary)
    return replace(shown._result(), headline=headline, goals=check_outcome(path.targets, arm))


def _findings(path: Path) -> list[Finding]:
    report = path.verdict
    return [f for f in guide.by_cost(report.findings if report else []) if f.outcome != "refuted"]


def _cards(path: Path) -> _Cards:
    """In the order of the time that they cost. A test may show a wait that no finding has."""
    causes, synthetic = _findings(path), path.result(guide.SYNTHETIC)
    cards: _Cards = [(each, _card_of(path, each)) for each in causes]
    if synthetic and path.is_input_bound and not any(each.cause == "input" for each in causes):
        cards.insert(0, (None, Card("Waiting for input", synthetic._headline.summary)))
    return cards


def _causes(path: Path, cards: _Cards) -> Iterator[tuple[Finding | None, Section]]:
    """A remedy stands with the first cause that it treats."""
    shown: list[Remedy] = []
    for finding, card in cards:
        remedy = _remedy_for(path, finding)
        if remedy is None:
            yield finding, Section("problem", replace(card, action=_next_for(path, finding)))
            continue
        # A callback is tested by leaving it out, which is seldom what the user wants.
        is_open = remedy.step == "callbacks" or not _saves(NEARLY_ALL, remedy, finding)
        if remedy not in shown:
            yield finding, _with_remedy(path, card if is_open else replace(card, fix=""), remedy)
        elif is_open:
            yield finding, Section("problem", card)
        shown.append(remedy)


def _remedy_for(path: Path, finding: Finding | None) -> Remedy | None:
    return next((remedy for remedy in path.remedies if _treats(remedy, finding)), None)


def _others(path: Path, cards: _Cards) -> Iterator[Section]:
    """What stands in for the causes if there are none, and what belongs to none of them."""
    report = path.verdict
    if not cards and report is None:
        yield Section(
            "unknown", Card("Cannot tell", "A verdict needs the baseline, which was skipped.")
        )
    elif not cards and report:
        page = report._page()
        yield Section(page.tone, Card(page.headline.title, page.headline.summary))
    shown = [_remedy_for(path, finding) for finding, _ in cards]
    for remedy in path.remedies:
        if remedy not in shown:
            yield _with_remedy(path, Card("A further gain", ""), remedy)
    if profile := path.result(guide.PROFILE):
        known = {card.summary for _, card in cards}
        advice = (card for card in profile._cards() if card.summary not in known)
        yield from (Section("unknown", Card(c.title, c.summary, c.fix)) for c in advice)


def _card_of(path: Path, finding: Finding) -> Card:
    """With no estimate where the gain was measured, since a second figure would confuse."""
    title = title_of(finding) if _is_tested(path, finding) else headline_of(finding).title
    return Card(title, finding.summary, finding.fix)


def _is_tested(path: Path, finding: Finding) -> bool:
    if path.remedies:
        return any(_treats(each, finding) and _saves(MOST, each, finding) for each in path.remedies)
    return finding.cause == "input" and proof_of(path) is not None


def _saves(share: float, remedy: Remedy, finding: Finding | None) -> bool:
    speedup = _measured_speedup(remedy.answer, remedy.outcome)
    most = _speedup_of(finding) if finding else 1.0
    return most < WORTH_MORE * speedup or 1 - 1 / speedup >= share * (1 - 1 / most)


def _speedup_of(finding: Finding) -> float:
    return finding.estimated_speedup or 1.0


def _treats(remedy: Remedy, finding: Finding | None) -> bool:
    if remedy.step in guide.INPUT_TESTS:
        if finding is None or KINDS[finding.id].is_tuned_away:
            return True
        # Any other with no experiment, such as a new iterator for each step, is in the loop.
        return finding.cause == "input" and finding.experiment is not None
    if finding is None or finding.experiment != remedy.step:
        return False
    return remedy.step != "callbacks" or str(finding.function).endswith(tuple(remedy.values))


def _with_remedy(path: Path, card: Card, remedy: Remedy) -> Section:
    comparison, arm, fix = path.result(remedy.step), remedy.outcome, remedy.answer.fix
    if remedy.step == guide.TUNE:
        has_callbacks = any(other.step == "callbacks" for other in path.remedies)
        proof = comparison._headline.summary + " That was timed with no callbacks." * has_callbacks
    else:
        proof = f"With `{arm.name}`, steps are {arm.pace}.".replace("With `without ", "Without `")
        earlier = path.remedies[: path.remedies.index(remedy)]
        proof += " That is on top of the faster input." * any(r.step == guide.TUNE for r in earlier)
    # The wizard gives that dataset through a button.
    notes = [note for note in fix.notes if "`tuning.dataset`" not in note]
    notes += comparison._notes[:1] if remedy.step in _WITH_SIDE_EFFECTS else ()
    return Section("gain", replace(card, proof=proof), replace(fix, notes=tuple(notes)))


def _next_for(path: Path, finding: Finding | None) -> str:
    is_of_input = finding is None or finding.cause == "input"
    if is_of_input and path.asking:
        return ""
    tuning = path.result(guide.TUNE) if is_of_input else None
    if tuning and tuning._tone == "problem":
        return f"No safe setting makes up for it. {_AGAIN}"
    return (
        f"{tuning._headline.summary} {_AGAIN}" if tuning else _AGAIN * bool(finding and finding.fix)
    )


def _question(path: Path) -> Iterator[Section]:
    """It comes last, just above the button that answers it."""
    if (asking := path.asking) and (asked := asking.question):
        how = "If so, press Yes." if asked.functions and can_click() else asked.how
        yield Section("unknown", Card("One question", f"{asked.text} {how}"))


def _without_unsafe(arms: Sequence[Outcome]) -> list[Outcome]:
    return [arm for arm in arms if not arm.note.startswith(UNSAFE)]


def _has_tune_decided(path: Path) -> bool:
    return _tone_of(path.answer(guide.TUNE)) in ("healthy", "problem")


def _tone_of(answer: Answer) -> str | None:
    return answer.result._tone if isinstance(answer.result, Comparison) else None
