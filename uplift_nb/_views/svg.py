"""Static charts. An image cannot inherit the page's theme, so each brings its own background."""

import base64
import math
import textwrap
from html import escape

import numpy as np

from uplift_nb._core import units
from uplift_nb._views.text import printable
from uplift_nb._views.view import BarChart, IntervalChart, Plot

WIDTH, HEIGHT = 400, 190
WIDE = 640
_TOP, _RIGHT, _BOTTOM = 44, WIDTH - 18, HEIGHT - 36
_CHARACTER_PX = 7.0
_STYLE = (
    "text{font:12px sans-serif;fill:#333}.title{font-weight:bold}.back{fill:#fff}"
    ".grid{stroke:#888;stroke-opacity:.3}"
    "@media(prefers-color-scheme:dark){text{fill:#ddd}.back{fill:#111}}"
)


def chart(view: Plot | BarChart) -> str:
    if isinstance(view, Plot):
        body = _plot(view) if view.series else _note(view.note)
    else:
        body = _bars(view) if view.bars else _note(view.note)
    return _drawing(view.title, body, WIDTH, HEIGHT)


def intervals(view: IntervalChart) -> str:
    """On a logarithmic axis, where twice as fast is as far from 1 as half as fast."""
    labels = [textwrap.shorten(row.label, 40, placeholder="…") for row in view.intervals]
    left, right = 20 + 1.1 * _CHARACTER_PX * max(map(len, labels)), WIDE - 140
    bottom = 26 + 22 * len(labels)
    values = [1.0, *(row.value for row in view.intervals if row.value > 0)]
    # An interval from very few rounds would squeeze all the others, so it may be cut off.
    ends = [end for row in view.intervals for end in (row.low, row.high) if end > 0]
    low = max(min([*ends, *values, 0.9]), min(values) / 2) / 1.03
    high = min(max([*ends, *values, 1.1]), max(values) * 2) * 1.03

    def x_of(value: float) -> float:
        share = math.log(min(max(value, low), high) / low) / math.log(high / low)
        return left + (right - left) * share

    parts = [f'<path stroke="#888" stroke-width="1.5" d="M{x_of(1):.1f} 24V{bottom}"/>']
    for tick in _factor_ticks(low, high):
        x = x_of(tick)
        parts += [_grid(x, 24, x, bottom), _text(x, bottom + 14, f"{tick:g}x")]
    for index, (label, row) in enumerate(zip(labels, view.intervals, strict=True)):
        y = 37 + 22 * index
        figure = f"{units.speedup(row.value)} " if row.value > 0 and index else ""
        parts += [
            _text(left - 12, y + 4, label, "end"),
            _text(right + 12, y + 4, figure + row.remark, "start"),
        ]
        if row.low > 0:
            start = x_of(row.low)
            parts.append(_rect(start, y - 1.5, x_of(row.high) - start, 3, row.colour))
        if row.value > 0:
            parts.append(f'<circle cx="{x_of(row.value):.1f}" cy="{y}" r="5" fill="{row.colour}"/>')
    return _drawing(view.title, parts, WIDE, bottom + 20)


def _factor_ticks(low: float, high: float) -> list[float]:
    if high / low < 4:
        return [round(tick, 6) for tick in ticks(low, high, 6)]
    steps = (1, 2, 5) if high / low < 200 else (1,)
    return [t for power in range(-6, 7) for m in steps if low <= (t := m * 10.0**power) <= high]


def _drawing(title: str, body: list[str], width: int, height: int) -> str:
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}">'
        f'<style>{_STYLE}</style><rect class="back" width="100%" height="100%"/>'
        f'<text class="title" x="4" y="15">{safe(title)}</text>{"".join(body)}</svg>'
    )


def ticks(low: float, high: float, most: int = 5) -> list[float]:
    """Round values between the two."""
    if not high > low:
        return [low]
    power = 10 ** math.floor(math.log10((high - low) / most))
    step = next(m * power for m in (1, 2, 5, 10, 20) if (high - low) / (m * power) <= most)
    return [i * step for i in range(math.ceil(low / step), math.floor(high / step + 1e-9) + 1)]


def data_url(drawing: str) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(drawing.encode()).decode()}"


def safe(text: str) -> str:
    return escape(printable(text))


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{safe(text)}</text>'


def _rect(x: float, y: float, width: float, height: float, colour: str) -> str:
    size = f'width="{width:.2f}" height="{height:.2f}"'
    return f'<rect x="{x:.2f}" y="{y:.2f}" {size} fill="{colour}" shape-rendering="crispEdges"/>'


def _grid(x1: float, y1: float, x2: float, y2: float) -> str:
    return f'<path class="grid" d="M{x1:.1f} {y1:.1f}L{x2:.1f} {y2:.1f}"/>'


def _note(note: str) -> list[str]:
    lines = textwrap.wrap(note, 54)
    return [_text(4, 40 + 16 * row, line, "start") for row, line in enumerate(lines)]


def _plot(view: Plot) -> list[str]:
    left = 56
    margin = (view.x[1] - view.x[0] if len(view.x) > 1 else 1) / 2 if view.stacked else 0
    low, high = view.x[0] - margin, max(view.x[-1] + margin, view.x[0] + 1e-3)
    x_scale, y_scale = (_RIGHT - left) / (high - low), (_BOTTOM - _TOP) / view.y_max

    parts, key_x = [], 4.0
    for series in view.series:
        parts += [
            _rect(key_x, 23, 9, 9, series.colour),
            _text(key_x + 12, 32, series.label, "start"),
        ]
        key_x += 22 + _CHARACTER_PX * len(series.label)
    for tick in ticks(0, view.y_max, 4):
        y = _BOTTOM - tick * y_scale
        parts += [_grid(left, y, _RIGHT, y), _text(left - 5, y + 4, f"{tick:,g}", "end")]
    for tick in ticks(low, high):
        if tick == int(tick) or not view.stacked:
            parts.append(_text(left + (tick - low) * x_scale, _BOTTOM + 15, f"{tick:,.10g}"))
    parts.append(_text((left + _RIGHT) / 2, HEIGHT - 5, view.x_label))
    label = _text(-(_TOP + _BOTTOM) / 2, 13, view.y_label)
    parts.append(f'<g transform="rotate(-90)">{label}</g>')

    xs, base = left + (view.x - low) * x_scale, np.zeros(len(view.x))
    for series in view.series:
        heights = series.values * y_scale
        if view.stacked:
            width, base = 2 * margin * x_scale, base + np.nan_to_num(heights)
            parts += [
                _rect(x - width / 2, _BOTTOM - top, width, height, series.colour)
                for x, top, height in zip(xs, base, heights, strict=True)
                if height > 0.05
            ]
        else:
            parts.append(_line(xs.tolist(), (_BOTTOM - heights).tolist(), series.colour))
    for number, level in enumerate(view.levels):
        y = _BOTTOM - level.value * y_scale
        style = f'stroke="{level.colour}" stroke-width="2" stroke-dasharray="6 4"'
        parts += [
            f'<path {style} d="M{left} {y:.1f}H{_RIGHT}"/>',
            f'<path {style} d="M{_RIGHT - 110 * (number + 1)} 11h16"/>',
            _text(_RIGHT - 110 * (number + 1) + 20, 15, level.label, "start"),
        ]
    return parts


def _line(xs: list[float], ys: list[float], colour: str) -> str:
    """A missing value leaves a gap."""
    path, drawing = [], False
    for x, y in zip(xs, ys, strict=True):
        if not math.isnan(y):
            path.append(f"L{x:.1f} {y:.1f}" if drawing else f"M{x:.1f} {y:.1f}h.1")
        drawing = not math.isnan(y)
    style = 'fill="none" stroke-width="2" stroke-linecap="round" stroke-linejoin="round"'
    return f'<path d="{"".join(path)}" stroke="{colour}" {style}/>'


def _bars(view: BarChart) -> list[str]:
    left, top = 10 + _CHARACTER_PX * max(len(bar.label) for bar in view.bars), 26
    longest = max((bar.value for bar in view.bars if bar.value > 0), default=1.0)
    scale, pitch = (_RIGHT - 26 - left) / longest, min((_BOTTOM - top) / len(view.bars), 30)
    parts = [_text((left + _RIGHT) / 2, HEIGHT - 5, view.x_label)]
    for tick in ticks(0, longest, 3):
        x = left + tick * scale
        parts += [_grid(x, top, x, _BOTTOM), _text(x, _BOTTOM + 15, f"{tick:,g}")]
    for row, bar in enumerate(view.bars):
        y, width = top + row * pitch, bar.value * scale if bar.value > 0 else 0.0
        parts += [
            _text(left - 6, y + pitch / 2 + 4, bar.label, "end"),
            _rect(left, y + pitch * 0.15, width, pitch * 0.7, bar.colour),
            _text(left + width + 4, y + pitch / 2 + 4, units.number(round(bar.value, 2)), "start"),
        ]
    return parts
