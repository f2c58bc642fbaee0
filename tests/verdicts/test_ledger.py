"""The ledger of made-up runs, whose true times are known."""

from dataclasses import replace
from math import nan

import made_up
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import uplift_nb
from uplift_nb._core.ledger import ledger_of
from uplift_nb._core.measurements import Compile
from uplift_nb._core.slimming import slim
from uplift_nb._core.source import Source
from uplift_nb._core.windows import join_runs
from uplift_nb._recorder.active import ActiveRun
from uplift_nb._recorder.assemble import assemble
from uplift_nb._recorder.events import IteratorClosed
from uplift_nb._recorder.faults import Faults
from uplift_nb._recorder.log import RunLog

SECONDS = st.floats(0, 0.5)
CALLS = st.lists(st.tuples(st.integers(1, 400), *[SECONDS] * 5), min_size=1, max_size=5)


@given(CALLS)
def test_the_parts_are_those_that_passed_however_the_runs_are_kept(calls):
    runs, now = [], 0.0
    for steps, wait_s, host_s, setup_s, validation_s, gap_s in calls:
        clock = made_up.Clockwork(time=now + gap_s * bool(runs))
        clock.log.start, clock.time = clock.time, clock.time + setup_s
        clock.train(wait_s, made_up.steady(steps, 0.01), host_s)
        clock.log.end = now = clock.time + validation_s
        clock.log.set_apart(clock.time, now)
        runs.append(assemble(clock.log, 0.0))
    for kept in (runs, [slim(run) for run in runs], [join_runs(runs)]):
        ledger = ledger_of(kept)
        assert ledger.total_s == pytest.approx(now)
        assert ledger.validation_s == pytest.approx(sum(call[4] for call in calls), abs=1e-6)
        assert ledger.between_runs_s == pytest.approx(sum(call[5] for call in calls[1:]), abs=1e-6)
        waited_s = sum(call[0] * call[1] for call in calls) - calls[0][1]
        assert ledger.input_wait_s == pytest.approx(waited_s, abs=1e-6)


def test_one_slow_probe_is_not_drawn_out_beyond_the_clock():
    """The first call compiles. Each makes several launches, and no other's last one is probed."""
    log = RunLog("loop", Source())
    for start in np.arange(1000) * 0.001 + 0.2:
        end = start + 0.001
        log.append([start, end, nan, 0, start, end, 0.001, 32, 1, 0, nan, end, *[nan] * 6])
    log.completions.fromlist([0.2 + 0.001, 0.32, 1.1505, 1.1506])
    assert ledger_of([assemble(log, 0.0)]).total_s == pytest.approx(1.0, rel=0.01)


def test_a_probe_in_the_middle_of_a_step_does_not_turn_the_waits_before_it_into_compute():
    log = RunLog("loop", Source())
    for start in np.arange(100) * 0.01:
        fed, end = start + 0.009, start + 0.01
        log.append([start, end, 0.009, fed, fed, end, 0.001, 32, 1, 0, nan, end, *[nan] * 6])
    log.completions.fromlist([0.01, 0.0101, 0.9995, 0.9996])
    assert ledger_of([assemble(log, 0.0)]).input_wait_s == pytest.approx(0.88, abs=0.02)


def test_a_pause_to_close_the_iterator_does_not_change_a_gain():
    gains = []
    for pause_s in (0.0, 3.0):
        clock = made_up.Clockwork().train(0.0, made_up.steady(100, 0.01), 0.03, callback="Saver")
        ActiveRun(clock.log, Faults(), {}).apply(IteratorClosed(clock.time, clock.time + pause_s))
        report = uplift_nb.diagnose(clock.recording()).to_dict()
        time, top = report["time"], report["findings"][0]
        running_s = time["total_s"] - time["startup_s"]
        assert running_s == pytest.approx(4 + pause_s, abs=0.05)
        assert top["estimated_saving_s"] == pytest.approx(0.75 * running_s, rel=0.02)
        gains.append(top["estimated_speedup"])
    assert gains == pytest.approx([4, 4], rel=0.05)


@pytest.mark.parametrize(("validation_s", "cause"), [(2.0, "validation"), (0.6, "compute")])
@pytest.mark.parametrize("pause_s", [0.0, 5.0])
def test_a_pause_to_close_the_iterator_hides_no_validation(pause_s, validation_s, cause):
    clock = made_up.Clockwork().train(0.0, made_up.steady(200, 0.01))
    ActiveRun(clock.log, Faults(), {}).apply(IteratorClosed(clock.time, clock.time + pause_s))
    clock.log.end = clock.time + pause_s + validation_s
    clock.log.set_apart(clock.time + pause_s, clock.log.end)
    report = uplift_nb.diagnose(clock.recording())
    assert report.cause == cause
    for finding in report.findings:
        assert "50% of the time" in finding.summary
        assert ("without 5.0 s of pauses" in finding.summary) == (pause_s > 0)


@pytest.mark.parametrize(
    ("callback_s", "words"),
    [
        (0.02, "up to 3.0x faster once fixed (saves 40.0 s)"),
        # A fix that leaves a fifth of these 380 s saves 304 s.
        (0.19, "at least 4.2x faster once fixed (saves 5.1 min), perhaps 20x"),
    ],
)
def test_a_gain_that_leaves_little_of_the_run_is_given_as_a_lower_bound(callback_s, words):
    clock = made_up.Clockwork().train(0.0, [0.01] * 2000, callback_s, callback="Saver")
    assert words in str(uplift_nb.diagnose(clock.recording()))


@pytest.mark.parametrize(("later_s", "host_s"), [(0.001, 0.05), (0.7, 35)])
def test_host_time_is_start_up_only_where_it_does_not_recur(later_s, host_s):
    run = made_up.Clockwork().train(0.0, 0.01, [0.7] + [later_s] * 49).run()
    assert ledger_of([run]).host_s == pytest.approx(host_s)


@pytest.mark.parametrize(("host_s", "causes"), [(0, ["retracing"]), (0.05, ["input", "retracing"])])
def test_a_helpers_compiles_explain_only_a_wait_that_they_fall_in(host_s, causes):
    run = made_up.Clockwork().train(np.full(40, 0.055), 0.005, host_s).run()
    helper = Source("pad", "train.py", 3)
    compiles = tuple(
        Compile(start + 0.05, "xla", helper, "shape", "a new shape", None, 0.05, 0.05, False)
        for start in run.steps.start_s[1:]
    )
    report = uplift_nb.diagnose(uplift_nb.Recording([replace(run, compiles=compiles)]))
    assert [finding.cause for finding in report.findings] == causes


def test_a_callback_after_a_step_that_compiled_counts_in_its_gain():
    clock = made_up.Clockwork()
    for clock.epoch in range(4):
        clock.train(0.0, np.full(19, 0.01)).train(0.0, 0.01, [1.0], callback="Plot")
    short_batch = Compile(
        clock.origin + 0.195, "trace", Source("step"), "shape", "", None, 0.005, 0.005
    )
    clock.log.compiles.append(short_batch)
    assert clock.run().steps.warmup[19]
    [finding] = uplift_nb.diagnose(clock.recording()).findings
    assert (finding.function, finding.estimated_saving_s) == ("Plot", pytest.approx(4.0))
