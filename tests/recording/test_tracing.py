"""A few of a loader's calls are traced, which names lines that no stack sample can land in."""

import gc
import linecache
import sys
import threading
import time
from collections import Counter

import numpy as np
import pytest

from uplift_nb._core.source import Frame
from uplift_nb._recorder import line_timer
from uplift_nb._recorder.line_timer import LineTimer, share_out
from uplift_nb._recorder.stacks import Profiler
from uplift_nb._recorder.tracing import Trace, may_trace

pytestmark = pytest.mark.skipif(not may_trace(), reason="Python 3.10, a debugger or coverage")
NUMBERS = np.random.default_rng(0).random(200_000)


def load(words, numbers, pause_s=0):
    lengths = [len(word) % 7 for word in ["word"] * words]
    ordered = np.sort(NUMBERS[:numbers])
    time.sleep(pause_s)
    return lengths, ordered


def traced(function, *arguments, usual_s=0.0, longest_s=60):
    trace = Trace(longest_s)
    trace.start()
    try:
        function(*arguments)
    finally:
        timings = trace.stop(usual_s)
    return timings


def slowest(timings):
    seconds = Counter()
    for stack, each_s in timings.items():
        seconds[next((f.f_lineno for f in stack if f.f_code is load.__code__), 0)] += each_s
    return linecache.getline(__file__, seconds.most_common(1)[0][0])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [((30_000, 1000), "len(word)"), ((1000, 200_000), "np.sort"), ((30_000, 10, 0.1), "len(word)")],
)
def test_the_line_that_computes_longest_is_found_in_python_and_in_c(arguments, words):
    load(*arguments[:2])  # a first call also reads its code from disk
    assert words in slowest(traced(load, *arguments))


def test_a_loop_that_watches_the_clock_keeps_its_time():
    def spin(seconds):
        until = time.thread_time() + seconds
        while time.thread_time() < until:
            for _ in range(100):
                pass

    kept_s, cut_s = (sum(traced(spin, 0.05, usual_s=s).values()) for s in (0.05, 0.0))
    assert kept_s > 2 * cut_s


def test_a_trace_gives_up_at_its_deadline_and_the_call_goes_on_untraced():
    tracers = []

    def long_call():
        load(5000, 10)
        tracers.append((sys.gettrace(), sys._getframe().f_trace))

    assert traced(long_call, longest_s=0) == {} and tracers == [(None, None)]


def test_errors_and_generators_come_through_a_trace_as_they_were():
    def rows():
        yield 1
        raise KeyError("mine")

    batches = rows()
    assert traced(next, batches)
    assert batches.gi_frame.f_trace is None and batches.gi_frame.f_trace_lines
    with pytest.raises(KeyError, match="mine"):
        traced(next, batches)
    assert sys.gettrace() is None


def test_a_fault_in_the_trace_does_not_reach_the_call(monkeypatch):
    monkeypatch.setattr(Trace, "_enter", lambda *_: 1 / 0)
    assert traced(load, 10, 10) == {} and sys.gettrace() is None


def test_a_trace_keeps_nothing_of_the_call_alive():
    freed = []

    class Batch:
        def __del__(self):
            freed.append(True)

    gc.disable()
    try:
        assert traced(lambda: (lambda batch: None)(Batch())) and freed
    finally:
        gc.enable()


def test_a_debugger_that_the_call_opens_keeps_the_thread():
    def debugger(*_):
        return None

    try:
        traced(sys.settrace, debugger)
        assert sys.gettrace() is debugger and not may_trace()
    finally:
        sys.settrace(None)


def feed(timer, clock, calls, wall_s, cpu_s):
    """Gives the numbers of the calls that were traced. Each is told to have taken those times."""
    numbers = []
    for number in range(calls):
        timer.begin()
        numbers += [number] if sys.gettrace() else []
        load(10, 10)
        clock.now += wall_s
        timer.end(wall_s, cpu_s)
    return numbers


@pytest.fixture
def clock(monkeypatch):
    class Clock:
        now = 1.0

    monkeypatch.setattr(line_timer, "perf_counter", lambda: Clock.now)
    monkeypatch.setattr(line_timer, "Trace", lambda longest_s, counts: Trace(60, counts))
    return Clock


def test_a_few_calls_are_traced_once_they_have_added_up_and_stand_for_all(clock):
    timer = LineTimer()
    assert feed(timer, clock, 1000, 1 / 256, 1 / 256) == [52, 53, 54]
    assert sum(timer.read().values()) == pytest.approx(997 / 256)


def test_a_trace_that_is_of_no_use_is_tried_again_a_few_times_in_each_round(clock, monkeypatch):
    monkeypatch.setattr(LineTimer, "_add", lambda *_: False)
    timer = LineTimer()
    numbers = feed(timer, clock, 1000, 1 / 256, 1 / 256)
    assert numbers[:3] == [52, 53, 54] and len(numbers) < 25 and timer.is_done


def test_calls_that_mostly_sleep_are_left_to_the_samples(clock):
    timer = LineTimer()
    assert feed(timer, clock, 1000, 0.01, 0.002) == [] and timer.read() == {}


def test_traced_calls_no_longer_count_once_others_take_most_of_the_time(clock):
    timer = LineTimer()
    assert feed(timer, clock, 100, 0.004, 0.004) and timer.read()
    feed(timer, clock, 2, 1.0, 1.0)
    assert timer.read() == {} == share_out({"line": 1.0}, 0, 0.0)


def test_only_one_thread_is_traced_at_a_time(clock):
    timer, tracers = LineTimer(), []
    feed(timer, clock, 5, 0.1, 0.1)

    def beside():
        timer.begin()
        tracers.append(sys.gettrace())
        timer.end(0.1, 0.1)

    timer.begin()
    other = threading.Thread(target=beside)
    other.start()
    other.join()
    assert sys.gettrace() and tracers == [None]
    timer.cancel()
    assert sys.gettrace() is None


def test_a_traced_line_loses_its_samples_and_no_other_does():
    first, second, rare = (Frame(load.__code__, line, globals()) for line in (1, 2, 3))
    profiler = Profiler()
    profiler.sample([[second]] * 30 + [[rare]] * 7, 0.0)
    lines = profiler.read([{(first,): 0.9, (second,): 0.1}]).lines
    assert {line.source.line: line.samples for line in lines} == {1: 90, 2: 10, 3: 7}


def test_time_is_left_out_while_it_does_not_count():
    counts = [False]
    trace = Trace(60, lambda: counts[0])
    trace.start()
    load(1000, 200_000)
    counts[0] = True
    load(1000, 10)
    timings = trace.stop(0.0)
    assert timings[()] > sum(timings.values()) / 2
