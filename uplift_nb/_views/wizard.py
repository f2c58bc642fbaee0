"""The wizard's screens, live and as the record that stays in the notebook."""

from dataclasses import dataclass, field

from uplift_nb._core.edits import Fix
from uplift_nb._core.outcome import Tone
from uplift_nb._views import html
from uplift_nb._views import text as plain
from uplift_nb._views.view import Card, Goal, Page, Result

_CANCEL = "To cancel, interrupt the kernel. Your model is then put back."


@dataclass(frozen=True)
class Section:
    """A part of the last screen, such as one cause with its fix."""

    tone: Tone
    headline: Card
    fix: Fix = field(default_factory=Fix)
    goals: tuple[Goal, ...] = ()


@dataclass(frozen=True)
class Screen:
    place: str
    question: Card
    history: tuple[Page | Result, ...]
    ending: tuple[Result | Section, ...]  # once it is reached
    notes: tuple[str, ...]
    trouble: Card | None
    warning: Card | None  # stands above all else
    script: str  # the built-in example, whole and with its fixes


def warning(view: Screen) -> str:
    return html.render("wizard", "warning", view)


def live(view: Screen) -> str:
    return html.render("wizard", "live", view)


def footer(view: Screen) -> str:
    return html.render("wizard", "footer", view)


def messages(view: Screen) -> str:
    return html.render("wizard", "messages", view)


def progress(done: float, label: str) -> str:
    return html.progress(done, f"{label}. {_CANCEL}")


def saved(view: Screen, *, is_open: bool) -> str:
    return html.render("wizard", "saved", view, is_open)


def text(view: Screen) -> str:
    cards = [view.warning, *(step.headline for step in view.history)]
    blocks = [
        *map(plain.printable, view.notes),
        *(plain.card(Card(card.title, card.summary)) for card in cards if card),
        *map(_text_of, view.ending),
        view.script and f"The whole example, with the fix:\n\n{view.script}",
        plain.card(Card(view.trouble.title, view.trouble.summary)) if view.trouble else "",
    ]
    return "\n\n".join(filter(None, blocks))


def _text_of(view: Result | Section) -> str:
    if isinstance(view, Result):
        return plain.result(view)
    goals = [f"Target {goal.status}: {goal.text}" for goal in view.goals]
    return "\n\n".join(filter(None, [plain.card(view.headline, *goals), plain.fix(view.fix)]))
