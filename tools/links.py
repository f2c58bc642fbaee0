"""Writes the badges and the Colab set-up cells from the git remote.

    python tools/links.py

Without a remote on GitHub there are no badges, and the cell installs an uploaded wheel.
"""

import json
import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
START, END = "<!-- badges -->", "<!-- /badges -->"
FIRST_NOTEBOOK = "training-is-slow.ipynb"

_UPLOADED = """\
    if not glob.glob("uplift_nb-*.whl"):
        from google.colab import files

        print("Upload the wheel that `pip wheel --no-deps .` makes in a clone of uplift_nb.")
        files.upload()
    source = max(glob.glob("uplift_nb-*.whl"), key=os.path.getmtime)
"""
_SET_UP = """\
# On Colab, this installs the kit and changes no package that is there. Elsewhere it does nothing.
import {modules}
from importlib import invalidate_caches, metadata, util

if "google.colab" in sys.modules and not util.find_spec("uplift_nb"):
{source}\
    pins = {{d.name: d.version for d in reversed(list(metadata.distributions())) if d.name}}
    with open("pins.txt", "w") as file:
        for name, version in pins.items():
            file.write(f"{{name}}=={{version}}\\n" if version.replace(".", "").isdigit() else "")
    tf_data = "" if util.find_spec("tensorflow") else "tensorflow-cpu"  # the TPU image has none
    %pip install --quiet --constraint pins.txt "{{source}}" {{tf_data}}
    invalidate_caches()
    print("No restart is needed." if util.find_spec("uplift_nb") else "Installing failed.")"""


def read_repository(root: Path = ROOT) -> str:
    """The "owner/name" of a remote on GitHub, `origin` first. Empty if there is none."""
    remotes = subprocess.check_output(["git", "remote", "-v"], cwd=root, text=True)
    found = re.findall(r"^(\S+)\t(?:\S*[@/])?github\.com[:/]([\w.-]+/[\w.-]+)/? ", remotes, re.M)
    _, name = min(found, key=lambda remote: remote[0] != "origin", default=("", ""))
    return str(name.removesuffix(".git"))


def set_up_cell(name: str) -> str:
    source = f'    source = "git+https://github.com/{name}"\n' if name else _UPLOADED
    return _SET_UP.format(modules="sys" if name else "glob\nimport os\nimport sys", source=source)


def badges(name: str, notebook: str) -> str:
    colab = f"https://colab.research.google.com/github/{name}/blob/main/notebooks/{notebook}"
    binder = f"https://mybinder.org/v2/gh/{name}/main?labpath=notebooks/{notebook}"
    links = (
        f"\n[![Open in Colab](https://colab.research.google.com/assets/colab-badge.svg)]({colab})"
        f"\n[![Open in Binder](https://mybinder.org/badge_logo.svg)]({binder})\n"
    )
    return START + (f"\n{links}\n" if name else "") + END


def rewritten(name: str, root: Path = ROOT) -> dict[Path, str]:
    """What each file should hold."""

    def with_badges(text: str, notebook: str) -> str:
        return re.sub(f"{START}.*?{END}", lambda _: badges(name, notebook), text, flags=re.S)

    readme = root / "README.md"
    files = {readme: with_badges(readme.read_text("utf-8"), FIRST_NOTEBOOK)}
    for path in sorted((root / "notebooks").glob("*.ipynb")):
        book = json.loads(path.read_text("utf-8"))
        for cell in book["cells"]:
            text = set_up_cell(name) if cell["id"] == "set-up" else "".join(cell["source"])
            cell["source"] = with_badges(text, path.name).splitlines(keepends=True)
        files[path] = json.dumps(book, indent=1, ensure_ascii=False, sort_keys=True) + "\n"
    return files


if __name__ == "__main__":
    for file, content in rewritten(read_repository()).items():
        file.write_text(content, "utf-8")
