"""`uplift-nb`, run as users run it."""

import contextlib
import json
import os
import subprocess
import sys

import pyte
import pytest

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
    assert "The slow stage is `map(prepare)`, in `remove_specks`" in done.stdout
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
        (["fly"], "invalid choice"),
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
    assert len({line for line in statuses if line.startswith("uplift-nb | ")}) >= 2
    scrolled = ["".join(row[x].data for x in range(80)) for row in screen.history.top]
    lines = [line.strip() for line in scrolled + screen.display]
    assert lines[:60] == [f"step {number}" for number in range(60)]
    assert "Healthy: the model is the limit" in lines
    assert not [line for line in lines if "uplift-nb |" in line]


@pytest.mark.parametrize(
    ("target", "ending", "status"),
    [
        ("median_s=5", "", 0),
        ("median_s=0.001", "", 3),
        ("median_s=0.001", "raise SystemExit(7)", 7),
        ("median=1", "", 2),
        ("median_s=soon", "", 2),
    ],
)
def test_a_missed_target_has_its_own_status(run, target, ending, status):
    done = run(
        "run", "--target", "p95_s=9", "--target", target, "train.py", script=TRAINING + ending
    )
    assert done.returncode == status
    assert ("Target met: p95" in done.stdout) == (status != 2)
