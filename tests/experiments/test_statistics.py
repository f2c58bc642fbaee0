"""The rounds and their intervals, on arms whose times are drawn and not waited for."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from uplift_nb._experiments import paired
from uplift_nb._experiments.arms import Arm, Budget, Context, NotRun, Plan, StopRule, Timing, Usage
from uplift_nb._experiments.batches import Batches
from uplift_nb._experiments.rounds import compare
from uplift_nb._experiments.search import best_of
from uplift_nb._experiments.stopwatch import Stopwatch
from uplift_nb._experiments.trainer import StepTrainer


class IdleMeter:
    is_short_of_memory = False
    settling_s = 0.0

    def start(self, *, closely):
        pass

    def stop(self):
        return Usage()


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock():
    return Clock()


def context(clock=None, budget_s=60):
    return Context(Budget(budget_s, clock or Clock()), IdleMeter())


def drawn(name, step_s, noise=lambda: 1.0, log=None):
    def run(rule):
        if log is not None:
            log.append(name)
        return Timing([step_s * noise()] * 4, 4 * 32)

    return Arm(name, run)


def sequential(draw):
    """The estimate at which an experiment would stop."""
    ratios = []
    while len(ratios) < paired.MOST_ROUNDS:
        ratios.append(draw())
        if found := paired.look(ratios):
            return found
    return paired.last_look(ratios)


NOISES = {
    "normal": lambda random: random.normal(0, 0.1),
    "heavy tails": lambda random: 0.05 * random.standard_t(2),
    "stalls": lambda random: random.normal(0, 0.03) + (random.random() < 0.1) * 0.7,
}


@pytest.mark.parametrize("noise", NOISES.values(), ids=NOISES)
def test_stopping_early_keeps_the_error_rate_and_the_coverage(noise):
    random = np.random.default_rng(0)
    found = [sequential(lambda: noise(random) - noise(random)) for _ in range(300)]
    assert np.mean([f.verdict in ("faster", "slower") for f in found]) <= 0.05
    assert np.mean([f.low <= 1 <= f.high for f in found]) >= 0.95


def test_a_small_gain_is_found_in_noise():
    random = np.random.default_rng(1)
    found = [sequential(lambda: math.log(1.2) + random.normal(0, 0.15)) for _ in range(200)]
    assert np.mean([f.verdict == "faster" for f in found]) >= 0.9


def test_the_slices_of_the_error_rate_add_up():
    assert len(paired.LOOKS) * paired.LOOK_ERROR + paired.LAST_ERROR <= 0.05


@given(st.lists(st.floats(-2, 2), min_size=3, max_size=40))
def test_swapping_the_arms_mirrors_the_answer(ratios):
    ours, theirs = paired.last_look(ratios), paired.last_look([-r for r in ratios])
    assert ours.low < ours.speedup < ours.high
    assert ours.low * theirs.high == pytest.approx(1)
    assert {ours.verdict, theirs.verdict} != {"faster"}
    assert (ours.verdict == "same") == (ours.low >= 0.95 and ours.high <= 1.05)


@pytest.mark.parametrize("rounds", [0, 1, 2])
def test_too_few_rounds_give_no_interval(rounds):
    found = paired.last_look([1.0] * rounds)
    assert found.verdict == "inconclusive"
    assert math.isnan(found.low)


def test_a_machine_that_keeps_slowing_down_favours_no_arm():
    turns = iter(range(10_000))

    def slowing():
        return 1.01 ** next(turns)

    outcomes = compare(
        Plan([drawn("baseline", 0.01, slowing), drawn("b", 0.01, slowing)]), context()
    )
    assert outcomes[1].speedup == pytest.approx(1, abs=0.011)
    assert outcomes[1].verdict == "same"


def test_arms_take_turns_and_leave_once_their_answer_is_clear():
    log, random = [], np.random.default_rng(2)
    arms = [
        drawn("baseline", 0.01, log=log),
        drawn("twice", 0.005, log=log),
        drawn("unsure", 0.01, lambda: random.lognormal(0, 0.3), log),
    ]
    _, twice, unsure = compare(Plan(arms), context())
    assert (twice.verdict, twice.rounds, twice.speedup) == ("faster", 4, pytest.approx(2))
    assert (unsure.verdict, unsure.rounds) == ("inconclusive", paired.MOST_ROUNDS)
    assert all(len(set(log[first : first + 3])) == 3 for first in range(0, 15, 3))


def test_the_first_turn_of_an_arm_is_not_counted():
    factors = iter([100.0])
    arms = [drawn("baseline", 0.01), drawn("compiles", 0.01, lambda: next(factors, 1.0))]
    assert compare(Plan(arms), context())[1].step_s == pytest.approx(0.01)


def test_one_long_pause_does_not_end_the_rounds():
    factors = iter([1.0, 1.0, 5000.0])
    arms = [drawn("baseline", 0.01), drawn("paused", 0.01, lambda: next(factors, 1.0))]
    assert compare(Plan(arms), context())[1].rounds > 10


def test_when_needed_arms_do_not_all_fit_the_first_of_them_is_measured():
    arms = [drawn("baseline", 0.01), drawn("first", 0.005), drawn("second", 0.005)]
    arms[2].costs.append((0.005, 60.0))  # each of its turns takes a minute to start
    _, first, second = compare(Plan(arms, needed=arms[1:]), context())
    assert (first.verdict, second.rounds) == ("faster", 0)


def test_an_arm_that_fails_takes_no_other_with_it():
    def failing(error):
        def run(rule):
            raise error

        return run

    arms = [drawn("baseline", 0.01), Arm("a", failing(MemoryError())), drawn("b", 0.02)]
    outcomes = compare(Plan([*arms, Arm("left out", failing(NotRun("")))]), context())
    assert [outcome.verdict for outcome in outcomes] == ["baseline", "failed", "slower"]
    assert "out of memory" in outcomes[1].note
    assert math.isnan(outcomes[1].step_s)


def test_the_search_prefers_the_smaller_change_among_equals():
    arms = [drawn("as is", 0.03), drawn("small", 0.0101), drawn("large", 0.01), drawn("bad", 0.1)]
    assert best_of(arms, context(), 30).name == "small"


def timed(watch, clock, steps_s):
    watch.pass_begins()
    for seconds in steps_s:
        clock.now += seconds
        if watch.step_ended():
            return watch.timing(1).steps_s
    watch.ran_out()
    return watch.timing(1).steps_s


def test_the_first_and_the_last_step_of_a_pass_are_left_out(clock):
    steps_s = timed(Stopwatch(StopRule(9, 4, clock=clock)), clock, [2.0, 0.1, 0.1, 0.1, 0.7])
    assert steps_s == pytest.approx([0.1] * 3)


def test_batches_that_come_in_bursts_are_timed_over_whole_bursts(clock):
    steps_s = timed(Stopwatch(StopRule(0.3, 4, clock=clock)), clock, ([0.93] + [0.01] * 7) * 9)
    assert np.mean(steps_s) == pytest.approx(1 / 8)


def test_work_that_a_device_has_only_queued_is_counted(clock):
    queued = [0.0]

    def finish():
        clock.now, queued[0] = clock.now + queued[0], 0.0

    def launches():
        while True:
            queued[0] += 0.049
            yield 0.001

    steps_s = timed(Stopwatch(StopRule(0.3, 4, clock=clock), finish=finish), clock, launches())
    assert np.mean(steps_s) == pytest.approx(0.05)
    assert len(steps_s) < 12


def test_one_quick_step_does_not_make_an_asynchronous_turn_long(clock):
    watch = Stopwatch(StopRule(0.2, 4, clock=clock), finish=lambda: None)
    watch.pass_begins()
    for step_s in (0.03, 1e-4, *[0.03] * 1000):
        clock.now += step_s
        if watch.step_ended():
            break
    assert 0.2 < clock.now < 0.4


def trained(name, clock, step_s):
    """Its steps run in a real trainer, and take their time from the clock."""

    def step(batch):
        clock.now += step_s()

    return Arm(name, lambda rule: StepTrainer(step=step).run(Batches(itertools.count, 32), rule))


def test_steps_are_timed_by_the_budgets_clock(clock):
    arms = [trained("baseline", clock, lambda: 0.04), trained("twice", clock, lambda: 0.02)]
    base, twice = compare(Plan(arms), context(clock))
    assert (base.step_s, base.examples_per_s) == pytest.approx((0.04, 800))
    assert (twice.verdict, twice.speedup) == ("faster", pytest.approx(2))


@pytest.mark.parametrize("budget_s", [3, 10, 30])
def test_an_unclear_answer_uses_the_budget_and_no_more(clock, budget_s):
    random = np.random.default_rng(3)
    arms = [trained(name, clock, lambda: random.uniform(0.001, 0.05)) for name in "abc"]
    compare(Plan(arms), context(clock, budget_s))
    assert 0.8 * budget_s < clock.now <= budget_s + 0.05


def test_an_arm_that_the_budget_does_not_reach_says_so(clock):
    arms = [trained("baseline", clock, lambda: 1.0), trained("other", clock, lambda: 1.0)]
    _, other = compare(Plan(arms), context(clock, 4))
    assert (other.verdict, other.rounds) == ("inconclusive", 0)
    assert "time ran out" in other.note
