"""Decides when a loop's steps only repeat themselves, so that most hooks can come off.

A steady step passes two light hooks: its fetch, and the end of its optimizer's step. The time
before its forward pass is taken from the latest step that passed them all.
"""

from math import inf

# Before the first rest, and after any step of another pattern.
FEWEST_ALIKE = 16
# More time than this share before the forward pass has to be measured, and its owner found.
LARGEST_GAP = 0.15
# A step that takes this much longer than usual may hold other work, such as validation.
UNUSUAL_S, UNUSUAL_SHARE = 2e-3, 0.25
# Work that takes a twentieth of a run or more comes back within this many times its length. All
# hooks stay on for that long, to see what it is.
WATCH_FACTOR = 20
# By this factor in each step, the usual time follows a run that has turned slower.
DRIFT = 1.05


class Steadiness:
    def __init__(self) -> None:
        self.gap_s = 0.0  # from the fetch, or from the step before, to the forward pass
        self.limit_s = inf  # for the time from one update to the next
        self.usual_s = inf
        self._alike = 0
        self._watch_until = 0.0

    def note_other_pattern(self) -> None:
        self._alike = 0

    def allows_rest(self, end: float, seconds: float, *, is_plain: bool) -> bool:
        """Call for each update that all hooks see. A plain step has one fetch and one backward."""
        if seconds > self.limit_s:
            self._watch_until = max(
                self._watch_until, end + WATCH_FACTOR * (seconds - self.usual_s)
            )
        self.usual_s = min(seconds, self.usual_s * DRIFT)
        self.limit_s = self.usual_s + max(UNUSUAL_S, UNUSUAL_SHARE * self.usual_s)
        self._alike = self._alike + 1 if is_plain else 0
        is_steady = self._alike >= FEWEST_ALIKE and end >= self._watch_until
        return is_steady and self.gap_s <= LARGEST_GAP * self.usual_s
