"""Pages for a notebook.

Styles are inline and plain, since an untrusted notebook keeps no others. Text inherits its colour
and greys are translucent, so that any theme suits them.
"""

import base64
import re
from html import escape
from itertools import groupby

from uplift_nb._core import units
from uplift_nb._views import DOCUMENT_OPENING, lanes, svg
from uplift_nb._views.view import (
    BLUE,
    GREEN,
    GREY,
    VERMILLION,
    Bar,
    BarChart,
    Card,
    Goal,
    Measurements,
    Page,
    Plot,
    Result,
    Table,
)

MAX_WIDTH_PX = 900

_TONES = {"problem": VERMILLION, "healthy": GREEN, "unknown": GREY, "gain": BLUE}
_GOALS = {"met": (GREEN, "&#10004;"), "missed": (VERMILLION, "&#10008;"), "unknown": (GREY, "?")}
SHADE = "background-color:rgba(128,128,128,0.14)"
_CODE = f"{SHADE};color:inherit;font-size:0.95em"
SMALL = "font-size:12px;line-height:1.5"


def page(view: Page) -> str:
    measured = view.measurements
    parts = [
        card(view.headline, _TONES[view.tone]),
        *(section.html() for section in view.sections),
        figures(measured),
        f"<div>{''.join(map(_half_wide, measured.charts))}</div>",
        *(card(other, GREY, size_px=14) for other in view.others),
        image(lanes.drawing(measured.timeline, inline=False), lanes.TITLE, "width:100%")
        if measured.timeline
        else "",
        details(measured),
    ]
    return root("".join(parts))


def document(view: Page, footer: str) -> str:
    """A file that opens by itself. Its policy lets it load nothing and run nothing."""
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
    style = (
        "body{font-family:system-ui,sans-serif;margin:24px auto;padding:0 16px;max-width:900px;"
        "color:#222;background:#fff}@media(prefers-color-scheme:dark){body{color:#ddd;"
        "background:#111}}"
    )
    return (
        f'{DOCUMENT_OPENING}<meta http-equiv="Content-Security-Policy" content="{policy}">'
        '<meta name="viewport" content="width=device-width,initial-scale=1">'
        f"<title>{escape(view.headline.title)} - uplift_nb</title><style>{style}</style></head>"
        f'<body>{page(view)}<p style="{SMALL}">{escape(footer)}</p></body></html>\n'
    )


def result(view: Result) -> str:
    notes = "".join(f"<li>{prose(note)}</li>" for note in view.notes)
    parts = [
        card(view.headline, _TONES[view.tone]),
        _block(view.code.rstrip()) if view.code else "",
        _goals(view.goals),
        image(svg.intervals(view.chart), view.chart.title, f"width:100%;max-width:{svg.WIDE}px"),
        table(view.table),
        table(view.changes) if view.changes else "",
        f'<ul style="margin:4px 0;padding-left:18px;{SMALL}">{notes}</ul>',
    ]
    return root("".join(parts))


def progress(done: float, label: str) -> str:
    bar = f'<div style="height:8px;width:{done:.0%};background-color:{BLUE}"></div>'
    return root(f'<div style="{SHADE}">{bar}</div><div style="{SMALL}">{escape(label)}</div>')


def finding(view: Card) -> str:
    return root(card(view, GREY))


def headline(view: Page) -> str:
    """For the live panel. Its height is steady, so that the charts below it do not jump."""
    head = Card(view.headline.title, view.headline.summary)
    body = card(head, _TONES[view.tone], min_height_px=66, badge="live, provisional")
    return root(body + figures(view.measurements))


def card(
    view: Card, colour: str, *, size_px: int = 17, min_height_px: int = 0, badge: str = ""
) -> str:
    parts = [
        f'<span style="float:right;{SMALL}">{escape(badge)}</span>' if badge else "",
        f'<div style="font-size:{size_px}px;font-weight:bold">{prose(view.title)}</div>',
        f"<div>{prose(view.summary)}</div>",
    ]
    if view.proof:
        parts.append(f'<div style="margin-top:6px">{prose(view.proof)}</div>')
    if view.fix:
        parts.append(f'<div style="margin-top:6px"><b>Fix:</b> {prose(view.fix)}</div>')
    if view.evidence:
        items = "".join(f"<li>{prose(item)}</li>" for item in view.evidence)
        parts.append(f'<ul style="margin:4px 0 0 0;padding-left:18px;{SMALL}">{items}</ul>')
    style = f"border-left:5px solid {colour};padding:2px 0 2px 10px;margin:6px 0"
    return f'<div style="{style};min-height:{min_height_px}px">{"".join(parts)}</div>'


def figures(view: Measurements) -> str:
    line = " &middot; ".join(escape(figure).replace(" ", "&nbsp;") for figure in view.figures)
    line = f'<div style="{SMALL};margin-bottom:4px">{line}</div>'
    return _split(view.split) + line + _goals(view.goals)


def details(view: Measurements) -> str:
    notes = "".join(f"<div>{prose(note)}</div>" for note in view.notes)
    stages = table(view.stages) if view.stages else ""
    return f'<div class="tex2jax_ignore mathjax_ignore" style="{SMALL}">{stages}{notes}</div>'


def timeline(view: Measurements) -> str:
    """For the live panel, where an image would flicker, and would not follow the theme."""
    drawing = lanes.drawing(view.timeline, inline=True) if view.timeline else ""
    return f'<div class="tex2jax_ignore mathjax_ignore" style="line-height:0">{drawing}</div>'


def caption(chart: Plot | BarChart) -> str:
    """A live chart's title and legend."""
    series = chart.series if isinstance(chart, Plot) else ()
    keys = "".join(f" &nbsp;{key(line.colour, line.label)}" for line in series)
    for level in chart.levels if isinstance(chart, Plot) else ():
        keys += f" &nbsp;{key(level.colour, level.label, '<b>- -</b>')}"
    note = f"<div>{escape(chart.note)}</div>" if chart.note else ""
    return f'<div style="{SMALL}"><b>{escape(chart.title)}</b>{keys}{note}</div>'


def root(body: str) -> str:
    # The further classes keep a pair of dollar signs from being typeset as mathematics.
    style = f"max-width:{MAX_WIDTH_PX}px;font-size:14px;line-height:1.45"
    return f'<div class="uplift-nb tex2jax_ignore mathjax_ignore" style="{style}">{body}</div>'


def prose(text: str) -> str:
    blocks = []
    for is_code, lines in groupby(text.split("\n"), lambda line: line.startswith("    ")):
        if is_code:
            blocks.append(_block("\n".join(line[4:] for line in lines)))
        else:
            inline = rf'<code style="{_CODE};padding:0 3px">\1</code>'
            blocks.append(re.sub("`([^`]+)`", inline, "<br>".join(map(escape, lines))))
    return "".join(blocks)


def _block(code: str) -> str:
    style = f"{_CODE};margin:4px 0;padding:4px 8px;white-space:pre-wrap"
    return f'<pre style="{style}">{escape(code)}</pre>'


def _goals(goals: tuple[Goal, ...]) -> str:
    rows = []
    for goal in goals:
        colour, sign = _GOALS[goal.status]
        mark = f'<span style="color:{colour}">{sign}</span> <b>Target {goal.status}:</b>'
        rows.append(f"<div>{mark} {escape(goal.text)}</div>")
    return f'<div style="{SMALL};margin-bottom:4px">{"".join(rows)}</div>' if rows else ""


def key(colour: str, label: str, symbol: str = "&#9632;") -> str:
    swatch = f'<span style="color:{colour}">{symbol}</span>'
    return f'<span style="white-space:nowrap">{swatch} {escape(label)}</span>'


def _split(parts: tuple[Bar, ...]) -> str:
    if not parts:
        return ""
    blocks = "".join(
        f'<div style="float:left;height:16px;width:{int(part.value * 1000) / 10}%;'
        f'background-color:{part.colour}"></div>'
        for part in parts
    )
    keys = " &nbsp; ".join(key(p.colour, f"{p.label} {units.percent(p.value)}") for p in parts)
    return (
        f'<div style="height:16px;margin-top:8px;overflow:hidden;{SHADE}">{blocks}</div>'
        f"<div><b>Where a step goes:</b> &nbsp; {keys}</div>"
    )


def _half_wide(chart: Plot | BarChart) -> str:
    return image(svg.chart(chart), chart.title, "width:49%;margin:2px 1% 2px 0;vertical-align:top")


def image(drawing: str, title: str, style: str) -> str:
    source = f"data:image/svg+xml;base64,{base64.b64encode(drawing.encode()).decode()}"
    return f'<img alt="{escape(title)}" style="{style}" src="{source}">'


def table(view: Table) -> str:
    def row(cells: tuple[str, ...], tag: str) -> str:
        style = (
            "text-align:left;padding:1px 12px 1px 0;border-bottom:1px solid rgba(128,128,128,.3)"
        )
        line = "".join(f'<{tag} style="{style}">{escape(cell)}</{tag}>' for cell in cells)
        return f'<tr style="background-color:transparent">{line}</tr>'

    rows = row(view.header, "th") + "".join(row(cells, "td") for cells in view.rows)
    style = "border-collapse:collapse;margin:6px 0;font-size:12px;table-layout:auto"
    return f'<table style="{style}">{rows}</table>'
