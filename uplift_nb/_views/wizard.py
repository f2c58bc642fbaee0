"""The wizard's screens, live and as the record that stays in the notebook."""

from uplift_nb._views import html
from uplift_nb._views import text as plain
from uplift_nb._views.view import Card, Result, Screen

_CANCEL = "To cancel, interrupt the kernel. Your model is then put back."


def live(view: Screen) -> str:
    return html.render("wizard", "live", view)


def footer(view: Screen) -> str:
    return html.render("wizard", "footer", view)


def messages(view: Screen) -> str:
    return html.render("wizard", "messages", view)


def progress(done: float, label: str) -> str:
    return html.progress(done, f"{label}. {_CANCEL}")


def copy_button(code: str) -> str:
    return html.render("wizard", "copy_button", code)


def saved(view: Screen, *, is_open: bool) -> str:
    return html.render("wizard", "saved", view, is_open)


def text(view: Screen) -> str:
    steps = [plain.card(Card(p.headline.title, p.headline.summary)) for p in view.history]
    ending = [plain.result(p) if isinstance(p, Result) else plain.page(p) for p in view.ending]
    trouble = [plain.card(Card(view.trouble.title, view.trouble.summary))] if view.trouble else []
    return "\n\n".join([*map(plain.printable, view.notes), *steps, *ending, *trouble])
