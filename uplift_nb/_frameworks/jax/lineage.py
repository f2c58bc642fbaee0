"""Tells training from other gradients: what one gradient gives comes back to a later one.

JAX has no variables, so an update shows only in where arrays come from.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from uplift_nb._frameworks.jax.arguments import is_float
from uplift_nb._frameworks.jax.functions import Jitted

# Following ops costs as much as running them. It ends after this many that use no gradient, or
# after this many of any kind.
MOST_UNRELATED, MOST_FOLLOWED = 300, 50_000


class _Origin(NamedTuple):
    array: Callable[[], Any]  # a weak reference
    gradient: Jitted
    calls: int  # from the gradient to the one that made the array


class Lineage:
    def __init__(self) -> None:
        self.is_following = False
        self._origins: dict[int, _Origin] = {}
        self._latest: Jitted | None = None
        self._calls = self._unrelated = 0

    @property
    def has_origins(self) -> bool:
        """Whether any gradient may yet prove to train."""
        return any(each.array() is not None for each in self._origins.values())

    def begin(self, gradient: Jitted) -> None:
        """Call at each gradient whose update is not yet known."""
        self._origins = {
            key: each for key, each in self._origins.items() if each.array() is not None
        }
        self._latest, self._calls, self._unrelated, self.is_following = gradient, 0, 0, True

    def note_result(self, result: Any) -> None:
        """Of that gradient itself."""
        if self._latest:
            self._mark(result, self._latest, 0)

    def pass_on(self, given: Any, result: Any) -> bool:
        """Says whether this call works on the latest gradient."""
        self._calls += 1
        origins = self._find(given)
        is_latest = any(origin.gradient is self._latest for origin in origins)
        if is_latest and self._latest:
            self._mark(result, self._latest, self._calls)
        elif origins:
            self._mark(result, origins[0].gradient, origins[0].calls)
        self._unrelated = 0 if is_latest else self._unrelated + 1
        self.is_following = self._unrelated < MOST_UNRELATED and self._calls < MOST_FOLLOWED
        return is_latest

    def hand_back(self, given: Any, result: Any) -> None:
        """For a call that only reads the weights, and so is no part of their update."""
        if origins := self._find(given):
            last = max(origins, key=lambda origin: (origin.gradient is self._latest, origin.calls))
            self._mark(result, last.gradient, last.calls)

    def note_gradient(self, given: Any) -> None:
        """Call with the arguments of any gradient. Those that they descend from train."""
        self.is_following = False
        origins = self._find(given) if self._origins else []
        for gradient in {origin.gradient for origin in origins}:
            own = [origin for origin in origins if origin.gradient is gradient]
            # Beside the weights, a scalar may be a rate that follows the validation loss.
            weights = [origin for origin in own if origin.array().size > 1] or own
            gradient.note_update(max(origin.calls for origin in weights))
            self._origins = {k: o for k, o in self._origins.items() if o.gradient is not gradient}

    def _find(self, given: Any) -> list[_Origin]:
        found = ((self._origins.get(id(leaf)), leaf) for leaf in jax.tree.leaves(given))
        return [origin for origin, leaf in found if origin and origin.array() is leaf]

    def _mark(self, result: Any, gradient: Jitted, calls: int) -> None:
        for leaf in filter(is_float, jax.tree.leaves(result)):
            self._origins[id(leaf)] = _Origin(weakref.ref(leaf), gradient, calls)
