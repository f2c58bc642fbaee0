"""`uplift-nb`, run as users run it."""

import contextlib
import json
import os
import subprocess
import sys

import made_up
import numpy as np
import pyte
import pytest

import uplift_nb
from uplift_nb._frontends.commands import parse_targets
from uplift_nb._frontends.notebook import words

COMMAND = [sys.executable, "-m", "uplift_nb"]
# Trains without TensorFlow, which takes seconds to import.
TRAINING = """
import time, uplift_nb
for number in range(30):
    with uplift_nb.step(examples=8):
        time.sleep(0.04)
"""


@pytest.fixture
def run(tmp_path):
    def run(*arguments, script=""):
        (tmp_path / "train.py").write_text(script)
        return subprocess.run([*COMMAND, *arguments], cwd=tmp_path, capture_output=True, text=True)

    return run


@pytest.mark.slow
def test_demo_finds_its_slow_stage(run):
    done = run("demo")
    assert done.returncode == 0
    assert "The slow stage is `map(prepare)`, in `read_picture`" in done.stdout
    assert "A pause simulates slow storage" in done.stdout
    assert "uplift_nb:" not in done.stderr


def test_script_sees_what_python_would_show_it(run, tmp_path):
    (tmp_path / "helper.py").write_text("")
    script = "import sys, helper\nprint(__name__, __file__, sys.argv, sys.path[0])"
    arguments = ["train.py", "--json", "mine", "-h", "--", "two words"]
    watched = run("run", *arguments, script=script)
    alone = subprocess.run(
        [sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True
    )
    assert watched.stdout.startswith(alone.stdout)
    assert "No training was seen" in watched.stdout


@pytest.mark.parametrize(
    "ending", ["", "raise SystemExit(7)", "raise SystemExit('no data')", "{}['key']", "def ("]
)
def test_status_and_error_are_the_scripts_own(run, tmp_path, ending):
    watched = run("run", "train.py", script=ending)
    alone = subprocess.run(
        [sys.executable, "train.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert (watched.returncode, watched.stderr) == (alone.returncode, alone.stderr)


def test_interrupted_script_leaves_its_report(run, tmp_path):
    script = f"import os\nos.chdir('..'){TRAINING}raise KeyboardInterrupt"
    done = run("run", "--json", "report.json", "train.py", script=script)
    assert done.returncode == 130
    assert "cut short by KeyboardInterrupt" in done.stdout
    assert "\x1b" not in done.stdout + done.stderr
    assert json.loads((tmp_path / "report.json").read_text())["steps"]["count"] == 29


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "required"),
        (["fly"], "no command"),
        (["run"], "name the script"),
        (["run", "absent.py"], "absent.py: No such file"),
        (["run", "."], "Is a directory"),
        (["run", "--jsn", "a", "train.py"], "--jsn"),
        (["run", "--json", "absent/report.json", "train.py"], "there is no folder"),
        (["run", "--json", ".", "train.py"], "is a folder"),
        (["run", "--json", "train.py", "train.py"], "looks like your code"),
    ],
)
def test_refusals_come_first_and_name_their_cause(run, arguments, cause):
    done = run(*arguments, script="print('it ran')")
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_terminal_shows_a_live_status_and_then_only_the_output(tmp_path):
    (tmp_path / "train.py").write_text(TRAINING.replace("30", "60") + "    print('step', number)\n")
    ours, theirs = os.openpty()
    screen = pyte.HistoryScreen(80, 24, history=200)
    terminal, statuses = pyte.ByteStream(screen), set()
    options = {"stdout": theirs, "stderr": theirs, "env": os.environ | {"TERM": "xterm"}}
    with subprocess.Popen([*COMMAND, "run", "train.py"], cwd=tmp_path, **options):
        os.close(theirs)
        with contextlib.suppress(OSError):  # how Linux says that the other side has closed
            while output := os.read(ours, 4096):
                terminal.feed(output)
                statuses.add(screen.display[-1].strip())
    os.close(ours)
    assert any(line.startswith("uplift-nb | The time is inside the step") for line in statuses)
    scrolled = ["".join(row[x].data for x in range(80)) for row in screen.history.top]
    lines = [line.strip() for line in scrolled + screen.display]
    assert lines[:60] == [f"step {number}" for number in range(60)]
    assert "The time is inside the step" in lines
    assert not [line for line in lines if "uplift-nb |" in line]


@pytest.mark.parametrize(
    ("target", "ending", "status"),
    [
        ("median_s=5000ms", "", 0),
        ("utilization=80%", "", 4),
        ("median_s=0.001", "", 3),
        ("median_s=0.001", "raise SystemExit(7)", 7),
        ("median=1", "", 2),
    ],
)
def test_a_missed_target_has_its_own_status(run, target, ending, status):
    done = run(
        "run", "--target", "p95_s=9", "--target", target, "train.py", script=TRAINING + ending
    )
    assert done.returncode == status
    assert ("Target met: p95" in done.stdout) == (status != 2)


def test_a_gate_does_not_pass_a_script_that_never_trained(run):
    assert run("run", "--target", "median_s=5", "train.py").returncode == 4


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ("median_s=50ms", 0.05),
        ("median_s = 50 MS", 0.05),
        ("p95_s=2s", 2),
        ("p95_s=5e-2", 0.05),
        ("utilization=80%", 0.8),
        ("variation=150%", 1.5),
        ("speedup=1.5x", 1.5),
        ("examples_per_s=12,000", 12_000),
    ],
)
def test_targets_take_units(typed, value):
    assert getattr(parse_targets([typed]), typed.partition("=")[0].strip()) == value


@pytest.mark.parametrize(
    ("typed", "says"),
    [
        ("utilization=80", "utilization=80% or utilization=0.8"),
        ("variation=20", "variation=20%"),
        ("utilization=120%", "from 0 to 1"),
        ("median_s=80%", "median_s=50ms"),
        ("median_s=0,050", "median_s=50ms"),
        ("median_s=soon", "median_s=50ms"),
    ],
)
def test_a_target_that_could_be_misread_is_refused_with_the_form_to_type(typed, says):
    with pytest.raises(uplift_nb.UpliftError, match=says):
        parse_targets([typed])


@pytest.mark.slow
def test_a_comparison_that_settles_nothing_has_its_own_status(run, tmp_path):
    made_up.recording().save(tmp_path / "a")
    made_up.recording(count=5).save(tmp_path / "short")
    noisy = np.repeat([0.005, 0.02] * 3, 10)
    made_up.Clockwork().train(0.0, noisy).recording().save(tmp_path / "noisy")
    for name, status in (("a", 0), ("short", 4), ("noisy", 4)):
        assert run("compare", "--tolerance", "10%", "a", name).returncode == status


def test_the_script_decides_what_is_imported(run, tmp_path):
    (tmp_path / "job").mkdir()
    for name in ("statistics", "json", "html"):
        (tmp_path / "job" / f"{name}.py").write_text("MINE = True")
    # A stand-in for the framework, whose import is what starts the watching.
    (tmp_path / "job" / "keras.py").write_text("")
    (tmp_path / "job" / "train.py").write_text(
        "import sys, json\nassert 'numpy' not in sys.modules\nimport keras, html, statistics\n"
        f"assert html.MINE and statistics.MINE and sys.modules['json'].MINE{TRAINING}"
    )
    done = run("run", "--json", "report.json", "job/train.py")
    assert (done.returncode, done.stderr) == (0, "")
    assert json.loads((tmp_path / "report.json").read_text())["steps"]["count"] == 29


def test_training_on_a_thread_that_is_not_joined_is_judged(run):
    script = f"import threading\nthreading.Thread(target=exec, args=({TRAINING!r}, {{}})).start()"
    done = run("run", "train.py", script=script)
    assert (done.returncode, done.stderr) == (0, "")
    assert "29 steps after warm-up" in done.stdout


@pytest.mark.parametrize("is_there_before", [True, False])
def test_a_json_file_of_the_users_is_never_replaced(run, tmp_path, is_there_before):
    mine = '{\n  "format_version": 1,\n  "loss": 0.1\n}'
    if is_there_before:
        (tmp_path / "out.json").write_text(mine)
    done = run(
        "run", "--json", "out.json", "train.py", script=f"open('out.json','w').write({mine!r})"
    )
    assert (done.returncode, (tmp_path / "out.json").read_text()) == (2, mine)
    assert "is no earlier report" in done.stderr


def test_a_script_that_fails_before_training_replaces_nothing_and_leaves_no_stub(run, tmp_path):
    made_up.recording().save(tmp_path / "old.uplift")
    old = (tmp_path / "old.uplift").read_bytes()
    script = "import uplift_nb\nwith uplift_nb.step():\n    1 / 0"
    for flags in (["--save", "old.uplift", "--overwrite"], ["--save", "new", "--json", "new.json"]):
        assert run("run", *flags, "train.py", script=script).returncode == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["old.uplift", "train.py"]
    assert (tmp_path / "old.uplift").read_bytes() == old


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (r"save C:\new\run 1.uplift", [r"C:\new\run 1.uplift"]),
        ("save run #2.uplift --overwrite", ["run #2.uplift", "--overwrite"]),
        ("save --overwrite run # 2.uplift", ["--overwrite", "run # 2.uplift"]),
        ("save bob's run#1  # to share --overwrite", ["bob's run#1"]),
        ("save a.uplift #old", ["a.uplift"]),
        (r'save "a\b #1"  # quoted', [r"a\b #1"]),
        (r"save my\ run", ["my run"]),
        (r"report my run --html out\a.html", ["my run", "--html", r"out\a.html"]),
        (r"compare runs\a 'runs\b c'", [r"runs\a", r"runs\b c"]),
        ("report  # again", []),
    ],
)
def test_the_magic_takes_a_name_as_it_was_typed(line, expected):
    assert words.split(line)[1:] == expected
