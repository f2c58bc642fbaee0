"""The random generators of Python and NumPy."""

import random
from collections.abc import Iterable
from typing import Any

import numpy as np

from uplift_nb._experiments.purity.libraries import GENERATORS


def _state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.bit_generator.state


def global_generators() -> list[Any]:
    return [vars(random)["_inst"], np.random.random.__self__]  # type: ignore[attr-defined]


class Generators:
    def __init__(self, candidates: Iterable[Any]) -> None:
        found = [*global_generators(), *candidates]
        self._generators = list(
            {
                id(value): value
                for value in found
                if issubclass(type(value), GENERATORS)
                and not isinstance(value, random.SystemRandom)
            }.values()
        )
        self._states = [_state(generator) for generator in self._generators]

    def restore(self) -> None:
        for generator, state in zip(self._generators, self._states, strict=True):
            if isinstance(generator, random.Random):
                generator.setstate(state)
            elif isinstance(generator, np.random.RandomState):
                generator.set_state(state)
            else:
                generator.bit_generator.state = state
