"""The manual's examples run, and its links lead somewhere."""

import ast
import inspect
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from jupyter_client.manager import start_new_kernel

import uplift_nb
from uplift_nb._diagnosis.kinds import KINDS
from uplift_nb._frontends.commands import command_parser, magic_parser

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
# What the examples take for granted. Experiments get a short budget, as only the call is tested.
GIVEN = """\
import keras, numpy as np, tensorflow as tf, uplift_nb
from uplift_nb._api import experimenting

open_harness = experimenting.open_harness
experimenting.open_harness = lambda *args, **more: open_harness(*args[:3], 2, *args[4:], **more)
rows = np.ones((640, 8), "float32"), np.ones((640, 1), "float32")
dataset = train_ds = other_ds = tf.data.Dataset.from_tensor_slices(rows).batch(32)
model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
loader, learn = [range(4)] * 12, print
"""
SCRIPT = "import uplift_nb\nfor _ in range(12):\n    with uplift_nb.step():\n        pass\n"
# These would reach beyond this machine, or are run by other tests, so only their words are checked.
ELSEWHERE = re.compile(
    r"cloud_monitoring|%uplift cluster|--expose|uplift-nb (demo|doctor)|TF_CONFIG"
)


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [code for language, code in found if language in languages]


def commands(page):
    lines = "".join(blocks(page, "sh", "console")).splitlines()
    return [line for line in lines if "uplift-nb " in line.partition("#")[0]]


def words_after(name, line):
    words = shlex.split(line, comments=True)
    return words[words.index(name) + 1 :]


@pytest.mark.slow
def test_examples_run(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    manager, client = start_new_kernel(cwd=tmp_path, startup_timeout=240)

    def run(code):
        printed = []
        options = {"output_hook": lambda message: printed.append(message["content"].get("text"))}
        reply = client.execute_interactive(code, timeout=240, **options)["content"]
        assert reply["status"] == "ok", (code, reply.get("evalue"))
        assert not re.search("UsageError|turned off", str(printed)), (code, printed)

    try:
        run(GIVEN)
        for page in PAGES:
            for code in blocks(page, "python"):
                if not ELSEWHERE.search(code):
                    run(code)
                    run("model.fit(dataset, verbose=0)")
            for line in commands(page):
                if not ELSEWHERE.search(line) and "runs/" not in line:
                    command = [sys.executable, "-m", "uplift_nb", *words_after("uplift-nb", line)]
                    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
                    assert (done.returncode, done.stderr) == (0, ""), line
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_parses_and_every_link_resolves(page):
    for line in commands(page):
        command_parser().parse_args(words_after("uplift-nb", line))
    for code in blocks(page, "python", ""):
        for line in re.findall(r"^%uplift .*", code, re.MULTILINE):
            magic_parser().parse_args(words_after("%uplift", line))
        for call in ast.walk(ast.parse(code)) if "cloud_monitoring" in code else ():
            if isinstance(call, ast.Call) and call.func.attr == "with_cloud_monitoring":
                signature = inspect.signature(uplift_nb.Recording().with_cloud_monitoring)
                signature.bind(*call.args, **{word.arg: word for word in call.keywords})
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_every_kind_of_finding_is_documented():
    pages = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    assert [name for name in KINDS if f"`{name}`" not in pages] == []
