"""Reports, tables and comparisons of saved runs, through the command."""

import csv
import json
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import made_up
import numpy as np
import pytest

import uplift_nb
from uplift_nb import UpliftError
from uplift_nb.__main__ import main
from uplift_nb._core.measurements import Setting, Stage
from uplift_nb._core.source import Source

FIXTURE = Path(__file__).parent / "version-1.uplift"
MARKUP, FORMULA = "<img src=x onerror=alert(1)>\x1b[2J", '=HYPERLINK("x"),\n1'


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["uplift-nb", *map(str, arguments)])
        return main(), *capsys.readouterr()

    return command


def named(name):
    run = made_up.recording(host_s=0.02, callback=name)._runs[0]
    stage = Stage("map", f"map({name})", "map", Source(name, name, 1), per_batch_s=0.001)
    setting = Setting(0.0, name, name, {name: name})
    return uplift_nb.Recording([replace(run, stages=(stage,), setting=setting)])


def tags_of(page):
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(page)
    return tags


def test_a_report_needs_neither_tensorflow_nor_widgets(tmp_path):
    hidden = "tensorflow", "keras", "jax", "ipywidgets", "bqplot", "IPython"
    script = f"import sys\nsys.modules.update(dict.fromkeys({hidden}))\n"
    script += "from uplift_nb.__main__ import main\nsys.exit(main())"
    arguments = ["report", "--json", "r.json", "--html", "r.html", "--tables", "t", FIXTURE]
    done = subprocess.run(
        [sys.executable, "-c", script, *arguments], cwd=tmp_path, capture_output=True
    )
    assert (done.returncode, done.stderr) == (0, b"")
    assert b"Waiting for input" in done.stdout
    assert json.loads((tmp_path / "r.json").read_text())["cause"] == "input"
    assert len(list((tmp_path / "t").iterdir())) == 8


def test_the_page_is_self_contained_and_names_stay_text(command, tmp_path):
    named(MARKUP).save("a")
    status, printed, _ = command("report", "--html", "a.html", "a")
    page = (tmp_path / "a.html").read_text()
    assert status == 0
    assert "\x1b" not in printed
    assert "&lt;img src=x" in page
    compared = uplift_nb.compare(made_up.recording(), named(MARKUP))._repr_html_()
    for tag, attributes in tags_of(page + compared):
        assert tag not in ("script", "link", "iframe", "a")
        assert attributes.get("src", "data:").startswith("data:")
        assert "onerror" not in attributes


def test_a_formula_stays_text_in_csv_and_whole_in_json(command, tmp_path):
    named(FORMULA).save("a")
    assert command("report", "--tables", "t", "a")[0] == 0
    for table, column in (
        ("steps", "host_function"),
        ("stages", "function"),
        ("findings", "function"),
    ):
        with (tmp_path / "t" / f"{table}.csv").open(newline="") as stream:
            rows = list(csv.DictReader(stream))
        assert rows[-1][column] == f"'{FORMULA}"
        assert not [cell for row in rows for cell in row.values() if cell.startswith("=")]
        assert json.loads((tmp_path / "t" / f"{table}.json").read_text())[-1][column] == FORMULA


def test_only_an_earlier_report_is_replaced_unasked(command, tmp_path):
    made_up.recording().save("a")
    (tmp_path / "mine").write_text("mine")
    saved = (tmp_path / "a").read_bytes()
    for _ in range(2):
        assert command("report", "--json", "r.json", "--html", "r.html", "a")[0] == 0
    assert command("report", "--tables", "t", "a")[0] == 0
    for arguments in (
        ["--html", "mine"],
        ["--json", "a", "--overwrite"],
        ["--tables", "t"],
        ["--tables", "mine"],
    ):
        status, printed, error = command("report", *arguments, "a")
        assert (status, printed) == (2, "")
        assert arguments[1] in error
    assert ((tmp_path / "mine").read_text(), (tmp_path / "a").read_bytes()) == ("mine", saved)
    assert command("report", "--overwrite", "--html", "mine", "--tables", "t", "a")[0] == 0


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ("report quick --target median_s=0.02", 0),
        ("report slow --target median_s=0.012", 3),
        ("report absent", 2),
        ("compare quick again", 0),
        ("compare slow quick", 0),
        ("compare quick slow", 3),
        ("compare quick slow --tolerance 0.5", 0),
        ("compare quick slow --tolerance 50", 2),
        ("compare slow quick --target speedup=1.3 --target median_s=0.02", 0),
        ("compare slow quick --target speedup=2", 3),
        ("compare slow quick --target p95_s=0.001", 3),
        ("compare quick empty", 2),
    ],
)
def test_exit_status(command, arguments, status):
    made_up.recording().save("quick")
    made_up.recording(seed=1).save("again")
    made_up.recording(compute_s=0.015).save("slow")
    uplift_nb.Recording().save("empty")
    assert command(*arguments.split())[0] == status


def rate(run):
    """Examples a second, over all the time after start-up."""
    seconds = uplift_nb.diagnose(uplift_nb.Recording([run])).to_dict()["time"]
    return run.steps.examples[1:].sum() / (seconds["total_s"] - seconds["startup_s"])


def test_compare_says_what_changed_and_what_it_cannot_prove():
    before = uplift_nb.load(FIXTURE)
    old = before._runs[1]
    new = replace(
        made_up.recording()._runs[0],
        stages=(*old.stages, Stage("cache", "cache()", "cache")),
        setting=replace(old.setting, versions={**old.setting.versions, "keras": "9.9"}),
        cores=64,
    )
    comparison = uplift_nb.compare(uplift_nb.Recording([old]), uplift_nb.Recording([new]))
    frame, text = comparison.to_frame(), " ".join(str(comparison).split())
    assert frame["verdict"].tolist() == ["baseline", "faster"]
    assert frame["speedup"].iloc[1] == pytest.approx(rate(new) / rate(old), 0.02)
    for words in (
        "not a controlled experiment",
        "→ cache()",
        "to 9.9",
        "Cores: 2 to 64",
        "Input wait",
    ):
        assert words in text
    assert "python" not in text
    with pytest.raises(UpliftError, match=r"uplift_nb\.load"):
        uplift_nb.compare("a.uplift", before)


def test_noise_is_seldom_called_a_change_and_a_few_steps_never():
    def noisy(seed, count=120):
        drift = np.repeat(made_up.steady(count // 6, 1, 0.1, seed + 1000), 6)
        return (
            made_up.Clockwork()
            .train(0.0, drift * made_up.steady(count, 0.01, 0.3, seed))
            .recording()
        )

    def verdict(before, after):
        return uplift_nb.compare(before, after)._outcomes[1].verdict

    verdicts = [verdict(noisy(seed), noisy(seed + 100)) for seed in range(40)]
    assert sum(found in ("faster", "slower") for found in verdicts) <= 3
    assert verdict(made_up.recording(5), made_up.recording(5, compute_s=0.02)) == "inconclusive"


@pytest.mark.parametrize(("steps", "step_s", "status"), [(30, 0.02, 4), (120, 0.02, 3)])
def test_fewer_and_slower_steps_of_unknown_size_are_no_regression(command, steps, step_s, status):
    made_up.recording(120, 0.01, examples=np.nan).save("before")
    made_up.recording(steps, step_s, examples=np.nan).save("after")
    found, printed, _ = command("compare", "before", "after")
    assert found == status and ("batch size may have changed" in printed) == (status == 4)


def in_epochs(ending_s=0.0, validation_s=0.0):
    clock = made_up.Clockwork()
    for epoch in range(5):
        clock.epoch = epoch
        host_s = np.append(np.zeros(39), ending_s)
        clock.train(0.0, made_up.steady(40, 0.01, seed=epoch), host_s, callback="Save")
        clock.log.set_apart(clock.time, clock.time + validation_s)
        clock.time += validation_s
    return clock.recording()


@pytest.mark.parametrize("cost", ["ending_s", "validation_s"])
def test_a_cost_that_comes_once_an_epoch_is_a_regression(command, cost):
    in_epochs().save("before")
    in_epochs(**{cost: 0.6}).save("after")
    comparison = uplift_nb.compare(uplift_nb.load("before"), uplift_nb.load("after"))
    after = comparison.to_frame().loc["after"]
    assert after.verdict == "slower" and after.speedup == pytest.approx(0.4, abs=0.01)
    assert command("compare", "before", "after")[0] == 3
    assert command("compare", "after", "after")[0] == 0


def in_calls(steps_s, steps=40):
    """One call of `fit` for each entry."""
    runs, time = [], 1000.0
    for seed, step_s in enumerate(steps_s):
        clock = made_up.Clockwork(time=time).train(0.0, made_up.steady(steps, step_s, seed=seed))
        clock.origin, time = 1000.0, clock.time + 0.2
        runs.append(clock.run())
    return uplift_nb.Recording(runs)


def test_trials_of_unlike_speed_do_not_hide_a_regression_in_all_of_them():
    steps_s = np.array([0.005, 0.04, 0.01, 0.08, 0.02])
    after = uplift_nb.compare(in_calls(steps_s), in_calls(1.4 * steps_s)).to_frame().loc["after"]
    assert after.verdict == "slower" and after.low < after.speedup < after.high < 0.9


def test_calls_of_one_step_each_are_compared():
    before, slower = (in_calls([step_s] * 12, steps=1) for step_s in (0.05, 0.3))
    after = uplift_nb.compare(before, slower).to_frame().loc["after"]
    assert after.verdict == "slower" and after.speedup == pytest.approx(0.5, abs=0.03)
