"""Times the steps of one turn, and says when there are enough."""

from collections.abc import Callable
from statistics import fmean

from uplift_nb._experiments import interrupts
from uplift_nb._experiments.arms import StopRule, Timing

# Batches that come in bursts show as a slow first one. A turn should span two bursts, up to this.
LONGEST_BURSTS_S = 1.5
GROUP_GROWTH = 4


class Stopwatch:
    """A turn is made of passes over a fresh iterator, each of whose first steps is warm-up.

    With `whole`, every pass is timed from its beginning to its end instead. `finish` waits for
    a device that works asynchronously; it is called only a few times in a turn. A pass stops only
    after whole bursts of `burst` steps, since all the waiting falls on one step of each. With
    `epoch`, each step also bears its share of starting and ending a pass of so many batches.
    """

    def __init__(
        self,
        rule: StopRule,
        *,
        whole: bool = False,
        finish: Callable[[], object] | None = None,
        burst: int = 1,
        epoch: float | None = None,
    ) -> None:
        self.steps_seen = 0
        self._rule = rule
        self._clock = rule.clock
        self._whole = whole and rule.seconds > 0
        self._finish = finish
        self._epoch = epoch
        self._began = self._last = self._clock()
        self._wanted_s = rule.seconds
        self._steps_s: list[float] = []
        self._total_s = 0.0
        self._unsettled: list[float] = []  # steps that the device may not have finished
        self._group = 1
        self._in_pass = 0
        self._has_run_out = False
        self._burst = burst if rule.seconds else 1
        self._edges_s: list[float] = []  # for each pass: its first step, and finding its end

    @property
    def has_enough(self) -> bool:
        if self._rule.must_stop():
            return True
        if self._epoch and self._has_run_out:  # which has met every burst, and every slow step
            return self._last - self._began >= self._rule.seconds and len(self._steps_s) > 1
        # Short passes spend most of their time starting.
        is_long = self._total_s >= self._wanted_s or self._last - self._began > 3 * self._wanted_s
        return is_long and len(self._steps_s) >= self._rule.steps

    def pass_begins(self) -> None:
        self._in_pass = 0
        self._last = self._clock()

    def step_ended(self) -> bool:
        """Returns whether the pass should stop."""
        interrupts.check()
        self._in_pass += 1
        self.steps_seen += 1
        if self._in_pass == 1 and not self._whole:
            if self._finish:
                self._finish()
            first_s, self._last = self._clock() - self._last, self._clock()
            if self._rule.seconds:
                self._edges_s.append(first_s)
            if self._rule.seconds and self._burst == 1:  # there may be bursts of an unknown size
                self._wanted_s = max(self._wanted_s, min(2 * first_s, LONGEST_BURSTS_S))
            return self._rule.must_stop()
        now = self._clock()
        self._unsettled.append(now - self._last)
        self._last = now
        if len(self._unsettled) < self._group or (self._in_pass - 1) % self._burst:
            return self._rule.must_stop()
        self._settle()
        return self._rule.must_stop() if self._whole else self.has_enough

    def ran_out(self) -> None:
        """The pass reached its end. Its last batch may be short, or compile, so it is dropped."""
        ending_s = self._clock() - self._last
        self._last += ending_s
        self._settle()
        self.add_ending(ending_s)
        self._has_run_out = True
        if not self._whole and self._in_pass > 2:
            self._total_s -= self._steps_s.pop()

    def add_ending(self, seconds: float) -> None:
        if self._edges_s:
            self._edges_s[-1] += seconds

    def timing(self, examples: float, batches: int = 1) -> Timing:
        """Each timed step trained on `batches` batches of `examples`."""
        self._settle()
        scale = 1.0
        if self._epoch and self._edges_s and self._steps_s:
            steps = max(self._epoch / batches, 1)
            scale = (fmean(self._edges_s) / fmean(self._steps_s) + steps - 1) / steps
        steps_s = [scale * seconds / batches for seconds in self._steps_s for _ in range(batches)]
        return Timing(steps_s, examples * len(steps_s))

    def _settle(self) -> None:
        steps_s, self._unsettled = self._unsettled, []
        if self._finish and steps_s:
            self._finish()
            launching_s, now = sum(steps_s), self._clock()
            group_s = launching_s + now - self._last
            steps_s = [seconds * group_s / launching_s for seconds in steps_s]
            # A few quick steps, as from a buffer, say little about the next ones.
            affordable = int(self._wanted_s / 2 / (group_s / len(steps_s)))
            self._group = max(2, min(affordable, GROUP_GROWTH * len(steps_s)))
            self._last = now
        self._steps_s += steps_s
        self._total_s += sum(steps_s)
