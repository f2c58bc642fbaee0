"""The `batch-size` experiment: a sweep that stops before memory or time runs out."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from uplift_nb._core import units
from uplift_nb._core.errors import UpliftError
from uplift_nb._core.outcome import Outcome
from uplift_nb._experiments import values as checked
from uplift_nb._experiments.arms import Arm, NotRun, Plan, StopRule
from uplift_nb._experiments.batches import Batches
from uplift_nb._experiments.conclusion import fastest
from uplift_nb._experiments.harness import Harness

LARGEST, MOST_ARMS = 8192, 7
# Memory is foreseen from smaller sizes, so no size is more than this many times the one before.
LARGEST_LEAP = 4
# A size is tried only if what it is foreseen to add fits into this part of the free memory.
MEMORY_SHARE = 0.6
# The knee is the smallest size with this part of the best throughput.
KNEE = 0.85

_NO_BATCH_STAGE = (
    "The batches are not made by a `batch` stage, so their size cannot be changed here. "
    'Make the data in several sizes, and pass those to `variants`: values={"64": ...}.'
)
_LEARNING = (
    "A larger batch makes fewer, smoother updates. Check the learning rate and the validation "
    "results before you keep another batch size."
)


class _Tried(NamedTuple):
    size: int
    peak_bytes: float
    step_s: float


def batch_size(harness: Harness, values: Any) -> Plan:
    chosen = None if values is None else checked.counts(values, "A batch size")
    size, length = harness.data.batch_size, harness.data.length
    if size is None:
        raise UpliftError(_NO_BATCH_STAGE)
    sizes = sorted(chosen) if chosen else _usual(size, length and length * size)
    baseline = harness.with_device_peak(harness.baseline())
    baseline.extras["batch_size"] = size
    sweep = _Sweep(harness, size, baseline, is_chosen=bool(chosen))

    def choose(outcomes: Sequence[Outcome]) -> Outcome | None:
        ran = _by_size(outcomes)
        return fastest([_find_knee(ran)] if ran else [])

    def conclude(outcomes: Sequence[Outcome]) -> str | None:
        if len(ran := _by_size(outcomes)) < 2:
            return None
        best, knee = max(outcome.speedup for outcome in ran), _find_knee(ran)
        at = f"a batch of {knee.extras['batch_size']:,.0f}"
        if knee.extras["batch_size"] <= size:
            if not any(outcome.extras["batch_size"] > size for outcome in ran):
                return None
            return (
                f"Keep your batch size of {size:,}: no size that was tried is more than "
                f"{units.speedup(best)} as fast."
            )
        if knee.verdict != "faster":
            return None
        larger = "may gain more" if knee is ran[-1] else "gain little more"
        return (
            f"With {at} in place of {size:,}, training is {knee.pace}, and larger ones {larger}. "
            "But batch size changes what the model learns."
        )

    return Plan(
        [baseline, *map(sweep.arm, sizes)],
        conclude,
        [_LEARNING],
        6,
        choose=choose,
        measures_memory=True,
    )


def _by_size(outcomes: Sequence[Outcome]) -> list[Outcome]:
    return sorted((o for o in outcomes if o.high > 0), key=lambda o: o.extras["batch_size"])


def _find_knee(by_size: Sequence[Outcome]) -> Outcome:
    """The smallest batch that is nearly as fast as the fastest."""
    best = max(outcome.speedup for outcome in by_size)
    return next(outcome for outcome in by_size if outcome.speedup >= KNEE * best)


def _usual(size: int, examples: int | None) -> list[int]:
    sizes, larger = [size // 2] if size >= 16 else [], size
    while len(sizes) < MOST_ARMS:
        larger *= 4 if larger < 16 else 2
        if larger > max(LARGEST, 2 * size) or 2 * larger > (examples or 2 * larger):
            break
        sizes.append(larger)
    return sizes or [max(size // 2, 1)]


class _Sweep:
    """Its arms have their first turns in rising order, and each learns from those before."""

    def __init__(self, harness: Harness, size: int, baseline: Arm, *, is_chosen: bool) -> None:
        self._harness = harness
        self._is_chosen = is_chosen
        self._size = size
        self._arms = {size: baseline}
        self._trainer = harness.trainer.retraced()

    def arm(self, size: int) -> Arm:
        def batches() -> Batches:
            self._check(size)
            return self._harness.data.resized(size)

        arm = self._harness.arm(f"batch {size}", batches, replace(self._trainer))
        arm.extras["batch_size"] = size
        self._arms.setdefault(size, arm)
        return self._harness.with_device_peak(arm)

    def _check(self, size: int) -> None:
        smaller = {n: arm for n, arm in sorted(self._arms.items()) if self._size <= n < size}
        if not smaller:
            return
        if any("memory" in (arm.failure or "") for arm in smaller.values()):
            too_much = "not tried: a smaller batch was too much for the memory."
            raise NotRun(too_much if self._is_chosen else "")
        known = [(n, arm) for n, arm in smaller.items() if arm.step_s > 0]
        if not self._is_chosen and (len(known) < len(smaller) or _is_flat(known)):
            raise NotRun("")
        if not known:
            raise NotRun("not tried: no smaller batch had been timed, to foresee what it needs.")
        tried = [_Tried(n, arm.peak_bytes, arm.step_s) for n, arm in known]
        # The batch itself, and the few that wait in buffers, are known without trying.
        self._require_memory(4 * self._harness.data.first.mean_bytes * size / self._size)
        while True:
            following = min(size, LARGEST_LEAP * tried[-1].size)
            self._foresee(following, tried)
            if following == size:
                return
            tried.append(self._try(following))

    def _foresee(self, size: int, tried: list[_Tried]) -> None:
        context, last = self._harness.context, tried[-1]
        before = tried[-2] if len(tried) > 1 else _Tried(0, context.meter.used_bytes(), 0.0)
        self._require_memory(
            size * (last.peak_bytes - before.peak_bytes) / (last.size - before.size)
        )
        if last.step_s * size / last.size * 8 > context.budget.left_s:
            raise NotRun("not tried: its steps would take longer than the time that was left.")

    def _require_memory(self, needed: float) -> None:
        free = self._harness.context.meter.free_bytes()
        if needed > MEMORY_SHARE * free:
            raise NotRun(
                f"not tried: it would need {units.size(needed)} or more of RAM, "
                f"and {units.size(free)} are free."
            )

    def _try(self, size: int) -> _Tried:
        """A size in between, only to learn what it needs."""
        meter, budget = self._harness.context.meter, self._harness.context.budget
        rule = StopRule(0, 1, lambda: meter.is_short_of_memory or not budget.left_s, budget.clock)
        turn = replace(self._trainer).run(self._harness.data.resized(size), rule)
        usage = meter.stop()
        if meter.is_short_of_memory or not turn.steps_s:
            raise NotRun(f"not tried: memory or time ran short at a batch of {size:,}.")
        meter.start(closely=True)
        return _Tried(size, usage.peak_bytes, min(turn.steps_s))


def _is_flat(known: list[tuple[int, Arm]]) -> bool:
    """Whether the two latest sizes brought nothing, as far as their first turns show."""
    rates = [size / arm.step_s for size, arm in known]
    return len(rates) >= 3 and max(rates[-2:]) < 1.1 * max(rates[:-2])
