"""A verdict in a live notebook, with buttons for its experiment and for the wizard."""

from collections.abc import Callable
from time import monotonic
from typing import Any

from uplift_nb._api import experimenting, front_end, process, public
from uplift_nb._core import findings
from uplift_nb._experiments.errors import describe_error
from uplift_nb._frontends.notebook.outputs import BLANK, Bundle, Output, bundle
from uplift_nb._views import html, text
from uplift_nb._views.report import Report
from uplift_nb._views.view import Card

BUDGET_S = 60
# The wizard begins with this experiment, which needs the least of a job.
FIRST_TEST = "synthetic-input"
# The second click of a double click arrives just after the work that the first began.
DEAF_S = 0.4

_CANCEL = "To cancel, interrupt the kernel."
_CANCELLED = Card("Cancelled", "Your model is as it was.")
_REPLACED = Card("This is no longer the latest run", "Train again, for a verdict with new buttons.")

# Experiments are on the latest run, so only one verdict has buttons.
_offered: "_Actions | None" = None


def show(
    runs: process.Runs, report: Report, head: Output | None = None, foot: Output | None = None
) -> None:
    """The report on those runs: in these outputs, or else in new ones."""
    global _offered
    withdraw_buttons()
    if head:
        head.update(bundle(report._page()))
    else:
        head = Output(bundle(report._page()))
        head.display()
    if front_end.can_click() and not front_end.drops_updates() and _can_act_on(runs, report):
        if foot is None:
            foot = Output(BLANK)
            foot.display()
        _offered = _Actions(runs, report, head, foot)


def withdraw_buttons() -> None:
    global _offered
    actions, _offered = _offered, None
    if actions:
        actions.withdraw()


def _is_latest(runs: process.Runs) -> bool:
    job = process.session.last_job
    return job is not None and job.log is runs.logs[-1]


def _can_act_on(runs: process.Runs, report: Report) -> bool:
    """Of several runs in a cell, the verdict may be about one that cannot be repeated."""
    is_of_last = report._shown and report._shown.source == runs.logs[-1].source
    return bool(report._problem and is_of_last and _is_latest(runs) and _can_run(FIRST_TEST))


def _can_run(experiment: str | None) -> bool:
    """Without any argument from the user."""
    return experiment is not None and findings.arguments_for(experiment) == ""


class _Actions:
    def __init__(self, runs: process.Runs, report: Report, head: Output, foot: Output) -> None:
        from uplift_nb._frontends.widgets.actions import ActionBox
        from uplift_nb._frontends.widgets.showing import view_of

        self._runs, self._targets, self._head, self._foot = runs, report._targets, head, foot
        self._result: Bundle = BLANK
        self._deaf_until = 0.0
        self._has_wizard = False
        actions: dict[str, Callable[[], None]] = {}
        name = problem.experiment if (problem := report._problem) and not problem.outcome else None
        if name and _can_run(name):
            actions["Run the experiment"] = lambda: self._clicked(lambda: self._experiment(name))
        actions["Start the wizard"] = lambda: self._clicked(self._start_wizard)
        self._box = ActionBox(actions)
        foot.update({**view_of(self._box.widget), **BLANK})

    def withdraw(self) -> None:
        """An experiment's result stays, as plain HTML. So does the wizard, until it is done."""
        if not self._has_wizard:
            self._foot.update(self._result)
            self._box.close()

    def _clicked(self, action: Callable[[], None]) -> None:
        if monotonic() < self._deaf_until or self._has_wizard:
            return
        self._deaf_until = float("inf")
        try:
            if _is_latest(self._runs):
                front_end.run_on_main_thread(action)
            else:
                self._box.show(html.finding(_REPLACED))
        except KeyboardInterrupt:
            self._box.show(html.finding(_CANCELLED))
        except Exception as error:  # raised from a click, it would be shown nowhere
            self._box.show(html.finding(Card("That did not work", describe_error(error))))
        finally:
            self._deaf_until = monotonic() + DEAF_S

    def _experiment(self, name: str) -> None:
        def show_progress(done: float, label: str) -> None:
            self._box.show(html.progress(done, f"{label}. {_CANCEL}"), is_busy=True)

        show_progress(0, "Starting")
        result = experimenting.experiment(name, None, None, None, BUDGET_S, show_progress)._result()
        self._result = {"text/html": html.result(result), "text/plain": text.result(result)}
        self._box.show(self._result["text/html"])
        report = public.diagnose(self._runs.recording(), targets=self._targets)
        self._head.update(bundle(report._page()))

    def _start_wizard(self) -> None:
        from uplift_nb._frontends.wizard.start import start_on_last_run

        verdict, wizard = self._head.content, start_on_last_run(front_end.shell().user_ns)

        def keep(record: dict[str, Any]) -> None:
            self._head.update(
                {kind: f"{verdict[kind]}\n{record.get(kind, '')}" for kind in verdict}
            )

        self._has_wizard = True
        self._box.give_way_to(wizard)
        wizard.show_in(self._foot.update, keep)
