"""Starts the wizard: as a widget where someone can click, and otherwise straight through."""

from collections.abc import Callable, MutableMapping
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING, Any

from uplift_nb._api import front_end
from uplift_nb._experiments.errors import describe_error
from uplift_nb._frontends.wizard import guide
from uplift_nb._frontends.wizard.choices import EXAMPLE, LAST_DATA, LAST_MODEL
from uplift_nb._frontends.wizard.screens import LONGER_BUTTON, screen, short_of_time
from uplift_nb._frontends.wizard.session import Session
from uplift_nb._frontends.wizard.typed import TARGET_FIELDS, read_targets
from uplift_nb._views import html
from uplift_nb._views import wizard as render
from uplift_nb._views.view import Card

if TYPE_CHECKING:
    from uplift_nb._frontends.widgets.wizard import WizardBox

# Clicks that were made during a test arrive just after it, as does the second of a double click.
DEAF_S = 0.4

_BUTTONS = {
    "yes": "Yes",
    "next": "Next",
    "all": "Run it all",
    "longer": LONGER_BUTTON,
    "skip": "Skip",
    "back": "Back",
}
# These stand at the top, under the warning that the job has changed.
_WARNING_BUTTONS = {"follow": "Go on with the new job", "finish": "Finish with the results so far"}
_NEXT_LABELS = {guide.PICK: "Next", guide.TARGETS: "Next", guide.END: "Done"}

_watcher: Callable[[object], None] | None = None


def start(namespace: MutableMapping[str, Any]) -> "WizardBox | None":
    session = Session(namespace)
    if front_end.can_click():
        return _Clicks(session).box
    _straight_through(session)
    return None


def start_on_last_run(namespace: MutableMapping[str, Any]) -> "WizardBox":
    session = Session(namespace)
    session.attempt(lambda: session.pick(LAST_MODEL, LAST_DATA))
    return _Clicks(session).box


def _straight_through(session: Session) -> None:
    if session.attempt(lambda: session.pick(*session.names)):
        session.skip()
        while session.path.step != guide.END and session.attempt(lambda: session.run(None)):
            pass
    view = screen(session)
    front_end.show(render.saved(view, is_open=True), render.text(view))


def _watch_cells(watcher: Callable[[object], None] | None) -> None:
    """Only the latest wizard looks after each cell. Earlier ones look when they are clicked."""
    global _watcher
    events = front_end.shell().events
    if _watcher:
        events.unregister("post_run_cell", _watcher)
    if _watcher := watcher:
        events.register("post_run_cell", _watcher)


class _Clicks:
    """Work runs on the main thread, while the click's handler waits, so no cell runs beside it."""

    def __init__(self, session: Session) -> None:
        from uplift_nb._frontends.widgets.wizard import WizardBox

        self._session = session
        self._deaf_until = 0.0
        labels = {name: label for name, (label, _) in TARGET_FIELDS.items()}
        self.box = WizardBox(self._clicked, _BUTTONS, _WARNING_BUTTONS, labels, EXAMPLE)
        self._paint()
        self._stamp: list[int] = []
        _watch_cells(self._after_cell)

    def _after_cell(self, _: object) -> None:
        """A cell may have replaced the job. Once the wizard is at its end, that is the aim."""
        session = self._session
        before, self._stamp = self._stamp, session.choices.stamp(*session.names)
        if before != self._stamp and session.path.answers and session.path.step != guide.END:
            with suppress(Exception):  # the next click checks again, and shows what went wrong
                if session.has_job_changed != session.check_job():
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
                if _watcher == self._after_cell:
                    _watch_cells(None)
                return
            unsettled = short_of_time(session)
            front_end.run_on_main_thread(
                lambda: session.attempt(lambda: self._move(button, unsettled))
            )
            self._paint()
        except Exception as fault:  # raised from a click, it would be shown nowhere
            trouble = Card("The screen could not be drawn", describe_error(fault), proof="Go back.")
            self.box.show_below(html.finding(trouble))
        finally:
            self._deaf_until = monotonic() + DEAF_S

    def _move(self, button: str, unsettled: list[str]) -> None:
        session = self._session
        moves = {
            "keep": lambda: session.keep(self.box.variable.value),
            "yes": lambda: session.say_yes(self._advance),
            "longer": lambda: session.measure_longer(unsettled, self._advance),
            "follow": session.follow_job,
            "finish": session.skip_the_rest,
            "back": session.back,
            "skip": session.skip,
        }
        moves.get(button, self._advance)()
        while button == "all" and session.path.step != guide.END:
            self._advance()

    def _advance(self) -> None:
        session, box = self._session, self.box
        self._paint(is_running=True)
        if session.path.step == guide.PICK:
            session.pick(box.model.value, box.data.value)
        elif session.path.step == guide.TARGETS:
            typed = {name: field.value for name, field in box.targets.items()}
            session.path = session.path.aimed(read_targets(typed))
        else:
            session.run(self._show_progress)

    def _show_progress(self, done: float, label: str) -> None:
        self.box.show_below(render.progress(done, label))

    def _paint(self, *, is_running: bool = False) -> None:
        session, step = self._session, self._session.path.step
        view = screen(session)
        if step == guide.PICK and not is_running:
            self.box.list_choices(session.choices.models, session.choices.data)
        self.box.variable.value = self.box.variable.value or session.unused_name()
        label = "Working…" if is_running else _NEXT_LABELS.get(step, "Run this test")
        texts = render.warning(view), render.live(view), render.messages(view)
        self.box.show(*texts, self._controls(), label)
        self.box.show_below(render.progress(0, "Starting") if is_running else render.footer(view))
        if not is_running:
            self.box.save(render.saved(view, is_open=False), render.text(view))

    def _controls(self) -> set[str]:
        session, path = self._session, self._session.path
        is_over, can_test = path.step == guide.END, not session.has_job_changed
        question = path.asking.question if is_over and path.asking else None
        shown = {
            "pick": path.step == guide.PICK,
            "targets": path.step == guide.TARGETS and can_test,
            "keep": is_over and session.dataset is not None,
            "yes": can_test and question and question.functions,
            "next": can_test or is_over,
            "all": can_test and not is_over,
            "longer": can_test and short_of_time(session),
            "skip": can_test and path.answers and not is_over,
            "back": path.answers,
            "follow": not can_test,
            "finish": not (can_test or is_over),
        }
        return {name for name, is_shown in shown.items() if is_shown}
