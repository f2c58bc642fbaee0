"""Reads the targets as people type them."""

import re
from collections.abc import Mapping
from math import inf

from uplift_nb._core.errors import UpliftError
from uplift_nb._core.targets import Targets

# For each target that can be set: its label, and the scale of each unit that may follow a number.
TARGET_FIELDS = {
    "speedup": ("Times as fast, at least", {"": 1.0, "x": 1.0, "times": 1.0}),
    "examples_per_s": ("Examples a second, at least", {"": 1.0, "k": 1e3, "/s": 1.0}),
    "p95_s": ("95% of steps within, in ms", {"": 1e-3, "ms": 1e-3, "s": 1.0}),
}
_NUMBER_AND_UNIT = re.compile(r"(.*[\d.])\s*([a-z/]*)")
_IN_THOUSANDS = re.compile(r"[1-9]\d{0,2}([,_'\s]\d{3})+(\.\d+)?")


def read_targets(typed: Mapping[str, str]) -> Targets | None:
    values = {name: _read(name, words) for name, words in typed.items() if words.strip()}
    return Targets(**values) if values else None


def _read(name: str, words: str) -> float:
    label, scales = TARGET_FIELDS[name]
    found = _NUMBER_AND_UNIT.fullmatch(words.strip().lower())
    digits, unit = found.groups() if found else ("", "")
    # A comma that parts no thousands is a decimal comma.
    is_grouped = _IN_THOUSANDS.fullmatch(digits)
    digits = re.sub(r"[^\d.]", "", digits) if is_grouped else digits.replace(",", ".")
    try:
        if 0 < (number := float(digits) * scales[unit]) < inf:
            return number
    except (ValueError, KeyError):
        pass
    raise UpliftError(f'"{label}" needs a number above 0, not {words!r}.')
