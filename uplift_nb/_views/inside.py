"""Draws the inside of a step: its layers, its timeline and its ops."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from uplift_nb._core import units
from uplift_nb._views import html, text
from uplift_nb._views.svg import safe, ticks
from uplift_nb._views.view import BLUE, GREEN, GREY, ORANGE, PINK, SKY, VERMILLION, Card, Table

_COLOURS = {"forward": SKY, "backward": BLUE, "optimizer": GREEN, "input wait": ORANGE}
_COLOURS |= {"ops": BLUE, "ops on the CPU": VERMILLION, "copies": GREY, "host gaps": PINK}
_COLOURS |= {"fused": GREY}
_WIDTH, _LEFT, _RIGHT, _TOP, _ROW, _GAP = 820, 110, 800, 18, 13, 3
_THEME = (
    "<style>text{font:12px sans-serif;fill:#333}.back{fill:#fff}"
    "@media(prefers-color-scheme:dark){text{fill:#ddd}.back{fill:#111}}</style>"
    '<rect class="back" width="100%" height="100%"/>'
)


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


@dataclass(frozen=True)
class Strip:
    edges_s: tuple[float, ...]  # of the steps, from 0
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
        return html.render("inside", "section", self, _drawing(self.strip), _COLOURS)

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


def _drawing(strip: Strip) -> str:
    length_s, bottom = strip.edges_s[-1], _TOP + len(strip.lanes) * (_ROW + _GAP)
    parts = []

    def x_of(seconds: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * seconds / length_s

    for number, (name, fills) in enumerate(strip.lanes.items()):
        base = _TOP + number * (_ROW + _GAP) + _ROW
        parts += [
            f'<text x="4" y="{base - 2}">{safe(name)}</text>',
            f'<path fill="#888" fill-opacity=".14" d="M{_LEFT} {base}v-{_ROW}H{_RIGHT}V{base}z"/>',
            f'<path fill="{_COLOURS[name]}" d="{_columns(fills, base)}"/>',
        ]
    for start, end in zip(strip.edges_s, strip.edges_s[1:], strict=False):
        if x_of(end) - x_of(start) > 50:
            parts.append(_centred(x_of((start + end) / 2), 12, units.seconds(end - start)))
    parts += [f'<path stroke="#888" d="M{x_of(edge):.1f} 2V{bottom}"/>' for edge in strip.edges_s]
    unit, scale = ("s", 1.0) if length_s >= 3 else ("ms", 1e-3)
    for tick in ticks(0, length_s / scale, 8):
        parts.append(_centred(min(x_of(tick * scale), _RIGHT - 8), bottom + 13, f"{tick:g} {unit}"))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {bottom + 18}">'
        f"{_THEME}{''.join(parts)}</svg>"
    )


def _centred(x: float, y: float, words: str) -> str:
    return f'<text x="{x:.1f}" y="{y}" text-anchor="middle">{safe(words)}</text>'


def _columns(fills: NDArray[np.float64], base: float) -> str:
    """Equal neighbours are one block, which keeps the drawing small."""
    path, x, each = [], float(_LEFT), (_RIGHT - _LEFT) / len(fills)
    for height, same in groupby(np.ceil(np.clip(fills, 0, 1) * _ROW - 0.1).tolist()):
        end = x + each * len(list(same))
        if height:
            path.append(f"M{x:.0f} {base}v-{height:.0f}H{end:.0f}V{base}z")
        x = end
    return "".join(path)
