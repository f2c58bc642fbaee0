"""Draws the inside of a step: its layers, its timeline and its ops."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from uplift_nb._core import units
from uplift_nb._views import html, text
from uplift_nb._views.view import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PINK,
    SKY,
    VERMILLION,
    Card,
    Lane,
    Series,
    Table,
    Timeline,
)

_COLOURS = {"forward": SKY, "backward": BLUE, "optimizer": GREEN, "input wait": ORANGE}
_COLOURS |= {"ops": BLUE, "ops on the CPU": VERMILLION, "copies": GREY, "host gaps": PINK}
_COLOURS |= {"fused": GREY}


@dataclass(frozen=True)
class Row:
    name: str
    kind: str
    seconds: Mapping[str, float]  # by phase
    total_s: float
    share: float
    ops: float

    def bar_parts(self) -> dict[str, float]:
        """Seconds by phase. What no phase accounts for was fused with other ops."""
        parts = {phase: seconds for phase, seconds in self.seconds.items() if seconds > 0}
        return parts | {"fused": max(self.total_s - sum(parts.values()), 0.0)}

    def figures(self) -> str:
        ops = units.number(self.ops)
        ops += " op" if ops == "1" else " ops"
        return f"{units.seconds(self.total_s)} ({units.percent(self.share)}) · {ops}"


@dataclass(frozen=True)
class Strip:
    length_s: float
    lanes: Mapping[str, NDArray[np.float64]]  # how full each equal stretch of time is


@dataclass(frozen=True)
class Inside:
    """A `Section`."""

    caption: str
    split: Mapping[str, float]
    layers: tuple[Row, ...]
    strip: Strip
    tables: Mapping[str, Table]
    notes: tuple[str, ...]
    advice: tuple[Card, ...] = ()

    def html(self) -> str:
        lanes = tuple(
            Lane(name, "", (Series("", _COLOURS[name], fills),))
            for name, fills in self.strip.lanes.items()
        )
        timeline = Timeline(0, self.strip.length_s, lanes)
        return html.render("inside", "section", self, timeline, _COLOURS)

    def text(self) -> str:
        blocks = [*map(text.card, self.advice), text.wrapped(self.timeline_caption(), "")]
        blocks += [text.table(self.layer_table())] if self.layers else []
        blocks += [f"{title}\n{text.table(table)}" for title, table in self.tables.items()]
        blocks.append("\n".join(text.wrapped(note, "") for note in self.notes))
        return "\n\n".join(filter(None, blocks))

    def timeline_caption(self) -> str:
        shares = (f"{name} {units.percent(share)}" for name, share in self.split.items())
        return f"{self.caption}: {', '.join(shares)}"

    def layer_table(self) -> Table:
        phases = [phase.capitalize() for phase in self.layers[0].seconds]
        rows = tuple(
            (
                row.name,
                row.kind,
                units.percent(row.share),
                units.seconds(row.total_s),
                *(units.seconds(seconds) if seconds else "" for seconds in row.seconds.values()),
                units.number(row.ops),
            )
            for row in self.layers
        )
        return Table(("Layer", "Type", "Share", "Time", *phases, "Ops"), rows)
