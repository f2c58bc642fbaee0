"""Starts the wizard: as a widget where someone can click, and otherwise straight through."""

from collections.abc import MutableMapping
from time import monotonic
from typing import TYPE_CHECKING, Any

from uplift_nb._api import front_end
from uplift_nb._experiments.errors import describe_error
from uplift_nb._frontends.wizard import guide
from uplift_nb._frontends.wizard.choices import EXAMPLE
from uplift_nb._frontends.wizard.screens import screen
from uplift_nb._frontends.wizard.session import TARGET_FIELDS, Session
from uplift_nb._views import html
from uplift_nb._views import wizard as render
from uplift_nb._views.view import Card

if TYPE_CHECKING:
    from uplift_nb._frontends.widgets.wizard import WizardBox

# Clicks that were made during a test arrive just after it, as does the second of a double click.
DEAF_S = 0.4

_LABELS = {guide.PICK: "Next", guide.TARGETS: "Next", guide.END: "Done"}


def start(namespace: MutableMapping[str, Any]) -> "WizardBox | None":
    session = Session(namespace)
    if front_end.can_click():
        return _Clicks(session).box
    _straight_through(session)
    return None


def _straight_through(session: Session) -> None:
    if session.attempt(lambda: session.pick(*session.names)):
        session.skip()
        while session.path.step != guide.END and session.attempt(lambda: session.run(None)):
            pass
    view = screen(session)
    front_end.show(render.saved(view, is_open=True), render.text(view))


class _Clicks:
    """Work runs on the main thread, while the click's handler waits, so no cell runs beside it."""

    def __init__(self, session: Session) -> None:
        from uplift_nb._frontends.widgets.wizard import WizardBox

        self._session = session
        self._deaf_until = 0.0
        labels = {name: label for name, (label, _) in TARGET_FIELDS.items()}
        self.box = WizardBox(self._clicked, labels, EXAMPLE)
        self._paint()

    def _clicked(self, button: str) -> None:
        if monotonic() < self._deaf_until:
            return
        self._deaf_until = float("inf")
        session = self._session
        try:
            if button == "next" and session.path.step == guide.END:
                view = screen(session)
                self.box.finish(render.saved(view, is_open=True), render.text(view))
                return
            front_end.run_on_main_thread(lambda: session.attempt(lambda: self._move(button)))
            self._paint()
        except Exception as fault:  # raised from a click, it would be shown nowhere
            trouble = Card("The screen could not be drawn", describe_error(fault), proof="Go back.")
            self.box.show_below(html.finding(trouble))
        finally:
            self._deaf_until = monotonic() + DEAF_S

    def _move(self, button: str) -> None:
        session = self._session
        if button == "keep":
            session.keep(self.box.variable.value)
        elif button == "yes":
            self._paint(is_running=True)
            session.say_yes(self._show_progress)
        elif button == "back":
            session.back()
        elif button == "skip":
            session.skip()
        else:
            self._advance()
            while button == "all" and session.path.step != guide.END:
                self._advance()

    def _advance(self) -> None:
        session, box = self._session, self.box
        self._paint(is_running=True)
        if session.path.step == guide.PICK:
            session.pick(box.model.value, box.data.value)
        elif session.path.step == guide.TARGETS:
            session.aim({name: field.value for name, field in box.targets.items()})
        else:
            session.run(self._show_progress)

    def _show_progress(self, done: float, label: str) -> None:
        self.box.show_below(render.progress(done, label))

    def _paint(self, *, is_running: bool = False) -> None:
        session, step = self._session, self._session.path.step
        view, tuning = screen(session), session.tuning
        parts = {"next", "back"} if session.path.answers else {"next", "pick"}
        if step != guide.END:
            parts |= {"all"} if step == guide.PICK else {"all", "skip"}
            parts |= {"targets"} if step == guide.TARGETS else set()
        elif tuning:
            parts |= {"copy"} if tuning.dataset is None else {"copy", "keep"}
            self.box.offer(render.copy_button(tuning.code), session.unused_name())
        if step == guide.END and session.question and session.question.functions:
            parts |= {"yes"}
        if step == guide.PICK and not is_running:
            self.box.list_choices(session.choices.models, session.choices.data)
        label = "Working…" if is_running else _LABELS.get(step, "Run this test")
        self.box.show(render.live(view), render.messages(view), parts, label)
        self.box.show_below(render.progress(0, "Starting") if is_running else render.footer(view))
        if not is_running:
            self.box.save(render.saved(view, is_open=False), render.text(view))
