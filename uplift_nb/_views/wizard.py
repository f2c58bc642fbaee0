"""The wizard's screens, live and as the record that stays in the notebook."""

from html import escape

from uplift_nb._views import html
from uplift_nb._views import text as plain
from uplift_nb._views.view import GREY, VERMILLION, Card, Page, Result, Screen

_CANCEL = "To cancel, interrupt the kernel. Your model is then put back."
# The clipboard's own interface needs HTTPS and a permission that a notebook's frame may lack.
_COPY = (
    "var t=document.createElement('textarea');t.value=this.dataset.code;this.after(t);t.select();"
    "document.execCommand('copy');t.remove();this.focus();this.textContent='Copied'"
)


def live(view: Screen) -> str:
    """The answer to the step before, and then the next question."""
    if view.ending:
        return html.root("".join(map(_whole, view.ending)))
    latest = "".join(map(_whole, view.history[-1:]))
    rule = '<hr style="border:0;border-top:1px solid rgba(128,128,128,.4);margin:10px 0">'
    question = html.card(view.question, GREY, badge=view.place)
    return html.root(f'{latest}{rule if latest else ""}<div aria-live="polite">{question}</div>')


def footer(view: Screen) -> str:
    return html.root(_steps(view)) if view.ending else ""


def messages(view: Screen) -> str:
    notes = "".join(f"<div>{html.prose(note)}</div>" for note in view.notes)
    trouble = html.card(view.trouble, VERMILLION, size_px=14) if view.trouble else ""
    return html.root(f'<div role="status">{notes}{trouble}</div>')


def progress(done: float, label: str) -> str:
    return html.progress(done, f"{label}. {_CANCEL}")


def copy_button(code: str) -> str:
    style = 'class="jupyter-button jupyter-widgets" style="margin:0;height:28px;min-width:110px"'
    return f'<button {style} data-code="{escape(code)}" onclick="{_COPY}">Copy the code</button>'


def saved(view: Screen, *, is_open: bool) -> str:
    """While the live screen shows the same, it is folded away."""
    if not (view.history or is_open):
        return "<div></div>"
    body = "".join(map(_whole, view.ending)) + messages(view)
    body += _steps(view) if view.ending else "".join(map(_whole, view.history))
    title = view.ending[0].headline.title if view.ending else "the results so far"
    return html.root(body if is_open else _folded(f"Saved with the notebook: {title}", body))


def text(view: Screen) -> str:
    steps = [plain.card(Card(p.headline.title, p.headline.summary)) for p in view.history]
    ending = [plain.result(p) if isinstance(p, Result) else plain.page(p) for p in view.ending]
    trouble = [plain.card(Card(view.trouble.title, view.trouble.summary))] if view.trouble else []
    return "\n\n".join([*map(plain.printable, view.notes), *steps, *ending, *trouble])


def _whole(part: Page | Result) -> str:
    return html.result(part) if isinstance(part, Result) else html.page(part)


def _steps(view: Screen) -> str:
    """Each step's answer in a line, which opens to show its chart."""
    lines = (
        _folded(f"**{p.headline.title}** {p.headline.summary}", _whole(p)) for p in view.history
    )
    return f'<div style="font-weight:bold;margin-top:10px">How it was found</div>{"".join(lines)}'


def _folded(summary: str, body: str) -> str:
    words = html.prose(summary).replace("**", "<b>", 1).replace("**", "</b>", 1)
    return f'<details><summary style="cursor:pointer">{words}</summary>{body}</details>'
