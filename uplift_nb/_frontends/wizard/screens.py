"""Turns a session into what is shown."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import TypeVar

from uplift_nb._api.front_end import can_click
from uplift_nb._core import units
from uplift_nb._core.outcome import Tone
from uplift_nb._frontends.wizard import guide
from uplift_nb._frontends.wizard.choices import EXAMPLE
from uplift_nb._frontends.wizard.ending import ending
from uplift_nb._frontends.wizard.guide import Answer
from uplift_nb._frontends.wizard.session import Session
from uplift_nb._views.comparison import Comparison
from uplift_nb._views.finding import card_of, title_of
from uplift_nb._views.profile import Profile
from uplift_nb._views.report import Report
from uplift_nb._views.view import Card, Measurements, Page, Result
from uplift_nb._views.wizard import Screen, Section

LONGER_BUTTON = "Measure for longer"

_SIMULATED = "This is the built-in example. A pause simulates its slow storage."
_NOTHING_TO_DIAGNOSE = "This notebook has no model with data yet, so you can try a slow example."
_JOB_CHANGED = Card(
    "The job has changed",
    "You now have another model or other data. The results below are still about the earlier job.",
)
_STEP_TIME = 1  # among a page's charts
_SENTENCE_END = re.compile(r"(?<=[.?]) (?=[A-Z`])")
# Nobody can type an argument into the wizard.
_MORE_TIME = "`budget_s`"
_NAME_THE_STEP = (
    "Give it a name in a cell. Then start the wizard again, and choose it as the model."
)

V = TypeVar("V", bound=Page | Result | Section)


def screen(session: Session) -> Screen:
    path, step = session.path, session.path.step
    lines, is_example = session.lines(step), session.names[0] == EXAMPLE
    notes = [_SIMULATED] if path.answers and is_example else []
    if step == guide.PICK and session.choices.models[0] == EXAMPLE:
        notes = [_NOTHING_TO_DIAGNOSE]
    once, last = _Once(), ending(path) if step == guide.END else []
    # A caveat is best beside its fix, and the notes on the gain are folded away.
    for kind in (Section, Result):
        last = [once.shorten(view) if isinstance(view, kind) else view for view in last]
    views = filter(None, (_shown(session, answer) for answer in path.answers))
    is_decided = guide.SYNTHETIC in path.route[: len(path.answers)]
    sections = (view for view in last if isinstance(view, Section))
    return Screen(
        place=f"Step {len(path.answers) + 1}" + (f" of {len(path.route)}" if is_decided else ""),
        question=Card(lines.title, f"{lines.what} {lines.why}", proof=_duration(session)),
        history=tuple(map(once.shorten, views)),
        ending=tuple(last),
        notes=(*notes, *filter(None, [session.notice])),
        trouble=session.trouble and _with_a_way_on(session.trouble, step),
        warning=_JOB_CHANGED if session.has_job_changed else None,
        script=session.choices.fix_example(view.fix for view in sections) if is_example else "",
    )


def short_of_time(session: Session) -> list[str]:
    """Of the steps on the screen: those that more time could settle."""
    path = session.path
    if session.trouble and _MORE_TIME in session.trouble.summary:
        return [path.step]
    answers = path.answers if path.step == guide.END else path.answers[-1:]
    return [answer.step for answer in answers if _MORE_TIME in " ".join(_words_of(answer))]


def _words_of(answer: Answer) -> list[str]:
    result = answer.result
    if not isinstance(result, Comparison):
        return [answer.excuse]
    return [result._headline.summary, *result._all_notes()]


class _Once:
    """Takes out of each view the caveats that an earlier one has."""

    def __init__(self) -> None:
        self._seen: set[str] = set()

    def shorten(self, view: V) -> V:
        card = view.headline
        first, *rest = _sentences(card.summary) or [""]
        self._seen.add(first)
        summary = " ".join([first, *self._new(rest)])
        proof, action = (" ".join(self._new(_sentences(t))) for t in (card.proof, card.action))
        changes: dict[str, object] = {
            "headline": replace(card, summary=summary, proof=proof, action=action)
        }
        if isinstance(view, Result):
            changes["notes"] = self._new_notes(view.notes)
        if isinstance(view, Section):
            changes["fix"] = replace(view.fix, notes=self._new_notes(view.fix.notes))
        return replace(view, **changes)  # type: ignore[arg-type]

    def _new_notes(self, notes: Iterable[str]) -> tuple[str, ...]:
        return tuple(filter(None, (" ".join(self._new(_sentences(note))) for note in notes)))

    def _new(self, sentences: Iterable[str]) -> list[str]:
        new = [each for each in dict.fromkeys(sentences) if each not in self._seen]
        self._seen.update(each for each in new if LONGER_BUTTON not in each)
        return new


def _sentences(text: str) -> list[str]:
    way = f'Press "{LONGER_BUTTON}".' if can_click() else ""
    found = (way if _MORE_TIME in each else each for each in _SENTENCE_END.split(text))
    return list(filter(None, found))


def _duration(session: Session) -> str:
    path = session.path
    if path.step in (guide.PICK, guide.TARGETS, guide.END):
        return ""
    own, *later = (session.lines(step).budget_s for step in path.route[len(path.answers) :])
    rest = f" All that is left: at most {own + sum(later):.0f} s." if sum(later) else ""
    return (f"At most {own:.0f} s." if own else "It takes no time.") + rest


def _with_a_way_on(trouble: Card, step: str) -> Card:
    trouble = replace(trouble, summary=" ".join(_sentences(trouble.summary)))
    if step == guide.PICK and "model=" in trouble.summary:
        return replace(trouble, proof=_NAME_THE_STEP)
    if step == guide.PICK:
        return replace(trouble, proof="Choose something else, or the built-in example.")
    if step in (guide.TARGETS, guide.END):
        return trouble
    return replace(trouble, proof="You can run it again, skip it, or go back.")


def _shown(session: Session, answer: Answer) -> Page | Result | None:
    title, result = session.lines(answer.step).title, answer.result
    if isinstance(result, Profile):
        return result._answer(title)
    if isinstance(result, Report):
        return _of_report(answer.step, title, result)
    if isinstance(result, Comparison):
        # Its question is asked on the last screen, where it can be answered.
        return replace(result._result(), headline=Card(title, result._headline.summary))
    return _page("unknown", Card(title, answer.excuse)) if answer.excuse else None


def _page(tone: Tone, card: Card, seen: Measurements | None = None) -> Page:
    return Page(tone, card, (), seen or Measurements())


def _of_report(step: str, title: str, report: Report) -> Page:
    """The baseline, or one side of it."""
    page = report._page()
    measured = page.measurements
    chart = measured.charts[_STEP_TIME : _STEP_TIME + 1]
    if step == guide.BASELINE:
        # The wizard measures the gain, so the verdict's estimate of it is left out.
        verdict = title_of(report._problem) if report._problem else page.headline.title
        seen = replace(measured, charts=chart, stages=None, timeline=None, notes=())
        baseline = _page(page.tone, Card(f"Baseline: {verdict}", page.headline.summary), seen)
        return replace(baseline, elapsed=page.elapsed)
    if step == guide.RECOMPILES:
        found = [finding for finding in report.findings if finding.cause == "retracing"]
        warmup = units.count(report.to_dict()["warmup_steps"], "step")
        clear = f"No. Apart from warm-up ({warmup}), compiling took almost no time."
        seen = Measurements(charts=chart)
    else:
        found = [finding for finding in report.findings if finding.cause in guide.HARDWARE_CAUSES]
        clear = "No. Nothing that could be measured points to the machine."
        seen = Measurements(timeline=measured.timeline, notes=measured.notes)
    if report.cause == "unknown" and not found:
        return _page("unknown", Card(title, f"Cannot tell. {page.headline.summary}"), seen)
    if not found:
        return _page("healthy", Card(title, clear), seen)
    tone: Tone = "problem" if found[0].severity == "problem" else "unknown"
    cards = [replace(card_of(finding), proof="", action="") for finding in found]
    return Page(tone, replace(cards[0], title=title), tuple(cards[1:]), seen)
