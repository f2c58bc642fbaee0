"""Gives arms their turns, round after round, in a new order each time."""

import random
from collections.abc import Sequence
from functools import partial
from math import inf, isnan, log

import numpy as np

from uplift_nb._core.errors import UpliftError
from uplift_nb._core.outcome import Outcome
from uplift_nb._core.summary import known_mean, ratio
from uplift_nb._experiments import paired
from uplift_nb._experiments.arms import (
    Arm,
    Context,
    NotRun,
    Plan,
    StopRule,
    Timing,
    Usage,
)
from uplift_nb._experiments.errors import describe_error, training_failed

TIMED_S, SHORTEST_TIMED_S = 0.3, 0.1
# What a turn is taken to spend on starting and closing, until one has shown it.
FIRST_OVERHEAD_S = 0.15

_NO_MEMORY = "stopped, because the machine was about to run out of memory."
_NO_TIME = "time ran out before it could be measured."


class Rounds:
    def __init__(
        self, arms: Sequence[Arm], context: Context, *, measures_memory: bool = False
    ) -> None:
        self.count = 0
        self._arms = list(arms)
        self._context = context
        self._clock = context.budget.clock
        self._measures_memory = measures_memory
        self._turns: dict[Arm, dict[int, tuple[Timing, Usage]]] = {arm: {} for arm in arms}
        self._random = random.Random()
        self._timed_s = min(TIMED_S, max(context.budget.left_s / len(arms) / 12, SHORTEST_TIMED_S))

    def prepare(self) -> list[Arm]:
        """Compiles each arm, and returns those that are ready. Half the time is left to measure."""
        budget, reserve_s = self._context.budget, self._context.budget.left_s / 2
        for index, arm in enumerate(self._arms):
            if isnan(arm.step_s) and arm.failure is None and not arm.is_ready:
                if index and budget.left_s <= (reserve_s if index > 1 else 0):
                    break
                self._context.announce(f"preparing {arm.name}")
                self._turn(arm, StopRule(0, 2, self._must_stop, self._clock), is_first=True)
        sound = (arm for arm in self._arms if arm.failure is None)
        return [arm for arm in sound if arm.is_ready or not isnan(arm.step_s)]

    def fits(self, arms: Sequence[Arm], seconds: float) -> bool:
        return sum(self.cost_s(arm) for arm in arms) <= seconds

    def cost_s(self, arm: Arm) -> float:
        if not arm.costs:
            return FIRST_OVERHEAD_S + self._timed_s
        return arm.overhead_s + max(self._timed_s, self._steps(arm) * arm.step_s)

    def round(self, arms: Sequence[Arm]) -> None:
        self.count += 1
        timed_s, settling_s = self._timed_s, self._context.meter.settling_s
        if self.count == 1 and settling_s * len(arms) <= self._context.budget.left_s / 4:
            timed_s = max(timed_s, settling_s)
        for arm in self._random.sample(list(arms), len(arms)):
            self._context.announce(f"round {self.count}, {arm.name}")
            rule = StopRule(timed_s, self._steps(arm), self._must_stop, self._clock)
            if arm.failure is None and (result := self._turn(arm, rule, is_first=False)):
                self._turns[arm][self.count] = result

    def log_rates(self, arm: Arm) -> dict[int, float]:
        turns = self._turns[arm].items()
        return {number: log(turn.examples / sum(turn.steps_s)) for number, (turn, _) in turns}

    def slowness(self, arm: Arm) -> float:
        return -max(self.log_rates(arm).values(), default=-inf)

    def log_ratios(self, arm: Arm, base: Arm) -> list[float]:
        ours, theirs = self.log_rates(arm), self.log_rates(base)
        return [ours[number] - theirs[number] for number in ours if number in theirs]

    def outcome(self, arm: Arm, found: paired.Estimate | None) -> Outcome:
        """`found` is None for the baseline."""
        outcome = partial(
            Outcome,
            name=arm.name,
            is_reference=arm.is_reference,
            without_callback=arm.without_callback,
            extras=dict(arm.extras),
        )
        if arm.failure is not None:
            return outcome(verdict="failed", note=arm.failure)
        verdict = found.verdict if found else "baseline"
        if not self._turns[arm]:
            return outcome(verdict=verdict, note=_NO_TIME)
        turns, usages = zip(*self._turns[arm].values(), strict=True)
        steps_s = np.concatenate([np.divide(turn.steps_s, turn.batches) for turn in turns])
        gpu, cpu, peaks = np.array(usages).T
        found = found or paired.Estimate(1.0, 1.0, 1.0)
        return outcome(
            step_s=float(steps_s.mean()),
            p95_s=float(np.quantile(steps_s, 0.95)),
            variation=ratio(steps_s.std(), steps_s.mean()),
            utilization=known_mean(gpu),
            examples_per_s=ratio(
                sum(turn.examples for turn in turns), sum(sum(t.steps_s) for t in turns)
            ),
            speedup=found.speedup,
            low=found.low,
            high=found.high,
            verdict=verdict,
            rounds=len(turns),
            cpu_utilization=known_mean(cpu),
            peak_memory_bytes=float(np.median(peaks)),
            note=arm.note,
        )

    def _steps(self, arm: Arm) -> int:
        """Slow steps get fewer to a turn, so that there is time for some rounds."""
        if not arm.costs:
            return 2
        affordable = self._context.budget.seconds / len(self._arms) / 8 / arm.step_s
        return max(2, min(self._context.steps, int(affordable)))

    def _must_stop(self) -> bool:
        return not self._context.budget.left_s or self._context.meter.is_short_of_memory

    def _turn(self, arm: Arm, rule: StopRule, *, is_first: bool) -> tuple[Timing, Usage] | None:
        meter, start, turn = self._context.meter, self._clock(), None
        meter.start(closely=self._measures_memory)
        try:
            turn = arm.run(rule)
        except NotRun as refusal:
            arm.failure = str(refusal)
        except Exception as error:
            arm.failure = describe_error(error)
            if arm is self._arms[0]:
                raise training_failed(error) from error
        finally:
            usage = meter.stop()
        if meter.is_short_of_memory:
            arm.failure = _NO_MEMORY
        if arm.failure is not None and arm is self._arms[0]:
            raise UpliftError(f"Your set-up could not be measured: {arm.failure}")
        # A turn that the budget cut short may have ended just before a stall.
        if turn is None or not turn.steps_s or arm.failure or self._must_stop():
            return None
        step_s, arm.peak_bytes = float(np.mean(turn.steps_s)), usage.peak_bytes
        overhead_s = self._clock() - start - sum(turn.steps_s)
        if is_first:
            step_s = min(turn.steps_s)  # the other may have compiled
            overhead_s = min(overhead_s, FIRST_OVERHEAD_S + step_s)
        arm.costs.append((step_s, overhead_s))
        return turn, usage


def compare(plan: Plan, context: Context) -> list[Outcome]:
    """Each arm against the first, until its answer is clear or the budget ends."""
    base, rounds = plan.arms[0], Rounds(plan.arms, context, measures_memory=plan.measures_memory)
    ready = rounds.prepare()
    active = [arm for arm in ready if arm is not base] if base in ready else []
    found: dict[Arm, paired.Estimate] = {}
    while active and rounds.count < paired.MOST_ROUNDS:
        # Better an answer for most arms than for none.
        wanted = max(1, paired.LOOKS[0] - 1 - rounds.count)
        wanted = 1 if plan.seeks_fastest and not rounds.count else wanted
        while len(active) > 1 and not rounds.fits([base, *active], context.budget.left_s / wanted):
            if rounds.count >= paired.LOOKS[0]:
                break
            optional = [arm for arm in active if arm not in (plan.needed or ())]
            burden = rounds.slowness if plan.seeks_fastest and rounds.count else rounds.cost_s
            active.remove(max(optional, key=burden) if optional else active[-1])
        if not rounds.fits([base, *active], context.budget.left_s):
            break
        rounds.round([base, *active])
        for arm in active:
            if rounds.count >= plan.fewest_rounds and (
                answer := paired.look(rounds.log_ratios(arm, base))
            ):
                found[arm] = answer
        active = [arm for arm in active if arm.failure is None and arm not in found]
        if plan.needed is not None and rounds.count >= paired.LOOKS[1]:
            active = [arm for arm in active if arm in plan.needed]
    if not rounds.count and base in ready and rounds.fits([base], context.budget.left_s):
        rounds.round([base])
    others = [
        rounds.outcome(arm, found.get(arm) or paired.last_look(rounds.log_ratios(arm, base)))
        for arm in plan.arms[1:]
        if arm.failure != ""
    ]
    return [rounds.outcome(base, None), *others]
