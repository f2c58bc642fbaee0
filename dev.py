"""Sets a checkout up in its own virtual environment, and runs a task there.

    python dev.py tour    open the tour notebook in JupyterLab
    python dev.py test    run the tests
    python dev.py lint    run ruff, mypy and the import rules

Further arguments go to JupyterLab or to pytest.
"""

import os
import subprocess
import sys
import venv
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parent
HOME = ROOT / ".venv"
PROGRAMS = HOME / ("Scripts" if os.name == "nt" else "bin")
OLDEST, NEWEST = (3, 10), (3, 13)

# The extras that each task needs, and its commands.
TASKS = {
    "tour": (
        "tensorflow,lab,notebooks",
        [["jupyter-lab", "notebooks/tour.ipynb", f"--notebook-dir={ROOT}"]],
    ),
    "test": (
        "tensorflow,lab,test",
        [["pytest", "--nbval-lax", "--nbval-current-env", "-n", "2", "--dist", "loadfile"]],
    ),
    "lint": (
        "lint",
        [["ruff", "check"], ["ruff", "format", "--check"], ["mypy"], ["lint-imports"]],
    ),
}


def run(program: str, *arguments: str) -> None:
    path = f"{PROGRAMS}{os.pathsep}{os.environ.get('PATH', '')}"
    command = [str(PROGRAMS / program), *arguments]
    with subprocess.Popen(command, cwd=ROOT, env={**os.environ, "PATH": path}) as child:
        while child.returncode is None:
            with suppress(KeyboardInterrupt):  # the child got it too, and decides what it means
                child.wait()
    if child.returncode:
        sys.exit(child.returncode)


def install(extras: str) -> None:
    """Does nothing if these extras were installed from this very `pyproject.toml`."""
    stamp, wanted = HOME / f"installed-{extras}", (ROOT / "pyproject.toml").read_bytes()
    if stamp.exists() and stamp.read_bytes() == wanted:
        return
    if not any(PROGRAMS.glob("pip*")):
        if not OLDEST <= sys.version_info[:2] <= NEWEST:
            sys.exit(f"This needs Python 3.10 to 3.13, and {sys.executable} is {sys.version}.")
        venv.create(HOME, with_pip=True, symlinks=os.name != "nt")
    print(f"Installing into {HOME}. The first time, this takes a few minutes.", flush=True)
    run("python", "-m", "pip", "install", "-q", "--disable-pip-version-check", "-e", f".[{extras}]")
    stamp.write_bytes(wanted)


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in TASKS:
        sys.exit(__doc__)
    task, arguments = sys.argv[1], sys.argv[2:]
    if task == "tour" and hasattr(os, "geteuid") and os.geteuid() == 0:
        arguments.append("--allow-root")  # as in a container
    extras, commands = TASKS[task]
    install(extras)
    for command in commands:
        run(*command, *arguments)


if __name__ == "__main__":
    main()
