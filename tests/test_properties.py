"""Statistics, verdicts and views on made-up measurements."""

import base64
import json
import re
import statistics
import sys
import types
from html.parser import HTMLParser
from math import nan
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import assume, example, given
from hypothesis import strategies as st

from uplift_nb._core.hardware import Device
from uplift_nb._core.measurements import HostCost, Run, Stage, Steps
from uplift_nb._core.source import Source, is_user_file
from uplift_nb._core.summary import busy_per_batch_s, summarise
from uplift_nb._diagnosis.signals import correlates, rising_floor
from uplift_nb._diagnosis.verdict import judge
from uplift_nb._frontends.live import pause_after
from uplift_nb._frontends.widgets.charts import ChartRow
from uplift_nb._recorder.split import completion_times
from uplift_nb._views.report import Report
from uplift_nb._views.svg import ticks

seconds = st.floats(1e-6, 100)
parts = st.tuples(seconds | st.just(0.0), seconds, seconds | st.just(0.0))


def steps_of(rows, warmup=1):
    wait, compute, host = np.array(rows, dtype=float).reshape(-1, 3).T
    duration, count = wait + compute + host, len(rows)
    return Steps(
        start_s=np.cumsum(duration) - duration,
        duration_s=duration,
        input_wait_s=wait,
        compute_s=compute,
        host_s=host,
        examples=np.full(count, 32.0),
        closing_s=np.zeros(count),
        warmup=np.arange(count) < warmup,
        epoch=np.arange(count) // 7,
        host_cost=np.full(count, -1),
        sync_s=np.full(count, np.nan),
    )


def run_of(rows, **more):
    return Run("fit", Source(), steps_of(rows), len(rows), **more)


@given(st.lists(parts, min_size=2, max_size=50), st.lists(parts, max_size=3))
def test_summary_agrees_with_the_standard_library_and_ignores_warm_up(rows, warmup):
    summary, durations = summarise(steps_of(warmup + rows, len(warmup))), list(map(sum, rows))
    cuts = statistics.quantiles(durations, n=100, method="inclusive")
    assert summary.count == len(rows)
    assert [summary.median_s, summary.p95_s, summary.p99_s] == pytest.approx(
        [cuts[49], cuts[94], cuts[98]]
    )
    variation = statistics.pstdev(durations) / statistics.fmean(durations)
    assert summary.variation == pytest.approx(variation, abs=1e-9)
    assert summary.examples_per_s == pytest.approx(32 * len(rows) / sum(durations))
    shares = summary.input_wait_fraction, summary.compute_fraction, summary.host_fraction
    assert sum(shares) == pytest.approx(1)


@given(st.lists(seconds, min_size=1, max_size=40), seconds, st.data())
def test_a_few_probes_give_the_times_of_a_steady_queue(pauses, service_s, data):
    launch, done = np.cumsum(pauses), []
    for time in launch:
        done.append(max([time, *done[-1:]]) + service_s)
    rows = sorted(data.draw(st.sets(st.integers(0, len(done) - 1), min_size=1)))
    probes = np.array([(row, done[row]) for row in rows])
    np.testing.assert_allclose(completion_times(launch, launch, probes), done, rtol=1e-9)


@given(st.floats(1e-5, 1e-2), st.integers(3, 60), st.floats(0.05, 2), st.integers(1, 8))
def test_a_compile_does_not_make_the_steps_before_it_look_queued(step_s, burst, compile_s, count):
    """Only the first steps and those that compile are probed. These run once for 5 ms more."""
    launch, done, compiled = [], [0.0], range(0, burst * count + 1, burst)
    for row in range(compiled[-1] + 1):
        launch.append(done[-1] + compile_s if row in compiled else launch[-1] + 1e-6)
        done.append(max(launch[-1], done[-1]) + step_s + 5e-3 * (row in compiled))
    probes = np.array([(row, done[row + 1]) for row in sorted({1, *compiled})])
    found = completion_times(np.array(launch), np.array(launch), probes, compiled)
    assert found == pytest.approx(done[1:], abs=1e-9)


@given(st.lists(st.floats(0.05, 1), min_size=30, max_size=80), st.booleans())
def test_a_steady_leak_is_found_however_the_samples_are_spaced(pauses, is_dense_first):
    times = np.cumsum(sorted(pauses, reverse=not is_dense_first))
    assume(max(pauses) < np.ptp(times) / 10)
    assert rising_floor(times, 1e8 * times).bytes_per_s == pytest.approx(1e8)
    assert rising_floor(times, 1e8 * np.minimum(times, times[0] + np.ptp(times) / 3)) is None


def test_a_fused_figure_counts_once_and_pythons_waiting_is_no_work():
    fused = {"per_batch_s": 0.05, "fused_with": 0}
    batch = Stage("batch", "batch(8)", "batch", **fused)
    sleeping = Stage("map", "map(f)", "map", python=True, python_cpu_per_batch_s=0.001, **fused)
    assert busy_per_batch_s([Stage("map", "map(f)", "map", **fused), batch]) == 0.05
    assert busy_per_batch_s([sleeping, batch]) == 0.001


@given(st.floats(0, 1e6), st.floats(1e-3, 1e6))
def test_ticks_are_few_and_in_range(low, span):
    marks = ticks(low, low + span)
    assert 1 <= len(marks) <= 6
    assert low - 1e-6 * span <= marks[0] <= marks[-1] <= low + span * (1 + 1e-6)


@pytest.fixture(scope="module")
def panel():
    panel = ChartRow()
    yield panel
    panel.close()


@given(
    st.lists(parts, max_size=40),
    st.sampled_from([nan, 0.0, 1e-5, 3.0]),
    st.lists(st.sampled_from([nan, 0.0, 0.5]), max_size=3).map(np.array),
)
def test_any_steps_give_a_report_that_can_be_shown(panel, rows, stage_s, samples):
    stage = Stage("map", "map(f)", "map", per_batch_s=stage_s, per_element_s=stage_s)
    times = np.arange(float(len(samples)))
    metrics = {"utilization": samples, "memory_bytes": samples * 1e9}
    devices = tuple(
        Device(k, k, times, np.diff(times, prepend=0), metrics) for k in ("cpu", "process")
    )
    report = Report(judge([run_of(rows, stages=(stage,), devices=devices)]))
    panel.show(report._live_page())
    result = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert len(rows) > 5 or result["cause"] == "unknown"
    severities = [finding.severity for finding in report.findings]
    assert severities == sorted(severities, reverse=True)
    recurring = [finding for finding in report.findings if finding.id != "cold-first-epoch"]
    assert all(finding.estimated_speedup >= 1 for finding in recurring)
    assert not re.search(r"\b(nan|inf)\b", repr(report))
    measured = report._page().measurements
    lanes = measured.timeline.lanes if measured.timeline else ()
    assert len(Parsed(report).images) == len(measured.static_charts) + len(lanes)


class Parsed(HTMLParser):
    def __init__(self, report):
        super().__init__()
        self.markup, self.images = set(), []
        self.feed(report._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.markup |= {tag, *dict(attributes)}
        if tag == "img":
            data = dict(attributes)["src"].removeprefix("data:image/svg+xml;base64,")
            self.images.append(ElementTree.fromstring(base64.b64decode(data)))
            self.markup |= {part.tag for part in self.images[-1].iter()}


def report_on(name):
    source = Source(name, name, 3)
    stage = Stage("map", f"map({name})", "map", source, per_batch_s=0.1, per_element_s=0.1)
    costs = (HostCost(source, "callback", 1.0, 20),)
    rows = [(0.1, 0.01, 0.05)] * 20
    return Report(
        judge([run_of(rows, stages=(stage,), host_costs=costs, unavailable={name: name})])
    )


@given(st.text(min_size=1))
@example('<script>alert(1)</script><a href="x">')
@example("`<i>`\n    <u>&amp;\\1\x1b[2J\ud800")
def test_users_text_stays_text(name):
    report = report_on(name)
    assert Parsed(report).markup <= Parsed(report_on("plain")).markup | {"br", "pre"}
    assert repr(report).replace("\n", "").isprintable()


@given(st.floats(0, 0.04))
def test_frames_keep_to_half_a_percent_of_a_core(frame_s):
    assert frame_s / pause_after(frame_s) < 0.005
    assert 0.5 <= pause_after(frame_s) <= pause_after(60.0) <= 10


def test_unrelated_readings_are_rarely_said_to_line_up():
    random = np.random.default_rng(0)
    for count in (8, 20, 100):
        alarms = sum(correlates(*random.random((2, count))) for _ in range(1000))
        assert alarms <= 10
    assert correlates(np.arange(20.0), np.arange(20.0) + random.normal(0, 3, 20))


def test_a_framework_outside_site_packages_is_not_the_users_code(monkeypatch):
    monkeypatch.setitem(
        sys.modules, "tf_keras", types.SimpleNamespace(__file__="/libs/tf_keras/__init__.py")
    )
    assert not is_user_file("/libs/tf_keras/src/engine.py")
    assert is_user_file("/libs/train.py")
