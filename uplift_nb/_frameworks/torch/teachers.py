"""Tells a teacher from a model that is validated, such as an average of the trained one.

Both are called without gradients. In a loop with no loader, only their rhythm sets them apart.
"""

from collections import Counter

from uplift_nb._core.source import Stack

# A teacher may label a few views of one batch.
MOST_CALLS_FOR_A_STEP = 3


class Teachers:
    def __init__(self) -> None:
        self._calls = Counter[Stack]()  # since the latest forward pass with gradients
        self._start = 0.0  # of the first of those
        self._validating: set[Stack] = set()

    def may_teach(self, site: Stack, start: float) -> bool:
        """Call for each such call."""
        self._calls[site] += 1
        if self._calls[site] > MOST_CALLS_FOR_A_STEP:
            self._validating.add(site)
        is_teacher = site not in self._validating
        self._start = (self._start or start) * is_teacher
        return is_teacher

    def take_start(self) -> float:
        """Call as a forward pass begins. A teacher's call before it is a part of it."""
        start, self._start = self._start, 0.0
        self._calls.clear()
        return start
