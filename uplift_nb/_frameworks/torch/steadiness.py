"""Decides when a loop's steps only repeat themselves, so that most hooks can come off.

A steady step passes two light hooks: its fetch, and the end of its optimizer's step. The time
before its forward pass is taken from the latest steps that passed them all.
"""

from math import inf

# Before the first rest, and after any step of another pattern.
FEWEST_ALIKE = 16
# More time than this share before the forward pass has to be measured, and its owner found.
LARGEST_GAP = 0.15
# A step that takes this much longer than usual may hold other work, such as validation.
UNUSUAL_S, UNUSUAL_SHARE = 2e-3, 0.25
# Any machine has such steps. They stay unexplained up to this share of the time, and this long.
NOISE_SHARE, NOISE_S = 0.03, 0.02
# Work that takes a twentieth of a run or more comes back within this many times its length. All
# hooks stay on for that long, to see what it is.
WATCH_FACTOR = 20
# By this factor in each step, the usual time follows a run that has turned slower.
DRIFT = 1.05


class Steadiness:
    def __init__(self) -> None:
        self.gap_s = 0.0  # from the fetch, or from the step before, to the forward pass
        self.usual_gap_s = inf  # after a rest the hooks are cold, and add their own time to a gap
        self.limit_s = inf  # for the time from one update to the next
        self.usual_s = inf
        self._alike = 0
        self._watch_until = 0.0
        self._unexplained = (0.0, 0.0)  # seconds, and when

    @property
    def is_alike(self) -> bool:
        """Whether the latest step had one fetch and one backward pass."""
        return self._alike > 0

    def note_other_pattern(self) -> None:
        self._alike = 0

    def allows_rest(self, end: float, seconds: float, work_s: float, *, is_plain: bool) -> bool:
        """Call for each update that wakes the hooks, or finds them on.

        `work_s` runs from the forward pass to the update, and is NaN if that was not seen. A plain
        step has one fetch and one backward pass.
        """
        if seconds > self.limit_s:
            other_s = seconds - work_s if work_s >= 0 else self._excuse(end, seconds - self.usual_s)
            self._watch_until = max(self._watch_until, end + WATCH_FACTOR * other_s)
        self.usual_s = min(seconds, self.usual_s * DRIFT)
        self.usual_gap_s = min(self.gap_s, max(self.usual_gap_s, 1e-5) * DRIFT)
        self.limit_s = self.usual_s + max(UNUSUAL_S, UNUSUAL_SHARE * self.usual_s)
        self._alike = self._alike + 1 if is_plain else 0
        is_steady = self._alike >= FEWEST_ALIKE and end >= self._watch_until
        return is_steady and self.gap_s <= LARGEST_GAP * self.usual_s

    def _excuse(self, now: float, excess_s: float) -> float:
        """Gives what is too much to be taken for noise."""
        before_s, then = self._unexplained
        total_s = max(before_s - NOISE_SHARE * (now - then), 0.0) + excess_s
        self._unexplained = (total_s if total_s <= NOISE_S else 0.0, now)
        return total_s - self._unexplained[0]
