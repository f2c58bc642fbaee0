"""What the user wants of a run."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from numbers import Real

from uplift_nb._core import units
from uplift_nb._core.errors import UpliftError


@dataclass(frozen=True)
class _Kind:
    label: str
    is_ceiling: bool
    show: Callable[[float], str]
    is_fraction: bool = False


KINDS = {
    "median_s": _Kind("median step", True, units.seconds),
    "p95_s": _Kind("p95 step", True, units.seconds),
    "examples_per_s": _Kind("examples/s", False, units.number),
    "speedup": _Kind("speedup", False, units.speedup),
    "variation": _Kind("variation", True, units.percent),
    "input_wait_fraction": _Kind("input wait", True, units.percent, is_fraction=True),
    "utilization": _Kind("GPU use", False, units.percent, is_fraction=True),
}


@dataclass(frozen=True, kw_only=True, repr=False)
class Targets:
    """What a run should reach, in seconds and fractions. Each is optional.

    `examples_per_s`, `speedup` and `utilization` are the least that will do; the others, the most.
    `speedup` is in examples per second over an earlier run.
    """

    median_s: float | None = None
    p95_s: float | None = None
    examples_per_s: float | None = None
    speedup: float | None = None
    variation: float | None = None
    input_wait_fraction: float | None = None
    utilization: float | None = None

    def __post_init__(self) -> None:
        for name, value in self._set():
            if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= value < math.inf:
                raise UpliftError(f"The target {name} must be a number from 0 up, not {value!r}.")
            if KINDS[name].is_fraction and value > 1:
                raise UpliftError(
                    f"The target {name} is a fraction from 0 to 1, such as 0.8 for 80%, "
                    f"not {value!r}."
                )
            object.__setattr__(self, name, float(value))

    def _set(self) -> list[tuple[str, float]]:
        values = [(item.name, getattr(self, item.name)) for item in fields(self)]
        return [(name, value) for name, value in values if value is not None]

    def __repr__(self) -> str:
        return f"Targets({', '.join(f'{name}={value!r}' for name, value in self._set())})"

    def _repr_html_(self) -> str:
        wishes = [f"{KINDS[name].label} {spell_bound(name, value)}" for name, value in self._set()]
        return f"<p><b>Targets:</b> {'; '.join(wishes) or 'none is set'}.</p>"


@dataclass(frozen=True)
class Aim:
    """Targets, with the examples per second of the run before, if there was one."""

    targets: Targets | None = None
    baseline_per_s: float = math.nan


def spell_bound(name: str, value: float) -> str:
    kind = KINDS[name]
    return f"{'at most' if kind.is_ceiling else 'at least'} {kind.show(value)}"
