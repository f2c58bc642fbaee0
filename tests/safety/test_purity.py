"""What the analysis makes of Python functions. Each case is a small program of its own."""

import pytest

from uplift_nb._experiments.purity.analysis import analyse
from uplift_nb._frameworks import registry  # noqa: F401  (it tells the analysis of each framework)

PRELUDE = """\
import functools, itertools, json, math, os, random, time, types
from pathlib import Path
import numpy as np
from PIL import Image
"""
PURE = {
    "image": """
SIDE, ROOT = 32, Path("photos")
MEAN = np.array([0.4, 0.5, 0.4])
def f(name):
    with Image.open(ROOT / name.decode()) as photo:
        pixels = np.asarray(photo.convert("RGB").resize((SIDE, SIDE), Image.Resampling.BICUBIC))
    pixels = pixels.astype("float32")
    pixels /= 255
    return pixels - MEAN
""",
    "files": """
def parse(lines, scale=2):
    rows = []
    for line in lines:
        rows.append([float(word) * scale for word in json.loads(line)])
    return rows
def f(path):
    time.sleep(0.001)
    with open(os.path.join("data", path.numpy().decode()), "rb") as file:
        return np.array(parse(file)), np.load(path)["x"]
""",
    "generator over arrays of its own": """
def build():
    table, labels = np.ones((9, 2)), np.zeros(9)
    mean = table.mean(0)
    def rows():
        for row, label in zip(table, labels):
            yield row - mean, label
    return rows
f = build()
""",
    "settings": """
CONFIG = {"side": 3}
print(min(CONFIG["side"], 2))
args = types.SimpleNamespace(scale=2)
class Reader:
    def __init__(self, side):
        self.side = side
    @property
    def area(self):
        return self.side**2
    def __call__(self, x):
        return x * self.area * CONFIG["side"] * args.scale
f = functools.partial(Reader(2))
""",
    "a copy is changed": """
TABLE = np.ones((4, 4))
def f(i):
    row = TABLE[i]
    row = row.copy()
    row[0] = 0
    return sorted(row, key=lambda v: -v)
""",
    "import inside": "def f(x):\n    from math import sqrt\n    return sqrt(x)",
    "library function": "f = np.sqrt",
    "one of two lambdas": "g, f = lambda x: random.random(), lambda x: x + 1",
}
READS = "\ndef f(x):\n    return x * LEVEL"
IMPURE = {
    "random": [
        "def f(x):\n    return x + 1 if x > 1e9 and random.random() < 0.1 else x",
        "def f(x):\n    return x + np.random.default_rng().normal()",
        "rng = np.random.default_rng(0)\ndef g(): return rng.random()\nf = lambda x: x + g()",
        "def f(x):\n    return list(map(lambda v: np.random.rand(), x))",
        "def f(x):\n    import pandas as pd\n    return x.sample(3)",
        "from random import gauss\ndef f(x, draw=gauss):\n    return draw(x, 1)",
        "def f(x):\n    return os.urandom(4)",
    ],
    "state": [
        "n = 0\ndef f(x):\n    global n\n    n += 1\n    return x",
        "def make():\n    n = 0\n    def f(x):\n        nonlocal n\n        n = x\n    return f\n"
        "f = make()",
        "class R:\n    shard = None\n    def get(self, i):\n        self.shard = i\nf = R().get",
        "seen = []\ndef f(x):\n    seen.append(x)",
        "def f(x, memo={}):\n    memo[x] = 1",
        "B = np.ones(3)\ndef f(x):\n    view = B.reshape(-1)[:2]\n    view *= x",
        "B = np.ones(3)\ndef g(out):\n    out[0] = 1\ndef f(x):\n    g(B)",
        "B = np.ones(3)\ndef f(x):\n    return np.multiply(x, 2, B)",
        "B = np.ones(3)\ndef f(x):\n    return np.clip(x, 0, 1, out=B)",
        "B = [np.ones(3)]\ndef f(x):\n    parts = []\n    parts.append(B[0])\n    parts[0][0] = x",
        "def f(x):\n    f.calls = 1",
        "def f(x):\n    np.save('a', x)",
        "def f(x):\n    open('a', 'w').close()",
    ],
    "changing": [
        f"LEVEL = 0\ndef ramp(epoch):\n    global LEVEL\n    LEVEL = epoch{READS}",
        f"LEVEL = 0{READS}\nLEVEL = 1",
        f"for LEVEL in range(2): pass{READS}",
        f"LEVEL = 0\ndef ramp(): globals()['LEVEL'] = 1{READS}",
        f"LEVEL = 0\ndef ramp(module): module.LEVEL = 1{READS}",
        f"LEVEL = np.ones(2)\ndef ramp(): LEVEL[:] = 1{READS}",
        f"LEVEL = np.ones(2)\nholder = types.SimpleNamespace(array=LEVEL){READS}",
        f"other = np.ones(2)\nLEVEL = other.reshape(-1){READS}",
        "C = {'a': 1}\ndef ramp(): C.update(a=2)\ndef f(x): return C['a']",
        "c = types.SimpleNamespace(a=1)\ndef ramp(): c.a = 2\ndef f(x): return c.a",
        "def make(labels): return lambda i: labels[i]\nf = make(np.ones(2))",
        "def make():\n    n = 0\n    def ramp():\n        nonlocal n\n        n = 1\n"
        "    return lambda x: n\nf = make()",
        "def f(x):\n    return time.time()",
    ],
    "unknown": [
        "count = itertools.count()\ndef f(x):\n    return next(count)",
        "def f(x):\n    return os.environ['LEVEL']",
        "def f(x):\n    return eval(x)",
        "def f(x):\n    return np.random.default_rng(x).random()",
        "def f(x):\n    Path(x).unlink()",
        "def f(x):\n    return getattr(np, x)()",
        "exec('def f(x): return x')",
        "@functools.cache\ndef g(x): return x\ndef f(x): return g(x)",
        "class A:\n    def __radd__(self, x): return random.random()\na = A()\nf = lambda x: x + a",
        "steps = [random.random]\ndef f(x): return steps[0]()",
    ],
}


@pytest.fixture
def program(tmp_path):
    def run(text):
        (tmp_path / "program.py").write_text(f"{PRELUDE}{text}")
        kept = {}
        code = compile((tmp_path / "program.py").read_text(), str(tmp_path / "program.py"), "exec")
        exec(code, kept)
        return kept

    return run


@pytest.mark.parametrize("text", PURE.values(), ids=PURE)
def test_ordinary_reading_and_decoding_is_pure(program, text):
    assert analyse(program(text)["f"]).risks == ()


@pytest.mark.parametrize(("kind", "text"), [(k, t) for k, texts in IMPURE.items() for t in texts])
def test_each_risk_is_found(program, kind, text):
    function = program(text)["f"]
    assert kind in {risk.kind for risk in analyse(function).risks}
    assert analyse(function, [function]).risks == ()


def test_it_tells_what_a_cache_would_assume(program):
    found = analyse(program(PURE["image"])["f"])
    assert found.reads_files
    assert set(found.constants) == {"ROOT", "SIDE", "MEAN"}


def test_a_buffer_that_is_given_out_again_is_told_from_other_state(program):
    names = program(
        "buffer, order = np.ones(2), [0, 1]\n"
        "def f():\n    buffer[:] = 1\n    yield buffer, 0\n"
        "def g():\n    order.reverse()\n    yield np.ones(2)"
    )
    assert [analyse(names[name]).reuses_buffer for name in "fg"] == [True, False]


def test_a_compiled_function_whose_class_names_no_module_is_a_question(program):
    names = program("def f(x):\n    return cythonised(x)")
    members = {"__slots__": (), "__module__": vars(slice)["start"], "__call__": abs}
    names["cythonised"] = type("cython_function_or_method", (), members)()
    assert [risk.kind for risk in analyse(names["f"]).risks] == ["unknown"]


def test_a_file_that_was_edited_since_is_not_believed(program, tmp_path):
    function = program("def f(x):\n    return random.random()")["f"]
    (tmp_path / "program.py").write_text(f"{PRELUDE}def f(x):\n    return x")
    assert [risk.kind for risk in analyse(function).risks] == ["unknown"]
