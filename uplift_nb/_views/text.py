"""Pages for a terminal."""

import textwrap
from collections.abc import Sequence
from dataclasses import replace

from uplift_nb._core import units
from uplift_nb._core.edits import Fix
from uplift_nb._views.view import Bar, Card, Goal, Page, Result, StageRow, Table, Timeline

WIDTH = 100


def printable(text: str) -> str:
    """Keeps a name in the user's code from acting as a terminal command."""
    if text.replace("\n", "").isprintable():
        return text
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def page(view: Page) -> str:
    """In the order of the notebook's verdict. What is folded there follows the first block."""
    head, measured = view.headline, view.measurements
    figures = measured.figures and f"{measured.subject}: {'; '.join(measured.figures)}"
    blocks = [
        card(replace(head, evidence=()), _elapsed(view.elapsed), *_goals(measured.goals)),
        *(section.text() for section in view.sections),
        *map(result, view.results),
        listing("Evidence", head.evidence) if head.evidence else "",
        *map(card, view.others),
        table(view.trials) if view.trials else "",
        _lines(figures or "", (view.split and f"One step: {_shares(view.split)}") or ""),
        _lanes(measured.timeline) if measured.timeline else "",
        _stages(measured.subject, measured.stages) if measured.stages else "",
        _lines(*measured.notes),
    ]
    return printable("\n\n".join(filter(None, blocks)))


def result(view: Result) -> str:
    remarks = (interval.remark for interval in view.chart.intervals)
    rows = tuple((*row, remark) for row, remark in zip(view.table.rows, remarks, strict=True))
    blocks = [
        card(view.headline),
        fix(view.fix),
        _lines(*_goals(view.goals)),
        table(Table((*view.table.header, "Speed"), rows)),
        _changes(view.changes) if view.changes else "",
        "\n".join(wrapped(note, "- ") for note in view.notes),
    ]
    return printable("\n\n".join(filter(None, blocks)))


def fix(view: Fix) -> str:
    blocks = [
        (view.diff or "").replace("\r", "").expandtabs(4).rstrip("\n"),
        listing("Change by hand", view.steps) if view.steps else "",
        view.code.rstrip(),
        _lines(*view.notes),
    ]
    return printable("\n\n".join(filter(None, blocks)))


def card(view: Card, *after_summary: str) -> str:
    paragraphs = [
        view.summary,
        *after_summary,
        f"    {view.line.place}: {view.line.code}" if view.line else "",
        view.fix and f"Fix: {view.fix}",
        view.proof,
        view.action and f"Next: {view.action}",
    ]
    lines = [f"{view.title} [{view.badge}]" if view.badge else view.title]
    lines += [wrapped(paragraph, "  ") for paragraph in paragraphs if paragraph]
    return printable("\n".join([*lines, *(wrapped(item, "  - ") for item in view.evidence)]))


def listing(title: str, items: Sequence[str]) -> str:
    """An item's later lines stand under its first."""
    lines = [title]
    for first, _, rest in (item.partition("\n") for item in items):
        lines += [wrapped(first, "- "), *([wrapped(rest, "  ")] if rest else [])]
    return printable("\n".join(lines))


def status(view: Page) -> str:
    """The provisional verdict in one line."""
    parts = ["uplift-nb", view.headline.title, _shares(view.elapsed)]
    return printable(" | ".join(filter(None, parts)))


def _lines(*lines: str) -> str:
    return "\n".join(wrapped(line, "") for line in lines if line)


def _elapsed(parts: Sequence[Bar]) -> str:
    each = ", ".join(f"{part.label.lower()} {units.duration(part.value)}" for part in parts)
    return each and f"{units.duration(sum(part.value for part in parts))} in all: {each}"


def _shares(parts: Sequence[Bar]) -> str:
    total = sum(part.value for part in parts)
    return ", ".join(f"{part.label} {units.percent(part.value / total)}" for part in parts)


def _stages(subject: str, rows: Sequence[StageRow]) -> str:
    cells = tuple((row.label, row.code, row.figures) for row in rows)
    return table(Table((f"{subject} input stage", "Code", "Own time"), cells))


def _changes(view: Table) -> str:
    """A pipeline is too long for a column."""
    items = [
        f"{name}: {old} to {new}"
        if len(old + new) < 60
        else f"{name}\nbefore: {old}\nafter:  {new}"
        for name, old, new in view.rows
    ]
    return listing(view.header[0], items)


def _goals(goals: Sequence[Goal]) -> list[str]:
    return [f"Target {goal.status}: {goal.text}" for goal in goals]


def _lanes(view: Timeline) -> str:
    """Without the first, which is the steps themselves."""
    rows = tuple((lane.label, lane.figure, lane.warning) for lane in view.lanes[1:])
    return table(Table(("Device", "After warm-up", ""), rows))


def wrapped(text: str, lead: str) -> str:
    indent = " " * len(lead)
    return "\n".join(
        indent + line
        if line.startswith("    ")
        else textwrap.fill(
            line,
            WIDTH,
            initial_indent=lead,
            subsequent_indent=indent,
            break_long_words=False,
            break_on_hyphens=False,
        )
        for line in text.split("\n")
    )


def table(view: Table) -> str:
    rows = [view.header, *view.rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
