"""Pages for a notebook, from the macros in `templates/`, which escape all that they are given."""

import re
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any

from uplift_nb._core import units
from uplift_nb._core.edits import ChangedSource, split_lines
from uplift_nb._views import DOCUMENT_OPENING, svg, view
from uplift_nb._views.view import BarChart, Card, Page, Plot, Result

MAX_WIDTH_PX = 900


def page(shown: Page) -> str:
    return render("pages", "page", shown)


def document(shown: Page | Result, footer: Sequence[str]) -> str:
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
    return render("pages", "live", shown)


def caption(chart: Plot | BarChart) -> str:
    """A live chart's title and legend."""
    keys = (chart.legend(), chart.level_legend()) if isinstance(chart, Plot) else ((), ())
    return _render_cached("charts", "caption", chart.title, *keys)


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
        diff_lines=_diff_lines,
        split_prose=_split_prose,
        svg=svg,
        units=units,
        units_of_time=_in_units_of_time,
    )
    return environment


def _read_template(name: str) -> str:
    """Drops line breaks and indentation, which would show as gaps between inline elements."""
    source = (Path(__file__).with_name("templates") / name).read_text("utf-8")
    return re.sub(r"\n\s*", "", source)


def _in_units_of_time(seconds: float) -> tuple[float, str]:
    unit, scale = units.time_axis(seconds) if seconds >= 1 else ("ms", 1e-3)
    return seconds / scale, unit


def _diff_lines(source: ChangedSource) -> list[str]:
    """Without the two that name the file. A hunk's header becomes the number of its first line."""
    lines = (line.rstrip("\r\n") for line in split_lines(source.diff)[2:])
    return [re.sub(r"^@@ -(\d+).*", r"@ line \1", line) for line in lines]


def _split_prose(text: str) -> Iterator[tuple[str, str]]:
    """Into indented blocks, `code` and plain text, each with its kind."""
    for is_block, lines in groupby(text.split("\n"), lambda line: line.startswith("    ")):
        if is_block:
            yield "block", "\n".join(line[4:] for line in lines)
        else:
            for index, words in enumerate(re.split("`([^`]+)`", "\n".join(lines))):
                yield "code" if index % 2 else "text", words
