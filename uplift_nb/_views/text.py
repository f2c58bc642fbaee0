"""Pages for a terminal."""

import textwrap
from collections.abc import Sequence

from uplift_nb._core import units
from uplift_nb._views.view import Bar, Card, Goal, Measurements, Page, Result, Table, Timeline

WIDTH = 100


def printable(text: str) -> str:
    """Keeps a name in the user's code from acting as a terminal command."""
    if text.replace("\n", "").isprintable():
        return text
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def page(view: Page) -> str:
    blocks = [_elapsed(view.elapsed, is_simulated=view.is_simulated)] if view.elapsed else []
    blocks += [card(view.headline), *(printable(section.text()) for section in view.sections)]
    blocks += [table(view.trials)] if view.trials else []
    blocks += [*map(card, view.others), *_measurements(view.measurements)]
    return "\n\n".join(blocks)


def result(view: Result) -> str:
    notes = "\n".join(wrapped(note, "- ") for note in view.notes)
    blocks = [
        card(view.headline),
        (view.diff or view.code).rstrip(),
        _goals(view.goals),
        table(view.table),
        _changes(view.changes) if view.changes else "",
        notes,
    ]
    return printable("\n\n".join(filter(None, blocks)))


def card(view: Card) -> str:
    lines = [view.title, wrapped(view.summary, "  ")]
    lines += [wrapped(view.proof, "  ")] if view.proof else []
    lines += [wrapped(f"Fix: {view.fix}", "  ")] if view.fix else []
    lines += [wrapped(item, "  - ") for item in view.evidence]
    return printable("\n".join(lines))


def listing(title: str, items: Sequence[str]) -> str:
    """An item's later lines stand under its first."""
    lines = [title]
    for first, _, rest in (item.partition("\n") for item in items):
        lines += [wrapped(first, "- "), *([wrapped(rest, "  ")] if rest else [])]
    return printable("\n".join(lines))


def status(view: Page) -> str:
    """The provisional verdict in one line."""
    parts = ["uplift-nb", view.headline.title, _split(view.measurements)]
    return printable(" | ".join(filter(None, [*parts, *view.measurements.figures[:2]])))


def _elapsed(parts: Sequence[Bar], *, is_simulated: bool) -> str:
    each = (f"{part.label.lower()} {units.duration(part.value)}" for part in parts)
    total = units.duration(sum(part.value for part in parts))
    return wrapped(f"{'Simulated. ' * is_simulated}{total} in all: {', '.join(each)}", "")


def _split(view: Measurements) -> str:
    return ", ".join(f"{part.label} {units.percent(part.value)}" for part in view.split)


def _measurements(view: Measurements) -> list[str]:
    figures = [_split(view), "; ".join(view.figures)]
    blocks = [
        "\n".join(wrapped(line, "") for line in figures if line),
        _goals(view.goals),
        table(view.stages) if view.stages else "",
        _lanes(view.timeline) if view.timeline else "",
        "\n".join(wrapped(note, "") for note in view.notes),
    ]
    return [printable(block) for block in blocks if block]


def _changes(view: Table) -> str:
    """A pipeline is too long for a column."""
    items = [
        f"{name}: {old} to {new}"
        if len(old + new) < 60
        else f"{name}\nbefore: {old}\nafter:  {new}"
        for name, old, new in view.rows
    ]
    return listing(view.header[0], items)


def _goals(goals: Sequence[Goal]) -> str:
    return "\n".join(wrapped(f"Target {goal.status}: {goal.text}", "") for goal in goals)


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
