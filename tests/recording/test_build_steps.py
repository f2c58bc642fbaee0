"""Events become steps with no framework, thread or clock."""

import subprocess
import sys
from copy import deepcopy
from dataclasses import dataclass, replace
from math import isnan, nan

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from uplift_nb._recorder.events import (
    FORWARD,
    GRADIENT,
    UPDATE,
    Call,
    Caller,
    Collective,
    EagerBegan,
    EagerWork,
    EpochEnded,
    Evaluated,
    Fetch,
    HostTime,
    IteratorCreated,
    LoopEnded,
    MarkBegan,
    MarkEnded,
    StepBegan,
    StepEnded,
    StepsEnded,
    Unwrap,
)
from uplift_nb._recorder.fit import FitTracker
from uplift_nb._recorder.log import WIDTH, Rows
from uplift_nb._recorder.loop import LoopTracker
from uplift_nb._recorder.tracker import LoopBegan, Validated, build_steps


@dataclass(frozen=True)
class Feed:
    serial: int
    site: tuple = ("the training loop",)
    batch_size: float = 32


TRAINING, VALIDATION = Feed(0), Feed(1, ("the validation loop",))


def loop(start, steps, feed=TRAINING, level=UPDATE):
    """Each second has 0.25 s of fetching, 0.5 s of work, and 0.25 s of the user's own code."""
    for time in range(start, start + steps):
        yield Fetch(time, time + 0.25, feed, 32)
        yield Call(time + 0.25, time + 0.75, level, key=level)


def fit(start, steps):
    for batch, time in enumerate(range(start, start + steps)):
        yield StepBegan(time, time + 0.125, batch)
        yield Fetch(time + 0.125, time + 0.375, TRAINING, 32)
        yield StepEnded(0.0, time + 0.875, time + 1)


def built(tracker, *parts):
    events = [event for part in parts for event in part]
    _, updates = build_steps(tracker, [*events, LoopEnded()])
    return [each for each in one_by_one(updates) if isinstance(each, Rows)], updates


def one_by_one(updates):
    for update in updates:
        if isinstance(update, list):
            yield from (Rows(*update[n : n + WIDTH]) for n in range(0, len(update), WIDTH))
        else:
            yield update


def count(updates, kind):
    return sum(isinstance(update, kind) for update in updates)


def test_a_loops_step_lasts_from_one_fetch_to_the_next():
    rows, updates = built(LoopTracker(), loop(1, 3))
    assert [(row.start, row.end) for row in rows] == [(1, 2), (2, 3), (3, 3.75)]
    assert {(row.fetch_s, row.work_s, row.examples) for row in rows} == {(0.25, 0.5, 32)}
    assert count(updates, LoopBegan) == 1


def test_a_loop_that_updates_nothing_is_no_run():
    assert built(LoopTracker(), loop(1, 9, level=FORWARD)) == ([], [])


def test_validation_is_no_step_and_a_new_iterator_is_a_new_epoch():
    rows, updates = built(
        LoopTracker(),
        loop(1, 5),
        loop(6, 2, VALIDATION, FORWARD),
        [IteratorCreated(7.75, 8)],
        loop(8, 2, Feed(2)),
    )
    assert [row.epoch for row in rows] == [0] * 5 + [1] * 2
    assert (count(updates, Validated), count(updates, LoopBegan)) == (2, 1)
    assert HostTime(7.75, 0.25, "restart", None) in updates


def test_a_loop_on_another_line_is_another_run():
    _, updates = built(LoopTracker(), loop(1, 5), loop(9, 5, Feed(1, ("a later loop",))))
    assert count(updates, LoopBegan) == 2


def test_a_loop_without_fetches_is_cut_where_its_step_is_called_again():
    calls = [Call(time, time + 0.5, UPDATE, key=1) for time in (1, 2, 3)]
    rows, _ = built(LoopTracker(), [Caller(("the loop",))], calls)
    assert [row.start for row in rows] == [1, 2, 3]
    assert all(isnan(row.fetch_s) for row in rows)


@pytest.mark.parametrize(("calls", "steps"), [(5, 1), (30, 30)])
def test_many_updates_on_one_batch_are_steps_of_their_own_from_the_first(calls, steps):
    updates = [Call(time, time + 0.5, UPDATE, key=1) for time in range(2, 2 + calls)]
    rows, _ = built(LoopTracker(), [Fetch(1, 2, TRAINING, 32)], updates)
    assert [row.work_s for row in rows] == [0.5 * calls / steps] * steps
    assert rows[0].fetch_s == 1 and all(isnan(row.fetch_s) for row in rows[1:])
    assert [row.last_launch for row in rows] == [call.end for call in updates[-steps:]]


def test_eager_work_lasts_from_the_tape_to_the_update():
    step = [Fetch(1, 1.25, TRAINING, 8), EagerBegan(1.25), EagerWork(1.5, 1.625, GRADIENT)]
    (row,), _ = built(LoopTracker(), step, [EagerWork(1.75, 2, UPDATE)])
    assert (row.work_start, row.work_s) == (1.25, 0.75)


@pytest.mark.parametrize(("level", "work_end"), [(GRADIENT, 2), (UPDATE, 1.5)])
def test_setting_weights_is_work_only_with_a_gradient_to_apply(level, work_end):
    step = [Fetch(1, 1.25, TRAINING, 8), Call(1.25, 1.5, level, 1), EagerWork(1.75, 2, UPDATE)]
    (row,), _ = built(LoopTracker(), step)
    assert row.work_end == work_end


@pytest.mark.parametrize("has_failed", [False, True])
def test_a_marked_step_counts_unless_it_failed(has_failed):
    marks = [MarkBegan(1, 4), MarkEnded(1.5, False), MarkBegan(2, 4), MarkEnded(2.5, has_failed)]
    rows, _ = built(LoopTracker(), marks)
    assert [(row.work_s, row.examples) for row in rows] == [(0.5, 4)] * (1 if has_failed else 2)


def test_a_fits_step_leaves_out_its_callbacks():
    rows, _ = built(FitTracker(), fit(1, 2), [StepsEnded(), EpochEnded(3)], fit(3, 1))
    assert [(row.fetch_s, row.work_s, row.end - row.start) for row in rows] == [(0.25, 0.5, 1)] * 3
    assert [row.epoch for row in rows] == [0, 0, 1]


def test_a_step_that_finds_no_batch_is_dropped():
    rows, _ = built(FitTracker(), fit(1, 2), [StepBegan(3, 3, 2), StepsEnded()])
    assert len(rows) == 2


def test_one_untimed_collective_makes_the_steps_sync_time_unknown():
    first, second, third = fit(1, 1)
    timed, _ = built(FitTracker(), [first, second, Collective(0.125), third])
    partly, _ = built(FitTracker(), [first, second, Collective(0.125), Collective(), third])
    assert timed[0].sync_s == 0.125
    assert isnan(partly[0].sync_s)


STREAMS = {
    FitTracker: [*fit(1, 4), StepsEnded(), EpochEnded(6), *fit(6, 3)],
    LoopTracker: [*loop(1, 5), *loop(6, 2, VALIDATION, FORWARD), *loop(8, 3, Feed(2)), LoopEnded()],
}


@pytest.mark.parametrize("kind", STREAMS)
@given(cuts=st.lists(st.integers(0, 25), max_size=6))
def test_the_steps_do_not_depend_on_when_they_are_built(kind, cuts):
    events, tracker, updates = STREAMS[kind], kind(), []
    for start, stop in zip([0, *sorted(cuts)], [*sorted(cuts), None], strict=True):
        tracker, more = build_steps(tracker, events[start:stop])
        updates += more
    assert repr([*one_by_one(updates)]) == repr([*one_by_one(build_steps(kind(), events)[1])])


def _plain_steps(kind, time, examples):
    if kind == "fit":
        return [Fetch(time, time + 1, TRAINING, examples), StepEnded(time + 3, time + 4, time + 5)]
    fetches = [Fetch(time, time + 1, TRAINING, examples)] if kind == "loop" else []
    return [*fetches, Call(time + 2, time + 5, UPDATE, 1, None, 7)]


def _other_events(time):
    return [
        Fetch(time, time + 1, TRAINING, None),
        Fetch(time, time + 1, TRAINING, 32, 0.5),
        Fetch(time, time + 1, VALIDATION, 32),
        Call(time, time + 1, FORWARD, 3),
        Call(time, time + 1, GRADIENT, 2, may_train=True),
        Call(time, time + 1, UPDATE, 2),
        Evaluated(time, time + 1, ("the validation loop",)),
        IteratorCreated(time, time + 1),
        Caller(("another line",)),
        EagerBegan(time),
        Unwrap(time, 32),
        MarkBegan(time, 4),
        MarkEnded(time, False),
        StepBegan(time, time + 1, 0),
        EpochEnded(time),
    ]


@pytest.mark.parametrize("kind", ["fit", "loop", "loop with no fetch"])
@settings(max_examples=200)
@given(st.lists(st.tuples(st.integers(0, 8), st.sampled_from([0, 0, 100]), st.integers(0, 20))))
def test_plain_steps_are_built_in_bulk_as_they_are_one_by_one(kind, stretches):
    def scale(event):
        """By a power of two, which keeps all sums exact."""
        names = ("start", "end", "time", "returned_at", "result_at", "overhead_s")
        return replace(event, **{n: getattr(event, n) / 1024 for n in names if hasattr(event, n)})

    events, time = [StepBegan(1, 1, 0)], 1
    for steps, pause, other in [(12, 0, 20), *stretches]:
        for number in range(steps):
            events += _plain_steps(kind, time, nan if number == 5 else 32 - number)
            time += 6
        events += _other_events(time)[other : other + 1]
        time += 2 + pause
    events = [*map(scale, events), LoopEnded()]
    new_tracker = FitTracker if kind == "fit" else LoopTracker
    slow = new_tracker()
    for event in events:
        slow.take(event)
    quick, updates = build_steps(new_tracker(), events)
    assert len(updates) < len(slow.updates) and quick.calls == slow.calls
    assert [*map(_numbers, one_by_one(updates))] == [*map(_numbers, one_by_one(slow.updates))]


def _numbers(update):
    return repr([*map(float, update)] if isinstance(update, Rows) else update)


@pytest.mark.parametrize("kind", STREAMS)
@given(cut=st.integers(0, 25))
def test_building_changes_neither_the_state_nor_the_events(kind, cut):
    events = deepcopy(STREAMS[kind])
    tracker, _ = build_steps(kind(), events[:cut])
    once, again = (repr(build_steps(tracker, events[cut:])[1]) for _ in range(2))
    assert once == again
    assert repr(events) == repr(STREAMS[kind])


def test_none_of_this_imports_a_framework():
    code = "import sys, uplift_nb._recorder.session; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"tensorflow", "keras", "jax"} & set(modules)


def test_gradients_before_the_first_update_become_its_runs_first_steps():
    def gradients(*starts):
        return [Call(time, time + 0.25, GRADIENT, key=1, may_train=True) for time in starts]

    update = [Call(11.5, 11.75, UPDATE, key=1)]
    rows, updates = built(LoopTracker(), gradients(0, 10, 10.5, 11), update)
    assert [row.start for row in rows] == [10, 10.5, 11, 11.5] and count(updates, LoopBegan) == 1
    assert built(LoopTracker(), gradients(0, 0.5, 1))[1] == []


def test_validation_with_no_fetch_has_its_first_batch_and_ends_with_its_last_call():
    steps = [Call(time, time + 0.5, UPDATE, key=1) for time in (0, 1, 20)]
    calls = [Evaluated(time, time + 0.25, ("the validation loop",)) for time in (5, 6, 7)]
    rows, updates = built(LoopTracker(), steps[:2], calls, steps[2:])
    passes = [(u.start, Rows(*u.row).end) for u in updates if isinstance(u, Validated)]
    assert passes == [(4.25, 6), (6, 7), (7, 7.25)] and len(rows) == 3
