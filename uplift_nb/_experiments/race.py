"""Gives arms their turns, round after round, in a new order each time."""

import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import isnan, log
from time import perf_counter

import numpy as np

from uplift_nb._core.errors import UpliftError
from uplift_nb._core.outcome import Outcome
from uplift_nb._core.summary import known_mean, ratio
from uplift_nb._experiments import paired
from uplift_nb._experiments.arms import Arm, Budget, Meter, NotRun, Pace, Plan, Turn, Usage

TURN_S, SHORTEST_TURN_S = 0.3, 0.1
TURN_STEPS = 4
# What a turn is taken to spend on starting and closing, until one has shown it.
FIRST_OVERHEAD_S = 0.15

_NO_MEMORY = "stopped, because the machine was about to run out of memory."
_NO_TIME = "the budget ended before it could be measured."


@dataclass(frozen=True)
class Track:
    """Where arms run. `announce` is told what is going on; `steps` is how many a turn needs."""

    budget: Budget
    meter: Meter
    announce: Callable[[str], None] = lambda activity: None
    steps: int = TURN_STEPS


def reason(error: BaseException) -> str:
    """The telling line of an error, which in TensorFlow's may come after pages of stack."""
    name = type(error).__name__
    if isinstance(error, UpliftError):
        return str(error)
    if isinstance(error, MemoryError) or name == "ResourceExhaustedError":
        return f"it ran out of memory ({name})."
    lines = re.sub(r"\x1b\[\d+m|\{\{[^}]*\}\}|\[_Xla[^\]]*\]", "", str(error)).splitlines()
    lines = [line.strip() for line in lines if not line.startswith(("  File", "\t", "      "))]
    noise = ("Graph execution", "Detected at", "in user code", "File ", "Exception enc", "<stack")
    telling = next((line for line in lines if line and not line.startswith(noise)), "")
    telling = re.sub(rf"^{name}: ", "", telling.replace("`", "'"))
    return f"{name}: {telling[:300].rstrip('.')}."


class Race:
    def __init__(self, arms: Sequence[Arm], track: Track, *, weighs: bool = False) -> None:
        self.rounds = 0
        self._arms = list(arms)
        self._track = track
        self._weighs = weighs
        self._turns: dict[Arm, dict[int, tuple[Turn, Usage]]] = {arm: {} for arm in arms}
        self._random = random.Random()
        self._turn_s = min(TURN_S, max(track.budget.left_s / len(arms) / 12, SHORTEST_TURN_S))

    def prepare(self) -> list[Arm]:
        """Compiles each arm, and returns those that are ready. Half the time is left to measure."""
        budget, reserve_s = self._track.budget, self._track.budget.left_s / 2
        for index, arm in enumerate(self._arms):
            if isnan(arm.step_s) and arm.failure is None:
                if index and budget.left_s <= (reserve_s if index > 1 else 0):
                    break
                self._track.announce(f"preparing {arm.name}")
                self._turn(arm, Pace(0, 2, self._must_stop), is_first=True)
        return [arm for arm in self._arms if arm.failure is None and not isnan(arm.step_s)]

    def fits(self, arms: Sequence[Arm], seconds: float) -> bool:
        return sum(self.cost_s(arm) for arm in arms) <= seconds

    def cost_s(self, arm: Arm) -> float:
        return arm.overhead_s + max(self._turn_s, self._steps(arm) * arm.step_s)

    def round(self, arms: Sequence[Arm]) -> None:
        self.rounds += 1
        for arm in self._random.sample(list(arms), len(arms)):
            self._track.announce(f"round {self.rounds}, {arm.name}")
            pace = Pace(self._turn_s, self._steps(arm), self._must_stop)
            if arm.failure is None and (result := self._turn(arm, pace, is_first=False)):
                self._turns[arm][self.rounds] = result

    def log_rates(self, arm: Arm) -> dict[int, float]:
        turns = self._turns[arm].items()
        return {number: log(turn.examples / sum(turn.steps_s)) for number, (turn, _) in turns}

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
        affordable = self._track.budget.seconds / len(self._arms) / 8 / arm.step_s
        return max(2, min(self._track.steps, int(affordable)))

    def _must_stop(self) -> bool:
        return not self._track.budget.left_s or self._track.meter.is_short_of_memory

    def _turn(self, arm: Arm, pace: Pace, *, is_first: bool) -> tuple[Turn, Usage] | None:
        meter, start, turn = self._track.meter, perf_counter(), None
        meter.start(closely=self._weighs)
        try:
            turn = arm.run(pace)
        except NotRun as refusal:
            arm.failure = str(refusal)
        except Exception as error:
            arm.failure = reason(error)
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
        overhead_s = perf_counter() - start - sum(turn.steps_s)
        if is_first:
            step_s = min(turn.steps_s)  # the other may have compiled
            overhead_s = min(overhead_s, FIRST_OVERHEAD_S + step_s)
        arm.costs.append((step_s, overhead_s))
        return turn, usage


def training_failed(error: Exception) -> UpliftError:
    if isinstance(error, UpliftError):
        return UpliftError(str(error))
    return UpliftError(
        f"The model does not train on this dataset as it stands: {reason(error)} Pass a batched "
        "dataset whose elements are what the model, or `step(batch)`, takes."
    )


def compare(plan: Plan, track: Track) -> list[Outcome]:
    """Each arm against the first, until its answer is clear or the budget ends."""
    base, race = plan.arms[0], Race(plan.arms, track, weighs=plan.weighs)
    ready = race.prepare()
    active = [arm for arm in ready if arm is not base] if base in ready else []
    found: dict[Arm, paired.Estimate] = {}
    while active and race.rounds < paired.MOST_ROUNDS:
        # Better an answer for most arms than for none.
        wanted = max(1, paired.LOOKS[0] - 1 - race.rounds)
        while len(active) > 1 and not race.fits([base, *active], track.budget.left_s / wanted):
            if race.rounds >= paired.LOOKS[0]:
                break
            optional = [arm for arm in active if arm not in (plan.needed or ())]
            active.remove(max(optional, key=race.cost_s) if optional else active[-1])
        if not race.fits([base, *active], track.budget.left_s):
            break
        race.round([base, *active])
        for arm in active:
            if race.rounds >= plan.fewest_rounds and (
                answer := paired.look(race.log_ratios(arm, base))
            ):
                found[arm] = answer
        active = [arm for arm in active if arm.failure is None and arm not in found]
        if plan.needed is not None and race.rounds >= paired.LOOKS[1]:
            active = [arm for arm in active if arm in plan.needed]
    if not race.rounds and base in ready and race.fits([base], track.budget.left_s):
        race.round([base])
    others = [
        race.outcome(arm, found.get(arm) or paired.last_look(race.log_ratios(arm, base)))
        for arm in plan.arms[1:]
        if arm.failure != ""
    ]
    return [race.outcome(base, None), *others]
