"""Numbers as people read them. A missing value is never shown as zero."""

import math
from collections.abc import Iterable

MISSING = "n/a"


def _figure(value: float, digits: int = 2) -> str:
    return f"{value:,.0f}" if abs(value) >= 9.95 else f"{value:.{digits}g}"


def seconds(value: float) -> str:
    if math.isnan(value):
        return MISSING
    if value >= 0.9995:
        return f"{value:,.1f} s"
    if value >= 1e-4:
        return f"{_figure(value * 1e3)} ms"
    return f"{_figure(round(value * 1e6, 1))} µs"


def duration(value: float) -> str:
    """For a time that may be days long."""
    for unit, scale in (("days", 86400), ("h", 3600), ("min", 60)):
        if value >= 2 * scale:
            return f"{value / scale:,.1f} {unit}"
    return seconds(value)


def time_axis(length_s: float) -> tuple[str, int]:
    """The unit for an axis of this length, and its seconds."""
    return next((u for u in (("h", 3600), ("min", 60)) if length_s >= 3 * u[1]), ("s", 1))


def percent(fraction: float) -> str:
    return MISSING if math.isnan(fraction) else f"{fraction:.0%}"


def size(byte_count: float, digits: int = 2) -> str:
    if math.isnan(byte_count):
        return MISSING
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if byte_count >= scale:
            return f"{_figure(byte_count / scale, digits)} {unit}"
    return f"{byte_count:.0f} B"


def rate(bytes_per_s: float) -> str:
    return MISSING if math.isnan(bytes_per_s) else f"{size(bytes_per_s)}/s"


def cores(amount: float) -> str:
    text = number(round(amount, 2))
    return MISSING if math.isnan(amount) else f"{text} core" + ("" if text == "1" else "s")


def number(value: float) -> str:
    return MISSING if math.isnan(value) else _figure(value)


def factor(value: float) -> str:
    return f"{value:,.0f}x" if value >= 9.95 else f"{value:.1f}x"


def speedup(value: float) -> str:
    """A measured factor, which near 1 needs a digit more than an estimated one."""
    if math.isnan(value):
        return MISSING
    return f"{value:.2f}x" if value < 2 else factor(value)


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}" + ("" if amount == 1 else "s")


def listed(names: Iterable[str], most: int = 3) -> str:
    words = list(names)
    if len(words) > most:
        words[most:] = [f"{len(words) - most} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
