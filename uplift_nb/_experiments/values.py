"""Checks the `values` that the user gives to an experiment."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

from uplift_nb._core.errors import UpliftError

AUTOTUNE = -1  # a count that is left to the framework


def listed(values: Any) -> list[Any]:
    if isinstance(values, Mapping):
        raise UpliftError("Only `variants` takes a mapping as `values`. Pass a list of settings.")
    is_many = isinstance(values, Iterable) and not isinstance(values, str)
    found = list(values) if is_many else [values]
    if not found:
        raise UpliftError("`values` is empty. Leave it out to try the usual settings.")
    return found


def counts(values: Any, noun: str, *, autotune: bool = False, off: bool = False) -> list[int]:
    """Whole numbers from 1 up. `off` allows 0."""
    words = {"autotune": AUTOTUNE} if autotune else {}
    words |= {"off": 0, "none": 0} if off else {}
    found = []
    for value in listed(values):
        number = words.get(str(value).lower(), value)
        is_count = isinstance(number, Integral) and not isinstance(number, bool)
        if not is_count or (number < 1 and number not in words.values()):
            also = "".join(
                f", or {word!r}" for word in ("off", "AUTOTUNE") if word.lower() in words
            )
            raise UpliftError(f"{noun} must be a whole number from 1 up{also}, not {value!r}.")
        found.append(int(number))
    return list(dict.fromkeys(found))


def choices(values: Any, allowed: Sequence[Any]) -> list[Any]:
    found = listed(values)
    for value in found:
        if value not in allowed:
            raise UpliftError(f"{value!r} cannot be tried. Choose from {list(allowed)}.")
    return list(dict.fromkeys(found))


def none(values: Any, experiment: str) -> None:
    if values is not None:
        raise UpliftError(f"`{experiment}` has no settings to choose. Leave `values` out.")


def spelled(count: int) -> str:
    return "AUTOTUNE" if count == AUTOTUNE else str(count)
