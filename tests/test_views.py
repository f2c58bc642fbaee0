"""What a verdict shows, what it folds away, and what its page holds."""

import html
import json
import re
import sys
from dataclasses import replace
from pathlib import Path

import made_up
import pytest

import uplift_nb
from uplift_nb.__main__ import main
from uplift_nb._api.source_lines import read_line
from uplift_nb._core.edits import ChangedSource, Fix
from uplift_nb._core.outcome import Outcome, Trial
from uplift_nb._diagnosis.kinds import CAUSES, KINDS
from uplift_nb._frontends.exports import Exports
from uplift_nb._views.comparison import Comparison
from uplift_nb._views.report import Origin
from uplift_nb._views.view import Card

RECORDINGS = Path(__file__).parent / "recordings"
FASTER = Outcome(name="threads", verdict="faster", speedup=2.0, low=1.8, high=2.2)
CHANGED = ChangedSource("cell 2", "ds = ds.map(f)", 'ds = ds.map(f, 4)  # "</button>" & \'', 2)


def report_on(name):
    [path] = RECORDINGS.glob(f"*/{name}*")
    return uplift_nb.diagnose(uplift_nb.load(path))


def words_of(page):
    return " ".join(html.unescape(re.sub(r"<style>.*?</style>|<[^>]*>", " ", page)).split())


def tuning(*sources):
    arms = [Outcome(name="baseline", verdict="baseline"), FASTER]
    comparison = Comparison("gain", Card("Tuned", "Faster."), arms, ())
    return uplift_nb.Tuning(dataset=None, code="_private", comparison=comparison, _fix=Fix(sources))


def test_a_healthy_verdict_shows_two_lines_and_the_bar():
    report = report_on("recurrent_model")
    shown, folded = report._repr_html_().split("<details>")
    assert re.fullmatch(r"Healthy: [^.]* Steps [^.]*\. [\d.]+ s in all: ■.*", words_of(shown))
    assert "<img" in folded and "<img" not in shown


def test_a_problem_adds_its_line_fix_and_next_action_in_the_same_order_in_text():
    [path] = RECORDINGS.glob("*/callback_that_is_slow_once*")
    origin = Origin(lambda file, line: "upload(weights)")
    report = uplift_nb.diagnose(uplift_nb.Recording(uplift_nb.load(path)._runs, _origin=origin))
    shown, folded = map(words_of, report._repr_html_().split("<details>"))
    parts = ["Losing time", "`?Upload", " in all:", r"upload\(weights\)", "Fix:", "Next:"]
    for view in (shown, str(report).split("\n\n")[0]):
        assert re.match(".*".join(parts), view, re.S)
    assert "after warm-up" in folded and "after warm-up" not in shown


def test_a_verdict_on_validation_shows_the_validations_steps_and_stages():
    report = report_on("the_slow_stage_of_a_loops_validation")
    [slowest] = [row for row in report._page().measurements.stages if row.share > 0.5]
    assert "map(lambda: pause)" in slowest.label
    _, steps, stages = report._live_page().measurements.charts
    assert steps.title.startswith("Validation")
    assert max(steps.series, key=lambda part: part.values.sum()).label == "Input wait"
    assert max(stages.bars, key=lambda bar: bar.value).colour == slowest.colour


def test_memory_gets_a_chart_only_where_it_moves():
    simulated = Path(uplift_nb.__file__).parent / "simulated"
    for name, titles in (("memory-leak", ["Memory, GB"]), ("hot-gpu", [])):
        page = uplift_nb.diagnose(uplift_nb.load(simulated / f"{name}.uplift"))._page()
        assert [chart.title for chart in page.measurements.static_charts] == titles


def test_no_finding_is_headed_as_healthy_or_as_unknown():
    for name, kind in KINDS.items():
        assert kind.title or kind.cause in set(CAUSES) - {"compute", "unknown"}, name


def test_one_long_pause_is_not_given_as_a_huge_percentage():
    seconds = made_up.steady(400, 0.001)
    seconds[200] = 5
    text = str(made_up.Clockwork().train(0.0, seconds).recording())
    assert "far longer than the rest" in " ".join(text.split())
    assert not re.search(r"\d{4}%|[2-9]\d\d%", text)


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ("    time.sleep(0.1)  # the token is abc", "time.sleep(0.1)"),
        ("get('https://me:abc@host/#1', \"it's \\\" abc\")", "get('…', \"…\")"),
        ('query = """a"bc', 'query = """…"""'),
    ],
)
def test_a_quoted_line_holds_no_string_and_no_comment(tmp_path, line, shown):
    (tmp_path / "train.py").write_text(f"import time\n{line}\n")
    assert read_line(str(tmp_path / "train.py"), 2) == shown
    assert read_line(str(tmp_path / "train.py"), 3) == read_line(str(tmp_path / "gone.py"), 1) == ""


def test_the_page_carries_experiments_and_the_diff_and_says_that_it_holds_source(tmp_path):
    run = made_up.recording(wait_s=0.05)._runs[0]
    run = replace(run, trials=(Trial("parallelism", (FASTER,), True),))
    uplift_nb.Recording([run]).save(tmp_path / "run")
    own = uplift_nb.Recording([run], _origin=Origin(results=(tuning(CHANGED)._result(),)))
    pages = []
    for recording in (own, uplift_nb.load(tmp_path / "run")):
        exports = Exports(None, tmp_path / "run.html", None, overwrite=False)
        assert exports.write(recording, uplift_nb.diagnose(recording)) == [
            f"Wrote the page to {tmp_path / 'run.html'}"
        ]
        pages.append((tmp_path / "run.html").read_text())
        assert "Experiment: parallelism With threads , steps are 2.0x" in words_of(pages[-1])
        assert "<button" not in pages[-1]
    assert "+ds = ds.map(f, 4)" in pages[0] and "holds a few lines of your source" in pages[0]
    assert "ds.map" not in pages[1] and "holds no line" in pages[1]


def test_the_button_carries_the_whole_changed_cell_and_generated_code_is_not_shown():
    result = tuning(CHANGED, replace(CHANGED, name="data.py", cell=None))
    page = result._repr_html_()
    [arguments] = re.findall(r'data-commandlinker-args="([^"]*)"', page)
    assert json.loads(html.unescape(arguments))["args"]["text"] == CHANGED.after
    assert page.count("</button>") == 2 and "Copy the diff" in page
    assert "_private" not in page + repr(result)


@pytest.mark.parametrize(
    ("paths", "names"),
    [(("a/slow", "b/<fixed>"), ("slow", "<fixed>")), (("a/run", "b/run"), ("a/run", "b/run"))],
)
def test_compare_shows_two_runs_by_their_file_names(tmp_path, monkeypatch, capsys, paths, names):
    monkeypatch.chdir(tmp_path)
    for path, wait_s in zip(paths, (0.05, 0.0), strict=True):
        Path(path).parent.mkdir()
        made_up.recording(wait_s=wait_s).save(path)
    monkeypatch.setattr(sys, "argv", ["uplift-nb", "compare", "--html", "c.html", *paths])
    assert main() == 0
    printed, page = capsys.readouterr().out, words_of(Path("c.html").read_text())
    assert printed.endswith(f"Wrote the page to {tmp_path / 'c.html'}\n")
    for view in (printed, page):
        assert f"{names[0]} (before)" in view and f"{names[1]} (after)" in view
