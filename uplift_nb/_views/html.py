"""Pages for a notebook, from the macros in `templates/`, which escape all that they are given."""

import re
from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any

from uplift_nb._core import units
from uplift_nb._views import DOCUMENT_OPENING, lanes, svg, view
from uplift_nb._views.view import BarChart, Card, Measurements, Page, Plot, Result

MAX_WIDTH_PX = 900


def page(shown: Page) -> str:
    return render("pages", "page", shown)


def document(shown: Page, footer: str) -> str:
    """A file that opens by itself."""
    return f"{DOCUMENT_OPENING}{render('pages', 'document', shown, footer)}\n"


def result(shown: Result) -> str:
    return render("pages", "result", shown)


def finding(card: Card) -> str:
    return render("pages", "finding", card)


def progress(done: float, label: str) -> str:
    return render("parts", "progress", done, label)


def headline(shown: Page) -> str:
    """The top of the live panel."""
    head = Card(shown.headline.title, shown.headline.summary)
    return render("parts", "live_headline", head, shown.tone, shown.measurements)


def timeline(measured: Measurements) -> str:
    return render("parts", "live_timeline", measured.timeline)


def details(measured: Measurements) -> str:
    return render("parts", "details", measured)


def caption(chart: Plot | BarChart) -> str:
    """A live chart's title and legend."""
    series, levels = (chart.series, chart.levels) if isinstance(chart, Plot) else ((), ())
    keys = (tuple((item.colour, item.label) for item in items) for items in (series, levels))
    return _render_cached("parts", "live_caption", chart.title, *keys, chart.note)


def render(template: str, macro: str, /, *arguments: Any, **keywords: Any) -> str:
    """A template is compiled on its first use, and kept."""
    macros = _environment().get_template(f"{template}.html").module
    return str(getattr(macros, macro)(*arguments, **keywords))


_render_cached = lru_cache(32)(render)  # for what rarely changes from frame to frame


@cache
def _environment() -> Any:
    import jinja2  # slow to import, and a script that prints its verdict needs no HTML

    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_read_template),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    colours = ("BLUE", "GREEN", "GREY", "ORANGE", "VERMILLION")
    environment.globals.update(
        {name: getattr(view, name) for name in colours},
        MAX_WIDTH_PX=MAX_WIDTH_PX,
        NBSP="\N{NO-BREAK SPACE}",
        lanes=lanes,
        split_prose=_split_prose,
        svg=svg,
        units=units,
    )
    return environment


def _read_template(name: str) -> str:
    """Drops line breaks and indentation, which would show as gaps between inline elements."""
    source = (Path(__file__).with_name("templates") / name).read_text("utf-8")
    return re.sub(r"\n\s*", "", source)


def _split_prose(text: str) -> Iterator[tuple[str, str]]:
    """Into indented blocks, `code` and plain text, each with its kind."""
    for is_block, lines in groupby(text.split("\n"), lambda line: line.startswith("    ")):
        if is_block:
            yield "block", "\n".join(line[4:] for line in lines)
        else:
            for index, words in enumerate(re.split("`([^`]+)`", "\n".join(lines))):
                yield "code" if index % 2 else "text", words
