"""The kept capture, read by XProf itself."""

import json
import re

import jobs
import numpy as np
import planted
import pytest

import uplift_nb
from uplift_nb._api import profiling

convert = pytest.importorskip("xprof.convert.raw_to_tool_data")


def tables(file, tool):
    for table in json.loads(convert.xspace_to_tool_data([file], tool, {})[0]):
        columns = [column["id"] for column in table.get("cols", ())]
        rows = [[cell and cell.get("v") for cell in row["c"]] for row in table.get("rows", ())]
        yield table.get("p", {}), [dict(zip(columns, row, strict=False)) for row in rows]


def slow_input(**options):
    return jobs.compiled(step_s=0.005, **options), jobs.batches(30).map(jobs.slowly(0.03))


def slow_loop():
    model, data = slow_input()
    step = jobs.graph_step(model=model)
    return (lambda batch: step(*batch)), data


# XProf says the second once 3% of a step is Python, so it depends on the machine.
UNDER_5_PERCENT = "NOT input-bound|POTENTIALLY input-bound .* 'All Others'"


@pytest.mark.parametrize(
    ("job", "verdict"),
    [
        pytest.param(slow_input, "HIGHLY input-bound", marks=pytest.mark.slow),
        pytest.param(planted.per_image, "input-bound", marks=pytest.mark.slow),  # it has a loop
        (lambda: slow_input(steps_per_execution=2), "HIGHLY input-bound"),  # the graph fetches
        pytest.param(slow_loop, "HIGHLY input-bound", marks=pytest.mark.slow),
        pytest.param(planted.cnn, UNDER_5_PERCENT, marks=pytest.mark.slow),
        pytest.param(planted.recurrent, UNDER_5_PERCENT, marks=pytest.mark.slow),
    ],
)
def test_xprof_finds_steps_and_a_verdict_and_agrees(job, verdict, tmp_path, monkeypatch):
    monkeypatch.setattr(profiling, "BASELINE_S", 0.1)
    report = uplift_nb.profile(*job(), logdir=tmp_path / "new")
    ours = report.to_dict()["capture"]
    assert list(tmp_path.glob("new/plugins/profile/*/*.xplane.pb")) == [
        type(tmp_path)(ours["file"])
    ]
    assert list(tmp_path.glob("new/events.out.tfevents.*"))

    overview = tables(ours["file"], "overview_page")
    facts, steps = next(table for table in overview if "input_conclusion" in table[0])
    assert re.search(verdict, facts["input_conclusion"])
    assert "No step" not in facts["input_conclusion"]
    # XProf leaves some steps out, so ours are picked by its numbers.
    capture, picked = report._capture, [int(step["stepnum"].split()[-1]) - 1 for step in steps]
    step_ms = 1e3 * np.diff(capture.edges_s)[picked].mean()
    wait_ms = 1e3 * capture.covered(["input wait"], capture.edges_s)[picked].mean()
    their_step_ms = np.mean([step["stepTimeMs"] for step in steps])
    their_wait_ms = np.mean([step["infeedTimeMs"] for step in steps])
    _, rows = next(tables(ours["file"], "framework_op_stats"))
    theirs = {row["operation"]: row["total_self_time"] / 1e6 / ours["steps"] for row in rows}
    in_layers = report.ops[~report.ops.layer.str.startswith("(")]
    mine = in_layers.groupby("op").total_s.sum().nlargest(5)
    worst = max(abs(theirs[op] / seconds - 1) for op, seconds in mine.items())
    print(
        f"{len(steps)} of {ours['steps']} steps: {step_ms:.2f} / {their_step_ms:.2f} ms; input "
        f"{wait_ms / step_ms:.1%} / {their_wait_ms / their_step_ms:.1%}; ops within {worst:.2%}"
    )
    assert len(steps) >= len(capture.edges_s) - 3 and worst < 0.02
    assert their_step_ms == pytest.approx(step_ms, rel=0.1)
    assert their_wait_ms / their_step_ms == pytest.approx(wait_ms / step_ms, abs=0.1)


@pytest.mark.slow
def test_a_second_capture_leaves_the_first(tmp_path, monkeypatch):
    monkeypatch.setattr("time.strftime", lambda *_: "same_second")
    for _ in range(2):
        uplift_nb.profile(jobs.compiled(), jobs.batches(8), logdir=str(tmp_path))
    assert len(list(tmp_path.rglob("*.xplane.pb"))) == 2
