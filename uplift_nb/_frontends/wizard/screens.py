"""Turns a session into what is shown."""

import re
from dataclasses import replace

from uplift_nb._api.front_end import can_click
from uplift_nb._core import units
from uplift_nb._core.outcome import Tone
from uplift_nb._frontends.wizard import guide, script
from uplift_nb._frontends.wizard.choices import EXAMPLE
from uplift_nb._frontends.wizard.guide import Answer, Path
from uplift_nb._frontends.wizard.session import Session
from uplift_nb._views.comparison import Comparison, Tuning
from uplift_nb._views.finding import card_of
from uplift_nb._views.profile import Profile
from uplift_nb._views.report import Report
from uplift_nb._views.target_checks import check_outcome
from uplift_nb._views.view import Card, Measurements, Page, Result, Screen

_HARDWARE = ("placement", "configuration", "interconnect", "throttling", "contention", "memory")
_SIMULATED = "This is the built-in example. A pause simulates its slow storage."
_NOTHING_TO_DIAGNOSE = "This notebook has no model with data yet, so you can try a slow example."
_STEP_TIME = 1  # among a page's charts


def screen(session: Session) -> Screen:
    path, step = session.path, session.path.step
    lines = script.lines(path, step)
    ahead = [script.lines(path, later).budget_s for later in path.route[len(path.answers) :]]
    history = tuple(filter(None, (_shown(path, answer) for answer in path.answers)))
    notes = [_SIMULATED] if path.answers and session.names[0] == EXAMPLE else []
    if step == guide.PICK and session.choices.models[0] == EXAMPLE:
        notes = [_NOTHING_TO_DIAGNOSE]
    duration = ""
    if step not in (guide.PICK, guide.TARGETS, guide.END):
        duration = f"At most {lines.budget_s:.0f} s." if lines.budget_s else "It takes no time."
        duration += f" All that is left: at most {sum(ahead):.0f} s." if sum(ahead[1:]) else ""
    is_decided = guide.SYNTHETIC in path.route[: len(path.answers)]
    return Screen(
        place=f"Step {len(path.answers) + 1}" + (f" of {len(path.route)}" if is_decided else ""),
        question=Card(lines.title, f"{lines.what} {lines.why}", proof=duration),
        history=history,
        ending=(*_ending(session), *_question(session)) if step == guide.END else (),
        notes=(*notes, *filter(None, [session.notice])),
        trouble=session.trouble and _with_a_way_on(session.trouble, step),
    )


def _with_a_way_on(trouble: Card, step: str) -> Card:
    if step == guide.PICK:
        return replace(trouble, proof="Choose something else, or the built-in example.")
    if step in (guide.TARGETS, guide.END):
        return trouble
    return replace(trouble, proof="You can run it again, skip it, or go back.")


def _shown(path: Path, answer: Answer) -> Page | Result | None:
    title, result = script.lines(path, answer.step).title, answer.result
    if isinstance(result, Profile):
        return result._answer(title)
    if isinstance(result, Report):
        return _of_report(answer.step, title, result)
    if isinstance(result, Comparison | Tuning):
        view = (result if isinstance(result, Comparison) else result.comparison)._result()
        return replace(view, headline=replace(view.headline, title=title))
    return _card("unknown", title, answer.excuse) if answer.excuse else None


def _without_estimate(card: Card) -> Card:
    """The wizard measures the gain, and a second figure would confuse."""
    return replace(card, title=re.split(": (?:up to|about|at least|from) ", card.title)[0])


def _card(tone: Tone, title: str, summary: str) -> Page:
    return Page(tone, Card(title, summary), (), Measurements())


def _of_report(step: str, title: str, report: Report) -> Page:
    """The baseline, or one side of it."""
    page = report._page()
    measured = page.measurements
    chart = measured.charts[_STEP_TIME : _STEP_TIME + 1]
    if step == guide.BASELINE:
        headline = Card(
            f"Baseline: {_without_estimate(page.headline).title}", page.headline.summary
        )
        return Page(
            page.tone,
            headline,
            (),
            replace(measured, charts=chart, stages=None, timeline=None, notes=()),
        )
    if step == guide.RECOMPILES:
        found = [finding for finding in report.findings if finding.cause == "retracing"]
        warmup = units.count(report.to_dict()["warmup_steps"], "step")
        clear = f"No. Apart from warm-up ({warmup}), compiling took no time worth naming."
        seen = Measurements(charts=chart)
    else:
        found = [finding for finding in report.findings if finding.cause in _HARDWARE]
        clear = "Nothing that could be read shows a fault of the machine."
        seen = Measurements(timeline=measured.timeline, notes=measured.notes)
    if report.cause == "unknown" and not found:
        return Page("unknown", Card(title, f"Cannot tell. {page.headline.summary}"), (), seen)
    if not found:
        return Page("healthy", Card(title, clear), (), seen)
    tone: Tone = "problem" if found[0].severity == "problem" else "unknown"
    cards = [replace(card_of(finding), proof="") for finding in found]
    return Page(tone, replace(cards[0], title=title), tuple(cards[1:]), seen)


def _ending(session: Session) -> tuple[Page, Page | Result]:
    path, tuning = session.path, session.tuning
    verdict, profile = _verdict(path), path.result(guide.PROFILE)
    advice = profile._cards() if profile else ()
    verdict = replace(verdict, others=tuple(replace(card, proof="") for card in advice))
    if tuning is None:
        return verdict, _unproved(path, has_fix=bool(verdict.headline.fix))
    before, after = tuning.comparison._outcomes[:2]
    view = tuning.comparison._result(tuning.code)
    slow, quick = (units.number(outcome.examples_per_s) for outcome in (before, after))
    summary = f"{tuning.comparison._headline.summary} From {slow} to {quick} examples a second."
    kind = "Beside that, one change"
    if _cures(path):
        kind, verdict = "The fix", replace(verdict, headline=replace(verdict.headline, fix=""))
    whole = tuning.comparison._whole_gain
    gain = (
        f"the run is about {units.speedup(whole)}"
        if whole
        else f"steps are {units.speedup(after.speedup)}"
    )
    headline = Card(f"{kind}: {gain} as fast", summary)
    return verdict, replace(view, headline=headline, goals=check_outcome(path.targets, after))


def _question(session: Session) -> list[Page]:
    """It comes last, just above the button that answers it."""
    asked = session.question
    if asked is None:
        return []
    how = "If so, press Yes." if asked.functions and can_click() else asked.how
    return [_card("unknown", "One question", f"{asked.text} {how}")]


def _unproved(path: Path, *, has_fix: bool) -> Page:
    """The targets are then held against the set-up as it stands."""
    tried = path.last_tuning
    comparison = tried.comparison if tried else path.result(guide.SYNTHETIC)
    summary = tried.comparison._headline.summary if tried else "There is no change to measure."
    if has_fix and not (tried and tried.comparison._question):
        summary += " Apply the fix above, train, and start the wizard again."
    goals = check_outcome(path.targets, comparison._outcomes[0] if comparison else None)
    return Page("unknown", Card("Before and after", summary), (), Measurements(goals=goals))


def _cures(path: Path) -> bool:
    """Whether the measured change is the fix for the verdict, and not a gain beside it."""
    setting, problem = path.setting, path.problem
    return path.is_input_bound or bool(
        setting and problem and setting.experiment == problem.experiment
    )


def _verdict(path: Path) -> Page:
    report, synthetic = path.verdict, path.result(guide.SYNTHETIC)
    if path.is_input_bound and synthetic and not (report and report.cause == "input"):
        return _card("problem", "Waiting for input", synthetic._headline.summary)
    if report is None:
        return _card("unknown", "Cannot tell", "A verdict needs the baseline, which was skipped.")
    page = report._page()
    is_tested = bool(report.findings and report.findings[0].outcome)
    card = replace(
        _without_estimate(page.headline),
        evidence=(),
        proof=page.headline.proof if is_tested else "",
    )
    return Page(page.tone, card, (), Measurements())
