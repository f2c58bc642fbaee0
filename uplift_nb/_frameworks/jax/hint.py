"""Says once that a loop seems to train, where no gradient shows it."""

import sys
from contextlib import suppress
from typing import Any

import jax

from uplift_nb._core.source import innermost, user_stack
from uplift_nb._frameworks.jax.arguments import Arrays, is_data, is_float, refer_to
from uplift_nb._frameworks.jax.functions import Jitted

# A function that has been called this often is in a loop.
LOOP_CALLS = 20
_HINT = """\
uplift_nb: the loop at {place} may be training, but no gradient is seen to update its weights. \
To record it, mark each step:
    with uplift_nb.step():
        ..."""


class Hint:
    """Holds two calls of a loop against each other."""

    is_given = False  # in this process

    def __init__(self) -> None:
        self._earlier: dict[Jitted, tuple[Arrays, Arrays]] = {}  # what it was given, and returned

    def note_call(self, jitted: Jitted, given: Any, result: Any) -> None:
        if Hint.is_given or not jitted.program.is_model:
            return
        if jitted.calls == LOOP_CALLS:
            self._earlier[jitted] = refer_to(given), refer_to(result)
        elif (earlier := self._earlier.pop(jitted, None)) and _learns(jitted, given, *earlier):
            Hint.is_given = True
            with suppress(Exception):
                print(_HINT.format(place=innermost(user_stack()).place), file=sys.stderr)


def _learns(jitted: Jitted, given: Any, given_before: Arrays, returned: Arrays) -> bool:
    """Inference keeps its weights, and a simulation takes in no data."""
    arrays = list(filter(is_data, jax.tree.leaves(given)))
    kept = [array for array in arrays if given_before.get(id(array)) is array]
    if any(isinstance(array, jax.Array) and is_float(array) for array in kept):
        return False
    fresh, carried = len(arrays) - len(kept), sum(returned.get(id(a)) is a for a in arrays)
    return fresh > 1 if jitted.program.has_gradient else fresh > carried > 0
