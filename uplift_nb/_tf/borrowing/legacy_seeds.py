"""Keras 2's random layers count their seed up each time that they are traced."""

from collections.abc import Iterable
from typing import Any

from tf_keras.src.backend import RandomGenerator

from uplift_nb._tf.patching import Patches


class LegacySeeds:
    KIND = RandomGenerator
    made = 0

    def __init__(self, generators: Iterable[Any]) -> None:
        self.notes: list[str] = []
        self._seeds = [
            (generator, generator._seed)
            for generator in generators
            if getattr(generator, "_rng_type", None) == RandomGenerator.RNG_LEGACY_STATEFUL
        ]

    def watch(self, patches: Patches) -> None: ...

    def restore(self) -> None:
        for generator, seed in self._seeds:
            generator._seed = seed
