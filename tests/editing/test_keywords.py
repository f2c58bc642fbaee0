"""Arguments are set on the very call that ran, in its own layout. No framework takes part."""

import runpy
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from uplift_nb._core.edits import CallSite
from uplift_nb._experiments.editing.keywords import set_keywords


class Loader:
    def __init__(self, data, batch_size=1, num_workers=0, *, pin=None):
        self.site = CallSite.of(sys._getframe(1))
        self.settings = data, batch_size, num_workers, pin


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(text, encoding="utf-8"):
        (tmp_path / "job.py").write_bytes(text.encode(encoding))
        return runpy.run_path(str(tmp_path / "job.py"), {"Loader": Loader})["it"]

    return run


def with_workers(loader, **more):
    return set_keywords(loader.site, Loader, {"num_workers": 4, **more})


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("it = Loader(1)  # é\n", "it = Loader(1, num_workers=4)  # é\n"),
        ("it = Loader('é', 8, 0)", "it = Loader('é', 8, 4)"),
        ("it = Loader(1, num_workers = 0)\n", "it = Loader(1, num_workers = 4)\n"),
        ("a, it = Loader(1), Loader(1)\n", "a, it = Loader(1), Loader(1, num_workers=4)\n"),
        (
            "it = Loader(\n    1,\n    batch_size=8,  # fits\n)\n",
            "it = Loader(\n    1,\n    batch_size=8,  # fits\n    num_workers=4,\n)\n",
        ),
        (
            "it = Loader(\n  1,  # data\n  8  # fits\n)\n",
            "it = Loader(\n  1,  # data\n  8,  # fits\n  num_workers=4\n)\n",
        ),
        (
            "it = Loader(1,\n            8)\n",
            "it = Loader(1,\n            8,\n            num_workers=4)\n",
        ),
        (
            "def f():\r\n\treturn Loader(\r\n\t\t1,\r\n\t)\r\nit = f()\r\n",
            "def f():\r\n\treturn Loader(\r\n\t\t1,\r\n\t\tnum_workers=4,\r\n\t)\r\nit = f()\r\n",
        ),
    ],
)
def test_the_layout_stays_and_git_applies_the_diff(run, tmp_path, before, after):
    fix = with_workers(run(before))
    assert [source.after for source in fix.sources] == [after], fix
    assert (tmp_path / "job.py").read_bytes() == before.encode()
    subprocess.run(["git", "apply", "-"], input=fix.diff.encode(), check=True)
    assert (tmp_path / "job.py").read_bytes() == after.encode()


def test_an_argument_is_taken_away_in_a_file_of_another_encoding(run):
    loader = run("# coding: latin-1\nit = Loader('é', pin=True)\n", "latin-1")
    assert "+it = Loader('é', num_workers=4)\n" in with_workers(loader, pin=None).diff


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("more = {}\nit = Loader(1, **more)\n", "takes `**more`"),
        ("import functools\nit = functools.partial(Loader, 1)()\n", "not `Loader`"),
    ],
)
def test_without_a_diff_the_change_is_put_in_words(run, text, why):
    fix = with_workers(run(text))
    assert fix.diff is None and why in fix.notes[0]
    assert fix.steps == ("Pass `num_workers=4` in the `Loader(...)` call at job.py line 2.",)


def test_a_file_may_be_edited_anywhere_but_in_the_code_that_ran(run, tmp_path):
    text = "def make():\n    return Loader(1, 8)\nit = make()\n"
    loader = run(text)
    (tmp_path / "job.py").write_text(f"import os\n\n{text}".replace("8)", "8)  # new"))
    assert with_workers(loader).sources[0].after.splitlines()[3].endswith("num_workers=4)  # new")
    (tmp_path / "job.py").write_text(text.replace("8", "16"))
    fix = with_workers(loader)
    assert fix.diff is None and "job.py has been edited since it ran" in fix.notes[0]
    (tmp_path / "job.py").unlink()
    assert "job.py line 2" in with_workers(loader).steps[0]


@pytest.mark.parametrize(
    "cell",
    [
        "\n\n%pwd\nit = Loader(1)\nit",
        "%%time\n# the data\nit = Loader(1)\nit.settings",
        "%%capture\nit = Loader(1)",
        "def make():\n    %pwd\n    return Loader(1)\nhere = %pwd\nit = make()",
        "import asyncio\nawait asyncio.sleep(0)\nit = Loader(1)",
    ],
)
def test_a_cell_keeps_its_magics(shell, cell):
    shell.user_ns["Loader"] = Loader
    for text in ("it = Loader(1)", cell, "other = Loader(1)"):
        shell.run_cell(text, store_history=True).raise_error()
    [source] = with_workers(shell.user_ns["it"]).sources
    assert (source.cell, source.after) == (2, cell.replace("(1)", "(1, num_workers=4)"))
    assert source.diff.startswith("--- cell 2\n+++ cell 2\n") and "No newline" not in source.diff


GAPS = st.sampled_from(["", " ", "\n    ", "  # note\n\t", "\n\n  # above\n  "])


@settings(max_examples=40)
@given(st.lists(GAPS, min_size=5, max_size=5), st.booleans(), st.booleans(), st.data())
def test_any_layout_gives_the_wanted_arguments(tmp_path_factory, gaps, has_comma, is_crlf, data):
    args = data.draw(
        st.sampled_from([["1"], ["1", "8", "2"], ["1", "pin=3"], ["1", "num_workers=0", "pin=3"]])
    )
    inside = ",".join(gap + arg for gap, arg in zip(gaps, args, strict=False)) + "," * has_comma
    text = f"if True:\n  it = Loader({inside}{gaps[-1]})\n".replace(
        "\n", "\r\n" if is_crlf else "\n"
    )
    path = tmp_path_factory.mktemp("layout") / "job.py"
    path.write_bytes(text.encode())
    loader = runpy.run_path(str(path), {"Loader": Loader})["it"]
    [source] = with_workers(loader, pin=5).sources
    names = {"Loader": Loader}
    exec(source.after, names)
    assert names["it"].settings == (*loader.settings[:2], 4, 5)
    assert source.after.count("#") == text.count("#")
    assert source.after.count("\r\n") == source.after.count("\n") * is_crlf
