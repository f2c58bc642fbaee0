"""Measurements as JSON values and back, by their type annotations.

The names of the fields are therefore the format. A test holds them against the documented list.
"""

import base64
import functools
import math
import typing
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar

import numpy as np

from uplift_nb._core.measurements import Flags, Floats, Ints

T = TypeVar("T")

_ARRAYS = {Floats: "<f8", Ints: "<i8", Flags: "u1"}
_INFINITE = {"inf": math.inf, "-inf": -math.inf}
LARGEST_INTEGER = 2**53

hints: Callable[[Any], dict[str, Any]] = functools.cache(typing.get_type_hints)


def encode(kind: Any, value: Any) -> Any:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if value is None or kind is str or origin is Literal:
        return value
    if kind is float:
        return None if math.isnan(value) else float(value) if math.isfinite(value) else str(value)
    if kind in (int, bool):
        return kind(value)
    if kind in _ARRAYS:
        return base64.b64encode(np.asarray(value, _ARRAYS[kind]).tobytes()).decode()
    if is_dataclass(kind):
        return {name: encode(hint, getattr(value, name)) for name, hint in hints(kind).items()}
    if origin is Mapping:
        return {key: encode(parts[1], part) for key, part in value.items()}
    if origin is tuple:
        return [encode(*pair) for pair in zip(_item_kinds(parts, value), value, strict=True)]
    return encode(_besides_none(kind), value)


def decode(kind: type[T], value: Any) -> T:
    """Raises ValueError or TypeError for another kind of value. Absent fields get defaults."""
    found: T = _decode(kind, value)
    return found


def _decode(kind: Any, value: Any) -> Any:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if kind is float and (value is None or type(value) in (int, float) or value in _INFINITE):
        return math.nan if value is None else float(_INFINITE.get(value, value))
    if kind in (str, bool, int) and type(value) is kind:
        if kind is int and abs(value) > LARGEST_INTEGER:
            raise ValueError("a number is too large")
        return value
    if origin is Literal and value in parts:
        return value
    if kind in _ARRAYS and type(value) is str:
        values = np.frombuffer(base64.b64decode(value, validate=True), _ARRAYS[kind])
        return values != 0 if kind == Flags else values
    if is_dataclass(kind) and type(value) is dict:
        known = hints(kind)
        return kind(**{n: _decode(known[n], part) for n, part in value.items() if n in known})  # type: ignore[operator]
    if origin is Mapping and type(value) is dict:
        return {key: _decode(parts[1], part) for key, part in value.items()}
    if origin is tuple and type(value) is list:
        return tuple(_decode(*pair) for pair in zip(_item_kinds(parts, value), value, strict=True))
    if origin in (UnionType, typing.Union):
        return None if value is None else _decode(_besides_none(kind), value)
    raise TypeError(
        f"{type(value).__name__} stands where {getattr(kind, '__name__', kind)} belongs"
    )


def _item_kinds(parts: tuple[Any, ...], items: Any) -> tuple[Any, ...]:
    return parts[:1] * len(items) if parts[-1] is Ellipsis else parts


def _besides_none(kind: Any) -> Any:
    [other] = (part for part in typing.get_args(kind) if part is not NoneType)
    return other
