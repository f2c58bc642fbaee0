"""Runs the notebooks' set-up cell as on Colab, in an environment that lacks the kit.

python colab_setup.py FOLDER_WITH_THE_WHEEL
"""

import json
import os
import sys
import types
from importlib import metadata, util
from pathlib import Path

import ipywidgets  # noqa: F401  Colab has imported it before the first cell
from IPython.core.interactiveshell import InteractiveShell

NOTEBOOK = Path(__file__).resolve().parents[2] / "notebooks" / "tpu-is-idle.ipynb"


def versions():
    return {distribution.name: distribution.version for distribution in metadata.distributions()}


cells = json.loads(NOTEBOOK.read_text("utf-8"))["cells"]
set_up = "".join(next(cell["source"] for cell in cells if cell["id"] == "set-up"))
os.chdir(sys.argv[1])
assert not util.find_spec("uplift_nb")
before = versions()

sys.modules["google.colab"] = types.ModuleType("google.colab")
shell = InteractiveShell.instance()
for cell in (set_up, "%load_ext uplift_nb", "import bqplot, tensorflow"):
    shell.run_cell(cell).raise_error()
after = versions()
assert before.items() <= after.items(), set(before.items()) - set(after.items())
print("The cell added:", *(f"{name} {after[name]}" for name in sorted(set(after) - set(before))))
