"""Draws a timeline. Its text takes the colour of whatever it stands in."""

from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from uplift_nb._core import units
from uplift_nb._views.svg import safe, ticks
from uplift_nb._views.view import SKY, VERMILLION, Lane, Timeline

TITLE = "Under the run"
WIDTH = 820
_LEFT, _RIGHT, _TOP = 178, 512, 24
_ROW, _GAP, _LOWEST_BAND = 17, 4, 2.5
_SHADES = 5
_LONGEST_LABEL = 25
_ON_ITS_OWN = (
    "<style>svg{color:#333}.back{fill:#fff}"
    "@media(prefers-color-scheme:dark){svg{color:#ddd}.back{fill:#111}}</style>"
    '<rect class="back" width="100%" height="100%"/>'
)


def drawing(view: Timeline, *, inline: bool) -> str:
    """One that is not `inline` is for an image, and brings its own background."""
    parts, top = [], float(_TOP)
    for lane in view.lanes:
        height = _ROW if lane.bands is None else max(_ROW, _LOWEST_BAND * len(lane.bands))
        parts += _lane(lane, top, height)
        top += height + _GAP
    length_s = view.end_s - view.start_s
    unit, scale = units.time_axis(length_s)
    for tick in ticks(0, length_s / scale, 6):
        x = _LEFT + (_RIGHT - _LEFT) * tick * scale / length_s
        parts.append(f'<path stroke="#888" stroke-opacity=".3" d="M{x:.1f} {_TOP}V{top:.0f}"/>')
        parts.append(_text(x, top + 11, f"{tick:g} {unit}", 'text-anchor="middle"'))
    parts.append(_text(4, 15, TITLE, 'font-weight="bold"'))
    if any(lane.warning for lane in view.lanes):
        parts.append(f'<path fill="{VERMILLION}" d="M{_LEFT} 8h14v5h-14z"/>')
        parts.append(_text(_LEFT + 19, 15, "throttled"))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {top + 16:.0f}" role="img" '
        f'aria-label="{TITLE}" font-family="sans-serif" font-size="12" fill="currentColor">'
        f"{'' if inline else _ON_ITS_OWN}{''.join(parts)}</svg>"
    )


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{safe(text)}</text>'


def _lane(lane: Lane, top: float, height: float) -> list[str]:
    label = lane.label
    label = label if len(label) <= _LONGEST_LABEL else label[: _LONGEST_LABEL - 1] + "…"
    baseline = top + height / 2 + 4
    parts = [
        _text(4, baseline, label),
        _text(_RIGHT + 8, baseline, lane.figure, 'font-size="11"'),
        *_ground(lane, top, height),
    ]
    stacked = np.cumsum([np.nan_to_num(series.values) for series in lane.series], axis=0)
    for series, level in reversed(list(zip(lane.series, stacked, strict=True))):
        heights = np.round(np.clip(level, 0, 1) * height * 2) / 2
        parts.append(_shape(_columns(heights, top + height), series.colour))
    if lane.bands is not None:
        shades, each = np.round(np.nan_to_num(lane.bands) * _SHADES), height / len(lane.bands)
        for shade in range(1, _SHADES + 1):
            rows = enumerate(shades == shade, 1)
            path = "".join(_columns(row * each, top + number * each) for number, row in rows)
            parts.append(_shape(path, SKY, shade / _SHADES))
    if lane.marks is not None and lane.warning:
        parts.append(_shape(_columns(np.where(lane.marks, 5.0, 0.0), top + 5), VERMILLION))
        style = f'fill="{VERMILLION}" font-size="11" font-weight="bold" text-anchor="end"'
        parts.append(_text(WIDTH - 2, baseline, lane.warning, style))
    return parts


def _ground(lane: Lane, top: float, height: float) -> list[str]:
    """Where there are no samples there is no ground, only a thin line."""
    gaps = np.zeros(1, bool) if lane.gaps is None else lane.gaps
    return [
        _shape(_columns(np.where(gaps, 0.0, height), top + height), "#888", 0.14),
        _shape(_columns(np.where(gaps, 1.0, 0.0), top + height / 2), "#888", 0.7),
    ]


def _columns(heights: NDArray[np.float64], bottom: float) -> str:
    """Equal neighbours are one block, which keeps the drawing small."""
    path, x, each = [], float(_LEFT), (_RIGHT - _LEFT) / len(heights)
    for height, same in groupby(heights.tolist()):
        end = x + each * len(list(same))
        if height:
            path.append(f"M{x:.0f} {bottom:.4g}v-{height:.3g}H{end:.0f}v{height:.3g}z")
        x = end
    return "".join(path)


def _shape(path: str, colour: str, opacity: float = 1) -> str:
    return f'<path fill="{colour}" fill-opacity="{opacity:g}" d="{path}"/>' if path else ""
